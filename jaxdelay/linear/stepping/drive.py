"""All that acts on a loop from outside, including a controller that runs on a clock."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...signals import Multisine
from ..sampled import SampledController, SampledState
from .past import Past, Row
from .sources import Source


class Computer(eqx.Module):
    """A sampled controller and its ticks. The past keeps one row of [x, u, bias] for each tick."""

    law: SampledController
    ticks: Float[Array, " ticks"]

    @property
    def memory(self) -> int:
        """The number of rows before the first tick."""
        return max(len(self.law.x_taps), len(self.law.u_taps), 1)

    def row_at(self, t: Float[Array, "*times"]) -> Int[Array, "*times"]:
        return self.memory + jnp.searchsorted(self.ticks, t, side="right") - 1


class Drive(eqx.Module):
    """`history` gives x before the start, and `x0` at it. Times are measured from the start."""

    history: Source
    x0: Float[Array, " n"] | None
    u: Source
    disturbance: Source | None
    setpoint: Source | None
    # From the set point to the rows of a continuous controller.
    reference: Float[Array, "d n"] | None
    computer: Computer | None
    u_op: Float[Array, " m"]
    open: bool = eqx.field(static=True)

    @property
    def x_op(self) -> Float[Array, " n"]:
        return self.history.origin

    @property
    def smooth_input(self) -> bool:
        """Whether u may be read off the steps' series, which is far cheaper than a sum of sinusoids."""
        return isinstance(self.u.function, Multisine)

    def start(self) -> Float[Array, " n"]:
        return self.history.values(jnp.zeros(1))[0] if self.x0 is None else self.x0

    def before(self, times: Float[Array, " times"], d: int) -> Float[Array, "times d"]:
        """y before the start, when the input rests at its operating point."""
        return widen(self.history(jnp.minimum(times, 0.0)), d)

    def after(self, times: Float[Array, " times"], d: int) -> Float[Array, "times d"]:
        """The forcing other than u."""
        forcing = jnp.zeros((len(times), d))
        if self.disturbance is not None:
            forcing += widen(self.disturbance(times), d)
        if self.setpoint is not None and self.reference is not None:
            forcing += self.setpoint(times) @ self.reference.T
        return forcing

    def first_log(self) -> Float[Array, "rows n+2*m"] | None:
        if self.computer is None:
            return None
        rows = self.computer.memory
        xs = self.history.values(self.computer.law.dt * np.arange(-rows, 0))
        log = jnp.hstack([xs, jnp.tile(jnp.append(self.u_op, 0 * self.u_op), (rows, 1))])
        return jnp.pad(log, [(0, len(self.computer.ticks)), (0, 0)])

    def command(self, past: Past, t: Array, y: Float[Array, " d"]) -> tuple[Past, Float[Array, " m"], Row]:
        """The input that the computer holds from t on, and the row to log, which is zero between ticks."""
        assert self.computer is not None
        law, n, index = self.computer.law, len(self.x_op), self.computer.row_at(t)
        past, rows = past.read("log", index - np.arange(self.computer.memory + 1))
        xs, us, bias = jnp.split(rows, [n, n + len(self.u_op)], axis=1)
        state = SampledState(xs[1 : len(law.x_taps)], us[1 : len(law.u_taps) + 1], bias[1])
        x = y[:n] + self.x_op
        setpoint = None if self.setpoint is None else self.setpoint.values(t[None])[0]
        u, state = law.step(state, x, setpoint, probe=self.u.values(t[None])[0])
        due = self.computer.ticks[index - self.computer.memory] == t
        return (
            past,
            jnp.where(due, u, us[0]) - self.u_op,
            Row(index, due * jnp.concatenate([x, u, state.bias])),
        )


def widen(x: Float[Array, "*times n"], d: int) -> Float[Array, "*times d"]:
    """A value of the states as one of y."""
    return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], d - x.shape[-1]))], axis=-1)
