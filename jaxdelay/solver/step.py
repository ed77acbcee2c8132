"""One step of a delay equation between given times. Every derivative of `solve` is a derivative of this."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import take
from ..signals import Segment
from . import runge_kutta
from .breakpoints import Crossing, Marks
from .past import Past, Pieces, clip
from .problem import Equation, rounding

_DISTINCT_NODES, _NODE_OF_STAGE = np.unique(runge_kutta.NODES, return_inverse=True)


class Reading(NamedTuple):
    """What the stages of a step read from the past."""

    # The number of each piece, and the time that chose it.
    numbers: Int[Array, "nodes delays"]
    time: Float[Array, "nodes delays"]


class Stretch(NamedTuple):
    """The equation between two breakpoints, where it is smooth: each lookup stays between its two marks.

    A stage that strays over a mark, by rounding or by its own error, thus never sees the other side.
    """

    equation: Equation
    behind: Float[Array, " lookups"]
    ahead: Float[Array, " lookups"]
    # For each signal, the numbers of the samples around its reads, and those samples.
    rows: list[Int[Array, "2 reads"]]
    segments: list[Segment]
    in_history: Bool[Array, " delays"]
    # The shortest time that can be told from rounding.
    resolution: Float[Array, ""]

    @classmethod
    def between(cls, equation: Equation, marks: Marks, resolution: Array) -> Stretch:
        sizes = int(equation.has_jumps), *equation.read_counts
        _, *passed, _ = jnp.split(marks.passed - np.array(marks.firsts, np.int32) + 1, np.cumsum(sizes))
        rows = [signal.rows(count) for signal, count in zip(equation.signals, passed, strict=True)]
        segments = [
            Segment(take(s.ts, at), take(s.values, at)) for s, at in zip(equation.signals, rows, strict=True)
        ]
        in_history = marks.passed[marks.first_delay :] < marks.origin
        return cls(equation, *marks.around(), rows, segments, in_history, resolution)

    def lookups(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> Float[Array, " lookups"]:
        lookups = self.equation.lookups(self._inside(t), x)
        return jnp.concatenate([t[None], *lookups[1:]] if self.equation.has_jumps else lookups)

    def lookups_and_rates(self, t: Array, x: Array, slope: Array) -> tuple[Array, Array]:
        return jax.jvp(self.lookups, (t, x), (jnp.ones_like(t), slope))

    def step(
        self, past: Past, t: Array, x: Array, end: Array, near: Array, nudge: Pieces | None = None
    ) -> tuple[runge_kutta.Step, Reading]:
        """Go from (t, x) to the time `end`, seeking past pieces from the numbers `near`.

        `nudge` is added to the pieces read: its gradient is theirs, at no cost in the length of the past.
        """
        equation, h = self.equation, (end - t).astype(x.dtype)
        times = self._inside(t + nodes(equation).astype(t.dtype) * (end - t))
        if not callable(equation.tau):
            # Constant delays let all stages look back at once.
            lagged, reading = self._recall(past, times[:, None] - equation.tau, near, nudge)
            at_nodes = list(zip(jnp.unstack(times), jnp.unstack(lagged), strict=True))

            def slope_at(stage: int, x: Array) -> tuple[Array, Reading]:
                time, lagged = at_nodes[_NODE_OF_STAGE[stage]]
                return equation.rhs(time, x, lagged, self.segments), reading

            return runge_kutta.step(slope_at, x, h, unroll=True)

        def look_and_slope_at(stage: Array, x: Array) -> tuple[Array, Reading]:
            time, extra = jax.tree.map(lambda y: lax.dynamic_slice_in_dim(y, stage, 1), (times, nudge))
            delays = equation.delays(time[0], x)
            # The error of a stage can take a vanishing delay below zero.
            earlier = time - jnp.where(delays < 0, 0, delays)
            lagged, (numbers, key) = self._recall(past, earlier[None], near, extra)
            return equation.rhs(time[0], x, lagged[0], self.segments), Reading(numbers[0], key[0])

        return runge_kutta.step(look_and_slope_at, x, h, unroll=False)

    def follow(
        self, step: runge_kutta.Step, piece: Pieces, crossing: Crossing, mark: Array
    ) -> tuple[Array, Array]:
        """The end of a step, unchanged in value, with the derivatives that it has by ending at `mark`."""
        end, lookup = piece.span[1], crossing.lookup
        _, rates = self.lookups_and_rates(*lax.stop_gradient((end, step.x, step.slope)))
        rate = lax.stop_gradient(rates[lookup])
        moves = crossing.happened & (rate != 0)
        t, x = end, step.x
        # Each of Newton's corrections, which are zero in value, makes one more derivative right.
        for _ in range(2):
            gap = jnp.where(moves, mark - self.lookups(t, x)[lookup], 0)
            t += (gap - lax.stop_gradient(gap)) / jnp.where(moves, rate, 1)
            x = step.x + (piece(t) - piece(end))
        return t, x

    def _inside(self, t: Array) -> Array:
        return self._confine(t.reshape(-1, 1), slice(0, 1)).reshape(t.shape) if self.equation.has_jumps else t

    def _confine(self, t: Array, lookups: slice) -> Array:
        """`t` moved between the marks of these lookups, with its derivative kept."""
        value = lax.stop_gradient(t)
        margin = self.resolution + rounding(value[0])
        inside = clip(value, self.behind[lookups] + margin, self.ahead[lookups] - margin)
        return _with_derivative_of(t, inside)

    def _recall(self, past: Past, times: Array, near: Array, nudge: Pieces | None) -> tuple[Array, Reading]:
        confined = self._confine(times, slice(-len(self.in_history), None))
        key = lax.stop_gradient(confined)
        index = past.find(key, near)
        pieces = past.ring.take(index).copies(len(self.equation.x0))
        lagged = (pieces if nudge is None else jax.tree.map(jnp.add, pieces, nudge))(times)
        return jnp.where(self.in_history[:, None, None], self._history(confined), lagged), Reading(index, key)

    def _history(self, times: Array) -> Array:
        history, t0, x0 = self.equation.history, self.equation.t0, self.equation.x0
        if not callable(history):
            return history
        return lax.cond(
            self.in_history.any(),
            jax.vmap(jax.vmap(history)),
            lambda times: jnp.zeros(times.shape + x0.shape, x0.dtype),
            jnp.where(self.in_history, times, lax.stop_gradient(t0 - self.resolution)),
        )


@jax.custom_jvp
def _with_derivative_of(other: Array, value: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[0]))


def nodes(equation: Equation) -> np.ndarray:
    """The fractions of a step at which it reads the past."""
    return runge_kutta.NODES if callable(equation.tau) else _DISTINCT_NODES
