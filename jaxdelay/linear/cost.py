"""The quadratic cost of a loop, and how far it lies above the optimum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import Result, Status, is_traced
from .controller import Controller, as_controller
from .lifting import Lifting
from .matrix_equations import Square, policy_value
from .model import Frame, LiftedModel
from .plant import DelaySystem
from .refinement import Trial, refine
from .resolution import require_liftable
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
    total = value(history, x0=x0)
    return total if not is_traced(stable) and stable else jnp.where(stable, total, np.inf)


def evaluate(
    plant: DelaySystem, controller: Any, Q: Any, R: Any, basis_size: int | None = None
) -> tuple[ModelValue, Bool[Array, ""]]:
    """A controller's value functional, and whether the loop is stable, without which that means nothing."""
    trial = _refined("cost", _evaluate, plant, controller, Q, R, basis_size)
    return trial.answer, trial.stable


def excess(plant: DelaySystem, controller: Any, Q: Any, R: Any, *, basis_size: int | None = None) -> Excess:
    """How much more `controller` costs than the optimum, as J/J* - 1; inf if it is unstable.

    `kick` sums the costs from a zero history with x(0) each column of B + ΣBd, and `constant` sums them from
    the histories that hold one state at 1.
    """
    return _refined("excess", _excess, plant, controller, Q, R, basis_size).answer


def _refined(name: str, solve: Any, plant: DelaySystem, controller: Any, Q: Any, R: Any, size: Any) -> Trial:
    checks.require_doubles(name)
    require_liftable(plant)
    law = as_controller(controller, plant)
    solve = functools.partial(solve, plant, law, *checks.weights(Q, R, plant.n, plant.m))
    trial, _, unresolved = refine(solve, plant, law, law.integral, size)
    return Result(unresolved * 1, CostStatus).raise_if_failed(trial)


@jax.jit
def _evaluate(
    plant: DelaySystem, law: Controller, Q: Any, R: Any, lifting: Lifting, frame: Frame | None
) -> Trial:
    model, K = LiftedModel.of(plant, lifting, frame), lifting.gain(law)
    P, stable = policy_value(model.F, model.G, model.weight(Q), R, model.from_z(K))
    value = ModelValue(model.value_on_z(P), lifting, plant.x_op, plant, K, R)
    return Trial(value, value.P, stable, model.cancels(P))


@jax.jit
def _excess(
    plant: DelaySystem, law: Controller, Q: Any, R: Any, lifting: Lifting, frame: Frame | None
) -> Trial:
    model = LiftedModel.of(plant, lifting, frame)
    K, best, found = model.optimum_without_integrators(Q, R)
    extra, stable = model.regret(model.from_z(lifting.gain(law)), K, R)
    doubtful = ~found | model.cancels(best)
    best, extra = model.value_on_z(best), model.value_on_z(extra)
    ratios = jnp.where(found, excess_ratios(excess_starts(plant, lifting), extra, best), np.nan)
    return Trial(Excess(*jnp.where(stable, ratios, np.inf)), best + extra, stable, doubtful)


def excess_starts(plant: DelaySystem, lifting: Lifting) -> tuple[Float[Array, "d m"], Float[Array, "d n"]]:
    """z after a kick through each input, and for each constant history."""
    return jnp.eye(lifting.dimension, plant.n) @ (plant.B + plant.Bd.sum(0)), lifting.constants


def excess_ratios(starts: tuple[Array, Array], extra: Square, best: Square) -> Float[Array, "2"]:
    """The value `extra` over the value `best`, summed over each group of `excess_starts`."""
    above, below = (jnp.stack([jnp.vdot(z, P @ z) for z in starts]) for P in (extra, best))
    return above / jnp.where(above == 0, 1, below)
