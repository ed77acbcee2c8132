"""The best static gain, by gradient descent on the exact cost."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import checks
from ..design.detuning import checked_bound
from ..design.lqr import ModelIterates, lqr
from ..linear.controller import Controller, as_controller
from ..linear.cost import evaluate
from ..linear.design import Design, Report
from ..linear.matrix_equations import lyapunov, policy_value
from ..linear.model import LiftedModel
from ..linear.plant import DelaySystem, on_host, with_evidence
from ..linear.resolution import require_liftable
from ..linear.value import ModelValue
from ..results import JaxdelayError, Result, Status, is_traced
from .constrained import Grid, Response, Stack, Vector, least_cost, open_loop, open_loop_grid
from .descent import Descent, descend
from .peaks import sensitivity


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
    TOO_SENSITIVE = (
        3,
        "No static gain with this mask was found that keeps Ms within max_sensitivity. Raise it, free more "
        "entries, or start from another `initial`.",
    )


class TuneReport(Report):
    """The tuned gain's `cost` beside the `optimum` of all controllers, and `excess`, their ratio less 1.

    `sensitivity` is Ms where that had a bound, and else NaN.
    """

    cost: Float[Array, ""]
    optimum: Float[Array, ""]
    excess: Float[Array, ""]
    steps: Int[Array, ""]
    discounts: Int[Array, ""]
    sensitivity: Float[Array, ""]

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
            *[("Ms", f"{float(self.sensitivity):.4g}")] * bool(self.sensitivity > 0),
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
    max_sensitivity: float | None = None,
    basis_size: int | None = None,
    throw: bool = True,
) -> Design:
    """A static gain, u = -K0 x, at a local minimum of the cost. The report compares it with `lqr`'s optimum.

    Args:
        history: The history whose cost is minimised. By default it is the mean over the constant histories of
            one state each, scaled so that the optimal cost of each is one.
        initial: The gain to start from, which need not stabilise. By default it is K0 of the optimum.
        mask: True where the gain is free. The other entries are zero.
        max_sensitivity: A bound on Ms, under which the cost is minimised.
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
    gains, theta, descent = _descend(plant, Q, R, best, start, first, free)
    Ms, bound = np.nan, np.inf
    if max_sensitivity is not None:
        bound = checked_bound(max_sensitivity, theta)
        theta, descent, Ms = _within(bound, plant, gains, theta, descent)
    controller, iterates = _tuned(plant, gains, first, theta)
    value, stable = evaluate(plant, controller, Q, R, basis_size)
    costs = _mean_costs(value, best) if history is None else (value(history), best(history))
    design = Design(controller, value, iterates, *_verdict(stable, descent, *costs, Ms, bound))
    return design.result.raise_if_failed(design) if throw else design


@jax.jit
def _verdict(
    stable: Any, descent: Descent, cost: Any, optimum: Any, Ms: Any, bound: Any
) -> tuple[Result, TuneReport]:
    result = Result.first(
        (~stable, TuneStatus.NOT_STABILISED),
        (~(descent.slope <= 1e-5), TuneStatus.NOT_CONVERGED),
        (Ms > bound, TuneStatus.TOO_SENSITIVE),
    )
    cost = jnp.where(stable, cost, np.inf)
    excess = jnp.where(cost == optimum, 0, cost / optimum - 1)
    counts = descent.steps.astype(int), descent.discounts.astype(int)
    return result, TuneReport(cost, optimum, excess, *counts, Ms)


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


class _Gains(NamedTuple):
    """The static gains as a function of θ, in whose units a change in any entry costs about the same."""

    model: LiftedModel
    spread: Float[Array, "d d"]
    unit: Float[Array, "m n"]
    free: Float[Array, "m n"]
    Q: Float[Array, "n n"]
    R: Float[Array, "m m"]
    best_P0: Float[Array, "n n"]

    def gain(self, theta: Array) -> Array:
        return (theta * self.unit * self.free) @ jnp.eye(len(self.Q), len(self.model.F))

    def loop(self, theta: Array) -> Array:
        return self.model.F - self.model.G @ self.gain(theta)

    def value(self, theta: Array, discount: Any) -> tuple[Array, Array]:
        # While discounting, every state is weighed, so that none can drift to the edge of stability unseen.
        F, W = self.model.F, self.model.weight(self.Q + discount * jnp.diag(jnp.diag(self.best_P0)))
        return policy_value(F - discount * jnp.eye(len(F)), self.model.G, W, self.R, self.gain(theta))

    def objective(self, theta: Array, discount: Any) -> Array:
        P, stable = self.value(theta, discount)
        return jnp.where(stable, jnp.log(jnp.vdot(P, self.spread) + 1e-300), np.inf)


