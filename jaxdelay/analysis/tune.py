"""The best static gain, by gradient descent on the exact cost."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from .. import checks
from ..linear.controller import Controller, as_controller
from ..linear.cost import evaluate
from ..linear.design import Design, Report
from ..linear.lifting import Lifting
from ..linear.lqr import ModelIterates, lqr
from ..linear.matrix_equations import lyapunov, policy_value
from ..linear.plant import DelaySystem, require_plant
from ..linear.resolution import live_model
from ..linear.value import ModelValue
from ..results import JaxdelayError, Result, Status, is_traced

_MOST_ROUNDS = 40
_MOST_STEPS = 500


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
    require_plant(plant)
    Q, R = checks.weights(Q, R, plant.n, plant.m)
    free = np.ones((plant.m, plant.n)) if mask is None else checks.shaped("mask", mask, (plant.m, plant.n))
    if not free.size or not (is_traced(free) or np.isin(free, (0, 1)).all()):
        raise JaxdelayError("tune needs a plant with inputs, and a mask that holds only True and False.")
    optimal = lqr(plant, Q, R, basis_size=basis_size, throw=throw)
    best = optimal.value
    first = optimal.controller.K0 if initial is None else as_controller(initial, plant).K0
    start = None if history is None else best.lifted(history)
    gains, values, steps, discounts, converged = _tune(plant, Q, R, best, start, first, free)
    controller = Controller(gains[1], x_op=plant.x_op, u_op=plant.u_op, plant=plant)
    value, stable = evaluate(plant, controller, Q, R, basis_size)
    ours, optimum = (_mean_cost(v, best) if history is None else v(history) for v in (value, best))
    result, report = _verdict(stable, converged, ours, optimum, steps, discounts)
    padded = jnp.pad(gains, ((0, 0), (0, 0), (0, best.lifting.dimension - plant.n)))
    iterates = ModelIterates(padded, values, jnp.array(2), best.lifting, plant.x_op, plant.u_op, plant, R)
    design = Design(controller, value, iterates, result, report)
    return result.raise_if_failed(design) if throw else design


@jax.jit
def _verdict(stable: Any, converged: Any, cost: Any, optimum: Any, *counts: Any) -> tuple[Result, TuneReport]:
    result = Result.first((~stable, TuneStatus.NOT_STABILISED), (~converged, TuneStatus.NOT_CONVERGED))
    cost = jnp.where(stable, cost, np.inf)
    return result, TuneReport(cost, optimum, jnp.where(cost == optimum, 0, cost / optimum - 1), *counts)


def _constant_costs(value: ModelValue) -> Float[Array, " n"]:
    z = value.lifting.constants
    return ((value.P @ z) * z).sum(0)


def _shares(best: ModelValue) -> Float[Array, " n"]:
    """Each constant history's weight in the default objective. One that costs nothing gets none."""
    costs = _constant_costs(best)
    counted = costs > 1e-28 * costs.max()
    return counted / jnp.where(counted, costs * counted.sum(), 1)


@jax.jit
def _mean_cost(value: ModelValue, best: ModelValue) -> Float[Array, ""]:
    return _constant_costs(value) @ _shares(best)


