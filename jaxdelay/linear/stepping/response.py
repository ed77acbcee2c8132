"""A problem's outputs: room for its steps, its batching rule and its derivatives."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...results import JaxdelayError, Result, Status, is_traced
from ...solver import primitive
from . import derivatives
from .march import march
from .past import Past
from .problem import Problem, Size

# The stored steps may take 2 GB.
MOST_NUMBERS = 2**28


class SimulationStatus(Status):
    SUCCESS = 0, "The simulation reached the last time."
    OUT_OF_STEPS = (
        1,
        "The simulation ran out of steps. Pass a larger max_steps, and give an input that jumps as a Signal.",
    )
    NOT_FINITE = (
        2,
        "The simulation reached NaN or infinity. Check that the history and the inputs are finite, and "
        "shorten ts if the loop is unstable.",
    )


class Run(NamedTuple):
    past: Past
    steps: Int[Array, ""]
    code: Int[Array, ""]


class Room(NamedTuple):
    """The size to start with, and whether a call outside jit may enlarge it."""

    size: Size
    grows: bool


def room_for(problem: Problem, outputs: int, max_steps: int | None) -> Room:
    """A guess from whatever is concrete. Many close jumps force short steps, which need few terms."""
    loop, jumps, turns = problem.loop, len(problem.jumps), 0.0
    if not is_traced(problem.jumps):
        jumps = int((problem.jumps < np.inf).sum())
    if not is_traced(loop.A, problem.span):
        turns = loop.rate() * float(problem.span)
    terms = 8 if jumps > max(200, 3 * turns) else 16
    # Traced inputs have an unknown bandwidth, but the outputs are likely to resolve it.
    steps = 1000 + min(outputs // 16, 8000) + 2 * jumps * len(loop.lags) + min(turns / 2, 30_000 + 64 * jumps)
    steps += 2000 * problem.opaque
    least, most = max_steps or jumps, _most_steps(problem, terms)
    if least > most:
        raise _too_long(problem, terms, least)
    capacity = 1 << (int(max_steps or max(steps, 2048)) - 1).bit_length()
    return Room(Size(min(capacity, most), terms), max_steps is None)


def _most_steps(problem: Problem, terms: int) -> int:
    _, size, m, d = problem.loop.K.shape
    return 1 << (MOST_NUMBERS // (terms * (d + m) + 2 * size * d + 2)).bit_length() - 1


def _too_long(problem: Problem, terms: int, steps: float) -> JaxdelayError:
    return JaxdelayError(
        f"The simulation needs room for about {steps:.1e} steps, and the limit for this loop is "
        f"{_most_steps(problem, terms):,}. Shorten ts, or smooth an input that is noisy or very fast."
    )


@partial(jax.jit, static_argnums=1)
def _run(problem: Problem, size: Size) -> Run:
    past, steps, finite = march(problem, size)
    unfinished = past.mesh[steps] < problem.span
    result = Result.first((~finite, SimulationStatus.NOT_FINITE), (unfinished, SimulationStatus.OUT_OF_STEPS))
    return Run(past, steps, result.code)


def run(problem: Problem, room: Room) -> Run:
    """March, with more room each time until there is enough. Under jit there is only one try."""
    size, most = room.size, _most_steps(problem, room.size.terms)
    while True:
        done = _run(problem, size)
        if is_traced(done.code) or int(done.code) != SimulationStatus.OUT_OF_STEPS or not room.grows:
            return done
        half, last = np.asarray(done.past.mesh)[[size.capacity // 2, -1]]
        needed = size.capacity * (1 + (problem.span - last) / (last - half) / 2)
        # The first steps may be a passing transient, so their pace counts only once there are many.
        if size.capacity == most or (size.capacity > 2**13 and needed > most * max(2, 2**19 / size.capacity)):
            raise _too_long(problem, size.terms, needed)
        size = size._replace(capacity=min(8 * size.capacity, most))


@jax.jit
def _outputs(problem: Problem, done: Run, ts: Array) -> tuple[Array, Array]:
    outputs = problem.outputs(done.past, done.steps, ts)
    return jax.tree.map(lambda y: jnp.where(done.code == 0, y, np.nan), outputs)


@jax.jit
def _with_spikes(problem: Problem, ts: Array) -> Problem:
    jumps = jnp.concatenate([problem.jumps, *(source.spikes(ts) for source in problem.drive.sources[1:])])
    return replace(problem, jumps=jnp.sort(jumps))


def _solve(problem: Problem, ts: Array, room: Room) -> tuple[tuple[Array, Array], Array, Array, Array]:
    """(outputs, code, mesh, steps)."""
    if problem.opaque:
        problem = _with_spikes(problem, ts)
    done = run(problem, room)
    return _outputs(problem, done, ts), done.code, done.past.mesh, done.steps


@partial(jax.jit, static_argnums=2)
def _solve_traced(problem: Problem, ts: Array, room: Room) -> Any:
    """Members of a batch are solved one after another, so each takes its own steps and frees its buffers."""
    return primitive.call(lambda point: _solve(point[0], point[1], room), (problem, ts))


def _solve_any(problem: Problem, ts: Array, room: Room) -> Any:
    return (_solve_traced if is_traced(problem, ts) else _solve)(problem, ts, room)


@eqx.filter_custom_jvp
def _differentiable(arguments: derivatives.Arguments, *, room: Room) -> Any:
    return _solve_any(*arguments, room)[:2]


@_differentiable.def_jvp
def _jvp(primals: Any, tangents: Any, *, room: Room) -> Any:
    (problem, ts), (tangent,) = primals[0], tangents
    outputs, code = _solve_any(problem, ts, room)[:2]
    varied, fixed = eqx.partition(primals[0], jax.tree.map(lambda _, d: d is not None, primals[0], tangent))
    probe = jax.lax.stop_gradient((_excited(problem, varied[0], outputs[0]), ts))
    _, probe_code, mesh, steps = _solve_any(*probe, room)
    point = derivatives.Point(varied, fixed, mesh, steps)
    code = jnp.where(code == 0, probe_code, code)
    return (outputs, code), (_linear(point, tangent, outputs, room.size.terms), None)


_excited = jax.jit(derivatives.excited)


@partial(jax.jit, static_argnums=3)
def _linear(point: derivatives.Point, tangent: Any, like: Any, terms: int) -> Any:
    forward, backward = partial(derivatives.forward, terms), partial(derivatives.backward, terms)
    return primitive.linear(forward, backward, point, tangent, like)


def respond(
    problem: Problem, ts: Float[Array, " times"], room: Room
) -> tuple[tuple[Float[Array, "times n"], Float[Array, "times m"]], Result]:
    """The states and inputs at `ts`, which are NaN after a failure, and how the simulation ended."""
    traced = is_traced(problem, ts)
    outputs, code = _differentiable((problem, ts), room=room) if traced else _solve(problem, ts, room)[:2]
    return outputs, Result(code, SimulationStatus)
