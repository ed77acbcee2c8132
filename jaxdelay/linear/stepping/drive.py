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
from .loop import Entries
from .past import Past, Row
from .sources import Source

MOST_TICKS = 2**22


@record
class Computer:
    """A sampled controller and its ticks. The past keeps a row for each tick: what it read, u, its
    bias and its estimate."""

    law: SampledController
    ticks: Any
    sensors: Float[Array, "measured n"]

    @property
    def memory(self) -> int:
        """The number of rows before the first tick."""
        return max(len(self.law.x_taps), len(self.law.u_taps), 1)

    @classmethod
    def running(cls, law: SampledController, sensors: Any, ts: Any) -> Computer:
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
        return cls(law, np.where(np.abs(nearest - ticks) <= slack, nearest, ticks), sensors)

    def split(self, rows: Float[Array, "*rows width"]) -> list[Array]:
        return jnp.split(rows, len(self.law.origin) + len(self.law.u_op) * np.arange(3), axis=-1)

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
    loads: Source | None
    entries: Entries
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
        return [
            source for source in (self.history, self.u, self.disturbance, self.setpoint, self.loads) if source
        ]

    def padded(self) -> Drive:
        names = "history", "u", "disturbance", "setpoint", "loads"
        sources = {name: source.padded() for name in names if (source := getattr(self, name))}
        computer = self.computer and replace(self.computer, ticks=padded(self.computer.ticks, np.inf))
        return replace(self, computer=computer, **sources)

    def start(self) -> Float[Array, " n"]:
        return self.history.values(jnp.zeros(1))[0] if self.x0 is None else self.x0

    def first(self, d: int) -> Float[Array, " d"]:
        """y at the start. A controller's own states are at rest with the end of the history."""
        y = widen(self.start() - self.x_op, d)
        if self.entries.memory is None:
            return y
        return y + self.entries.memory @ jnp.append(self.history(jnp.zeros(1))[0], 1)

    def before(self, times: Float[Array, " times"], d: int) -> Float[Array, "times d"]:
        """y before the start, when the input rests at its operating point."""
        return widen(self.history(jnp.minimum(times, 0.0)), d)

    def after(self, times: Float[Array, " times"], d: int) -> Float[Array, "times d"]:
        """The forcing other than u."""
        forcing = jnp.zeros((len(times), d))
        if self.disturbance is not None:
            forcing += widen(self.disturbance(times), d)
        if self.setpoint is not None and self.entries.setpoint is not None:
            forcing += product(self.setpoint(times), self.entries.setpoint.T)
        if self.loads is not None:
            forcing = forcing.at[:, -len(self.u_op) - len(self.loads.origin) : -len(self.u_op)].add(
                self.loads(times)
            )
        return forcing

    def _reading(self, xs: Float[Array, "times n"], loads: Any) -> Float[Array, "times columns"]:
        """What the computer measures. Without `loads` they are at the plant's operating point, or its own."""
        assert self.computer is not None
        own = self.computer.law.load_op
        if own is None:
            return xs @ self.computer.sensors.T
        loads = own if self.loads is None else self.loads.origin if loads is None else loads
        return jnp.hstack([xs @ self.computer.sensors.T, jnp.broadcast_to(loads, (len(xs), len(own)))])

    def first_log(self) -> Float[Array, "rows width"] | None:
        if self.computer is None:
            return None
        law, rows = self.computer.law, self.computer.memory
        xs = self._reading(self.history.values(law.dt * jnp.arange(-rows, 0)), None)
        _, _, bias, estimate = law.init(xs[-1], self.u_op)
        log = jnp.hstack([xs, jnp.tile(jnp.concatenate([self.u_op, bias, estimate]), (rows, 1))])
        return jnp.pad(log, [(0, len(self.computer.ticks)), (0, 0)])

    def command(
        self, past: Past, t: Array, tiny: Array, y: Float[Array, " d"]
    ) -> tuple[Past, Float[Array, " m"], Row]:
        """The input that the computer holds from t on, and the row to log, which is zero between ticks."""
        assert self.computer is not None
        law, n, index = self.computer.law, len(self.x_op), self.computer.row_at(t)
        past, rows = past.read("log", index - np.arange(self.computer.memory + 1))
        xs, us, bias, estimate = self.computer.split(rows)
        state = SampledState(xs[1 : len(law.x_taps)], us[1 : len(law.u_taps) + 1], bias[1], estimate[1])
        # A jump that rounding puts just after a tick belongs to it.
        now = t[None] + 4 * tiny
        (x,) = self._reading(y[None, :n] + self.x_op, self.loads and self.loads.values(now))
        setpoint = None if self.setpoint is None else self.setpoint.values(now)[0]
        u, state = law.step(state, x, setpoint, probe=self.u.values(now)[0])
        due = self.computer.ticks[index - self.computer.memory] == t
        return (
            past,
            jnp.where(due, u, us[0]) - self.u_op,
            Row(index, due * jnp.concatenate([x, u, state.bias, state.estimate])),
        )


def widen(x: Float[Array, "*times n"], d: int) -> Float[Array, "*times d"]:
    """A value of the states as one of y."""
    return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], d - x.shape[-1]))], axis=-1)
