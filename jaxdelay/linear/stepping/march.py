"""The method of steps: choose each step so that its series has converged, and land on the breakpoints.

A jump comes round again through each delay, as an echo that is smoother each time. Steps always end at a
jump and at its first echo. They end at a later echo only after a step across it has failed, so the sums of
the delays are never listed.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .past import Past
from .problem import Problem, Size
from .step import REACH, Outcome, Step, advance

# On the last two terms of a step's series, against the largest value that their channel has had.
TOLERANCE = 1e-12
_SMOOTH = 100
# Beyond this the error estimate could overflow before the solution does.
_LARGEST = 1e280


class Attempt(NamedTuple):
    """Where the next step ends, and how many passes through a delay lie between that time and a jump."""

    end: Float[Array, ""]
    passes: Int[Array, ""]


class March(NamedTuple):
    past: Past
    passes: Int[Array, " capacity+1"]
    steps: Int[Array, ""]
    pointers: Int[Array, " lags"]
    next_jump: Int[Array, ""]
    # The step that the error would allow.
    h: Float[Array, ""]
    attempt: Attempt
    peak: Float[Array, " d"]
    finite: Bool[Array, ""]


def _echoes(problem: Problem, state: March) -> tuple[Float[Array, "lags reach"], Int[Array, "lags reach"]]:
    """The times at which each lag brings round the next mesh points, and their passes."""
    window = state.pointers[:, None] + np.arange(1, REACH + 1)
    times = jnp.where(window <= state.steps, state.past.mesh[window] + problem.loop.lags[:, None], jnp.inf)
    return times, state.passes[window] + 1


def _is_read(problem: Problem, t: Array) -> Bool[Array, ""]:
    """Whether y matters at t. Most of the history of a delay longer than the run does not."""
    since = t + problem.reach + problem.resolution(t)
    in_kernel = np.arange(1, len(since) + 1) >= len(problem.loop.A)
    return (t >= 0) | ((since >= 0) & (in_kernel | (since < problem.span))).any()


def _plan(problem: Problem, state: March, limit: Array) -> Attempt:
    t = state.past.mesh[state.steps]
    tiny = problem.resolution(t)
    echoes, passes = _echoes(problem, state)
    stops = [
        jnp.where((passes == 1) | (np.arange(REACH) == REACH - 1), echoes, jnp.inf).ravel(),
        jnp.where(t < 0, jnp.concatenate([-problem.reach, problem.span - problem.reach]), jnp.inf),
        limit[None],
    ]
    stop = jnp.min(jnp.concatenate(stops), where=jnp.concatenate(stops) > t + tiny, initial=np.inf)
    free = jnp.where(_is_read(problem, t), t + jnp.clip(state.h, 2 * tiny, problem.longest_step), jnp.inf)
    # A given time is met exactly, and takes in the echoes that rounding leaves beside it.
    jump = jnp.minimum(problem.jumps[state.next_jump], jnp.where(t < 0, 0.0, problem.span))
    end = jnp.minimum(free, stop)
    echo = jnp.where(jnp.abs(echoes - end) <= tiny, passes, _SMOOTH).min()
    return Attempt(jnp.where(end + tiny >= jump, jump, end), jnp.where(end + tiny >= jump, 0, echo))


def _error(problem: Problem, outcome: Outcome, peak: Array, t: Array, h: Array) -> Float[Array, ""]:
    """The step's error in units of the tolerance."""
    loop, series, running = problem.loop, outcome.series[:, : len(peak)], t >= 0
    integrated = running & loop.differential
    E, damping = integrated / h, jnp.where(integrated, jnp.abs(jnp.diag(loop.A[0])), 1.0)
    sums = jnp.abs(loop.A).sum(0) @ peak + jnp.abs(loop.offset) + ~loop.differential * peak
    if loop.near:
        sums = sums.at[-loop.K.shape[2] :].add(loop.widths @ (jnp.abs(loop.K).sum(1) @ peak))
    # A channel cannot be known better than the rounding of the terms that make it up, or of time itself.
    allowed = TOLERANCE * (peak + 1e-2 * running * sums / (E + damping) + 1e-15 * peak.max())
    allowed += 16 * problem.resolution(t) / h * jnp.abs(series[1:]).sum(0)
    # A jump beyond the outer nodes acts for a hundredth of the step.
    missed = jnp.abs(outcome.mismatch).max(0) / (100 * E + 10 * damping)
    return (jnp.maximum(jnp.abs(series[-2:]).max(0), missed) / (allowed + 1e-300)).max()


