"""Derivatives of a simulation on a fixed mesh, forward and reverse, in time proportional to its steps."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...solver.probe import arbitrary
from ..basis import derivative_matrix, gauss, legendre
from .past import Past, evaluate, step_at
from .problem import Problem
from .step import Step, advance, locate

Arguments = tuple[Problem, Float[Array, " times"]]


class Point(NamedTuple):
    """Where to differentiate: the arguments that vary, those that do not, and the mesh."""

    varied: Arguments
    fixed: Arguments
    mesh: Float[Array, " capacity+1"]
    steps: Int[Array, ""]


def excited(problem: Problem, varied: Problem, xs: Float[Array, "times n"]) -> Problem:
    """A problem whose steps suit the derivatives too, which may move where the solution stands still.

    It starts with a jump of the size of the solution, and the varied inputs that are all zero are not.
    """

    def wake(leaf: Any, moves: Any) -> Any:
        return leaf if moves is None else jnp.where(jnp.any(leaf != 0), leaf, arbitrary(leaf))

    def functions(drive: Any) -> list[Any]:
        return [source.function for source in drive.sources]

    drive = problem.drive
    drive = eqx.tree_at(functions, drive, jax.tree.map(wake, functions(drive), functions(varied.drive)))
    size = jnp.abs(xs - drive.x_op).max(0)
    size = jnp.where(size > 0, size, jnp.where(size.any(), jnp.min(size, where=size > 0, initial=np.inf), 1))
    return replace(problem, drive=replace(drive, x0=problem.drive.start() + arbitrary(size)))


def _unseen_change(problem: Problem, solved: Past, count: Array, step: Step) -> Float[Array, "delays d"]:
    """How much each lagged y changes during the step, beyond what its slopes at the nodes account for.

    That is a jump, which a longer delay holds back. Differentiating the nodes alone would miss it.
    """
    loop, mesh, terms = problem.loop, solved.mesh, solved.series.shape[1]
    delays, ends = slice(1, len(loop.A)), mesh[step.i + np.arange(2)]
    lags, (nodes, weights) = loop.lags[delays, None], gauss(terms)
    # Reading a little early gives a jump on the boundary to the step that follows it.
    early = jnp.maximum(ends - 12 * problem.resolution(ends), jnp.where(lags > step.tiny, 0.0, -np.inf))
    values = evaluate(mesh, solved.series, (early - lags).ravel(), count).reshape(len(lags), 2, -1)
    index, width, place = (field[delays] for field in locate(loop, mesh, step, (ends[1] - ends[0]) * nodes))
    slopes = (
        legendre(place, terms)
        @ derivative_matrix(terms).T
        * (weights * (ends[1] - ends[0]) / width)[..., None]
    )
    change = values[:, 1] - values[:, 0] - jnp.einsum("kqa,kqad->kd", slopes, solved.series[index])
    return change[:, : loop.d]


def _take(varied: Arguments, point: Point, past: Past, i: Array, solved: Past | None) -> Past:
    """Step i again. `solved` is the finished solution, which derivatives with respect to the delays need."""
    (problem, _), (still, _) = eqx.combine(varied, point.fixed), eqx.combine(point.varied, point.fixed)
    t, lags = point.mesh[i], still.loop.lags
    tiny = still.resolution(t)
    step = Step(i, step_at(point.mesh, t + tiny - lags, i + 1), tiny)
    kick: Any = 0.0
    if solved is not None and varied[0].loop.lags is not None:
        moved = (lags - problem.loop.lags)[1 : len(still.loop.A)]
        kick = jnp.einsum(
            "k,kij,kj->i", moved, still.loop.A[1:], _unseen_change(still, solved, point.steps, step)
        )
    past, outcome = advance(problem.loop, problem.drive, replace(past, mesh=point.mesh), step, kick)
    return past.store(i, outcome.series, outcome.row)


def _empty(varied: Arguments, point: Point, terms: int) -> Past:
    return eqx.combine(varied, point.fixed)[0].empty_past(point.mesh, terms)


def _replay(varied: Arguments, point: Point, terms: int, solved: Past | None = None) -> Past:
    def take(i: Array, past: Past) -> Past:
        return _take(varied, point, past, i, solved)

    return jax.lax.fori_loop(0, point.steps, take, _empty(varied, point, terms))


def _outputs(varied: Arguments, past: Past, point: Point) -> tuple[Array, Array]:
    problem, ts = eqx.combine(varied, point.fixed)
    return problem.outputs(replace(past, mesh=point.mesh), point.steps, ts)


def forward(terms: int, point: Point, tangent: Arguments) -> tuple[Array, Array]:
    solved = None if tangent[0].loop.lags is None else _replay(point.varied, point, terms)

    def outputs(varied: Arguments) -> tuple[Array, Array]:
        return _outputs(varied, _replay(varied, point, terms, solved), point)

    return jax.jvp(outputs, [point.varied], [tangent])[1]


def backward(terms: int, point: Point, cotangent: tuple[Array, Array]) -> Arguments:
    solved = replace(_replay(point.varied, point, terms), reversible=True)

    def earlier(k: Array, carry: tuple[Arguments, Past]) -> tuple[Arguments, Past]:
        i = point.steps - 1 - k
        _, pull = jax.vjp(lambda varied, past: _take(varied, point, past, i, solved), point.varied, solved)
        d_varied, d_past = pull(carry[1])
        return jax.tree.map(jnp.add, carry[0], d_varied), d_past

    last = jax.vjp(lambda varied, past: _outputs(varied, past, point), point.varied, solved)[1](cotangent)
    d_varied, d_past = jax.lax.fori_loop(0, point.steps, earlier, last)
    (d_start,) = jax.vjp(lambda varied: _empty(varied, point, terms), point.varied)[1](
        replace(d_past, reversible=False)
    )
    return jax.tree.map(jnp.add, d_varied, d_start)
