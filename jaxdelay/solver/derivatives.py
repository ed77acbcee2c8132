"""A solve with exact derivatives of its own steps, forward and reverse."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from . import primitive
from .adjoint import Tape, pull_back
from .limits import Limits
from .loop import integrate
from .past import Pieces
from .probe import with_probe
from .state import Counts, Problem


class Outcome(NamedTuple):
    xs: Float[Array, "outputs n"]
    # All pieces, for dense output. Those not in use start at infinity.
    pieces: Pieces | None
    counts: Counts
    status: Int[Array, ""]


@eqx.filter_custom_jvp
def run(problem: Problem, limits: Limits) -> Outcome:
    return primitive.call(partial(_outcome, limits=limits), problem)


@run.def_jvp
def _run_jvp(primals: tuple[Problem, Limits], tangents: tuple[Problem, Any]) -> tuple[Outcome, Outcome]:
    (problem, limits), tangent = primals, tangents[0]
    limits = limits.for_derivatives()
    point = eqx.partition(problem, jax.tree.map(lambda _, d: d is not None, problem, tangent))
    outcome = primitive.call(lambda point: _outcome(_probed(*point), limits), point)
    forward, backward = partial(_forward, limits), partial(_backward, limits)
    d_xs, d_pieces = primitive.linear(forward, backward, point, tangent, outcome[:2])
    return outcome, Outcome(d_xs, d_pieces, Counts(None, None, None, None), None)  # type: ignore[arg-type]


def _outcome(problem: Problem, limits: Limits) -> Outcome:
    limits.check()
    state, xs, _ = integrate(problem, limits.steps, limits.window)
    pieces = None
    if limits.dense:
        span, polynomial = state.past.ring.copies(1)
        used = jnp.arange(len(span))[:, None] < state.past.total
        pieces = Pieces(jnp.where(used, span, jnp.inf), polynomial)
    return Outcome(xs, pieces, state.counts, state.status)


def _forward(limits: Limits, point: tuple[Problem, Problem], tangent: Problem) -> Any:
    varied, fixed = point
    outcome, d = jax.jvp(lambda varied: _outcome(_probed(varied, fixed), limits), [varied], [tangent])
    return _if_solved(outcome.status, d[:2])


def _backward(limits: Limits, point: tuple[Problem, Problem], cotangent: Any) -> Problem:
    # Solving again costs less than to keep a tape for every member of a batch.
    state, _, sources = integrate(_probed(*point), limits.steps, limits.tape, log=True)
    assert state.log is not None
    tape = Tape(state.past, state.marks, state.log, sources)
    return _if_solved(state.status, pull_back(*point, tape, *cotangent))


def _probed(varied: Problem, fixed: Problem) -> Problem:
    problem = eqx.combine(varied, fixed)
    return problem._replace(equation=with_probe(problem.equation, varied.equation))


def _if_solved(status: Array, derivatives: Any) -> Any:
    """Zero for a failed solve, whose NaNs would reach whatever it shares with the rest of a batch."""
    return jax.tree.map(lambda d: jnp.where(status == 0, d, 0), derivatives)
