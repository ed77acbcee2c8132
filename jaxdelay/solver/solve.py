"""The entry point: check the arguments, pose the problem, and run it with enough room."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import checks
from ..compiled.buffers import padded
from ..compiled.closures import Static
from ..results import JaxdelayError, is_traced
from .derivatives import run
from .limits import Limits, require_room
from .problem import Control, Problem
from .solution import Solution
from .tracing import pose

MOST_STEPS = 2**30


def solve(
    f: Callable[[Array, Array, Array, Any], Any],
    history: Any,
    ts: Any,
    tau: Any,
    args: Any = None,
    *,
    x0: Any = None,
    rtol: Any = None,
    atol: Any = None,
    dt: Any = None,
    jumps: Any = (),
    dense: bool = False,
    max_steps: int | None = None,
    window: int | None = None,
    throw: bool = True,
) -> Solution:
    """Solve x'(t) = f(t, x, lagged, args), where lagged[k] = x(t - tau[k]), from ts[0] to ts[-1].

    It works under jit and vmap, and has forward and reverse derivatives with respect to `args`, the history,
    `x0`, `ts`, the delays, `jumps`, and whatever the functions close over.

    Args:
        f: The right-hand side, written with `jax.numpy`. `x` has shape (n,) and `lagged` (delays, n).
        history: The state up to ts[0]: a constant, a function of t, or a `Signal`. It sets the precision.
        ts: The output times, in increasing order. Only the first and the last affect the steps.
        tau: The delays: a number, a vector, a `Signal`, or a function of (t, x, args). They may be zero.
        args: Any pytree. New floats and arrays in it do not recompile; new integers do.
        x0: The state at ts[0], if it differs from the end of the history.
        rtol: The relative tolerance of each step: by default 1e-8, or 1e-5 in single precision.
        atol: The absolute tolerance, for all states or for each. By default it is rtol / 1000 of each state's
            largest size so far, so that it needs no units.
        dt: A fixed step, in place of the control of the error. Steps still end at discontinuities.
        jumps: Times at which `f` or the history jumps. The jumps of a `Signal` need not be listed.
        dense: Whether to keep the whole solution, for `Solution.evaluate`.
        max_steps: The most steps to try. The default is 4 million, but under jit or vmap it is 16,383 for a
            derivative or for dense output.
        window: How many steps to keep for the delays, by default 4,096. A plain call grows it as needed.
        throw: Whether a failure raises an error. Otherwise it shows in `Solution.result`.
    """
    if not callable(f):
        raise JaxdelayError(f"f must be a function of (t, x, lagged, args), but is {type(f).__name__}.")
    ts = checks.times(ts)
    inputs = (
        f,
        history if callable(history) else _constant_history(history),
        ts[0],
        tau if callable(tau) else _constant_delays(tau),
        args,
        None if x0 is None else checks.real_array("x0", x0, finite=False),
        checks.real_array("jumps", jumps).reshape(-1),
    )
    numbers, rest = eqx.partition(inputs, lambda leaf: isinstance(leaf, float) or eqx.is_array(leaf))
    equation = pose(numbers, Static(rest))
    problem = Problem(equation, ts, ts[-1], _control(rtol, atol, dt, equation.x0.size))
    require_room(len(ts), equation.x0.size, "outputs", "Ask for fewer times")
    max_steps = None if max_steps is None else checks.count("max_steps", max_steps, MOST_STEPS)
    window = None if window is None else checks.count("window", window, MOST_STEPS)
    if not is_traced(problem):
        # Padded, so that other outputs and signals of a similar length need no new program.
        problem = problem._replace(equation=equation.padded(), ts=padded(ts, np.inf))

    limits: Limits | None = Limits.of(problem.equation, max_steps, window, bool(dense))
    while limits:
        xs, pieces, stats, result = run(problem, limits)
        times, xs = _cut(ts, xs)
        solution = Solution(times, xs, stats, result, pieces, equation.history if dense else None)
        if is_traced(result.code):  # Under jit or vmap there is only one try.
            break
        if not (status := int(result.code)):
            return solution
        limits = limits.grown(status, int(stats["num_steps"]), more_steps=max_steps is None)
    return result.raise_if_failed(solution) if throw else solution


@jax.jit
def _cut(ts: Array, xs: Array) -> tuple[Array, Array]:
    return jnp.asarray(ts), xs[: len(ts)]


def _control(rtol: Any, atol: Any, dt: Any, states: int) -> Control:
    atol = _positive("atol", atol, zero=True)
    if atol is not None and atol.shape not in ((), (1,), (states,)):
        raise JaxdelayError(f"atol must be a number or have shape ({states},), but has {atol.shape}.")
    return Control(_positive("rtol", rtol, zero=True), atol, _positive("dt", dt))


def _constant_history(history: Any) -> Any:
    array = checks.real_array("history", history, finite=False)
    return array.astype(np.float32) if getattr(history, "dtype", None) == np.float32 else array


def _constant_delays(tau: Any) -> Any:
    """The delays as a vector. Their values are left to the solver, which can report through `result`."""
    delays = checks.real_array("tau", tau, finite=False)
    if delays.ndim:
        checks.delays(np.zeros(delays.shape))
    return delays.reshape(-1)


def _positive(name: str, value: Any, zero: bool = False) -> Any:
    if value is None:
        return None
    array = checks.real_array(name, value)
    if array.ndim and name != "atol":
        raise JaxdelayError(f"{name} must be one number, but has shape {array.shape}.")
    if not is_traced(array) and (array < 0 if zero else array <= 0).any():
        raise JaxdelayError(
            f"{name} must be {'zero or more' if zero else 'positive'}, but is {array.min():g}."
        )
    return array
