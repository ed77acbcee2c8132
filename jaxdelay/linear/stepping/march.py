"""The method of steps: choose each step so that its series has converged, and land on the breakpoints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .loop import Drive, Loop
from .past import Past
from .step import REACH, Step, advance

# Of a series' last two terms, against the largest value that their channel has had.
TOLERANCE = 1e-11
_SMOOTH = 100


class Schedule(NamedTuple):
    """When to stop, and where steps must end. All times are measured from the start."""

    span: Float[Array, ""]
    # Sorted times at which a signal or its slope may jump.
    jumps: Float[Array, " jumps"]
    # For functions that may hide anything: the longest step, and the size of the times that they are given.
    longest: Float[Array, ""]
    clock: Float[Array, ""]


class March(NamedTuple):
    past: Past
    # How many delays each mesh point lies after a jump. Each pass through a delay smooths the jump.
    passes: Int[Array, " capacity+1"]
    count: Int[Array, ""]
    pointers: Int[Array, " lags"]
    next_jump: Int[Array, ""]
    h: Float[Array, ""]
    # Where the next attempt must end at the latest, after one that failed.
    limit: Float[Array, ""]
    scale: Float[Array, " d"]
    finite: Bool[Array, ""]


def resolution(loop: Loop, schedule: Schedule, t: Array) -> Array:
    """The distance below which two times near t differ by rounding alone."""
    lag = jnp.clip(loop.lags.max(), 1e-6 * schedule.span, schedule.span)
    return 4 * np.finfo(float).eps * (schedule.clock + jnp.abs(t) + lag)


def _error(loop: Loop, state: March, series: Array, mismatch: Array, h: Array, tiny: Array) -> Array:
    """The step's error in units of the tolerance."""
    t = state.past.mesh[state.count]
    scale = jnp.maximum(state.scale, jnp.abs(series).sum(0))
    E, gains = (t >= 0) * loop.E / h, jnp.abs(loop.A).sum(0)
    damping = jnp.where(t >= 0, jnp.abs(jnp.diag(loop.A[0])), 1.0)
    if loop.near:
        widths = loop.lags[loop.far] - loop.lags[np.array(loop.near)]
        gains = gains.at[-loop.K.shape[2] :].add(jnp.tensordot(widths, jnp.abs(loop.K).sum(1), 1))
    # A channel cannot be known better than the rounding of the terms that make it up, or of time itself.
    terms = (t >= 0) * (gains @ scale + jnp.abs(loop.offset)) / (E + damping)
    allowed = TOLERANCE * (scale + 1e-3 * terms + 1e-15 * scale.max()) + tiny / h * jnp.abs(series[1:]).sum(0)
    # A jump beyond the outer nodes acts for a hundredth of the step at most.
    missed = 0.1 * jnp.abs(mismatch).max(0) / (10 * E + damping)
    return (jnp.maximum(jnp.abs(series[-2:]).max(0), missed) / (allowed + 1e-300)).max()


def _is_read(loop: Loop, schedule: Schedule, t: Array, tiny: Array) -> Array:
    """Whether anything reads y at t. Most of the history of a delay longer than the run goes unread."""
    since = t + loop.lags + tiny
    return ((since >= 0) & ((since < schedule.span) | (np.arange(len(since)) >= len(loop.A)))).any()


