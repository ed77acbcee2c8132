"""A problem's outputs: room for its steps, and the routes of a plain and of a transformed call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...compiled import primitive
from ...compiled.buffers import standard_length
from ...compiled.traced import bounded_jit
from ...results import JaxdelayError, Result, Status, is_traced
from . import derivatives
from .march import march
from .past import Past
from .problem import Problem, Size

# The stored steps may take 2 GB, and the outputs 8 GB.
MOST_NUMBERS, MOST_OUTPUTS = 2**28, 2**30
# A plain call evaluates this many outputs at a time.
_CHUNK = 2**17


class SimulationStatus(Status):
    SUCCESS = 0, "The simulation reached the last time."
    OUT_OF_STEPS = (
        1,
        "The simulation ran out of steps. Pass a larger max_steps.",
    )
    NOT_FINITE = (
        2,
        "The simulation reached NaN or infinity. Check that the history and the inputs are finite, and "
        "shorten ts if the loop is unstable.",
    )


class Ending(NamedTuple):
    """How a march ended, after how many steps, and how many it would need at its last pace."""

    result: Result
    steps: Int[Array, ""]
    needed: Int[Array, ""]


def respond(
    problem: Problem, ts: Float[Array, " times"], max_steps: int | None
) -> tuple[tuple[Float[Array, "times n"], Float[Array, "times m"]], Result]:
    """The states and inputs at `ts`, which are NaN after a failure, and how the simulation ended."""
    if len(ts) * problem.loop.d > MOST_OUTPUTS:
        raise JaxdelayError(
            f"The outputs would be {len(ts) * problem.loop.d:,} numbers, and the limit is {MOST_OUTPUTS:,}. "
            "Ask for fewer times."
        )
    if is_traced(problem, ts):
        attempt = partial(_transformed, (problem, ts))
        outputs, ending = _with_room(attempt, problem, max_steps, len(ts))
        return outputs, ending.result
    with jax.core.eval_context():  # A call whose arguments are all concrete may yet be made under jit.
        return _plain(problem.with_spikes(ts).padded(), ts, max_steps)


def _plain(problem: Problem, ts: Any, max_steps: int | None) -> tuple[Any, Result]:
    """The outputs are evaluated apart from the steps, in chunks, so that more need no new program."""
    past, ending = run(problem, max_steps)
    xs, us = np.empty((len(ts), len(problem.drive.x_op))), np.empty((len(ts), problem.loop.m))
    problem = jax.device_put(problem) if len(ts) > _CHUNK else problem
    for first in range(0, len(ts), _CHUNK):
        times, rows = ts[first : first + _CHUNK], slice(first, first + _CHUNK)
        filled = np.append(times, np.full(min(standard_length(len(ts)), _CHUNK) - len(times), ts[-1]))
        xs[rows], us[rows] = (np.asarray(y)[: len(times)] for y in _outputs(problem, past, ending, filled))
    return (xs, us), ending.result


def run(problem: Problem, max_steps: int | None = None) -> tuple[Past, Ending]:
    """All steps of a concrete problem."""
    return _with_room(partial(_march, problem), problem, max_steps, outputs=0)


def _with_room(
    attempt: Callable[..., tuple[Any, Ending]], problem: Problem, max_steps: int | None, outputs: int
) -> tuple[Any, Ending]:
    """Try again with more room until there is enough. Under jit or vmap there is only one try."""
    size, needed = _first_size(problem, max_steps, outputs)
    nodes, m, d = problem.loop.K.shape[1], problem.loop.m, problem.loop.d
    most = 1 << (MOST_NUMBERS // (size.terms * (d + m) + 2 * nodes * d + 2)).bit_length() - 1
    while needed <= most:
        size = size._replace(capacity=min(size.capacity, most))
        value, ending = attempt(size=size)
        code = ending.result.code
        if max_steps or is_traced(code) or int(code) != SimulationStatus.OUT_OF_STEPS:
            return value, ending
        # The first steps may be a passing transient, so their pace counts only once there are many.
        hopeless = size.capacity > 2**13 and int(ending.needed) > most * max(2, 2**19 / size.capacity)
        needed = int(ending.needed) if hopeless or size.capacity == most else 0
        size = size._replace(capacity=16 * size.capacity)
    raise JaxdelayError(
        f"The simulation needs room for about {needed:.1e} steps, and the limit for this loop is {most:,}. "
        "Shorten ts, or smooth an input that is noisy or very fast."
    )


def _first_size(problem: Problem, max_steps: int | None, outputs: int) -> tuple[Size, int]:
    """A guess from whatever is concrete, and the steps that are certain to be needed."""
    loop, jumps, turns = problem.loop, len(problem.jumps), 0.0
    if not is_traced(problem.jumps):
        jumps = int((problem.jumps < np.inf).sum())
    if not is_traced(loop.A, problem.span):
        turns = loop.rate() * float(problem.span)
    # Many close jumps force short steps, which need few terms.
    terms = 8 if jumps > max(200, 3 * turns) else 16
    # Traced inputs have an unknown bandwidth, but the outputs are likely to resolve it.
    steps = 1000 + min(outputs // 16, 8000) + 2 * jumps * len(loop.lags) + min(turns / 2, 30_000 + 64 * jumps)
    capacity = max(int(steps) + 2000 * problem.opaque, 2048)
    capacity = max_steps or (capacity if is_traced(problem) else standard_length(capacity))
    return Size(1 << (capacity - 1).bit_length(), terms), max_steps or jumps


@bounded_jit
def _march(problem: Problem, *, size: Size) -> tuple[Past, Ending]:
    past, steps, finite = primitive.call(partial(march, size=size), problem)
    half, last = past.mesh[steps // 2], past.mesh[steps]
    complete = jnp.array([s.complete for s in problem.drive.sources if s.complete is not None], bool).all()
    result = Result.first(
        (~finite, SimulationStatus.NOT_FINITE),
        ((last < problem.span) | ~complete, SimulationStatus.OUT_OF_STEPS),
    )
    needed = jnp.ceil(steps * (1 + (problem.span - last) / (last - half) / 2)).astype(int)
    return past, Ending(result, steps, jnp.maximum(needed, steps + 1))


@bounded_jit
def _outputs(problem: Problem, past: Past, ending: Ending, ts: Array) -> tuple[Array, Array]:
    outputs = problem.outputs(past, ending.steps, ts)
    return jax.tree.map(lambda y: jnp.where(ending.result.ok, y, np.nan), outputs)


@bounded_jit
def _transformed(arguments: derivatives.Arguments, *, size: Size) -> tuple[Any, Ending]:
    return _differentiable(arguments, size=size)


@eqx.filter_custom_jvp
def _differentiable(arguments: derivatives.Arguments, *, size: Size) -> tuple[Any, Ending]:
    return _solve(arguments, size)[:2]


@_differentiable.def_jvp
def _jvp(primals: Any, tangents: Any, *, size: Size) -> Any:
    ((problem, ts),), (tangent,) = primals, tangents
    outputs, ending, _ = _solve((problem, ts), size)
    varied, fixed = primitive.split((problem, ts), tangent)
    probe = jax.lax.stop_gradient((derivatives.excited(problem, varied[0], outputs[0]), ts))
    _, probed, mesh = _solve(probe, size)
    point = derivatives.Point(varied, fixed, mesh, probed.steps)
    forward, backward = partial(derivatives.forward, size.terms), partial(derivatives.backward, size.terms)
    d_outputs = primitive.linear(forward, backward, point, tangent, outputs)
    # A failure of either run counts.
    ending = jax.tree.map(partial(jnp.where, ending.result.ok), probed, ending)
    return (outputs, ending), (d_outputs, jax.tree.map(lambda _: None, ending))


def _solve(arguments: derivatives.Arguments, size: Size) -> tuple[Any, Ending, Array]:
    """The outputs, the ending and the mesh. Each member of a batch frees its buffers before the next."""

    def solve(arguments: derivatives.Arguments) -> tuple[Any, Ending, Array]:
        problem, ts = arguments
        past, ending = _march(problem.with_spikes(ts), size=size)
        return _outputs(problem, past, ending, ts), ending, past.mesh

    return primitive.call(solve, arguments)
