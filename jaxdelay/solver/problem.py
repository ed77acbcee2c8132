"""What the loop is given: one pytree, whose leaves are all the numbers that the solution depends on."""

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..compiled.buffers import padded
from ..compiled.records import STATIC, record
from ..signals import Signal
from .breakpoints import Marks, Rough

# The probe of the gradients is held this much more loosely than the solution, so that it shortens the steps
# only where the solution is blind, as at an equilibrium.
PROBE_SLACK = 100.0


@record
class Equation:
    """x' = rhs(t, x, lagged, segments) from (t0, x0), where `segments` are those of the signals it reads.

    States have the shape (copies, n). The first copy is the solution, and a second may probe its gradients.
    """

    rhs: Callable[..., Array]
    history: Callable[[Array], Array] | Float[Array, "copies n"]
    tau: Callable[[Array, Array], Array] | Float[Array, " delays"]
    t0: Float[Array, ""]
    x0: Float[Array, "copies n"]
    signals: list[Signal]
    # The times at which each signal is read, as a function of t, and how many those are.
    reads: Callable[[Array], list[Array]]
    read_counts: tuple[int, ...] = field(metadata=STATIC)
    # Sorted times at which `rhs` or the history may jump, and the marks up to the initial time.
    jumps: Float[Array, " jumps"]
    beginnings: Rough
    # The highest derivative whose jumps are worth a mark.
    highest_order: int = field(metadata=STATIC)

    @property
    def has_jumps(self) -> bool:
        return len(self.jumps) > 0

    @property
    def given_marks(self) -> int:
        """The number of samples of signals and of declared jumps. Steps end at each."""
        return sum(map(len, [self.jumps, self.beginnings.times, *(signal.ts for signal in self.signals)]))

    def delays(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> Float[Array, " delays"]:
        return self.tau(t, x[0]) if callable(self.tau) else self.tau

    def lookups(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> list[Float[Array, " count"]]:
        """The times looked up on each list of marks: for the jumps if any, each signal, and the delays."""
        return [t[None]] * self.has_jumps + [*self.reads(t), t - self.delays(t, x)]

    def first_marks(self) -> Marks:
        declared = Rough(self.jumps, jnp.zeros(self.jumps.shape, jnp.int32))
        lists = [declared] * self.has_jumps + [*map(Rough.of, self.signals), self.beginnings]
        return Marks.start(lists, self.lookups(self.t0, self.x0), self.highest_order)

    def padded(self) -> Equation:
        """The same equation with lists of standard lengths. Its arrays must be concrete."""
        if self.given_marks == 1:
            return self
        signals, history = jax.tree.map(
            lambda leaf: leaf.padded() if isinstance(leaf, Signal) else leaf,
            (self.signals, self.history),
            is_leaf=lambda leaf: isinstance(leaf, Signal),
        )
        beginnings = Rough(*map(_padded_in_front, self.beginnings, (-np.inf, 0), strict=True))
        jumps = padded(self.jumps, np.inf)
        return replace(self, signals=signals, history=history, jumps=jumps, beginnings=beginnings)


class Control(NamedTuple):
    """The tolerances and the fixed step, as the user gave them."""

    rtol: Float[Array, ""] | None
    atol: Float[Array, "#n"] | None
    dt: Float[Array, ""] | None

    def relative(self, dtype: np.dtype) -> Array:
        """The relative tolerance. With a fixed step it governs only iterations and finding breakpoints."""
        single = dtype == np.float32
        default = (1e-5 if single else 1e-8) if self.dt is None else (2e-6 if single else 1e-12)
        return jnp.maximum(default if self.rtol is None else self.rtol, 4 * float(np.finfo(dtype).eps))

    def scale(
        self, size: Float[Array, "copies n"], peak: Float[Array, "copies n"]
    ) -> Float[Array, "copies n"]:
        """The error allowed in states of this size, whose largest size so far is `peak`."""
        rtol, info = self.relative(size.dtype).astype(size.dtype), jnp.finfo(size.dtype)
        # A state that starts from rest, or holds only the rounding errors of the others, has no scale yet.
        floor = info.eps * (peak.max(-1, keepdims=True) + info.eps)
        atol = 1e-3 * rtol * peak[:1] + floor[:1] if self.atol is None else self.atol + info.tiny
        solution = (rtol * size[:1] + atol).astype(size.dtype)
        return jnp.concatenate([solution, PROBE_SLACK * rtol * peak[1:] + floor[1:]])


class Problem(NamedTuple):
    """The run lasts until `end`, the last output time. Infinities may pad `ts` beyond it."""

    equation: Equation
    ts: Float[Array, " outputs"]
    end: Float[Array, ""]
    control: Control

    @property
    def span(self) -> Float[Array, ""]:
        return lax.stop_gradient(self.end - self.equation.t0)

    def resolution(self, t: Any) -> Float[Array, ""]:
        """The shortest step from `t`. It does not vanish at t = 0."""
        return lax.stop_gradient(rounding(t) + rounding(self.span) / 1000)

    def valid(self) -> Bool[Array, ""]:
        """What the checks on the host cannot tell of traced arguments."""
        rtol, atol, dt = self.control
        signs = [jnp.all(tolerance >= 0) for tolerance in (rtol, atol) if tolerance is not None]
        ordered = (self.ts[1:] >= self.ts[:-1]).all() & jnp.isfinite(self.span)
        return jnp.array([ordered, *signs, True if dt is None else dt > 0]).all()


def _padded_in_front(array: Any, fill: Any) -> Any:
    """The last entry, which is that of the initial time, does not count towards the length."""
    array = np.asarray(array)
    return np.append(padded(array[-2::-1], fill)[::-1], array[-1])


def rounding(t: Array) -> Array:
    """A bound on the rounding error in a time that is the sum of a few others."""
    return 8 * jnp.finfo(t.dtype).eps * jnp.abs(t)