def _try(problem: Problem, state: March) -> March:
    # XLA updates a buffer in place only if its reads follow the write, so each attempt is planned ahead.
    i, end = state.steps, state.attempt.end
    past = replace(state.past, mesh=state.past.mesh.at[i + 1].set(end))
    state = state._replace(past=past, passes=state.passes.at[i + 1].set(state.attempt.passes))
    t = past.mesh[i]
    h, tiny, matters = end - t, problem.resolution(t), _is_read(problem, t)
    past, outcome = advance(problem.loop, problem.drive, past, Step(i, state.pointers, tiny))
    series = jnp.where(matters, outcome.series, 0.0)
    peak = jnp.maximum(state.peak, jnp.abs(series).sum(0)[: len(state.peak)])
    error = jnp.where(matters, jnp.nan_to_num(_error(problem, outcome, peak, t, h), nan=np.inf), 0.0)
    # The shortest step carries the march over a jump that nobody declared.
    accept = (error <= 1) | (h <= 4 * tiny)

    # After a failure, try ending at the roughest echo inside the step before trying a shorter step.
    echoes, passes = _echoes(problem, state)
    passes = jnp.where((echoes > t + tiny) & (echoes < end - tiny), passes, _SMOOTH)
    cut = ~accept & (passes.min() < len(series))
    limit = jnp.where(cut & (passes == passes.min()), echoes, jnp.inf).min()
    factor = jnp.where(error < 1e-3, 8.0, jnp.maximum(0.85 * error ** (-1 / (len(series) - 2)), 0.2))
    # Only a failure shortens the steps, since an error that is mere rounding does not fall with them.
    allowed = jnp.where(accept, jnp.maximum(state.h, h * factor), h * factor)

    state = state._replace(past=past.store(i, series, outcome.row, accept), steps=i + accept)
    now = jnp.where(accept, end, t)
    state = state._replace(
        pointers=state.pointers + accept * (_echoes(problem, state)[0] <= end + tiny).sum(1),
        next_jump=_first_after(problem.jumps, state.next_jump, now),
        h=jnp.where(cut, state.h, allowed),
        peak=jnp.where(accept, peak, state.peak),
        finite=(jnp.abs(series) < _LARGEST).all() | ~accept,
    )
    return state._replace(attempt=_plan(problem, state, limit))


def _first_after(jumps: Array, index: Array, t: Array) -> Array:
    return jax.lax.while_loop(lambda k: jumps[k] <= t, lambda k: k + 1, index)


def march(problem: Problem, size: Size) -> tuple[Past, Int[Array, ""], Bool[Array, ""]]:
    """(past, steps taken, all finite) from the start of the history to `span`, or as far as there is room."""
    first, zero = -problem.reach.max(), jnp.zeros((), int)
    problem = replace(problem, jumps=jnp.append(problem.jumps, jnp.inf))
    start = March(
        past=problem.empty_past(jnp.full(size.capacity + 1, jnp.inf).at[0].set(first), size.terms),
        passes=jnp.full(size.capacity + 1, _SMOOTH, int),
        steps=zero,
        pointers=jnp.zeros(len(problem.loop.lags), int),
        next_jump=(problem.jumps <= first).sum(),
        h=problem.span,
        attempt=Attempt(first, zero),
        peak=jnp.zeros(problem.loop.d),
        finite=jnp.array(True),
    )

    def going(state: March) -> Array:
        return (state.past.mesh[state.steps] < problem.span) & (state.steps < size.capacity) & state.finite

    start = start._replace(attempt=_plan(problem, start, jnp.array(np.inf)))
    last = jax.lax.while_loop(going, lambda state: _try(problem, state), start)
    mesh = jnp.where(jnp.arange(size.capacity + 1) <= last.steps, last.past.mesh, jnp.inf)
    return replace(last.past, mesh=mesh), last.steps, last.finite
