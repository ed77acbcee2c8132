"""One step of a delay equation between given times. Every derivative of `solve` is a derivative of this."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .breakpoints import Crossing
from .past import Past, Pieces
from .problem import Equation
from .stepper import Field, Step
from .stretch import Reading, Stretch, with_derivative_of


class Memory(NamedTuple):
    """The past, the pieces from which to search it, and the `nudge` of `Stretch.recaller` for each read."""

    past: Past
    near: Int[Array, " delays"]
    nudge: Pieces | None = None

    def rows(self, first: Array | int, count: int) -> Memory:
        return self._replace(
            nudge=jax.tree.map(lambda y: lax.dynamic_slice_in_dim(y, first, count), self.nudge)
        )


class Cut(NamedTuple):
    """Where a step was cut short: the time, the guard that changed there, and the event. None is -1."""

    t: Float[Array, ""]
    guard: Int[Array, ""]
    event: Int[Array, ""]


def nodes(equation: Equation) -> np.ndarray:
    """The fractions of a step at which it reads the past. Under constant delays equal ones read once."""
    return equation.stepper.nodes if callable(equation.tau) else np.unique(equation.stepper.nodes)


def advance(
    stretch: Stretch, memory: Memory, t: Array, x: Array, end: Array, guess: Pieces, scale: Callable
) -> tuple[Step, Reading]:
    """Go from (t, x) to the time `end`. An implicit formula starts from `guess`, and meets `scale`."""
    equation, h, constant = stretch.equation, (end - t).astype(x.dtype), not callable(stretch.equation.tau)
    fractions, span = nodes(equation), jnp.stack([t, end])
    times, memory = stretch.inside(t + fractions.astype(t.dtype) * (end - t)), memory.rows(0, len(fractions))
    if constant:  # All stages look back at once.
        earlier = times[:, None] - equation.tau
        recall, reading = stretch.recaller(memory.past, earlier, memory.near, memory.nudge)
        at_nodes = list(zip(jnp.unstack(times), jnp.unstack(recall(earlier, None)), strict=True))

    def look(times: Array, xs: Array, memory: Memory, own: Pieces | None) -> tuple[Array, Reading]:
        if constant:
            return recall(earlier, own), reading
        moved = jax.vmap(stretch.earlier)(times, xs)
        read, found = stretch.recaller(memory.past, moved, memory.near, memory.nudge)
        return read(moved, own), found

    def at(stage: Array, x: Array) -> tuple[Array, Reading]:
        if constant:
            time, lagged = at_nodes[np.searchsorted(fractions, equation.stepper.nodes[stage])]
            return stretch.slope(time, x, lagged), reading
        time = lax.dynamic_slice_in_dim(times, stage, 1)
        lagged, (numbers, key) = look(time, x[None], memory.rows(stage, 1), None)
        return stretch.slope(time[0], x, lagged[0]), Reading(numbers[0], key[0])

    def along(xs: Array, polynomial: Array) -> tuple[Array, Reading]:
        lagged, found = look(times, xs, memory, Pieces(span, polynomial))
        return jax.vmap(stretch.slope)(times, xs, lagged), found

    def jacobians(rates: np.ndarray) -> Array:
        still = Pieces(span, jnp.stack([x, 0 * x]))
        lagged = look(times, jnp.broadcast_to(x, (len(times), *x.shape)), memory, still)[0][0]
        return _jacobians(*lax.stop_gradient((stretch, times[0], x, lagged, h)), rates)

    field = Field(at, constant, along, jacobians, lambda: guess.slope(times), scale)
    return equation.stepper.step(field, x, h)


def _jacobians(stretch: Stretch, t: Array, x: Array, lagged: Array, h: Array, rates: np.ndarray) -> Array:
    """∂f/∂x + Σ exp(-s tau) ∂f/∂lagged at each s = rate / h. A delay beyond the step has no part in it."""
    equation, n = stretch.equation, x.shape[1]
    delays = t - stretch.earlier(t, x)
    shifts = jnp.where(delays < h, jnp.exp(-rates[:, None] * delays / h), 0).astype(jnp.result_type(x, 1j))
    _, change = jax.linearize(lambda x, lagged: stretch.slope(t, x, lagged)[0], x, lagged)

    def column(own: Array, shift: Array, unit: Array) -> Array:
        read = shift[:, None] * (unit if equation.sources is None else unit[equation.sources, None])
        read = jnp.pad(read, [(0, 0), (0, lagged.shape[-1] - read.shape[-1])])
        return change(jnp.broadcast_to(own * unit, x.shape), jnp.broadcast_to(read[:, None], lagged.shape))

    columns = jax.vmap(jax.vmap(column, (None, None, 0), 1), (0, 0, None))
    own = np.repeat(np.array([1, 0], x.dtype), len(rates))
    parts = columns(own, jnp.concatenate([shifts.real, shifts.imag]), np.eye(n, dtype=x.dtype))
    return lax.complex(*jnp.split(parts, 2))


class Ending(NamedTuple):
    """The time at which a step ends, the state there before and after any reset, and the pieces read."""

    t: Float[Array, ""]
    before: Float[Array, "copies n"]
    after: Float[Array, "copies n"]
    numbers: Int[Array, "reads delays"]


def finish(
    stretch: Stretch,
    memory: Memory,
    piece: Pieces,
    x: Float[Array, "copies n"],
    cut: Cut | None,
    moving: tuple[Crossing, Array, Array] | None,
) -> Ending:
    """End a step in the state `x`, at the end of `piece` or at the `cut`.

    For a derivative, `moving` holds the crossing, the time of its mark, and an instant: a time too short to
    matter. The end then moves with the mark or the guard that it meets, and stays the same in value.
    """
    equation, (start, end) = stretch.equation, piece.span
    stop, numbers = end if cut is None else cut.t, jnp.zeros((0, len(memory.near)), jnp.int32)
    if cut is not None:
        memory = memory.rows(len(nodes(equation)), 1)
        earlier = stretch.earlier(stretch.inside(stop), x)[None]
        recall, (numbers, _) = stretch.recaller(memory.past, earlier, memory.near, memory.nudge)

    def state(t: Array) -> Array:
        return (
            with_derivative_of(piece(t), lax.stop_gradient(x))
            if cut is not None
            else x + (piece(t) - piece(end))
        )

    t = stop
    if moving is not None:
        crossing, mark, instant = moving

        def gap(t: Array) -> Array:
            to_mark = stretch.lookups(t, state(t))[crossing.lookup] - mark
            if cut is None:
                return to_mark
            return jnp.where(cut.guard < 0, to_mark, stretch.guards(t, state(t), recall, piece)[1][cut.guard])

        happened = crossing.happened if cut is None else crossing.happened | (cut.guard >= 0)
        left, rate = lax.stop_gradient(jax.jvp(gap, (lax.stop_gradient(stop),), (jnp.ones_like(stop),)))
        meets = happened & (jnp.abs(left) < instant * jnp.abs(rate)) & jnp.isfinite(rate)
        # What was jumped over moves with the jump, which is where this step began.
        t = with_derivative_of(jnp.where(happened & ~meets & (stop == start), start, stop), stop)
        # Each of Newton's corrections, which are zero in value, makes one more derivative right.
        for _ in range(2):
            t -= with_derivative_of(jnp.where(meets, gap(t), 0), jnp.zeros_like(t)) / jnp.where(
                meets, rate, 1
            )
        x = state(t)
    if cut is None or not any(equation.resets):
        return Ending(t, x, x, numbers)

    time = stretch.inside(t)
    point = equation.arguments(x, recall(stretch.earlier(time, x)[None], piece)[0], [])[:2]
    resets = [lambda: x[0]] + [lambda f=f: x[0] if f is None else f(time, *point) for f in equation.resets]
    return Ending(t, x, jnp.concatenate([lax.switch(cut.event + 1, resets)[None], x[1:]]), numbers)
