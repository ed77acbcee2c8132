"""The loop: attempt a step, then read off the outputs that it has reached, until the end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import put, take
from .breakpoints import HIGHEST_ORDER, Crossing
from .decisions import judge, plan
from .limits import Limits
from .location import choose
from .past import Pieces
from .problem import Problem
from .solution import SolveStatus
from .state import Counts, Entry, State, first_state
from .step import Cut, Memory, advance, finish
from .stretch import Stretch
from .switching import watch

# Outputs are evaluated in blocks of about this many numbers, which cost no more than one.
BLOCK = 8


class Outputs(NamedTuple):
    """The outputs, of which the first `done` are known, and for the log the piece that gave each."""

    xs: Float[Array, "outputs n"]
    sources: Int[Array, " outputs"] | None
    done: Int[Array, ""]


def integrate(problem: Problem, limits: Limits, log: bool = False) -> tuple[State, Outputs]:
    """The last state and the outputs, which are NaN from where a failed solve stopped.

    Under vmap all members go round until the last is done, and those that are done stand still. JAX would
    otherwise copy all their buffers at every step.
    """

    def unfinished(state: State) -> Bool[Array, ""]:
        return (state.t < problem.end) & (state.status == 0) & ~state.stopped

    def going(state: State) -> Bool[Array, ""]:
        return unfinished(state) & (state.counts.num_steps < limits.steps)

    def turn(carry: tuple[State, Outputs]) -> tuple[State, Outputs]:
        state = _attempt(problem, limits, carry[0].flush(), going(carry[0]))
        return state, _read_off(ts, state, carry[1])

    ts, state = problem.ts, first_state(problem, limits.tape if log else limits.ring, limits.events, log)
    # The padding is no failure, and must not trip jax_debug_nans.
    xs = jnp.where(ts[:, None] == jnp.inf, 0, jnp.full_like(state.x[:1], jnp.nan))
    outputs = _read_off(ts, state, Outputs(xs, jnp.zeros(len(ts), jnp.int32) if log else None, jnp.int32(0)))
    state, outputs = lax.while_loop(lambda carry: unvmap_any(going(carry[0])), turn, (state, outputs))
    status = jnp.where(unfinished(state), int(SolveStatus.MAX_STEPS), state.status)
    return state.flush()._replace(status=status), outputs


def _attempt(problem: Problem, limits: Limits, state: State, going: Bool[Array, ""]) -> State:
    equation, switching, memory = problem.equation, state.switching, Memory(state.past, state.near)
    modes, differentiated = switching and switching.held, equation.probe is not None
    stretch = Stretch.between(equation, state.marks, modes, problem.resolution(state.t))
    end = plan(*lax.stop_gradient((problem, stretch, state)))

    def scale(size: Array) -> Array:
        noise = state.noise * (end - state.t).astype(size.dtype)
        return problem.control.scale(size, jnp.maximum(state.peak, size), noise)

    step, reading = advance(stretch, memory, state.t, state.x, end, _guess(state), scale)
    piece = Pieces(jnp.stack([state.t, end]), step.polynomial)
    left = limits.steps - state.counts.num_steps
    patience = None if limits.patience is None else jnp.minimum(limits.patience, left)
    verdict = judge(*lax.stop_gradient((problem, stretch, state, step, piece, reading, patience)))
    x, slope, cut = step.x, lax.stop_gradient(step.slope), None
    if switching is not None:
        verdict, cut, x, slope, switching = watch(
            *lax.stop_gradient((problem, stretch, state, piece, x, verdict))
        )
    advances, repeats = going & verdict.advances, going & verdict.repeats
    cut = cut and choose(advances, cut, Cut(cut.t, jnp.int32(-1), jnp.int32(-1)))

    meets, forward, *_ = verdict.encounter
    crossing = state.marks.crossing(advances & meets, forward, singly=differentiated)
    moving = (crossing, take(state.marks.times, crossing.mark), problem.instant) if differentiated else None
    t, before, x, _ = finish(stretch, memory, piece, x, cut, moving)
    order, own = _roughness(problem, crossing, cut)
    marks = state.marks.cross(crossing, t, order, own | (t - state.marks.newest[0] > stretch.resolution))

    occurrences, stopped, row = state.occurrences, state.stopped, jnp.int32(0)
    if cut is not None and occurrences is not None:
        row, occurrences = occurrences.row(cut.event), occurrences.add(cut.event, t, before[0])
        stopped |= jnp.array([False, *(reset is None for reset in equation.resets)])[cut.event + 1]
    added = jnp.where(marks.last > state.marks.last, marks.last, 0)
    entry = Entry(
        state.marks.passed,
        advances,
        crossing,
        added,
        None if cut is None or modes is None else (modes, cut, row),
    )
    t, x, slope, peak, near = choose(
        advances,
        (t, x, slope, verdict.peak, reading.numbers[-1]),
        (state.t, state.x, state.slope, state.peak, state.near),
    )
    broken = crossing.happened if cut is None else crossing.happened | (cut.guard >= 0)
    counts = jax.tree.map(jnp.add, state.counts, Counts(going, advances, going & verdict.rejected, broken))
    return State(
        t=t,
        x=x,
        slope=slope,
        peak=peak,
        noise=verdict.noise,
        past=state.past.append(piece, advances | repeats),
        marks=marks,
        near=near,
        pace=verdict.pace,
        counts=counts,
        status=jnp.where(going, verdict.status, state.status),
        log=state.log and jax.tree.map(lambda log, y: put(log, state.past.total, y), state.log, entry),
        switching=switching,
        occurrences=occurrences,
        stopped=stopped,
    )


def _guess(state: State) -> Pieces:
    """An implicit step first tries the latest piece, carried on. After a failure it starts from rest."""
    span, polynomial = state.past.latest
    return Pieces(span, jnp.where(state.pace.rejections > 0, 0, polynomial))


def _roughness(problem: Problem, crossing: Crossing, cut: Cut | None) -> tuple[Array, Array]:
    """The lowest derivative that jumps where a step ends, and whether that is a jump of the step's own.

    A neutral equation reads the slope, so its marks count from that, and a delay does not smooth them.
    """
    equation = problem.equation
    smoothing = int(not equation.neutral)
    order = jnp.where(crossing.happened, crossing.order + smoothing, HIGHEST_ORDER + 1)
    if cut is None:
        return order, jnp.bool(False)
    switches = (cut.guard >= 0) & (cut.guard < sum(equation.switch_counts))
    resets = cut.event >= 0
    return jnp.where(resets, 0, jnp.where(switches, smoothing, order)), resets | (switches & equation.neutral)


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
