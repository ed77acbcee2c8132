"""The entry point: check the arguments, pose the problem, and run it with enough room."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .. import checks
from ..compiled.buffers import padded, standard_length
from ..compiled.staging import visible
from ..results import JaxdelayError, Result, is_traced
from .decisions import LONGEST_STEP
from .derivatives import Outcome, run
from .distributed import MOST_NODES, refined, rules_among, shortfall
from .events import Event, RightHandSide, as_events
from .functions import Functions, traced_functions
from .limits import Limits, Method, require_room
from .problem import Control, Problem
from .radau import RADAU
from .runge_kutta import DORMAND_PRINCE
from .solution import Solution, SolveStatus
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
        jumps: Times at which `f` or the history jumps. Only those hidden in a callback or a while loop need it.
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
            "A neutral equation cannot be reset, since the derivative of a jump is an impulse. Stop at the event."
        )
    given = {"x0": x0, "sources": sources, "neutral": neutral, "events": events, "diffusion": diffusion}
    functions = traced_functions(f, history, tau, args, **given)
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

    def attempt(functions: Functions) -> Solution:
        problem = Problem(pose(functions, ts[0], jumps), ts, ts[-1], control)
        return _with_room(problem, method, max_steps, window, max_events, bool(dense))

    solution, factor = attempt(functions), 1
    rules = rules_among(functions.tau) if dt is None and functions.sources is None else []
    while rules:
        lack = shortfall(rules, _frequency(solution, control)) / factor
        if (needed := visible(lack)) is not None and not needed > 1:
            break
        if needed is None or (factor := factor * math.ceil(2 * needed)) * rules[0].nodes > MOST_NODES:
            code = jnp.where(
                solution.result.ok & (lack > 1), int(SolveStatus.TOO_FEW_NODES), solution.result.code
            )
            xs = jnp.where(code == SolveStatus.TOO_FEW_NODES, jnp.nan, solution.xs)
            solution = replace(solution, xs=xs, result=Result(code, SolveStatus))
            break
        finer, projection = refined(functions.tau, rules, factor)
        solution = attempt(traced_functions(f, history, finer, args, projection=projection, **given))
    return solution.result.raise_if_failed(solution) if throw else solution


def _with_room(
    problem: Problem,
    method: str | None,
    max_steps: int | None,
    window: int | None,
    max_events: int | None,
    dense: bool,
) -> Solution:
    """Try again with more room, or with the stiff formula. Under jit or vmap there is only one try."""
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
        happened = [(y if is_traced(y) else np.asarray(y))[:count] for y in (*events, indices)]
    return Solution(*_cut(ts, xs), *happened, stats, result, pieces, history, pieces and reached)


@jax.jit
def _cut(ts: Array, xs: Array) -> tuple[Array, Array]:
    return jnp.asarray(ts), xs[: len(ts)]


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
