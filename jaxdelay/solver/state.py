"""What the loop carries from step to step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..results import Result
from .breakpoints import Crossing, Marks
from .events import Occurrences
from .past import Past
from .problem import Problem
from .solution import SolveStatus
from .step import Cut
from .stretch import Stretch

# A guard that has changed this often with no progress between is chattering.
MOST_RETURNS = 8


class Entry(NamedTuple):
    """The decisions behind one piece of the past, with which its step can be replayed."""

    passed: Int[Array, " lookups"]
    advanced: Bool[Array, ""]
    crossing: Crossing
    # The index of the mark that the step added, or 0.
    added: Int[Array, ""]
    # With switches or events: the modes of the step, its cut, and the row of its occurrence.
    switched: tuple[Float[Array, " switches"], Cut, Int[Array, ""]] | None


class Counts(NamedTuple):
    num_steps: Int[Array, ""]
    num_accepted_steps: Int[Array, ""]
    num_rejected_steps: Int[Array, ""]
    num_breakpoints: Int[Array, ""]


class Pace(NamedTuple):
    """What one attempt tells the next about its length."""

    # The step to try, what the last error alone allows, and a bound that is known to end at a breakpoint.
    h: Float[Array, ""]
    allowed: Float[Array, ""]
    bound: Float[Array, ""]
    # How often this step was repeated, and by how many tolerances its end last changed.
    iterations: Int[Array, ""]
    change: Float[Array, ""]
    # How many attempts in a row have asked for a step below the resolution of time.
    too_short: Int[Array, ""]
    # How many in a row were rejected, and the recent evidence that stability limits the step.
    rejections: Int[Array, ""]
    stiffness: Int[Array, ""]


class Switching(NamedTuple):
    """How the switches and the events stand."""

    modes: Float[Array, " switches"]
    # The sign of each event's condition less its offset. While it is 0 the offset is the latest overshoot.
    sides: Float[Array, " events"]
    offsets: Float[Array, " events"]
    returns: Int[Array, " guards"]
    # The stride of the search for changes.
    stride: Float[Array, ""]
    # Whether the switches are left free during a step, since holding them gave no finite slope.
    loose: Bool[Array, ""]

    @property
    def chatters(self) -> Bool[Array, " guards"]:
        return self.returns >= MOST_RETURNS

    @property
    def held(self) -> Float[Array, " switches"]:
        return jnp.where(self.loose | self.chatters[: len(self.modes)], jnp.nan, self.modes)


class State(NamedTuple):
    t: Float[Array, ""]
    x: Float[Array, "copies n"]
    slope: Float[Array, "copies n"]
    peak: Float[Array, "copies n"]
    # For a state with no digits of its own, the error that it is allowed per unit of time.
    noise: Float[Array, " n"]
    past: Past
    marks: Marks
    # The piece of the past that each delay read last.
    near: Int[Array, " delays"]
    pace: Pace
    counts: Counts
    status: Int[Array, ""]
    log: Entry | None
    switching: Switching | None
    occurrences: Occurrences | None
    # Whether an event has ended the solve.
    stopped: Bool[Array, ""]

    def flush(self) -> State:
        return self._replace(past=self.past.flush(), marks=self.marks.flush())


def first_state(problem: Problem, window: int, events: int, log: bool) -> State:
    equation, length = problem.equation, problem.span
    t, x, marks = equation.t0, equation.x0, equation.first_marks(window)
    delays = lax.stop_gradient(equation.delays(t, x, equation.modes()))
    result = Result.first(
        (~problem.valid(), SolveStatus.INVALID_INPUT),
        (~(jnp.isfinite(x).all() & jnp.isfinite(delays).all()), SolveStatus.NON_FINITE),
        (delays.min() < 0, SolveStatus.NEGATIVE_DELAY),
    )
    h = 1e-3 * jnp.where(delays.max() > 0, jnp.minimum(delays.max(), length), length)
    zero, no = jnp.int32(0), jnp.bool(False)
    nowhere = jnp.zeros(marks.passed.shape, bool)
    past, near = Past.start(t, x, window, equation.stepper.degree), jnp.zeros(delays.shape, jnp.int32)
    switching = None
    if equation.guards:
        stretch = Stretch.between(equation, marks, None, problem.resolution(t))
        recall, _ = stretch.recaller(past.flush(), stretch.earlier(t, x)[None], near, None)
        modes, _ = lax.stop_gradient(stretch.guards(t, x, recall, past.latest))
        unknown = jnp.zeros(len(equation.directions), t.dtype)
        switching = Switching(modes, unknown, unknown, jnp.zeros(equation.guards, jnp.int32), h, no)
    switched = switching and (switching.modes, Cut(t, zero, zero), zero)
    entry = Entry(marks.passed, no, marks.crossing(nowhere, nowhere, False), zero, switched)
    return State(
        t=t,
        x=x,
        slope=jnp.zeros_like(x),
        peak=lax.stop_gradient(jnp.abs(x)),
        noise=jnp.zeros_like(x[0]),
        past=past,
        marks=marks,
        near=near,
        pace=Pace(h, 8 * h, jnp.array(jnp.inf, t.dtype), zero, jnp.array(jnp.inf, x.dtype), zero, zero, zero),
        counts=Counts(zero, zero, zero, zero),
        status=result.code,
        # A member of a batch that is done goes on writing to the row after its last.
        log=jax.tree.map(lambda y: jnp.zeros((window + 1, *y.shape), y.dtype), entry) if log else None,
        switching=switching,
        occurrences=Occurrences.none(t, x[0], events) if equation.directions else None,
        stopped=no,
    )