@jax.jit
def _tune(plant: DelaySystem, Q: Any, R: Any, best: ModelValue, start: Any, first: Any, free: Any) -> Any:
    """(first and last gain, their values, steps, discount rates used, whether it converged)."""
    lifting: Lifting = best.lifting
    F, G = live_model(plant, lifting)
    n, eye = plant.n, np.eye(len(F))
    constants = lifting.constants[lifting.live]
    spread = constants * _shares(best) @ constants.T
    if start is not None:
        # One history may leave a mode unexcited, and nothing would then keep that mode stable.
        spread = 1e-8 * spread + jnp.outer(*[start[lifting.live]] * 2) / (start @ best.P @ start + 1e-300)
    # In these units a unit change in any entry costs about the same, whatever the units of x and u.
    seen, _ = lyapunov((F - G @ best.K[:, lifting.live]).T, spread)
    effort = jax.lax.stop_gradient(jnp.outer(jnp.diag(R), jnp.diag(seen)[:n]))
    unit = jnp.where(effort > 0, effort, 1) ** -0.5

    def value(theta: Array, discount: Any) -> tuple[Array, Array]:
        # While discounting, every state is weighed, so that none can drift to the edge of stability unseen.
        W = jnp.pad(Q + discount * jnp.diag(jnp.diag(best.P0)), (0, len(F) - n))
        return policy_value(F - discount * eye, G, W, R, gain(theta))

    def gain(theta: Array) -> Array:
        return jnp.pad(theta * unit * free, ((0, 0), (0, len(F) - n)))

    def objective(theta: Array, discount: Any = 0.0) -> Array:
        P, stable = value(theta, discount)
        return jnp.where(stable, jnp.log(jnp.vdot(P, spread) + 1e-300), np.inf)

    def solve(_: Any, theta: Array) -> Any:
        return _descend(objective, lambda theta: jnp.linalg.eigvals(F - G @ gain(theta)), theta)

    def tangent(linear: Any, change: Array) -> Array:
        hessian = jax.jacfwd(linear)(change).reshape(change.size, -1) + jnp.diag(1 - free.reshape(-1))
        return jnp.linalg.solve(hessian, change.reshape(-1)).reshape(change.shape)

    theta, (steps, discounts, slope) = jax.lax.custom_root(
        jax.grad(objective), first * free / unit, solve, tangent, has_aux=True
    )
    thetas = jnp.stack([first / unit, theta])
    values, stable = jax.vmap(value, (0, None))(jax.lax.stop_gradient(thetas), 0.0)
    values = jnp.where(stable[:, None, None], lifting.extend(values), np.inf)
    return (
        jnp.nan_to_num(thetas * unit * free),
        values,
        steps.astype(int),
        discounts.astype(int),
        slope <= 1e-5,
    )


def _descend(objective: Any, poles: Callable[[Array], Array], theta: Array) -> Any:
    """Minimise at falling discount rates, at each of which the last gain is stable, then at none."""

    def lower(carry: Any) -> Any:
        theta, discount, steps, rounds, _ = carry
        roots = poles(theta)
        growth, small = (
            roots.real.max(),
            1e-3 * jnp.maximum(abs(roots[roots.real.argmax()]), 1e-3 * abs(roots).mean()),
        )
        wanted = jnp.where(rounds == 0, 1.1 * growth + 100 * small, 0.8 * growth + 0.2 * discount)
        discount = jnp.where((growth < 0) & ((rounds > 0) | (growth < -1e-6 * small)), 0, wanted)
        tolerance = jnp.where(discount > 0, 1e-2, 1e-10)
        theta, taken, slope = _minimise(lambda theta: objective(theta, discount), theta, tolerance)
        return theta, discount, steps + taken, rounds + 1, slope

    start = theta, 1.0, 0, 0, np.inf
    theta, _, steps, rounds, slope = jax.lax.while_loop(
        lambda c: (c[1] > 0) & (c[3] < _MOST_ROUNDS), lower, start
    )
    return theta, (steps * 1.0, rounds - 1.0, slope)


def _minimise(
    objective: Callable[[Array], Array], theta: Array, tolerance: Any
) -> tuple[Array, Array, Array]:
    """L-BFGS until the gradient is below `tolerance` or no step helps: (minimiser, steps, slope)."""
    search = optax.scale_by_zoom_linesearch(max_linesearch_steps=40, initial_guess_strategy="one")
    optimiser = optax.lbfgs(linesearch=search)
    value_and_grad = optax.value_and_grad_from_state(objective)

    def step(carry: Any) -> Any:
        theta, state, count, _, _ = carry
        value, slope = value_and_grad(theta, state=state)
        move, state = optimiser.update(slope, state, theta, value=value, grad=slope, value_fn=objective)
        helps = (optax.tree.get(state, "value") - value <= 1e-9) & jnp.isfinite(move).all()
        slope = jnp.where(helps, optax.tree.get(state, "grad"), slope)
        return (
            jnp.where(helps, theta + move, theta),
            state,
            count + 1,
            abs(slope).max(),
            helps & (abs(move).max() > 1e-13),
        )

    def going(carry: Any) -> Bool[Array, ""]:
        _, _, count, slope, moving = carry
        return (count < _MOST_STEPS) & (slope > tolerance) & moving

    start: Any = theta, optimiser.init(theta), 0, np.inf, True
    theta, _, count, slope, _ = jax.lax.while_loop(going, step, start)
    return theta, count, slope
