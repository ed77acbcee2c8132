"""The loop: attempt a step, then read off the outputs that it has reached, until the end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import put, take
from .decisions import judge, plan
from .past import Pieces
from .problem import Problem
from .solution import SolveStatus
from .state import Counts, Entry, State, first_state
from .step import Stretch

# Outputs are evaluated in blocks of about this many numbers, which cost no more than one.
BLOCK = 8


class Outputs(NamedTuple):
    """The outputs, of which the first `done` are known, and for the log the piece that gave each."""

    xs: Float[Array, "outputs n"]
    sources: Int[Array, " outputs"] | None
    done: Int[Array, ""]


def integrate(problem: Problem, max_steps: int, window: int, log: bool = False) -> tuple[State, Outputs]:
    """The last state and the outputs, which are NaN from where a failed solve stopped.

    Under vmap all members go round until the last is done, and those that are done stand still. JAX would
    otherwise copy all their buffers at every step.
    """

    def going(state: State) -> Bool[Array, ""]:
        return (state.t < problem.end) & (state.status == 0) & (state.counts.num_steps < max_steps)

    def advance(carry: tuple[State, Outputs]) -> tuple[State, Outputs]:
        state = _attempt(problem, carry[0].flush(), going(carry[0]))
        return state, _read_off(ts, state, carry[1])

    ts, state = problem.ts, first_state(problem, window, log)
    # The padding is no failure, and must not trip jax_debug_nans.
    xs = jnp.where(ts[:, None] == jnp.inf, 0, jnp.full_like(state.x[:1], jnp.nan))
    outputs = _read_off(ts, state, Outputs(xs, jnp.zeros(len(ts), jnp.int32) if log else None, jnp.int32(0)))
    state, outputs = lax.while_loop(lambda carry: unvmap_any(going(carry[0])), advance, (state, outputs))
    unfinished = (state.status == 0) & (state.t < problem.end)
    return state.flush()._replace(
        status=jnp.where(unfinished, int(SolveStatus.MAX_STEPS), state.status)
    ), outputs


def _attempt(problem: Problem, state: State, going: Bool[Array, ""]) -> State:
    stretch = Stretch.between(problem.equation, state.marks, problem.resolution(state.t))
    end = plan(*lax.stop_gradient((problem, stretch, state)))
    step, reading = stretch.step(state.past, state.t, state.x, end, state.near)
    piece = Pieces(jnp.stack([state.t, end]), step.polynomial)
    advances, repeats, encounter, peak, pace, status = judge(
        *lax.stop_gradient((problem, stretch, state, step, piece, reading))
    )
    advances, repeats, status = going & advances, going & repeats, jnp.where(going, status, state.status)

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
    rejected = going & ~advances & ~repeats
    counts = jax.tree.map(jnp.add, state.counts, Counts(going, advances, rejected, crossing.happened))
    entry = Entry(
        state.marks.passed, advances, crossing, jnp.where(marks.last > state.marks.last, marks.last, 0)
    )
    log = state.log and jax.tree.map(lambda log, y: put(log, state.past.total, y), state.log, entry)
    past = state.past.append(piece, advances | repeats)
    return State(t, x, slope, peak, past, marks, near, pace, counts, status, log)


def _read_off(ts: Float[Array, " outputs"], state: State, outputs: Outputs) -> Outputs:
    """Add the outputs up to `state.t`, which all lie on the latest piece."""
    block = min(max(BLOCK // state.x.shape[1], 1), len(ts))

    def due(outputs: Outputs) -> Bool[Array, ""]:
        return (outputs.done < len(ts)) & (take(ts, jnp.minimum(outputs.done, len(ts) - 1)) <= state.t)

    def add_block(outputs: Outputs) -> Outputs:
        xs, sources, done = outputs
        first = jnp.minimum(done, len(ts) - block)
        rows = first + jnp.arange(block, dtype=first.dtype)
        times = take(ts, rows)
        new = (rows >= done) & (times <= state.t)
        xs = put(xs, first, jnp.where(new[:, None], state.past.latest(times)[:, 0], take(xs, rows)))
        if sources is not None:
            sources = put(sources, first, jnp.where(new, state.past.total - 1, take(sources, rows)))
        return Outputs(xs, sources, done + new.sum(dtype=done.dtype))

    return lax.while_loop(lambda outputs: unvmap_any(due(outputs)), add_block, outputs)
