"""A solve with exact derivatives of its own steps, forward and reverse."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Float, Int

from ..compiled import primitive
from ..compiled.traced import bounded_jit
from ..results import Result
from .adjoint import Cotangents, Tape, pull_back
from .limits import Limits, Method, require_room
from .location import choose
from .loop import integrate
from .past import Pieces
from .problem import Problem
from .radau import RADAU
from .solution import SolveStatus


class Outcome(NamedTuple):
    """The first three have derivatives."""

    xs: Float[Array, "outputs n"]
    # All pieces, for dense output. Those not in use start at infinity.
    pieces: Pieces | None
    events: tuple[Float[Array, " events"], Float[Array, "events n"]] | None
    event_indices: Int[Array, " events"] | None
    reached: Float[Array, ""]
    stats: dict[str, Int[Array, ""]]
    result: Result


@bounded_jit
def run(problem: Problem, *, limits: Limits) -> Outcome:
    return _run(problem, limits=limits)


@eqx.filter_custom_jvp
def _run(problem: Problem, *, limits: Limits) -> Outcome:
    return primitive.call(partial(_outcome, limits=limits), problem)


@_run.def_jvp
def _run_jvp(primals: tuple[Problem], tangents: tuple[Problem], *, limits: Limits) -> tuple[Outcome, Any]:
    (problem,), (tangent,) = primals, tangents
    limits = limits._replace(steps=limits.stored_steps)
    require_room(limits.tape, limits.width + problem.equation.guards, "steps", "Lower max_steps")
    point = primitive.split(problem, tangent)
    outcome = primitive.call(lambda point: _outcome(_probed(*point), limits), point)
    forward, backward = partial(_forward, limits), partial(_backward, limits)
    d_xs, d_pieces, d_events = primitive.linear(forward, backward, point, tangent, outcome[:3])
    return outcome, jax.tree.map(lambda _: None, outcome)._replace(xs=d_xs, pieces=d_pieces, events=d_events)


def _probed(varied: Problem, fixed: Problem) -> Problem:
    return eqx.combine(varied, fixed).with_probe(varied)


def _by_method[T](limits: Limits, problems: Any, attempt: Callable[[Any, Limits], tuple[Array, T]]) -> T:
    """What `attempt` gives beside its status, with the step formula that the method comes to."""

    def stiff() -> T:
        def implicit(problem: Problem) -> Problem:
            return problem._replace(equation=replace(problem.equation, stepper=RADAU))

        changed = jax.tree.map(implicit, problems, is_leaf=lambda node: isinstance(node, Problem))
        return attempt(changed, limits._replace(method=Method.STIFF))[1]

    if limits.method is Method.STIFF:
        return stiff()
    status, value = attempt(problems, limits)
    if limits.method is not Method.BOTH:
        return value
    noticed = status == SolveStatus.STIFF
    return lax.cond(unvmap_any(noticed), lambda: choose(noticed, stiff(), value), lambda: value)


def _outcome(problem: Problem, limits: Limits) -> Outcome:
    require_room(limits.ring, limits.width, "steps", "Lower max_steps or window")
    require_room(limits.events, limits.states, "events", "Lower max_events")

    def attempt(problem: Problem, own: Limits) -> tuple[Array, Outcome]:
        state, outputs = integrate(problem, own)
        pieces = events = indices = None
        if limits.dense:
            span, polynomial = state.past.ring.copies(1)
            used = jnp.arange(len(span))[:, None] < state.past.total
            # Either formula's pieces must have the same shape.
            more = (limits.method is Method.BOTH) * (RADAU.degree + 1 - polynomial.shape[1])
            pieces = Pieces(
                jnp.where(used, span, jnp.inf), jnp.pad(polynomial, [(0, 0), (0, more), (0, 0), (0, 0)])
            )
        total = jnp.int32(0)
        if state.occurrences is not None:
            times, states, indices, total = state.occurrences
            used = jnp.arange(limits.events) < total
            events = jnp.where(used, times[:-1], jnp.nan), jnp.where(used[:, None], states[:-1], jnp.nan)
            indices = jnp.where(used, indices[:-1], -1)
        stats = state.counts._asdict() | {"num_events": total, "stiff": jnp.int32(own.method is Method.STIFF)}
        result = Result(state.status, SolveStatus)
        return state.status, Outcome(outputs.xs, pieces, events, indices, state.t, stats, result)

    return _by_method(limits, problem, attempt)


def _forward(limits: Limits, point: tuple[Problem, Problem], tangent: Problem) -> Any:
    varied, fixed = point
    outcome, d = jax.jvp(lambda varied: _outcome(_probed(varied, fixed), limits), [varied], [tangent])
    return _if_solved(outcome.result.code, d[:3])


def _backward(limits: Limits, point: tuple[Problem, Problem], cotangent: Any) -> list[Array]:
    def attempt(point: tuple[Problem, Problem], own: Limits) -> tuple[Array, list[Array]]:
        # Solving again costs less than to keep a tape for every member of a batch.
        state, outputs = integrate(_probed(*point), own, log=True)
        assert state.log is not None and outputs.sources is not None
        tape = Tape(state.past, state.marks, state.log, outputs.sources, outputs.done)
        d_xs, d_ring, d_events = cotangent
        d_ring = d_ring and Pieces(d_ring.span, d_ring.polynomial[:, : point[0].equation.stepper.degree + 1])
        pulled = pull_back(*point, tape, Cotangents(d_xs, d_ring, d_events))
        return state.status, _if_solved(state.status, jax.tree.leaves(pulled))

    return _by_method(limits, point, attempt)


def _if_solved(status: Array, derivatives: Any) -> Any:
    """Zero for a failed solve, whose NaNs would reach whatever it shares with the rest of a batch."""
    return jax.tree.map(lambda d: jnp.where(status == 0, d, 0), derivatives)
