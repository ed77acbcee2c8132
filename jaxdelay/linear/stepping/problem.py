"""One simulation, as the integrator sees it."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .drive import Drive
from .loop import Loop
from .past import Past, evaluate
from .sources import Opaque, Source


class Size(NamedTuple):
    """Room for `capacity` steps, a power of two, of `terms` Legendre terms each."""

    capacity: int
    terms: int


class Problem(eqx.Module):
    """All times are measured from the start. `span` is the last, and `jumps` are where steps must end."""

    loop: Loop
    drive: Drive
    span: Float[Array, ""]
    jumps: Float[Array, " jumps"]

    @property
    def sources(self) -> list[Source]:
        drive = self.drive
        return [source for source in (drive.history, drive.u, drive.disturbance, drive.setpoint) if source]

    @property
    def longest_step(self) -> Float[Array, ""]:
        """Functions that may hide anything are looked at often enough to see most of it."""
        return (
            self.span / 64 if any(isinstance(s.function, Opaque) for s in self.sources) else jnp.array(np.inf)
        )

    @property
    def reach(self) -> Float[Array, " lags-1"]:
        """How far back each lag needs the history. The derivative of a zero delay needs a little."""
        return jnp.maximum(self.loop.lags[1:], 1e-6 * self.span)

    def resolution(self, t: Array) -> Array:
        """The distance below which two times near t differ by rounding alone."""
        clock = jnp.abs(jnp.stack([source.start for source in self.sources])).max()
        return 4 * np.finfo(float).eps * (clock + jnp.abs(t) + jnp.minimum(self.reach.max(), self.span))

    def empty_past(self, mesh: Array, terms: int) -> Past:
        capacity, (_, size, m, d) = len(mesh) - 1, self.loop.K.shape
        tree = jnp.zeros((2 * capacity, size, d)) if self.loop.near else None
        return Past(mesh, jnp.zeros((capacity, terms, d + m)), tree, self.drive.first_log())

    def outputs(self, past: Past, count: Array, times: Array) -> tuple[Array, Array]:
        """The states and the total inputs, in the plant's own units."""
        drive, d, n = self.drive, len(self.loop.offset), len(self.drive.x_op)
        shown = jnp.concatenate([past.series[..., :n], past.series[..., d:]], axis=-1)
        x, feedback = jnp.split(evaluate(past.mesh, shown, times, count), [n], axis=1)
        xs = jnp.where(times[:, None] == 0, drive.start(), x + drive.x_op)
        if drive.computer is not None and past.log is not None:
            return xs, past.log[drive.computer.row_at(times), n : n + self.loop.m]
        if drive.smooth_input:
            return xs, feedback + drive.u_op
        # An open loop returns its input to the last bit, so that a held one stays held.
        return xs, drive.u.values(times) if drive.open else feedback + drive.u_op + drive.u(times)
