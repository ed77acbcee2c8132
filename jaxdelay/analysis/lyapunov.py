"""Lyapunov exponents, by Benettin's method on the past over one delay, as Farmer applied it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .. import checks
from ..compiled.staging import visible
from ..compiled.traced import bounded_jit
from ..results import JaxdelayError, Result
from ..solver.events import RightHandSide
from ..solver.functions import Functions, traced_functions
from ..solver.solution import SolveStatus
from ..solver.solve import solve

_RTOL = 1e-7
# The share of the duration in which the solution settles, and the same again for the perturbations.
_SETTLING = 0.05
# The perturbations are made orthogonal again after a delay, or after this many steps if that is longer.
_STEPS_BETWEEN = 30
# The Chebyshev points that hold the past: at least, if the steps cannot be counted, and at most.
_FEWEST_POINTS, _POINTS, _MOST_POINTS = 16, 96, 2048


def lyapunov_exponents(
    f: RightHandSide, history: Any, tau: Any, args: Any = None, *, duration: ArrayLike, count: int = 1
) -> Float[Array, " count"]:
    """The `count` largest Lyapunov exponents of the solution from `history`, in decreasing order.

    The arguments are those of `solve`. It runs from t = 0 for about `duration`, and the first tenth is a
    transient that does not count. On a chaotic attractor the error falls as 1 / sqrt(duration).
    """
    checks.require_doubles("lyapunov_exponents")
    duration, count = checks.shaped("duration", duration, ()), checks.count("count", count, 256)
    if (seen := visible(duration)) is not None and seen <= 0:
        raise JaxdelayError(f"duration must be positive, but is {seen:g}.")
    start, functions = _SETTLING * duration, traced_functions(f, history, tau, args)
    pilot = solve(f, history, start * np.linspace(0, 1, 512), tau, args, rtol=_RTOL, dense=True)
    delays = functions.tau
    # A delay that varies is given room to go beyond what it has been.
    window = 2 * jax.vmap(delays)(pilot.ts, pilot.xs).max() if callable(delays) else delays.max()
    step = start / pilot.stats["num_accepted_steps"]
    window, points, method = jnp.maximum(window, 1e-6 * step), _POINTS, None
    if (steps := visible(window / step)) is not None:
        points, method = (
            _FEWEST_POINTS * (1 + int(steps) // 32),
            "stiff" if pilot.stats["stiff"] else "explicit",
        )
    if (points := max(points, 4 * count)) > _MOST_POINTS:
        raise JaxdelayError(
            f"The delay spans {steps:,.0f} steps, and the limit is {2 * _MOST_POINTS:,}. Shorten the delay."
        )
    past = pilot.evaluate(start + window * _chebyshev(points))
    between = jnp.minimum(jnp.maximum(window, _STEPS_BETWEEN * step), jnp.maximum(window, start))
    times = start, window, between, duration
    exponents, code = _exponents(
        replace(functions, history=past[0]), past, *times, count=count, method=method
    )
    return Result(code, SolveStatus).raise_if_failed(exponents)


def _chebyshev(points: int) -> np.ndarray:
    """From -1 to 0."""
    return -(1 + np.cos(np.linspace(0, np.pi, points))) / 2


@bounded_jit
def _exponents(
    functions: Functions,
    past: Float[Array, "points n"],
    start: Array,
    window: Array,
    between: Array,
    end: Array,
    *,
    count: int,
    method: str | None,
) -> tuple[Float[Array, " count"], Int[Array, ""]]:
    nodes, tau = _chebyshev(len(past)), functions.tau
    weights = (-1.0) ** np.arange(len(past)) * np.r_[0.5, np.ones(len(past) - 2), 0.5]
    # Each state counts in units of its own size.
    units = jnp.abs(past).max(0)
    units = jnp.where(units > 0, units, 1)
    shape = functions.f.program.block.takes[2][0] if functions.sources is not None else (-1,)
    delays = (lambda t, x, _: tau(t, x).reshape(shape)) if callable(tau) else tau.reshape(shape)

    def later(t0: Array, past: Array) -> tuple[Array, Array]:
        def history(t: Array) -> Array:
            gaps = (t - t0) / window - nodes
            shares = weights / jnp.where(gaps == 0, 1e-100, gaps)  # The barycentric formula.
            return shares @ past / shares.sum()

        ts = jnp.append(t0, jnp.maximum(t0 + between + window * nodes, t0))
        solution = solve(
            lambda t, x, z, _: functions.f(t, x, z)[0],
            history,
            ts,
            delays,
            rtol=_RTOL,
            method=method,
            throw=False,
        )
        return solution.xs[1:], solution.result.code

    def turn(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        k, past, frame, growth, _ = carry

        def push(change: Array) -> tuple[Array, ...]:
            return jax.jvp(lambda y: later(start + k * between, y), [past], [units * change], has_aux=True)

        past, moved, code = jax.vmap(push, out_axes=(None, 0, None))(frame.T.reshape(count, *past.shape))
        frame, stretches = jnp.linalg.qr((moved / units).reshape(count, -1).T)
        return (
            k + 1,
            past,
            frame,
            growth + jnp.where(k < settling, 0, jnp.log(abs(stretches.diagonal()))),
            code,
        )

    settling = jnp.ceil(start / between)
    turns = jnp.maximum(jnp.round((end - start) / between), settling + 1)
    smooth = np.cos(np.outer(np.linspace(0, np.pi, len(past)), np.arange(count)))
    mixed = np.random.default_rng(0).normal(size=(count, past.shape[1] * count))
    frame = np.linalg.qr((smooth @ mixed).reshape(past.size, count))[0]
    first: tuple[Array, ...] = jnp.zeros(()), past, jnp.asarray(frame), jnp.zeros(count), jnp.int32(0)
    *_, growth, code = lax.while_loop(lambda carry: (carry[0] < turns) & (carry[-1] == 0), turn, first)
    return jnp.sort(growth / ((turns - settling) * between), descending=True), code