@jax.jit
def _descend(
    plant: DelaySystem, Q: Any, R: Any, best: ModelValue, start: Any, first: Any, free: Any
) -> tuple[_Gains, Float[Array, "m n"], Descent]:
    model, spread = LiftedModel.of(plant, best.lifting), _spread(best, start)
    seen, _ = lyapunov((model.F - model.G @ model.from_z(best.K)).T, spread)
    effort = jax.lax.stop_gradient(jnp.outer(jnp.diag(R), jnp.diag(seen)[: plant.n]))
    gains = _Gains(model, spread, jnp.where(effort > 0, effort, 1) ** -0.5, free, Q, R, best.P0)
    return gains, *descend(gains.objective, gains.loop, first * free / gains.unit, free)


@jax.jit
def _tuned(plant: DelaySystem, gains: _Gains, first: Any, theta: Any) -> tuple[Controller, ModelIterates]:
    model, thetas = gains.model, jnp.nan_to_num(jnp.stack([first / gains.unit, theta]))
    values, stable = jax.vmap(gains.value, (0, None))(jax.lax.stop_gradient(thetas), 0.0)
    values = jnp.where(stable[:, None, None], model.value_on_z(values), np.inf)
    K, point = model.to_z(gains.gain(thetas)), (plant.x_op, plant.u_op)
    controller = Controller(K[1, :, : plant.n], x_op=plant.x_op, u_op=plant.u_op, plant=plant)
    return controller, ModelIterates(K, values, jnp.array(2), model.lifting, *point, plant, gains.R)


_cost_and_slope = jax.jit(jax.value_and_grad(lambda theta, gains: gains.objective(theta, 0.0)))


class _Bounded:
    """The `Structure` of a static gain, whose parameters are the entries of θ."""

    def __init__(self, plant: DelaySystem, gains: _Gains):
        self.plant, self.gains = on_host(plant).replaced(C=None, disturbance=None), gains
        self.omega, self.scale = (
            open_loop_grid(self.plant)[0],
            np.asarray(gains.unit) * np.asarray(gains.free),
        )
        self.G = open_loop(self.plant, self.omega)

    def controller(self, theta: Vector) -> Controller:
        return Controller(theta.reshape(self.scale.shape) * self.scale)

    def loop_gain(self, thetas: Stack, omega: Grid, G: Response) -> Response:
        return np.einsum(
            "kmn,wnj->kwmj", thetas.reshape(-1, *self.scale.shape) * self.scale, G, optimize=True
        )

    def cost(self, theta: Vector) -> tuple[float, Vector]:
        cost, slope = map(np.asarray, _cost_and_slope(theta.reshape(self.scale.shape), self.gains))
        # The line search needs a number to back away from.
        return (float(cost), slope.reshape(-1)) if np.isfinite(cost) else (1e3, 0 * theta)


def _within(
    bound: float, plant: DelaySystem, gains: _Gains, theta: Float[Array, "m n"], descent: Descent
) -> tuple[Float[Any, "m n"], Descent, float]:
    """θ, moved to the least cost within the bound if it is outside, with its descent and its Ms."""
    structure, flat = _Bounded(plant, gains), np.nan_to_num(np.ravel(theta))
    if not bound < (Ms := sensitivity(structure.plant, structure.controller(flat))[0]) < np.inf:
        return theta, descent, Ms
    found = least_cost(structure, flat, bound)
    return found.theta.reshape(theta.shape), descent._replace(slope=0 * descent.slope), found.sensitivity
