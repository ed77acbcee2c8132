"""The equation between two breakpoints, where it is smooth."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import take
from ..compiled.switches import Switched
from ..signals import Segment, Signal, rows_around
from .breakpoints import Marks
from .past import Past, Pieces, clip
from .problem import Equation, Modes, rounding

# A network evaluates its history for about this many numbers at once.
_HISTORY_NUMBERS = 2**18


class Reading(NamedTuple):
    """What was read from the past: the number of each piece, and the time that chose it."""

    numbers: Int[Array, "times delays"]
    time: Float[Array, "times delays"]


# From the delayed times, and perhaps the polynomial of the step itself, to the lagged states.
type Recall = Callable[
    [Float[Array, "times delays"], Pieces | None], Float[Array, "times delays copies width"]
]


class Stretch(NamedTuple):
    """Each lookup stays between its two marks, and each switch in its mode.

    A stage that strays over a mark, by rounding or by its own error, thus never sees the other side.
    """

    equation: Equation
    behind: Float[Array, " lookups"]
    ahead: Float[Array, " lookups"]
    # For each signal, the numbers of the samples around its reads, and those samples.
    rows: list[Int[Array, "2 reads"]]
    segments: list[Segment]
    in_history: Bool[Array, " delays"]
    modes: Modes
    # The shortest time that can be told from rounding.
    resolution: Float[Array, ""]

    @classmethod
    def between(cls, equation: Equation, marks: Marks, modes: Array | None, resolution: Array) -> Stretch:
        sizes = int(equation.has_jumps), *equation.read_counts
        _, *passed, _ = jnp.split(marks.passed - np.array(marks.firsts, np.int32) + 1, np.cumsum(sizes))
        rows = [rows_around(count, len(s.ts)) for s, count in zip(equation.signals, passed, strict=True)]
        segments = [
            Segment(take(s.ts, at), take(s.values, at)) for s, at in zip(equation.signals, rows, strict=True)
        ]
        behind, ahead = marks.around()
        if not equation.tracked:
            free = np.arange(len(ahead)) >= marks.first_delay
            behind, ahead = jnp.where(free, -jnp.inf, behind), jnp.where(free, jnp.inf, ahead)
        in_history = marks.passed[marks.first_delay :] < marks.origin
        return cls(equation, behind, ahead, rows, segments, in_history, equation.modes(modes), resolution)

    def lookups(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> Float[Array, " lookups"]:
        lookups = self.equation.lookups(self.inside(t), x, self.modes)
        return jnp.concatenate([t[None], *lookups[1:]] if self.equation.has_jumps else lookups)

    def lookups_and_rates(self, t: Array, x: Array, slope: Array) -> tuple[Array, Array]:
        return jax.jvp(self.lookups, (t, x), (jnp.ones_like(t), slope))

    def slope(
        self, t: Float[Array, ""], x: Float[Array, "copies n"], lagged: Array
    ) -> Float[Array, "copies n"]:
        return self.equation.slope(t, x, lagged, self.segments, self.modes)

    def earlier(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> Float[Array, " delays"]:
        """The delayed times. The error of a stage can take a vanishing delay below zero."""
        delays = self.equation.delays(t, x, self.modes)
        return t - (jnp.where(delays < 0, 0, delays) if callable(self.equation.tau) else delays)

    def guards(self, t: Array, x: Array, recall: Recall, piece: Pieces) -> tuple[Array, Array]:
        """The modes that the switches call for; and their slacks, followed by the events' conditions."""
        equation, modes, t = self.equation, self.modes, self.inside(t)
        earlier = self.earlier(t, x)[None]
        point = equation.arguments(x, recall(earlier, piece)[0], self.segments)
        (_, conditions), *watch = equation.rhs.watch(modes.rhs, t, *point)
        watches = [watch]
        if isinstance(equation.tau, Switched):
            watches.append(equation.tau.watch(modes.tau, t, x[0])[1:])
        if isinstance(equation.history, Switched) and modes.history.size:
            _, *watch = jax.vmap(equation.history.watch)(modes.history, self._in_the_past(earlier)[0])
            watches.append([jnp.where(self.in_history[:, None], y, jnp.nan).ravel() for y in watch])
        readings, slacks = zip(*watches, strict=True)
        return jnp.concatenate(readings), jnp.concatenate([*slacks, *(y[None] for y in conditions)])

    def inside(self, t: Array) -> Array:
        """`t` moved between the declared jumps."""
        return self._confine(t.reshape(-1, 1), slice(0, 1)).reshape(t.shape) if self.equation.has_jumps else t

    def reads_history(self, times: Float[Array, "*times delays"]) -> Bool[Array, "*times delays"]:
        return self.in_history if self.equation.tracked else times < self.equation.t0

    def recaller(self, past: Past, times: Array, near: Array, nudge: Pieces | None) -> tuple[Recall, Reading]:
        """A reader of the pieces that hold these delayed times, sought from the numbers `near`.

        `nudge` is added to the pieces: its gradient is theirs, at no cost in the length of the past.
        """
        equation = self.equation
        key = lax.stop_gradient(self._confine(times, slice(-len(self.in_history), None)))
        index = past.find(key, near)
        pieces = past.ring.take(index, equation.sources).copies(len(equation.x0))
        pieces = pieces if nudge is None else jax.tree.map(jnp.add, pieces, nudge)

        def values(own: Pieces | None, times: Array) -> Array:
            lagged = pieces(times)
            if own is not None:
                if equation.sources is not None:
                    own = jax.tree.map(lambda y: y[None], own).take(0 * index, equation.sources)
                lagged = jnp.where((key > own.span[..., 0])[..., None, None], own(times), lagged)
            return jnp.where(self.reads_history(key)[..., None, None], self._history(times), lagged)

        def recall(times: Array, own: Pieces | None) -> Array:
            if not equation.neutral:
                return values(own, times)
            both = jax.jvp(functools.partial(values, own), (times,), (jnp.ones_like(times),))
            return jnp.concatenate(both, -1)

        return recall, Reading(index, key)

    def _confine(self, t: Array, lookups: slice) -> Array:
        """`t` moved between the marks of these lookups, with its derivative kept."""
        value = lax.stop_gradient(t)
        margin = self.resolution + rounding(value[0])
        inside = clip(value, self.behind[lookups] + margin, self.ahead[lookups] - margin)
        return with_derivative_of(t, inside)

    def _in_the_past(self, times: Array) -> Array:
        """The times at which the history is read. It need not be defined beyond the start."""
        confined = self._confine(times, slice(-len(self.in_history), None))
        last = lax.stop_gradient(self.equation.t0 - self.resolution)
        return jnp.where(self.reads_history(confined), confined, last)

    def _history(self, times: Float[Array, "times delays"]) -> Array:
        equation, sources = self.equation, self.equation.sources
        if not callable(equation.history):
            constant = equation.before(equation.t0)
            return constant if sources is None else constant.T[sources, :, None]

        def edge(item: tuple[Array, Array, Array]) -> Array:
            times, modes, source = item
            history, probe = equation.history, equation.probe
            if isinstance(history, Signal):
                values = history.component(source, times)
                copies = [values] + ([] if probe is None else [0 * values + probe.history[source]])
                return jnp.stack(copies, -1)[..., None]
            return jax.vmap(lambda t: equation.before(t, modes)[:, source, None])(times)

        def read(times: Array) -> Array:
            if sources is None:
                return jax.vmap(lambda row: jax.vmap(equation.before)(row, self.modes.history))(times)
            batch = max(_HISTORY_NUMBERS // (len(times) * equation.x0.size), 1)
            return lax.map(edge, (times.T, self.modes.history, sources), batch_size=batch).swapaxes(0, 1)

        copies, n = equation.x0.shape
        blank = jnp.zeros((*times.shape, copies, n if sources is None else 1), equation.x0.dtype)
        return lax.cond(self.reads_history(times).any(), read, lambda _: blank, self._in_the_past(times))


@jax.custom_jvp
def with_derivative_of(other: Array, value: Array) -> Array:
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[0]))
