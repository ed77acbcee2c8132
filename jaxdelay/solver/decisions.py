"""Where a step should end, and whether it stands. Nothing here is differentiated."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..results import Result
from .past import Pieces, clip
from .problem import Problem, rounding
from .solution import SolveStatus
from .state import Pace, State
from .stepper import Step
from .stretch import Reading, Stretch

# A step that is longer than a delay reads its own result, and is repeated until that settles.
MAX_ITERATIONS = 50
# A jump that nobody declared is crossed by a step of the shortest length. More in a row are a collapse.
MAX_TOO_SHORT = 4
# No step covers more of the whole run than this, lest a solution at rest step over a smooth pulse.
LONGEST_STEP = 1 / 32
# After this many rejections in a row, a state whose error is still this share of its change has no digits of
# its own: it starts from rest, or holds only the rounding of the others. It is allowed far more from then on.
FUTILE_REJECTIONS, NO_DIGITS, NOISE_MARGIN = 3, 1e-5, 1e6
# Stability limits an explicit step where h times the Jacobian exceeds this. Each such step counts four, and
# each other one takes one off, until the evidence is enough.
STIFF_STEP, STIFF_EVIDENCE = 1.5, 60
_ONE = np.float32(1).view(np.uint32)


class Encounter(NamedTuple):
    """How the lookups of a step stand to their marks."""

    meets: Bool[Array, " lookups"]
    forward: Bool[Array, " lookups"]
    # The step to try instead if a lookup has overshot its mark, or infinity.
    shorter: Float[Array, ""]
    lowest_delay: Float[Array, ""]


class Verdict(NamedTuple):
    advances: Bool[Array, ""]
    repeats: Bool[Array, ""]
    rejected: Bool[Array, ""]
    finite: Bool[Array, ""]
    encounter: Encounter
    peak: Float[Array, "copies n"]
    scale: Float[Array, "copies n"]
    noise: Float[Array, " n"]
    pace: Pace
    status: Int[Array, ""]


def plan(problem: Problem, stretch: Stretch, state: State) -> Float[Array, ""]:
    """The time at which the next step ends: where the error allows, or where a lookup will meet a mark."""
    t, t0, t1, dt = state.t, problem.equation.t0, problem.end, problem.control.dt
    lookups, rates = stretch.lookups_and_rates(t, state.x, state.slope)
    reach = (jnp.where(rates > 0, stretch.ahead, stretch.behind) - lookups) / rates
    reach = jnp.where(jnp.isfinite(reach) & jnp.isfinite(rates), reach, jnp.inf).min()
    if callable(problem.equation.tau):
        reach = jnp.where(_thrown(problem, stretch, lookups, rates).any(), 0, reach)
    if dt is None:
        free = t + clip(state.pace.h, stretch.resolution, LONGEST_STEP * problem.span + stretch.resolution)
    else:
        free = t0 + (jnp.floor((t - t0 + stretch.resolution + rounding(t0)) / dt) + 1) * dt
    end = clip(free, t, t + clip(reach, 0, state.pace.bound))
    return jnp.where(end > t1 - rounding(t1), t1, end)


def _thrown(problem: Problem, stretch: Stretch, lookups: Array, rates: Array) -> Bool[Array, " lookups"]:
    """Which lookups a jump of a delay has thrown over a mark. Steps of no length catch up with them."""
    rtol = problem.control.relative(problem.equation.x0.dtype)
    far = problem.instant + LONGEST_STEP * problem.span * rtol * jnp.abs(rates)
    return (lookups > stretch.ahead + far) | (lookups < stretch.behind - far)


def judge(
    problem: Problem,
    stretch: Stretch,
    state: State,
    step: Step,
    piece: Pieces,
    read: Reading,
    patience: Array | None,
) -> Verdict:
    """Whether a step advances, is repeated on its own result, or is rejected.

    With `patience`, the equation is reported as stiff if stability would force more steps than that.
    """
    control, pace, end = problem.control, state.pace, piece.span[1]
    taken, fixed, rtol = end - state.t, control.dt is not None, control.relative(step.x.dtype)
    size = jnp.maximum(jnp.abs(state.x), jnp.abs(step.x))
    peak = jnp.maximum(state.peak, size)
    scale = control.scale(size, peak, state.noise * taken.astype(size.dtype))
    error = (jnp.abs(step.error + (step.x - step.x)) / scale).max()  # The difference is NaN on overflow.
    finite = error < jnp.inf

    earliest, latest = _extremes(problem, read)
    # Whatever the stages read from within this step came from the latest piece.
    change = (jnp.abs(step.x - state.past.latest(end)) / scale).max()
    settled = (change <= 1) | (latest <= state.t + 2 * stretch.resolution).all()
    repeats = finite & ~settled & (pace.iterations < MAX_ITERATIONS) & (fixed | (change < pace.change / 2))
    if step.solved is not None:  # An implicit step has read its own polynomial.
        settled, repeats = step.solved, jnp.bool(False)
    accurate = finite & settled & (fixed | (error <= 1) | (taken <= 2 * stretch.resolution))
    encounter = _encounter(
        problem, stretch, step, piece, rtol * taken if callable(problem.equation.tau) else 0.0
    )
    advances = accurate & (encounter.shorter >= taken)

    allowed = jnp.where(
        settled | ~finite, _allowed_step(problem.equation.stepper.power, pace.h, taken, error), taken / 2
    )
    allowed = jnp.where(repeats | (accurate & ~advances), pace.h, allowed)
    # An estimate that passes through zero promises too much, so the last two must agree to a longer step.
    h = taken if fixed else clip(allowed, 0, pace.allowed)
    rejected, rejections = ~advances & ~repeats, jnp.where(accurate, 0, pace.rejections + ~repeats)
    noise = lax.cond(
        (rejections >= FUTILE_REJECTIONS) & finite,
        lambda: _noise(state, step, scale, taken),
        lambda: state.noise,
    )
    stiffness = pace.stiffness
    if patience is not None:
        longest = (end - earliest).max()
        slow = (problem.end - end > patience * h) | (longest > len(state.past.ring.span) * h / 2)
        stiffness = lax.cond(
            slow & ~repeats, lambda: _stiffness(stiffness, step, scale, settled), lambda: stiffness
        )
    pace = Pace(
        h=h,
        allowed=jnp.where(repeats, pace.allowed, allowed),
        bound=jnp.where(advances, jnp.inf, jnp.where(accurate, encounter.shorter, pace.bound)),
        iterations=jnp.where(repeats, pace.iterations + 1, 0),
        change=jnp.where(repeats, change, jnp.inf),
        too_short=jnp.where(h < stretch.resolution, pace.too_short + 1, 0),
        rejections=rejections,
        stiffness=stiffness,
    )
    stuck = ~accurate & ~repeats if fixed else pace.too_short > MAX_TOO_SHORT
    # The error in the state reaches a delay that depends on it.
    margin = jnp.minimum(1e3 * rtol, 1e-2) * jnp.maximum(taken, h) + stretch.resolution
    forgotten = state.past.forgot(earliest) & ~stretch.reads_history(earliest)
    status = Result.first(
        (stiffness >= STIFF_EVIDENCE, SolveStatus.STIFF),
        (stuck & ~finite, SolveStatus.NON_FINITE),
        (stuck, SolveStatus.STEP_COLLAPSED),
        (advances & (encounter.lowest_delay < -margin), SolveStatus.NEGATIVE_DELAY),
        (advances & forgotten.any(), SolveStatus.WINDOW_OVERFLOW),
    ).code
    return Verdict(
        advances & (status == 0), repeats, rejected, finite, encounter, peak, scale, noise, pace, status
    )


def _noise(state: State, step: Step, scale: Array, taken: Array) -> Float[Array, " n"]:
    """The allowances after shorter steps have been of no use. States that are still zero may be next."""
    error, change = jnp.abs(step.error[0]), jnp.abs(step.x - state.x)[0]
    futile = (error > scale[0]) & (error > NO_DIGITS * change) & (error > NO_DIGITS**2 * state.peak[0])
    noise = jnp.where(futile, NOISE_MARGIN * error / taken.astype(error.dtype), state.noise)
    return jnp.where(futile.any() & (state.peak[0] == 0) & (change == 0), jnp.inf, noise)


def _stiffness(evidence: Array, step: Step, scale: Array, settled: Array) -> Int[Array, ""]:
    """A step that does not settle shows stiffness behind a short delay."""
    assert step.response is not None
    cause, effect = ((jnp.abs(y[0]) / scale[0]).max() for y in step.response)
    return jnp.where((effect > STIFF_STEP * cause) | ~settled, evidence + 4, jnp.maximum(evidence - 1, 0))


def _allowed_step(power: int, planned: Array, taken: Array, error: Array) -> Array:
    """The step that is allowed after one whose error was `error` times the tolerance."""
    # The bits of a float are nearly its logarithm, which gives error^(-1/power) to 4% in a tenth of the time.
    bits = lax.bitcast_convert_type(error.astype(jnp.float32), jnp.uint32) & 0x7FFFFFFF
    root = lax.bitcast_convert_type(_ONE + _ONE // power - bits // power, jnp.float32)
    factor = clip(0.77 * root, 0.2, 8.0)
    # A step that was cut short at a breakpoint is no reason for shorter ones.
    return jnp.where(factor >= 1, clip(taken * factor, planned, jnp.inf), taken * factor)


def _extremes(problem: Problem, read: Reading) -> tuple[Array, Array]:
    """The earliest and the latest time that each delay read."""
    if callable(problem.equation.tau):
        return read.time.min(0), read.time.max(0)
    return read.time[0], read.time[-1]


def _encounter(
    problem: Problem, stretch: Stretch, step: Step, piece: Pieces, slack: Array | float
) -> Encounter:
    """A lookup meets its mark if it does so within the time `slack` of the end of the step."""
    equation, (t, end) = stretch.equation, piece.span
    last, rates = stretch.lookups_and_rates(end, step.x, step.slope)
    rates = jnp.where(jnp.isfinite(rates), rates, 0)
    tolerance = stretch.resolution + rounding(last) + rounding(end) + jnp.abs(rates) * slack
    forward = jnp.where(rates == 0, last >= stretch.ahead, rates > 0)
    if callable(equation.tau):
        forward = jnp.where(_thrown(problem, stretch, last, rates), last > stretch.ahead, forward)
    beyond = jnp.where(forward, last - stretch.ahead, stretch.behind - last)
    meets = beyond >= jnp.where(rates == 0, tolerance, -tolerance)
    if not (callable(equation.tau) or equation.signals):
        return Encounter(meets, forward, jnp.array(jnp.inf), jnp.array(0.0))

    # A lookup may also go over a mark and come back, or have crossed one a little early.
    times = t + np.linspace(0, 1, 5, dtype=t.dtype) * (end - t)
    path = jax.vmap(lambda t: stretch.lookups(t, piece(t)))(times)
    low, high = jnp.minimum(stretch.behind, path[0]), jnp.maximum(stretch.ahead, path[0])
    strayed = ((path < low - tolerance) | (path > high + tolerance)).any(0)
    overshot = strayed & (end - t > 2 * stretch.resolution)
    newton = (end - t) - beyond / jnp.abs(rates)
    shorter = jnp.where((newton > 0) & (beyond > tolerance), newton, (end - t) / 2)
    delays = times[:, None] - path[:, -len(stretch.in_history) :]
    return Encounter(meets, forward, jnp.where(overshot, shorter, jnp.inf).min(), delays.min())
