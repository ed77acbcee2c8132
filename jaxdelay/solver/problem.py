"""What the loop is given: one pytree, whose leaves are all the numbers that the solution depends on."""

import math
from dataclasses import field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import padded
from ..compiled.records import STATIC, record
from ..compiled.switches import Switched
from ..compiled.traced import Traced
from ..signals import Segment, Signal
from .breakpoints import Marks, Rough
from .functions import as_given
from .probe import Probe, with_change
from .runge_kutta import DORMAND_PRINCE
from .stepper import Stepper

# The probe of the gradients is held this much more loosely than the solution, so that it shortens the steps
# only where the solution is blind, as at an equilibrium.
PROBE_SLACK = 100.0


class Modes(NamedTuple):
    """The modes in which the switches are held: those of f, of the delays, and of the history at each."""

    rhs: Float[Array, " switches"]
    tau: Float[Array, " switches"]
    history: Float[Array, "delays switches"]


@record
class Equation:
    """x' = rhs(t, x, lagged, segments) from (t0, x0), where `segments` are those of the signals it reads.

    States have the shape (copies, n). The first copy is the solution, and a second may probe its gradients.
    What a delay reads has the shape (copies, width): all states or one source, and if `neutral` their slopes.
    """

    # It gives the slope and the events' conditions.
    rhs: Switched
    history: Switched | Signal | Float[Array, " n"]
    tau: Switched | Float[Array, " delays"]
    sources: Int[Array, " delays"] | None
    resets: list[Traced | None]
    t0: Float[Array, ""]
    x0: Float[Array, "copies n"]
    signals: list[Signal]
    # The times at which each signal is read, as a function of t.
    reads: Traced
    # Sorted times at which `rhs` or the history may jump, and the marks up to the initial time.
    jumps: Float[Array, " jumps"]
    beginnings: Rough
    read_shapes: tuple[tuple[int, ...], ...] = field(metadata=STATIC)
    directions: tuple[int, ...] = field(metadata=STATIC)
    neutral: bool = field(metadata=STATIC)
    # Whether steps end where the delays meet marks, and the highest derivative whose jumps are worth one.
    tracked: bool = field(metadata=STATIC)
    highest_order: int = field(metadata=STATIC)
    stepper: Stepper = field(default=DORMAND_PRINCE, metadata=STATIC)
    probe: Probe | None = None

    @property
    def has_jumps(self) -> bool:
        return len(self.jumps) > 0

    @property
    def delay_count(self) -> int:
        return len(self.tau.function.shapes if isinstance(self.tau, Switched) else self.tau)

    @property
    def read_counts(self) -> list[int]:
        return [math.prod(shape) for shape in self.read_shapes]

    @property
    def switch_counts(self) -> tuple[int, int, int]:
        tau, history = (one.size if isinstance(one, Switched) else 0 for one in (self.tau, self.history))
        return self.rhs.size, tau, history * self.delay_count

    @property
    def guards(self) -> int:
        """The number of switches and events."""
        return sum(self.switch_counts) + len(self.directions)

    @property
    def given_marks(self) -> int:
        """The number of samples of signals and tables, and of declared jumps. Steps end at each."""
        knots = sum(one.knots for one in (self.rhs, self.tau, self.history) if isinstance(one, Switched))
        return knots + sum(map(len, [self.jumps, self.beginnings.times, *(each.ts for each in self.signals)]))

    def modes(self, flat: Float[Array, " switches"] | None = None) -> Modes:
        """The modes from a vector. NaN, the default, leaves a switch free."""
        flat = jnp.full(sum(self.switch_counts), jnp.nan) if flat is None else flat
        rhs, tau, history = jnp.split(flat, np.cumsum(self.switch_counts[:2]))
        return Modes(rhs, tau, history.reshape(self.delay_count, len(history) // self.delay_count))

    def arguments(self, x: Array, lagged: Array, segments: list[Segment], copy: int = 0) -> list[Any]:
        """What follows t among the arguments of `rhs`, for one copy."""
        samples: list[Array] = []
        for (ts, values), shape in zip(segments, self.read_shapes, strict=False):
            pair = (ts, values) if self.probe is None else (ts * (1 - copy), values[..., copy])
            samples += [side.reshape(shape + side.shape[1:]) for both in pair for side in both]
        return [x[copy], as_given(self.rhs.function, lagged[:, copy], self.neutral), samples]

    def slope(self, t: Array, x: Array, lagged: Array, segments: list[Segment], modes: Modes) -> Array:
        point = self.arguments(x, lagged, segments)
        slope = self.rhs(t, *point, modes=modes.rhs)[0]
        if self.probe is None:
            return slope[None]
        change = self.arguments(x, lagged, segments, 1)
        return jnp.stack([slope, self.probe.response(self.rhs, t, point, change, modes.rhs)])

    def before(self, t: Float[Array, ""], modes: Array | None = None) -> Float[Array, "copies n"]:
        """The history."""
        history = self.history
        if callable(history):
            history = history(t, modes=modes) if isinstance(history, Switched) else history(t)
        return jnp.stack([history] + ([] if self.probe is None else [self.probe.history]))

    def delays(self, t: Array, x: Float[Array, "copies n"], modes: Modes) -> Float[Array, " delays"]:
        return self.tau(t, x[0], modes=modes.tau) if isinstance(self.tau, Switched) else self.tau

    def lookups(self, t: Array, x: Float[Array, "copies n"], modes: Modes) -> list[Float[Array, " count"]]:
        """The times looked up on each list of marks: for the jumps if any, each signal, and the delays."""
        reads = [at.ravel().astype(t.dtype) for at in self.reads(t)]
        return [t[None]] * self.has_jumps + [*reads, t - self.delays(t, x, modes)]

    def first_marks(self, window: int) -> Marks:
        """`window` steps of the past are kept, and none of them adds more than one mark."""
        declared = Rough(self.jumps, jnp.zeros(self.jumps.shape, jnp.int32))
        lists = [declared] * self.has_jumps + [*map(Rough.of, self.signals), self.beginnings]
        ring = window if self.guards or self.neutral else None
        return Marks.start(lists, self.lookups(self.t0, self.x0, self.modes()), self.highest_order, ring)

    def padded(self) -> Equation:
        """The same equation with lists of standard lengths. Its arrays must be concrete."""
        if len(self.beginnings.times) == 1 and not self.signals:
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
        self, size: Float[Array, "copies n"], peak: Float[Array, "copies n"], noise: Array | float = 0.0
    ) -> Float[Array, "copies n"]:
        """The error allowed in states of this size, whose largest size so far is `peak`.

        A state that has no digits of its own is allowed its `noise`, up to the rounding of the largest.
        """
        rtol, info = self.relative(size.dtype).astype(size.dtype), jnp.finfo(size.dtype)
        floor = info.eps * (peak.max(-1, keepdims=True) + info.eps)
        atol = (
            1e-3 * rtol * peak[:1] + jnp.where(noise < floor[:1], noise, floor[:1])
            if self.atol is None
            else self.atol
        )
        atol += info.tiny / info.eps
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

    @property
    def instant(self) -> Float[Array, ""]:
        """Changes that lie closer together than this may have the same cause."""
        return 1e-6 * self.span + 1e3 * self.resolution(self.end)

    def resolution(self, t: Any) -> Float[Array, ""]:
        """The shortest step from `t`. It does not vanish at t = 0."""
        return lax.stop_gradient(rounding(t) + rounding(self.span) / 1000)

    def with_probe(self, varied: Problem) -> Problem:
        """`varied` is None at the leaves that the derivative holds fixed."""
        equation, moves = self.equation, varied.equation
        probe = Probe.of(equation.rhs, moves.rhs, equation.x0[0])
        signals = [
            with_change(signal, v.values is not None)
            for signal, v in zip(equation.signals, moves.signals, strict=True)
        ]
        x0 = jnp.concatenate([equation.x0, probe.history[None]])
        return self._replace(equation=replace(equation, x0=x0, signals=signals, probe=probe))

    def valid(self) -> Bool[Array, ""]:
        """What the checks on the host cannot tell of traced arguments."""
        rtol, atol, dt = self.control
        signs = [jnp.all(tolerance >= 0) for tolerance in (rtol, atol) if tolerance is not None]
        ordered = (self.ts[1:] >= self.ts[:-1]).all() & jnp.isfinite(self.span)
        if (sources := self.equation.sources) is not None:
            signs.append(((sources >= 0) & (sources < self.equation.x0.shape[1])).all())
        return jnp.array([ordered, *signs, True if dt is None else dt > 0]).all()


def _padded_in_front(array: Any, fill: Any) -> Any:
    """The last entry, which is that of the initial time, does not count towards the length."""
    array = np.asarray(array)
    return np.append(padded(array[-2::-1], fill)[::-1], array[-1])


def rounding(t: Array) -> Array:
    """A bound on the rounding error in a time that is the sum of a few others."""
    return 8 * jnp.finfo(t.dtype).eps * jnp.abs(t)
