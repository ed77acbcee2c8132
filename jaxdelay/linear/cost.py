"""The quadratic cost of a loop, and how far it lies above the optimum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import Result, Status
from .controller import Controller, as_controller
from .lifting import Lifting
from .matrix_equations import lyapunov, policy_value, riccati
from .plant import DelaySystem
from .resolution import Trial, live_model, refine
from .sampled import SampledController
from .value import ModelValue


class CostStatus(Status):
    SUCCESS = 0, "The cost converged."
    UNRESOLVED = (
        1,
        "The cost did not converge as the basis grew: the loop is very large, or very fast compared with "
        "its delays. Pass basis_size to accept an approximation. Under jit, pass one that is large enough.",
    )


class Excess(NamedTuple):
    """J/J* - 1 after a kick, and from constant histories."""

    kick: Float[Array, ""]
    constant: Float[Array, ""]


def cost(
    plant: DelaySystem,
    controller: Any,
    Q: Any,
    R: Any,
    history: Any,
    *,
    x0: Any = None,
    basis_size: int | None = None,
) -> Float[Array, ""]:
    """∫ x'Q x + u'R u dt from t = 0, in deviations from the plant's operating point; inf if unstable.

    Args:
        controller: A `Controller`, a `SampledController`, a static gain K with u = -K x, or None.
        history: The state for t <= 0: a constant, a function of t or a `Signal`. Past inputs are at rest.
        x0: The state at t = 0, where it differs from the end of the history.
        basis_size: Legendre functions per piece of history. By default it grows until the cost converges.
    """
    if isinstance(controller, SampledController):
        return jnp.asarray(controller.cost(Q, R, history, x0=x0, plant=plant))
    value, stable = evaluate(plant, controller, Q, R, basis_size)
    return _finite_if(stable, value(history, x0=x0))


def evaluate(
    plant: DelaySystem, controller: Any, Q: Any, R: Any, basis_size: int | None = None
) -> tuple[ModelValue, Bool[Array, ""]]:
    """A controller's value functional, and whether the loop is stable, without which that means nothing."""
    return _refined("cost", _evaluate, plant, controller, Q, R, basis_size)


def excess(plant: DelaySystem, controller: Any, Q: Any, R: Any, *, basis_size: int | None = None) -> Excess:
    """How much more `controller` costs than the optimum, as J/J* - 1; inf if it is unstable.

    `kick` sums the costs from a zero history with x(0) each column of B + ΣBd, and `constant` sums them from
    the histories that hold one state at 1.
    """
    return _refined("excess", _excess, plant, controller, Q, R, basis_size)


def _refined(name: str, solve: Any, plant: DelaySystem, controller: Any, Q: Any, R: Any, size: Any) -> Any:
    checks.require_doubles(name)
    law = as_controller(controller, plant)
    solve = functools.partial(solve, plant, law, *checks.weights(Q, R, plant.n, plant.m))
    answer, _, unresolved = refine(solve, plant, law, law.integral, size)
    return answer if size is not None else Result(unresolved * 1, CostStatus).raise_if_failed(answer)


@jax.jit
def _finite_if(stable: Any, value: Any) -> Any:
    return jnp.where(stable, value, np.inf)


@jax.jit
def _evaluate(plant: DelaySystem, law: Controller, Q: Any, R: Any, lifting: Lifting) -> Trial:
    (F, G), K = live_model(plant, lifting), lifting.gain(law)
    P, stable = policy_value(F, G, jnp.pad(Q, (0, len(F) - len(Q))), R, K[:, lifting.live])
    P = lifting.extend(P)
    return Trial((ModelValue(P, lifting, plant.x_op, plant, K, R), stable), P, stable)


@jax.jit
def _excess(plant: DelaySystem, law: Controller, Q: Any, R: Any, lifting: Lifting) -> Trial:
    F, G = live_model(plant, lifting)
    K = lifting.gain(law)[:, lifting.live]
    improve, k = jnp.linalg.solve(R, G.T), len(F) - len(lifting.integral)
    best, found = riccati(F[:k, :k], G[:k] @ improve[:, :k], jnp.pad(Q, (0, k - len(Q))))
    best = jnp.pad(best, (0, len(F) - k))
    # J - J* is the cost of the difference between the laws, so no digits cancel however small it is.
    difference = K - improve @ best
    extra, stable = lyapunov(F - G @ K, difference.T @ R @ difference)
    best, extra = lifting.extend(best), lifting.extend(extra)
    kicks = jnp.pad(plant.B + plant.Bd.sum(0), ((0, len(best) - plant.n), (0, 0)))
    ratios = (_ratio(jnp.vdot(z, extra @ z), jnp.vdot(z, best @ z)) for z in (kicks, lifting.constants))
    answer = Excess(*(jnp.where(stable, jnp.where(found, ratio, np.nan), np.inf) for ratio in ratios))
    return Trial(answer, best + extra, stable)


def _ratio(extra: Float[Array, ""], best: Float[Array, ""]) -> Float[Array, ""]:
    return extra / jnp.where(extra == 0, 1, best)
