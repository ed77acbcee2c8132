"""Cutting a step where a switch or an event changes, and choosing the modes of the next.

Nothing here is differentiated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..results import Result
from .decisions import Verdict
from .location import Sample, choose, first_change
from .past import Pieces
from .problem import Problem
from .solution import SolveStatus
from .state import State, Switching
from .step import Cut
from .stretch import Stretch


class Watched(NamedTuple):
    """A step after its guards have been watched: how it stands, and the state and the slope at its end."""

    verdict: Verdict
    cut: Cut
    x: Float[Array, "copies n"]
    slope: Float[Array, "copies n"]
    switching: Switching


def watch(
    problem: Problem, stretch: Stretch, state: State, piece: Pieces, x: Array, verdict: Verdict
) -> Watched:
    """`x` is the state at the end of `piece`."""
    equation, (t, end), before = stretch.equation, piece.span, state.switching
    assert before is not None
    count, blind = len(before.modes), before.chatters[: len(before.modes)]
    stretch = stretch._replace(modes=equation.modes(jnp.where(blind, jnp.nan, before.modes)))

    def read(time: Array) -> tuple[Array, ...]:
        here = jnp.where(time == t, state.x, jnp.where(time == end, x, piece(time)))
        point, motion = (time, here), (jnp.ones_like(t), piece.slope(time))
        delayed, speed = jax.jvp(lambda time, x: stretch.earlier(stretch.inside(time), x), point, motion)
        recall, (numbers, earlier) = stretch.recaller(state.past, delayed[None], state.near, None)
        (modes, values), (_, rates) = jax.jvp(
            lambda time, x: stretch.guards(time, x, recall, piece), point, motion
        )
        # A long step must not pass over a spike in the past, so it is read at every second piece at least.
        horizon = (state.past.start_of(numbers + 2) - earlier) / speed
        return (
            here,
            modes,
            values,
            rates,
            jnp.where(stretch.reads_history(earlier) | ~(speed > 0), jnp.inf, horizon).min(),
        )

    start = read(t)
    sides, offsets = _sides(before, start[2][count:], start[3][count:], stretch.resolution)

    def sample(time: Array, reading: tuple[Array, ...]) -> Sample:
        _, modes, values, rates, horizon = reading
        signs = jnp.concatenate([jnp.where(blind, jnp.nan, 1), jnp.where(sides == 0, jnp.nan, sides)])
        slack = signs * (values - jnp.pad(offsets, (count, 0)))
        changed = jnp.concatenate([(modes != before.modes) & ~jnp.isnan(modes) & ~blind, slack[count:] <= 0])
        return Sample(time, changed, slack, signs * rates, reading[:3], horizon)

    first = sample(t, start)
    limit = jnp.where(verdict.advances, end, t)
    last, stride = first_change(
        lambda time: sample(time, read(time)), first, limit, before.stride, stretch.resolution
    )
    (x, modes, values), found = last.extra, last.changed.any() & verdict.advances

    # Events go one at a time. So do switches for a derivative, since a change in a parameter may part them.
    guard = jnp.where(found, last.changed.argmax(), -1).astype(jnp.int32)
    alone = np.arange(len(last.changed)) == guard
    flips = alone if len(x) > 1 else jnp.where(np.arange(len(alone)) < count, found & last.changed, alone)
    fires = flips[count:] & (sides * np.array(equation.directions) <= 0)
    event = jnp.where(fires.any(), guard - count, -1)

    met = flips & (jnp.abs(last.slack) < problem.instant * jnp.abs(last.rate))
    progress = last.t - t > 1e-3 * problem.instant + 1e3 * stretch.resolution
    # Nor does a switch that heads straight back, or a condition that gets no further than its overshoot.
    clear = (offsets == 0) | (jnp.abs(first.rate[count:]) * (last.t - t) > 16 * jnp.abs(offsets))
    away = (first.rate > 0) | (first.slack > problem.instant * jnp.abs(first.rate))
    leaves = jnp.concatenate([away[:count], clear]) | before.chatters
    conditions, settled = values[count:], last.t > t
    after = Switching(
        modes=jnp.where(flips[:count], modes, before.modes),
        sides=jnp.where(flips[count:], 0, jnp.where(settled, sides, before.sides)),
        offsets=jnp.where(
            flips[count:],
            jnp.where(met[count:], conditions, 0),
            jnp.where(settled & (sides != 0), jnp.where(sides * conditions > 0, 0, offsets), before.offsets),
        ),
        returns=jnp.where(progress & leaves, 0, before.returns + met),
        stride=stride,
        loose=before.loose & ~found,
    )
    switching = choose(verdict.advances, after, before._replace(loose=before.loose | ~verdict.finite))
    verdict = _amended(problem, state, piece, verdict, first.changed.any(), found)
    return Watched(verdict, Cut(last.t, guard, event), x, piece.slope(last.t), switching)


def _sides(before: Switching, conditions: Array, rates: Array, resolution: Array) -> tuple[Array, Array]:
    """The sign that each event's condition must leave, and the value at which it does.

    A condition that still lies at its zero, as a ball's height does after a bounce, belongs to the side that
    it is heading for. Its zero moves back by the rounding, so that it does not happen twice.
    """
    at_zero = (jnp.abs(conditions) <= 2 * jnp.abs(before.offsets)) & (jnp.abs(rates) > 0)
    sides = jnp.sign(jnp.where(at_zero, rates, conditions))
    behind = jnp.minimum(sides * conditions, 0) - 4 * resolution * jnp.abs(rates)
    offsets = jnp.where(at_zero, sides * behind, 0)
    return choose(before.sides == 0, (sides, offsets), (before.sides, before.offsets))


def _amended(
    problem: Problem,
    state: State,
    piece: Pieces,
    verdict: Verdict,
    stale: Bool[Array, ""],
    found: Bool[Array, ""],
) -> Verdict:
    """The verdict on a step whose modes were `stale` at its start, or in which a change was `found`."""
    switching, pace = state.switching, state.pace
    assert switching is not None
    # A step of no length will mend the modes. Or a held branch has left its domain, and is tried loose.
    mends = stale & ~verdict.advances & (piece.span[1] > state.t)
    again = mends | (~verdict.finite & ~switching.loose)
    # Chatter is harmless if the slope is the same on both sides. The next step then leaves that switch free.
    count = len(switching.modes)
    jumps = (jnp.abs(piece.polynomial[1] - state.slope) * pace.h > verdict.scale)[0].any()
    slides = switching.chatters[:count].any() & jumps & (problem.control.dt is None)
    status = Result.first(
        (slides, SolveStatus.SLIDING_MODE), (switching.chatters[count:].any(), SolveStatus.ENDLESS_EVENTS)
    ).code
    return verdict._replace(
        advances=verdict.advances & (status == 0),
        repeats=verdict.repeats & ~again,
        rejected=verdict.rejected & ~again,
        encounter=verdict.encounter._replace(meets=verdict.encounter.meets & ~found),
        pace=choose(again, pace._replace(bound=jnp.where(mends, 0, pace.bound)), verdict.pace),
        status=jnp.where(status != 0, status, jnp.where(again, 0, verdict.status)),
    )
