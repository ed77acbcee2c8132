"""One simulation, as the integrator sees it."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ... import checks
from ...compiled.buffers import padded
from ...compiled.records import record
from ...compiled.traced import bounded_jit
from .drive import Drive
from .loop import Loop
from .past import Past, evaluate
from .sources import Source

_BLOCK = 1024
_spikes = bounded_jit(Source.spikes)


class Size(NamedTuple):
    """Room for `capacity` steps, a power of two, of `terms` Legendre terms each."""

    capacity: int
    terms: int


@record
class Problem:
    """All times are measured from `start`. `span` is the last, and `jumps` are where steps must end."""

    loop: Loop
    drive: Drive
    start: Float[Array, ""]
    span: Float[Array, ""]
    jumps: Float[Array, " jumps"]

    @property
    def opaque(self) -> bool:
        return any(source.opaque for source in self.drive.sources)

    @property
    def longest_step(self) -> Float[Array, ""]:
        """Functions that may hide anything are looked at often enough to see most of it."""
        return self.span / 64 if self.opaque else jnp.array(np.inf)

    @property
    def reach(self) -> Float[Array, " lags-1"]:
        """How far back each lag needs the history. The derivative of a zero delay needs a little."""
        return jnp.maximum(self.loop.lags[1:], 1e-6 * self.span)

    def resolution(self, t: Array) -> Array:
        """The distance below which two times near t differ by rounding alone."""
        clock = jnp.abs(jnp.stack([source.start for source in self.drive.sources])).max()
        return 4 * np.finfo(float).eps * (clock + jnp.abs(t) + jnp.minimum(self.reach.max(), self.span))

    def with_spikes(self, ts: Float[Array, " times"]) -> Problem:
        """With jumps at those of `ts` where an input that is a user's function stands out."""
        spikes = [_spikes(source, ts) for source in self.drive.sources[1:] if source.opaque and len(ts) > 2]
        xp = checks.namespace(self, spikes)
        return replace(self, jumps=xp.sort(xp.concatenate([self.jumps, *spikes]))) if spikes else self

    def padded(self) -> Problem:
        """The same concrete problem with lists of standard lengths."""
        return replace(self, drive=self.drive.padded(), jumps=padded(self.jumps, np.inf))

    def empty_past(self, mesh: Array, terms: int) -> Past:
        capacity, size, m, d = len(mesh) - 1, self.loop.K.shape[1], self.loop.m, self.loop.d
        tree = jnp.zeros((2 * capacity, size, d)) if self.loop.near else None
        return Past(mesh, jnp.zeros((capacity, terms, d + m)), tree, self.drive.first_log())

    def outputs(self, past: Past, count: Array, ts: Array) -> tuple[Array, Array]:
        """The states and the total inputs, in the plant's own units."""
        drive, d, n = self.drive, self.loop.d, len(self.drive.x_op)
        times = ts - self.start
        # In blocks, since XLA otherwise keeps each term of the series for all times at once.
        blocks = jnp.pad(times, (0, -len(times) % _BLOCK), "edge").reshape(-1, _BLOCK)
        y = jax.lax.map(lambda block: evaluate(past.mesh, past.series, block, count), blocks)
        y = y.reshape(blocks.size, -1)[: len(times)]
        x, feedback = y[:, :n], y[:, d:]
        xs = jnp.where(times[:, None] == 0, drive.start(), x + drive.x_op)
        if drive.computer is not None and past.log is not None:
            return xs, drive.computer.split(past.log)[1][drive.computer.row_at(times)]
        if drive.smooth_input:
            return xs, feedback + drive.u_op
        # An open loop returns its input to the last bit, so that a held one stays held.
        u = drive.u.values(ts, self.start)
        return xs, u if drive.open else feedback + drive.u_op + u
