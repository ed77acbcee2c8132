"""All that acts on a loop from outside, including a controller that runs on a clock."""

from dataclasses import field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...compiled.buffers import padded
from ...compiled.fusion import product
from ...compiled.records import STATIC, record
from ...results import JaxdelayError, is_traced
from ...signals import Multisine
from ..sampled import SampledController, SampledState
from .past import Past, Row
from .sources import Source

MOST_TICKS = 2**22


@record
class Computer:
    """A sampled controller and its ticks. The past keeps one row of [x, u, bias] for each tick."""

    law: SampledController
    ticks: Any

    @property
    def memory(self) -> int:
        """The number of rows before the first tick."""
        return max(len(self.law.x_taps), len(self.law.u_taps), 1)

    @classmethod
    def running(cls, law: SampledController, ts: Any) -> "Computer":
        """Ticks from `ts[0]` on. Those within rounding of an output are moved onto it."""
        if is_traced(ts):
            raise JaxdelayError("A sampled controller needs concrete ts, which set the number of its ticks.")
        times, slack = ts - ts[0], 1e-9 * law.dt + 4 * np.spacing(np.abs(ts).max())
        count = (times[-1] + slack) / law.dt
        if count > MOST_TICKS:
            raise JaxdelayError(
                f"The controller would tick {count:.1e} times, and the limit is {MOST_TICKS:,}. Shorten ts "
                "or sample more slowly."
            )
        ticks = law.dt * np.arange(int(count) + 1)
        nearest = times[np.minimum(np.searchsorted(times, ticks - slack), len(times) - 1)]
        return cls(law, np.where(np.abs(nearest - ticks) <= slack, nearest, ticks))

    def row_at(self, t: Float[Array, "*times"]) -> Int[Array, "*times"]:
        return self.memory + jnp.searchsorted(self.ticks, t, side="right") - 1


@record
class Drive:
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
    open: bool = field(metadata=STATIC)

    @property
    def x_op(self) -> Float[Array, " n"]:
        return self.history.origin

    @property
    def smooth_input(self) -> bool:
        """Whether u may be read off the steps' series, which is far cheaper than a sum of sinusoids."""
        return isinstance(self.u.function, Multisine)

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.history, self.u, self.disturbance, self.setpoint) if source]

    def padded(self) -> "Drive":
        names = "history", "u", "disturbance", "setpoint"
        sources = {name: source.padded() for name in names if (source := getattr(self, name))}
        computer = self.computer and replace(self.computer, ticks=padded(self.computer.ticks, np.inf))
        return replace(self, computer=computer, **sources)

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
            forcing += product(self.setpoint(times), self.reference.T)
        return forcing

    def first_log(self) -> Float[Array, "rows n+2*m"] | None:
        if self.computer is None:
            return None
        rows = self.computer.memory
        xs = self.history.values(self.computer.law.dt * jnp.arange(-rows, 0))
        log = jnp.hstack([xs, jnp.tile(jnp.append(self.u_op, 0 * self.u_op), (rows, 1))])
        return jnp.pad(log, [(0, len(self.computer.ticks)), (0, 0)])

    def command(
        self, past: Past, t: Array, tiny: Array, y: Float[Array, " d"]
    ) -> tuple[Past, Float[Array, " m"], Row]:
        """The input that the computer holds from t on, and the row to log, which is zero between ticks."""
        assert self.computer is not None
        law, n, index = self.computer.law, len(self.x_op), self.computer.row_at(t)
        past, rows = past.read("log", index - np.arange(self.computer.memory + 1))
        xs, us, bias = jnp.split(rows, [n, n + len(self.u_op)], axis=1)
        state = SampledState(xs[1 : len(law.x_taps)], us[1 : len(law.u_taps) + 1], bias[1])
        x = y[:n] + self.x_op
        # A jump that rounding puts just after a tick belongs to it.
        now = t[None] + 4 * tiny
        setpoint = None if self.setpoint is None else self.setpoint.values(now)[0]
        u, state = law.step(state, x, setpoint, probe=self.u.values(now)[0])
        due = self.computer.ticks[index - self.computer.memory] == t
        return (
            past,
            jnp.where(due, u, us[0]) - self.u_op,
            Row(index, due * jnp.concatenate([x, u, state.bias])),
        )


def widen(x: Float[Array, "*times n"], d: int) -> Float[Array, "*times d"]:
    """A value of the states as one of y."""
    return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], d - x.shape[-1]))], axis=-1)
