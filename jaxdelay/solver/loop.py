"""The loop: attempt steps until each output time is reached."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .buffers import put, take
from .decisions import judge, plan
from .past import Pieces
from .solution import SolveStatus
from .state import Counts, Entry, Problem, State, first_state
from .step import Stretch, resolution


def integrate(problem: Problem, max_steps: int, window: int, log: bool = False) -> tuple[State, Array, Array]:
    """The last state, the outputs, and the number of the piece that gave each output."""

    def output(state: State, t: Array) -> tuple[State, Any]:
        state = lax.while_loop(
            lambda state: (state.t < t) & (state.status == 0) & (state.counts.num_steps < max_steps),
            lambda state: _attempt(problem, state.flush()),
            state,
        )
        return state, (jnp.where(state.t >= t, state.past.latest(t)[0], jnp.nan), state.past.total - 1)

    state, (xs, sources) = lax.scan(output, first_state(problem, window, log), problem.ts)
    unfinished = (state.status == 0) & (state.t < problem.ts[-1])
    status = jnp.where(unfinished, int(SolveStatus.MAX_STEPS), state.status)
    return state.flush()._replace(status=status), xs, sources


def _attempt(problem: Problem, state: State) -> State:
    stretch = Stretch.between(problem.equation, state.marks, resolution(state.t, problem.ts))
    end = plan(*lax.stop_gradient((problem, stretch, state)))
    step, reading = stretch.step(state.past, state.t, state.x, end, state.near)
    piece = Pieces(jnp.stack([state.t, end]), step.polynomial)
    advances, repeats, encounter, peak, pace, status = judge(
        *lax.stop_gradient((problem, stretch, state, step, piece, reading))
    )

    t, x = end, step.x
    crossing = state.marks.crossing(advances & encounter.meets, encounter.forward)
    if len(x) > 1:  # The probe is there, so this is being differentiated, and the breakpoints move.
        t, x = stretch.follow(step, piece, crossing, take(state.marks.times, crossing.mark))
    marks = state.marks.cross(crossing, t, stretch.resolution)

    t, x, slope, peak, near = jax.tree.map(
        lambda new, old: jnp.where(advances, new, old),
        (t, x, lax.stop_gradient(step.slope), peak, reading.numbers[-1]),
        (state.t, state.x, state.slope, state.peak, state.near),
    )
    counts = jax.tree.map(
        jnp.add, state.counts, Counts(jnp.int32(1), advances, ~advances & ~repeats, crossing.happened)
    )
    entry = Entry(
        state.marks.passed, advances, crossing, jnp.where(marks.last > state.marks.last, marks.last, 0)
    )
    log = state.log and jax.tree.map(lambda log, y: put(log, state.past.total, y), state.log, entry)
    past = state.past.append(piece, advances | repeats)
    return State(t, x, slope, peak, past, marks, near, pace, counts, status, log)
