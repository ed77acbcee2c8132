"""Solving again where the host sees that a solve needs more room, the stiff formula, or more nodes.

Under jit or vmap there is only one attempt, and what it lacked is named in its result.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..compiled.buffers import padded, standard_length
from ..compiled.staging import visible
from ..results import Result, is_traced
from .decisions import LONGEST_STEP
from .derivatives import Outcome, run
from .distributed import MOST_NODES, Rule, shortfall
from .limits import Limits, Method
from .problem import Control, Problem
from .radau import RADAU
from .runge_kutta import DORMAND_PRINCE
from .solution import Solution, SolveStatus


def with_nodes(attempt: Callable[[int], Solution], rules: list[Rule], control: Control) -> Solution:
    """`attempt` solves with so many times the nodes in each of the quadrature `rules`."""
    solution = attempt(factor := 1)
    while rules:
        lack = shortfall(rules, _frequency(solution, control)) / factor
        if (needed := visible(lack)) is not None and not needed > 1:
            break
        if needed is None or (factor := factor * math.ceil(2 * needed)) * rules[0].nodes > MOST_NODES:
            failed = solution.result.ok & (lack > 1)
            code = jnp.where(failed, int(SolveStatus.TOO_FEW_NODES), solution.result.code)
            return replace(
                solution, xs=jnp.where(failed, jnp.nan, solution.xs), result=Result(code, SolveStatus)
            )
        solution = attempt(factor)
    return solution


def with_room(
    problem: Problem,
    method: str | None,
    max_steps: int | None,
    window: int | None,
    max_events: int | None,
    dense: bool,
) -> Solution:
    """The options are those of `solve`."""
    ts = problem.ts
    if not (traced := is_traced(problem)):
        # Padded, so that other outputs and signals of a similar length need no new program.
        problem = problem._replace(equation=problem.equation.padded(), ts=padded(ts, np.inf))
    # A derivative that is not under jit or vmap still shows its values to the host.
    equation, abstract = problem.equation, traced and is_traced(lax.stop_gradient(problem))
    chosen = Method.of(method, equation, problem.control.dt is not None, abstract)
    limits: Limits | None = Limits.of(equation, chosen, max_steps, window, max_events, dense)
    while limits:
        outcome = run(problem, limits=limits)
        if abstract:
            break
        if (
            equation.directions
            and not max_events
            and (count := int(outcome.stats["num_events"])) > limits.events
        ):
            limits = limits._replace(events=standard_length(count))
        elif status := int(outcome.result.code):
            limits = limits.grown(status, int(outcome.stats["num_steps"]), more_steps=max_steps is None)
        else:
            break
    return _solution(outcome, ts, equation.history if dense else None, abstract)


def _frequency(solution: Solution, control: Control) -> Array:
    """The angular frequency of a sinusoid that would take as many steps."""
    stats, power = solution.stats, jnp.where(solution.stats["stiff"], RADAU.power, DORMAND_PRINCE.power)
    # A step across the kink at the start is cut short, as is one at a breakpoint.
    steps = (
        stats["num_accepted_steps"]
        - stats["num_breakpoints"]
        - stats["num_rejected_steps"]
        - 2 / LONGEST_STEP
    )
    turn = 0.7 * power * control.relative(solution.xs.dtype) ** (1 / power)
    return turn * steps / (solution.ts[-1] - solution.ts[0])


def _solution(outcome: Outcome, ts: Array, history: Any, abstract: bool) -> Solution:
    xs, pieces, events, indices, reached, stats, result = outcome
    happened: Any = np.zeros(0), np.zeros((0, xs.shape[1]), xs.dtype), np.zeros(0, np.int32)
    if events is not None:
        count = None if abstract else int(stats["num_events"])
        # A slice of each new length would be compiled, so the host cuts what it can.
        happened = [
            (y if is_traced(y) else np.asarray(y))[:count] for y in jax.tree.leaves((events, indices))
        ]
    (ts, xs), (times, states, which) = _cut(ts, xs), happened
    return Solution(ts, xs, times, states, which, stats, result, pieces, history, pieces and reached)


@jax.jit
def _cut(ts: Array, xs: Array) -> tuple[Array, Array]:
    return jnp.asarray(ts), xs[: len(ts)]
