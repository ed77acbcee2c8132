"""The best static gain, by gradient descent on the exact cost."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import checks
from ..design.lqr import ModelIterates, lqr
from ..linear.controller import Controller, as_controller
from ..linear.cost import evaluate
from ..linear.design import Design, Report
from ..linear.matrix_equations import lyapunov, policy_value
from ..linear.model import LiftedModel
from ..linear.plant import DelaySystem, with_evidence
from ..linear.resolution import require_liftable
from ..linear.value import ModelValue
from ..results import JaxdelayError, Result, Status, is_traced
from .descent import Descent, descend


class TuneStatus(Status):
    SUCCESS = 0, "The gain is a local minimum of the cost."
    NOT_STABILISED = (
        1,
        "No stabilising static gain with this mask was found, and there may be none. Free more entries, "
        "start from another `initial`, or use the controller with memory that lqr returns.",
    )
    NOT_CONVERGED = (
        2,
        "The gain stabilises but did not settle: the cost may keep falling towards the edge of stability. "
        "Weigh every state in Q, or start from another `initial`.",
    )


class TuneReport(Report):
    """The tuned gain's `cost` beside the `optimum` of all controllers, and `excess`, their ratio less 1."""

    cost: Float[Array, ""]
    optimum: Float[Array, ""]
    excess: Float[Array, ""]
    steps: Int[Array, ""]
    discounts: Int[Array, ""]

    def rows(self) -> list[tuple[str, str]]:
        start = (
            f"unstable, stabilised through {int(self.discounts)} discount rates"
            if self.discounts
            else "stable"
        )
        return [
            ("cost", f"{float(self.cost):.6g}"),
            ("with memory (lqr)", f"{float(self.optimum):.6g}"),
            ("excess", f"{float(self.excess):.3%}"),
            ("first gain", start),
            ("L-BFGS steps", str(int(self.steps))),
        ]


def tune(
    plant: DelaySystem,
    Q: Any,
    R: Any,
    *,
    history: Any = None,
    initial: Any = None,
    mask: Any = None,
    basis_size: int | None = None,
    throw: bool = True,
) -> Design:
    """A static gain, u = -K0 x, at a local minimum of the cost. The report compares it with `lqr`'s optimum.

    Args:
        history: The history whose cost is minimised. By default it is the mean over the constant histories of
            one state each, scaled so that the optimal cost of each is one.
        initial: The gain to start from, which need not stabilise. By default it is K0 of the optimum.
        mask: True where the gain is free. The other entries are zero.
        basis_size, throw: As for `lqr`.
    """
    checks.require_doubles("tune")
    require_liftable(plant)
    Q, R = checks.weights(Q, R, plant.n, plant.m)
    free = np.ones((plant.m, plant.n)) if mask is None else checks.shaped("mask", mask, (plant.m, plant.n))
    if not free.size or not (is_traced(free) or np.isin(free, (0, 1)).all()):
        raise JaxdelayError("tune needs a plant with inputs, and a mask that holds only True and False.")
    optimal = lqr(with_evidence(plant, None), Q, R, basis_size=basis_size, throw=throw)
    best = optimal.value
    first = optimal.controller.K0 if initial is None else as_controller(initial, plant).K0
    start = None if history is None else best.lifted(history)
    controller, iterates, descent = _tune(plant, Q, R, best, start, first, free)
    value, stable = evaluate(plant, controller, Q, R, basis_size)
    costs = _mean_costs(value, best) if history is None else (value(history), best(history))
    design = Design(controller, value, iterates, *_verdict(stable, descent, *costs))
    return design.result.raise_if_failed(design) if throw else design


@jax.jit
def _verdict(stable: Any, descent: Descent, cost: Any, optimum: Any) -> tuple[Result, TuneReport]:
    settled = descent.slope <= 1e-5
    result = Result.first((~stable, TuneStatus.NOT_STABILISED), (~settled, TuneStatus.NOT_CONVERGED))
    cost = jnp.where(stable, cost, np.inf)
    excess = jnp.where(cost == optimum, 0, cost / optimum - 1)
    return result, TuneReport(cost, optimum, excess, descent.steps.astype(int), descent.discounts.astype(int))


def _constant_costs(value: ModelValue) -> Float[Array, " n"]:
    z = value.lifting.constants
    return ((value.P @ z) * z).sum(0)


def _shares(best: ModelValue) -> Float[Array, " n"]:
    """Each constant history's weight in the default objective. One that costs nothing gets none."""
    costs = _constant_costs(best)
    counted = costs > 1e-28 * costs.max()
    return counted / jnp.where(counted, costs * counted.sum(), 1)


@jax.jit
def _mean_costs(value: ModelValue, best: ModelValue) -> tuple[Array, Array]:
    return _constant_costs(value) @ _shares(best), _constant_costs(best) @ _shares(best)


def _spread(best: ModelValue, start: Float[Array, " d"] | None) -> Float[Array, "d d"]:
    """The second moment of the lifted states that the cost starts from, without the unread histories."""
    constants = best.lifting.constants[best.lifting.live]
    spread = constants * _shares(best) @ constants.T
    if start is None:
        return spread
    # One history may leave a mode unexcited, and nothing would then keep that mode stable.
    live = start[best.lifting.live]
    return 1e-8 * spread + jnp.outer(live, live) / (start @ best.P @ start + 1e-300)


@jax.jit
def _tune(
    plant: DelaySystem, Q: Any, R: Any, best: ModelValue, start: Any, first: Any, free: Any
) -> tuple[Controller, ModelIterates, Descent]:
    model, spread = LiftedModel.of(plant, best.lifting), _spread(best, start)
    F, G, states = model.F, model.G, jnp.eye(plant.n, len(model.F))
    # In these units a unit change in any entry costs about the same, whatever the units of x and u.
    seen, _ = lyapunov((F - G @ model.from_z(best.K)).T, spread)
    effort = jax.lax.stop_gradient(jnp.outer(jnp.diag(R), jnp.diag(seen)[: plant.n]))
    unit = jnp.where(effort > 0, effort, 1) ** -0.5

    def gain(theta: Array) -> Array:
        return (theta * unit * free) @ states

    def value(theta: Array, discount: Any) -> tuple[Array, Array]:
        # While discounting, every state is weighed, so that none can drift to the edge of stability unseen.
        W = model.weight(Q + discount * jnp.diag(jnp.diag(best.P0)))
        return policy_value(F - discount * jnp.eye(len(F)), G, W, R, gain(theta))

    def objective(theta: Array, discount: Any) -> Array:
        P, stable = value(theta, discount)
        return jnp.where(stable, jnp.log(jnp.vdot(P, spread) + 1e-300), np.inf)

    theta, descent = descend(objective, lambda theta: F - G @ gain(theta), first * free / unit, free)
    thetas = jnp.nan_to_num(jnp.stack([first / unit, theta]))
    values, stable = jax.vmap(value, (0, None))(jax.lax.stop_gradient(thetas), 0.0)
    values = jnp.where(stable[:, None, None], model.value_on_z(values), np.inf)
    gains, point = model.to_z(gain(thetas)), (plant.x_op, plant.u_op)
    controller = Controller(gains[1, :, : plant.n], x_op=plant.x_op, u_op=plant.u_op, plant=plant)
    return controller, ModelIterates(gains, values, jnp.array(2), best.lifting, *point, plant, R), descent