def _attempt(loop: Loop, drive: Drive, schedule: Schedule, state: March) -> March:
    i, mesh = state.count, state.past.mesh
    t = mesh[i]
    tiny = resolution(loop, schedule, t)
    matters = (t >= 0) | _is_read(loop, schedule, t, tiny)

    # The mesh points that the delays bring round next. A lag that has not reached the mesh waits for point 0.
    window = state.pointers[:, None] + np.arange(1, REACH + 1)
    echoes = jnp.where(window <= i, mesh[window] + loop.lags[:, None], jnp.inf)
    passes = state.passes[window] + 1
    fixed = jnp.minimum(schedule.jumps[state.next_jump], jnp.where(t < 0, 0.0, schedule.span))
    unread = jnp.concatenate([-loop.lags, schedule.span - loop.lags])
    forced = jnp.where((passes == 1) | (np.arange(REACH) == REACH - 1), echoes, jnp.inf).reshape(-1)
    forced = jnp.concatenate([forced, jnp.where(t < 0, unread, jnp.inf), state.limit[None]])
    end = jnp.where(matters, t + jnp.clip(state.h, 2 * tiny, schedule.longest), jnp.inf)
    end = jnp.minimum(end, jnp.where(forced > t + tiny, forced, jnp.inf).min())
    end = jnp.where(end + tiny >= fixed, fixed, end)
    h = end - t

    past = Past(mesh.at[i + 1].set(end), state.past.series, state.past.tree)
    past, series, mismatch = advance(loop, drive, past, Step(i, state.pointers, tiny))
    error = matters * _error(loop, state._replace(past=past), series, mismatch, h, tiny)
    shortest = h <= 4 * tiny
    accept = (error <= 1) | shortest
    factor = jnp.where(error < 1e-3, 8.0, jnp.maximum(0.85 * error ** (-1 / (len(series) - 2)), 0.2))
    factor = jnp.where(jnp.isnan(factor), 0.2, factor)

    # After a failure, try ending at the roughest echo inside the step before trying a shorter step.
    rough = jnp.where((echoes > t + tiny) & (echoes < end - tiny), passes, _SMOOTH)
    cut = ~accept & (rough.min() < len(series))
    limit = jnp.where(cut & (rough == rough.min()), echoes, jnp.inf).min()
    here = jnp.where(jnp.abs(echoes - end) <= tiny, passes, _SMOOTH).min()
    here = jnp.where((end == fixed) | (error > 1), 0, here)
    # Rounding may leave several jumps within one resolution of each other.
    skip = jnp.where(end < 0, jnp.minimum(end + tiny, 0.0), end + tiny)
    upcoming = schedule.jumps[state.next_jump + np.arange(REACH)]
    reached = (window <= i + 1) & (past.mesh[window] + loop.lags[:, None] <= end + tiny)
    return March(
        past=past.store(i, series, accept),
        passes=state.passes.at[i + 1].set(here),
        count=i + accept,
        pointers=state.pointers + accept * reached.sum(1),
        next_jump=state.next_jump + (upcoming <= jnp.where(accept, skip, t)).sum(),
        h=jnp.where(
            cut,
            state.h,
            jnp.where(
                accept & (factor > 1),
                jnp.maximum(jnp.minimum(state.h, 1e3 * schedule.span), h * factor),
                h * factor,
            ),
        ),
        limit=limit,
        scale=jnp.where(accept & matters, jnp.maximum(state.scale, jnp.abs(series).sum(0)), state.scale),
        finite=jnp.isfinite(series).all() | ~accept,
    )


def march(loop: Loop, drive: Drive, schedule: Schedule, capacity: int, terms: int) -> March:
    """Steps from the start of the history to `schedule.span`, or until `capacity` of them are stored."""
    first, d = -loop.lags.max(), len(loop.offset)
    mesh = jnp.full(capacity + 1, jnp.inf).at[0].set(first)
    jumps = jnp.append(schedule.jumps, jnp.inf)
    schedule = schedule._replace(jumps=jumps)
    start = March(
        past=Past.empty(mesh, terms, loop.K.shape[1], d),
        passes=jnp.full(capacity + 1, _SMOOTH),
        count=jnp.array(0),
        pointers=jnp.zeros(len(loop.lags), int),
        next_jump=jnp.searchsorted(jumps, first, side="right").astype(int),
        h=schedule.span,
        limit=jnp.array(jnp.inf),
        scale=jnp.zeros(d),
        finite=jnp.array(True),
    )

    def going(state: March) -> Array:
        return (state.past.mesh[state.count] < schedule.span) & (state.count < capacity) & state.finite

    return jax.lax.while_loop(going, lambda state: _attempt(loop, drive, schedule, state), start)
