"""The quadratic cost of a loop, and how far it lies above the optimum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import Result, Status
from .controller import Controller, as_controller
from .lifting import Lifting, lift
from .matrix_equations import lyapunov, riccati
from .plant import DelaySystem
from .resolution import Trial, refine
from .value import ModelValue


class CostStatus(Status):
    SUCCESS = 0, "The cost converged."
    UNRESOLVED = (
        1,
        "The cost did not converge as the basis grew, because the loop is very fast compared with its delays or "
        "very large. Pass basis_size to accept an approximation; under jit, pass one that is large enough.",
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
        controller: A `Controller`, a static gain K with u = -K x, or None.
        history: The state for t <= 0: a constant, a function of t or a `Signal`. Past inputs are at rest.
        x0: The state at t = 0, where it differs from the end of the history.
        basis_size: Legendre functions per piece of history. By default it grows until the cost converges.
    """
    value, stable = _refined("cost", _evaluate, plant, controller, Q, R, basis_size)
    return _finite_if(stable, value(history, x0=x0))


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
    F, G = lift(plant, lifting)
    K = lifting.gain(law)
    P, stable = lyapunov(F - G @ K, jnp.pad(Q, (0, len(F) - len(Q))) + K.T @ R @ K)
    return Trial((ModelValue(P, lifting, plant.x_op, plant, K, R), stable), P, stable)


@jax.jit
def _excess(plant: DelaySystem, law: Controller, Q: Any, R: Any, lifting: Lifting) -> Trial:
    F, G = lift(plant, lifting)
    K, (x, c, _, e) = lifting.gain(law), lifting.blocks
    improve, rest = jnp.linalg.solve(R, G.T), slice(e.start)
    best, found = riccati(F[rest, rest], G[rest] @ improve[:, rest], jnp.pad(Q, (0, e.start - len(Q))))
    best = jnp.pad(best, (0, len(lifting.integral)))
    # J - J* is the cost of the difference between the laws, so no digits cancel however small it is.
    difference = K - improve @ best
    extra, stable = lyapunov(F - G @ K, difference.T @ R @ difference)
    constants = jnp.kron(jnp.append(1.0, lifting.x_basis.integrals)[:, None], np.eye(plant.n))
    starts = (x, plant.B + plant.Bd.sum(0)), (slice(c.stop), constants)
    ratios = (_ratio(*(jnp.vdot(z, P[k, k] @ z) for P in (extra, best))) for k, z in starts)
    answer = Excess(*(jnp.where(stable, jnp.where(found, ratio, np.nan), np.inf) for ratio in ratios))
    return Trial(answer, best + extra, stable)


def _ratio(extra: Float[Array, ""], best: Float[Array, ""]) -> Float[Array, ""]:
    return extra / jnp.where(extra == 0, 1, best)
