"""The quadratic cost of a loop, and how far it lies above the optimum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import Result, Status, is_traced
from ..signals import Signal
from .controller import Controller, as_controller, reads_outputs, sensors
from .history import state
from .lifting import Lifting
from .matrix_equations import Square, policy_value
from .model import Frame, LiftedModel
from .plant import DelaySystem
from .refinement import Trial, refine
from .resolution import require_liftable
from .sampled import SampledController
from .value import ModelValue
from .weights import state_weight
from .wiring import Wiring, reads_state, state_feedback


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
        Q: It weighs what the controller measures, or the outputs if there is none. A Q whose size fits only
            the states, or only the outputs, weighs those.
        history: The state for t <= 0: a constant, a function of t or a `Signal`. Past inputs are at rest.
        x0: The state at t = 0, where it differs from the end of the history.
        basis_size: Legendre functions per piece of history. By default it grows until the cost converges.
    """
    if isinstance(controller, SampledController):
        return jnp.asarray(controller.cost(Q, R, history, x0=x0, plant=plant))
    value, stable = evaluate(plant, controller, Q, R, basis_size)
    if value.lifting.n > plant.n:
        history, x0 = _with_memory(plant, as_controller(controller, plant), history, x0)
    total = value(history, x0=x0)
    return total if not is_traced(stable) and stable else jnp.where(stable, total, np.inf)


def _memory(plant: DelaySystem, law: Controller) -> Float[Array, "augmented n"]:
    """From a constant state to that state followed by the controller's own, at rest with it."""
    wiring, observer = Wiring.of(plant, law), law.observer
    states, read = np.eye(len(wiring.A[0]) - len(wiring.w) - plant.m, plant.n), sensors(law, plant)
    if observer is None:
        return jnp.asarray(states)
    own = wiring.estimates.T @ observer.rest[:, : len(read)] + wiring.e.T @ observer.head_start
    return states + own[: len(states)] @ read


def _with_memory(plant: DelaySystem, law: Controller, history: Any, x0: Any) -> tuple[Any, Any]:
    """A history and a first state of the plant together with its controller."""
    n = plant.n
    end = state(history, 0.0, n) if callable(history) else checks.real_array("history", history) + np.zeros(n)
    own = _memory(plant, law)[n:] @ (end - plant.x_op)
    x0 = None if x0 is None else jnp.append(checks.shaped("x0", x0, (n,)), own)
    if isinstance(history, Signal):
        values = jnp.reshape(history.values, (len(history.ts), n))
        return Signal(history.ts, jnp.hstack([values, jnp.tile(own, (len(values), 1))]), history.hold), x0
    if callable(history):
        return jax.tree_util.Partial(lambda own, t: jnp.append(state(history, t, n), own), own), x0
    return jnp.append(end, own), x0


def evaluate(
    plant: DelaySystem, controller: Any, Q: Any, R: Any, basis_size: int | None = None
) -> tuple[ModelValue, Bool[Array, ""]]:
    """A controller's value functional, and whether the loop is stable, without which that means nothing."""
    trial = _refined("cost", _evaluate, plant, controller, Q, R, basis_size)
    return trial.answer, trial.stable


def excess(plant: DelaySystem, controller: Any, Q: Any, R: Any, *, basis_size: int | None = None) -> Excess:
    """How much more `controller` costs than the optimum, as J/J* - 1; inf if it is unstable.

    `kick` sums the costs from a zero history with x(0) each column of B + ΣBd, and `constant` sums them from
    the histories that hold one state at 1. J* is that of `lqr`, which knows the whole state.
    """
    law = as_controller(controller, plant)
    if reads_state(plant, law):
        return _refined("excess", _excess, plant, controller, Q, R, basis_size).answer
    on_states = state_weight(Q, plant, reads_outputs(law, plant))
    best = _refined("excess", _optimum, plant, np.zeros((plant.m, plant.n)), on_states, R, basis_size).answer
    value, stable = evaluate(plant, law, Q, R, basis_size)
    kicks = jnp.eye(value.lifting.dimension, plant.n) @ (plant.B + plant.Bd.sum(0))
    costs = jnp.stack(
        [jnp.vdot(z, value.P @ z) for z in (kicks, value.lifting.constants @ _memory(plant, law))]
    )
    return Excess(*jnp.where(stable, costs / best - 1, np.inf))


def _refined(name: str, solve: Any, plant: DelaySystem, controller: Any, Q: Any, R: Any, size: Any) -> Trial:
    checks.require_doubles(name)
    require_liftable(plant)
    law = as_controller(controller, plant)
    Q = state_weight(Q, plant, controller is None or reads_outputs(law, plant))
    plant, law = state_feedback(plant, law)
    Q, R = checks.namespace(Q).pad(Q, (0, plant.n - len(Q))), checks.weight("R", R, plant.m, definite=True)
    solve = functools.partial(solve, plant, law, Q, R)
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


@jax.jit
def _optimum(
    plant: DelaySystem, _law: Controller, Q: Any, R: Any, lifting: Lifting, frame: Frame | None
) -> Trial:
    """The least cost with the whole state known, summed over each group of `excess_starts`."""
    model = LiftedModel.of(plant, lifting, frame)
    _, P, found = model.optimum_without_integrators(Q, R)
    best = model.value_on_z(P)
    costs = jnp.stack([jnp.vdot(z, best @ z) for z in excess_starts(plant, lifting)])
    return Trial(jnp.where(found, costs, np.nan), best, found, ~found | model.cancels(P))


def excess_starts(plant: DelaySystem, lifting: Lifting) -> tuple[Float[Array, "d m"], Float[Array, "d n"]]:
    """z after a kick through each input, and for each constant history."""
    return jnp.eye(lifting.dimension, plant.n) @ (plant.B + plant.Bd.sum(0)), lifting.constants


def excess_ratios(starts: tuple[Array, Array], extra: Square, best: Square) -> Float[Array, "2"]:
    """The value `extra` over the value `best`, summed over each group of `excess_starts`."""
    above, below = (jnp.stack([jnp.vdot(z, P @ z) for z in starts]) for P in (extra, best))
    return above / jnp.where(above == 0, 1, below)
