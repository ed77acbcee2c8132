"""A solve with exact derivatives of its own steps, forward and reverse."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..compiled import primitive
from ..results import Result
from .adjoint import Tape, pull_back
from .limits import Limits, require_room
from .loop import integrate
from .past import Pieces
from .probe import with_probe
from .problem import Problem
from .solution import SolveStatus


class Outcome(NamedTuple):
    xs: Float[Array, "outputs n"]
    # All pieces, for dense output. Those not in use start at infinity.
    pieces: Pieces | None
    stats: dict[str, Int[Array, ""]]
    result: Result


@partial(jax.jit, static_argnums=1)
def run(problem: Problem, limits: Limits) -> Outcome:
    return _run(problem, limits=limits)


@eqx.filter_custom_jvp
def _run(problem: Problem, *, limits: Limits) -> Outcome:
    return primitive.call(partial(_outcome, limits=limits), problem)


@_run.def_jvp
def _run_jvp(primals: tuple[Problem], tangents: tuple[Problem], *, limits: Limits) -> tuple[Outcome, Any]:
    (problem,), (tangent,) = primals, tangents
    limits = limits._replace(steps=limits.stored_steps)
    require_room(limits.tape, limits.width, "steps", "Lower max_steps")
    point = primitive.split(problem, tangent)
    outcome = primitive.call(lambda point: _outcome(with_probe(*point), limits), point)
    forward, backward = partial(_forward, limits), partial(_backward, limits)
    d_xs, d_pieces = primitive.linear(forward, backward, point, tangent, outcome[:2])
    return outcome, jax.tree.map(lambda _: None, outcome)._replace(xs=d_xs, pieces=d_pieces)


def _outcome(problem: Problem, limits: Limits) -> Outcome:
    require_room(limits.ring, limits.width, "steps", "Lower max_steps or window")
    state, outputs = integrate(problem, limits.steps, limits.ring)
    pieces = None
    if limits.dense:
        span, polynomial = state.past.ring.copies(1)
        used = jnp.arange(len(span))[:, None] < state.past.total
        pieces = Pieces(jnp.where(used, span, jnp.inf), polynomial)
    return Outcome(outputs.xs, pieces, state.counts._asdict(), Result(state.status, SolveStatus))


def _forward(limits: Limits, point: tuple[Problem, Problem], tangent: Problem) -> Any:
    varied, fixed = point
    outcome, d = jax.jvp(lambda varied: _outcome(with_probe(varied, fixed), limits), [varied], [tangent])
    return _if_solved(outcome.result.code, d[:2])


def _backward(limits: Limits, point: tuple[Problem, Problem], cotangent: Any) -> Problem:
    # Solving again costs less than to keep a tape for every member of a batch.
    state, outputs = integrate(with_probe(*point), limits.steps, limits.tape, log=True)
    assert state.log is not None and outputs.sources is not None
    tape = Tape(state.past, state.marks, state.log, outputs.sources)
    return _if_solved(state.status, pull_back(*point, tape, *cotangent))


def _if_solved(status: Array, derivatives: Any) -> Any:
    """Zero for a failed solve, whose NaNs would reach whatever it shares with the rest of a batch."""
    return jax.tree.map(lambda d: jnp.where(status == 0, d, 0), derivatives)
