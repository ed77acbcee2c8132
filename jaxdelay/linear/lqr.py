"""The optimal controller of a known plant."""

import functools
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .. import checks
from ..results import Result, Status
from .controller import Controller, as_controller
from .design import Design, Iterates, Report
from .iteration import Gain, iterate
from .lifting import Lifting
from .matrix_equations import Square, policy_value, riccati, riccati_solution
from .plant import DelaySystem, require_plant
from .resolution import Trial, live_model, refine
from .value import ModelValue, Value
from .weights import integral_action, state_weight

# Convergence is quadratic, so after a step this small only rounding errors are left.
_DELTA = 1e-7


class LqrStatus(Status):
    SUCCESS = 0, "The optimal controller was found."
    NOT_STABILISABLE = (
        1,
        "The plant cannot be stabilised, or no stabilising law is optimal: an unstable mode is out of the "
        "inputs' reach, or Q does not weigh a mode on the imaginary axis. Check B, Bd and `integral`, or "
        "weigh every state.",
    )
    UNSTABLE_INITIAL = (
        2,
        "The first gain (`initial`) does not stabilise the plant. Pass a stabilising one, with u = -K x, or "
        "leave it out to solve directly.",
    )
    ITERATION_STALLED = (
        3,
        "Policy iteration did not converge from this first gain. Leave `initial` out to solve directly.",
    )
    UNRESOLVED = (
        4,
        "The answer did not converge as the basis grew: the plant is very large, or very fast compared with "
        "its delays. Pass basis_size to accept an approximation. Under jit, pass one that is large enough.",
    )


class LqrReport(Report):
    """How `lqr` solved. `error` is its estimate of the value's relative error, or NaN for a given size."""

    basis_size: Int[Array, ""]
    pieces: Int[Array, ""]
    dimension: Int[Array, ""]
    error: Float[Array, ""]
    improvements: Int[Array, ""]

    def rows(self) -> list[tuple[str, str]]:
        steps = int(self.improvements)
        chosen = "as given" if np.isnan(self.error) else f"refined to a relative error of {self.error:.0e}"
        return [
            ("method", f"policy iteration, {steps} improvements" if steps else "direct Riccati solution"),
            ("basis size", f"{int(self.basis_size)}, {chosen}"),
            ("pieces of history", str(int(self.pieces))),
            ("lifted states", str(int(self.dimension))),
        ]


class ModelIterates(Iterates):
    """Iterates whose values know the plant."""

    plant: DelaySystem
    R: Float[Array, "m m"]

    @property
    def values(self) -> list[Value]:
        rows = zip(self.P[: len(self)], self.K, strict=False)
        return [ModelValue(P, self.lifting, self.x_op, self.plant, K, self.R) for P, K in rows]


def lqr(
    plant: DelaySystem,
    Q: Any,
    R: Any,
    *,
    initial: Any = None,
    basis_size: int | None = None,
    integral: Any = (),
    integral_weight: Any = None,
    throw: bool = True,
) -> Design:
    """The controller that minimises ∫ x'Q x + u'R u dt, among those that stabilise `plant`.

    Args:
        Q, R: Each a number, a diagonal or a matrix.
        initial: A stabilising gain or `Controller`. Policy iteration starts from it and keeps every iterate.
            Without it the Riccati equation is solved directly.
        basis_size: Legendre functions per piece of history. By default it grows until the answer converges.
        integral: Indices of the states to hold at their setpoints by integral action.
        integral_weight: The weight on those integrals. By default they act a few times more slowly than the
            loop without them.
        throw: Whether a failure raises. Otherwise it shows in `design.result`.
    """
    checks.require_doubles("lqr")
    require_plant(plant)
    Q, R = checks.weights(Q, R, plant.n, plant.m)
    integral, weight = integral_action(integral, integral_weight, Q, plant.m)
    first = None if initial is None else as_controller(initial, plant)
    solve = functools.partial(_solve, plant, Q, R, weight, first)
    design, error, unresolved = refine(solve, plant, first, integral, basis_size)
    if basis_size is None:
        design = _with_error(design, error, unresolved)
    return design.result.raise_if_failed(design) if throw else design


def _with_error(design: Design, error: Any, unresolved: Any) -> Design:
    xp = checks.namespace(unresolved, design.result)
    result = Result(xp.where(unresolved, int(LqrStatus.UNRESOLVED), design.result.code), LqrStatus)
    return replace(design, result=result, report=replace(cast(LqrReport, design.report), error=error))


@jax.jit
def _solve(
    plant: DelaySystem, Q: Any, R: Any, weight: Any, first: Controller | None, lifting: Lifting
) -> Trial:
    F, G = live_model(plant, lifting)
    improve = jnp.linalg.solve(R, G.T)
    S = G @ improve
    W = state_weight(F, S, Q, lifting.integral, weight)
    if first is None:
        P, stable = riccati(F, S, W)
        Ks, Ps, count = (improve @ P)[None], P[None], jnp.ones((), int)
        result = Result.first((~stable, LqrStatus.NOT_STABILISABLE))
    else:
        # Only the limit is differentiated, implicitly.
        *model, K = jax.lax.stop_gradient((F, G, W, R, lifting.gain(first)[:, lifting.live]))
        Ks, Ps, count, stable, converged = iterate(functools.partial(_policy_step, *model), K, _DELTA)
        P = riccati_solution(F, S, W, Ps[-1])
        result = Result.first(
            (~stable & (count == 1), LqrStatus.UNSTABLE_INITIAL),
            (~stable, LqrStatus.NOT_STABILISABLE),
            (~converged, LqrStatus.ITERATION_STALLED),
        )
    K, Ks = (lifting.extend(gain, (-1,)) for gain in (improve @ P, Ks))
    P, Ps = lifting.extend(P), lifting.extend(Ps)
    pieces = max(lifting.x_basis.pieces, lifting.u_basis.pieces)
    design = Design(
        lifting.controller(K, x_op=plant.x_op, u_op=plant.u_op, plant=plant),
        ModelValue(P, lifting, plant.x_op, plant, K, R),
        ModelIterates(Ks, Ps, count, lifting, plant.x_op, plant.u_op, plant, R),
        result,
        LqrReport(*(jnp.asarray(x) for x in (lifting.size, pieces, len(F), np.nan, count - 1))),
    )
    return Trial(design, P, stable)


def _policy_step(
    F: Square, G: Float[Array, "d m"], W: Square, R: Float[Array, "m m"], K: Gain
) -> tuple[Square, Gain, Bool[Array, ""]]:
    """Policy evaluation, then policy improvement."""
    P, stable = policy_value(F, G, W, R, K)
    return P, jnp.linalg.solve(R, G.T @ P), stable
