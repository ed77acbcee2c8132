"""The entry point: check the arguments, pose the problem, and run it with enough room."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .. import checks
from ..results import JaxdelayError, is_traced
from .attempts import with_nodes, with_room
from .distributed import refined, rules_among
from .events import Event, RightHandSide, as_events
from .functions import Functions, traced_functions
from .limits import require_room
from .problem import Control, Problem
from .solution import Solution
from .stochastic import solve_with_noise
from .tracing import pose

MOST_STEPS = 2**30


def solve(
    f: RightHandSide,
    history: Any,
    ts: Any,
    tau: Any,
    args: Any = None,
    *,
    x0: ArrayLike | None = None,
    method: str | None = None,
    neutral: bool = False,
    sources: ArrayLike | None = None,
    events: Event | Sequence[Event] | None = None,
    diffusion: RightHandSide | None = None,
    key: PRNGKeyArray | int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    dt: ArrayLike | None = None,
    jumps: ArrayLike | Sequence[float] | None = None,
    dense: bool = False,
    max_steps: int | None = None,
    window: int | None = None,
    max_events: int | None = None,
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
            For a matrix, lagged[i, j] is x[j](t - tau[i, j]).
        args: Any pytree. New numbers in it, or in what the functions close over, compile nothing.
        x0: The state at ts[0], if it differs from the end of the history.
        method: "explicit" or "stiff". By default the solver notices stiffness, and changes by itself.
        neutral: Whether `lagged` is the pair of the delayed states and their derivatives.
        sources: Integers shaped like `tau`, for a network: lagged[e] is x[sources[e]](t - tau[e]).
        events: An `Event` or several, which stop the solve or reset the state.
        diffusion: g(t, x, lagged, args) in Itô's dx = f dt + g dW, of shape (n,) or (n, k). It needs `dt`.
        key: A JAX random key or a seed, which decides the noise.
        rtol: The relative tolerance of each step: by default 1e-8, or 1e-5 in single precision.
        atol: The absolute tolerance, for all states or for each. By default it is rtol / 1000 of each state's
            largest size so far, so that it needs no units.
        dt: A fixed step, in place of the control of the error. Steps still end at discontinuities.
        jumps: Times at which `f` or the history jumps. Only those that a callback or a while loop hides
            need listing.
        dense: Whether to keep the whole solution, for `Solution.evaluate`.
        max_steps: The most steps to try. The default is 4 million, but under jit or vmap it is 16,383 for a
            derivative or for dense output.
        window: How many steps to keep for the delays, by default 4,096. A plain call grows it as needed.
        max_events: How many events to record, by default 1,024. A plain call grows it as needed.
        throw: Whether a failure raises an error. Otherwise it shows in `Solution.result`.
    """
    ts, events = checks.times(ts), as_events(events)
    if method not in (None, "explicit", "stiff"):
        raise JaxdelayError(f'method must be "explicit", "stiff" or None, but is {method!r}.')
    if neutral and any(event.reset for event in events):
        raise JaxdelayError(
            "A neutral equation cannot be reset: the derivative of a jump is an impulse. Stop at the event."
        )

    def traced(tau: Any, projection: np.ndarray | None = None) -> Functions:
        return traced_functions(f, history, tau, args, x0, sources, neutral, events, diffusion, projection)

    functions = traced(tau)
    control, n = _control(rtol, atol, dt, functions.state.size), functions.state.size
    jumps = checks.real_array("jumps", () if jumps is None else jumps).reshape(-1)
    require_room(len(ts), n, "outputs", "Ask for fewer times")
    max_steps, window, max_events = (
        None if count is None else checks.count(name, count, MOST_STEPS)
        for name, count in {"max_steps": max_steps, "window": window, "max_events": max_events}.items()
    )
    if diffusion is not None:
        options = {'method="stiff"': method == "stiff", "neutral": neutral, "events": events, "dense": dense}
        options |= {"jumps": len(jumps), "rtol": rtol is not None, "atol": atol is not None}
        if given := [name for name, used in options.items() if used]:
            raise JaxdelayError(
                f"Noise takes fixed Euler-Maruyama steps, and does not go with {given[0]}. Leave one out."
            )
        solution = solve_with_noise(functions, ts, control.dt, key, max_steps, window)
        return solution.result.raise_if_failed(solution) if throw else solution
    if key is not None:
        raise JaxdelayError("A key decides the noise, but there is none. Pass diffusion, or leave key out.")

    rules = rules_among(functions.tau) if dt is None and functions.sources is None else []

    def attempt(factor: int) -> Solution:
        finer = functions if factor == 1 else traced(*refined(functions.tau, rules, factor))
        problem = Problem(pose(finer, ts[0], jumps), ts, ts[-1], control)
        return with_room(problem, method, max_steps, window, max_events, bool(dense))

    solution = with_nodes(attempt, rules, control)
    return solution.result.raise_if_failed(solution) if throw else solution


def _control(rtol: Any, atol: Any, dt: Any, states: int) -> Control:
    atol = _positive("atol", atol, zero=True)
    if atol is not None and atol.shape not in ((), (1,), (states,)):
        raise JaxdelayError(f"atol must be a number or have shape ({states},), but has {atol.shape}.")
    return Control(_positive("rtol", rtol, zero=True), atol, _positive("dt", dt))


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
