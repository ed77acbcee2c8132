"""What the loop carries from step to step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..results import Result
from .breakpoints import Crossing, Marks
from .past import Past
from .problem import Problem
from .solution import SolveStatus


class Entry(NamedTuple):
    """The decisions behind one piece of the past, with which its step can be replayed."""

    passed: Int[Array, " lookups"]
    advanced: Bool[Array, ""]
    crossing: Crossing
    # The index of the mark that the step added, or 0.
    added: Int[Array, ""]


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


class State(NamedTuple):
    t: Float[Array, ""]
    x: Float[Array, "copies n"]
    slope: Float[Array, "copies n"]
    peak: Float[Array, "copies n"]
    past: Past
    marks: Marks
    # The piece of the past that each delay read last.
    near: Int[Array, " delays"]
    pace: Pace
    counts: Counts
    status: Int[Array, ""]
    log: Entry | None

    def flush(self) -> State:
        return self._replace(past=self.past.flush(), marks=self.marks.flush())


def first_state(problem: Problem, window: int, log: bool) -> State:
    equation, length = problem.equation, problem.span
    t, x, marks = equation.t0, equation.x0, equation.first_marks()
    delays = lax.stop_gradient(equation.delays(t, x))
    result = Result.first(
        (~problem.valid(), SolveStatus.INVALID_INPUT),
        (~(jnp.isfinite(x).all() & jnp.isfinite(delays).all()), SolveStatus.NON_FINITE),
        (delays.min() < 0, SolveStatus.NEGATIVE_DELAY),
    )
    h = 1e-3 * jnp.where(delays.max() > 0, jnp.minimum(delays.max(), length), length)
    zero, no = jnp.int32(0), jnp.bool(False)
    nowhere = jnp.zeros(marks.passed.shape, bool)
    entry = Entry(marks.passed, no, marks.crossing(nowhere, nowhere), zero)
    return State(
        t=t,
        x=x,
        slope=jnp.zeros_like(x),
        peak=lax.stop_gradient(jnp.abs(x)),
        past=Past.start(t, x, window),
        marks=marks,
        near=jnp.zeros(delays.shape, jnp.int32),
        pace=Pace(h, 8 * h, jnp.array(jnp.inf, t.dtype), zero, jnp.array(jnp.inf, x.dtype), zero),
        counts=Counts(zero, zero, zero, zero),
        status=result.code,
        # A member of a batch that is done goes on writing to the row after its last.
        log=jax.tree.map(lambda y: jnp.zeros((window + 1, *y.shape), y.dtype), entry) if log else None,
    )
