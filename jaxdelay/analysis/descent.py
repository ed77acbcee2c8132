"""Minimising a loop's cost over its gains, from a start that need not be stable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

_MOST_ROUNDS = 40
_MOST_STEPS = 500

# The cost of some gains when the future is discounted at some rate; inf if that does not converge.
Objective = Callable[[Array, Any], Float[Array, ""]]


class Descent(NamedTuple):
    """L-BFGS steps, discount rates and the last gradient's size. `custom_root` needs them all as floats."""

    steps: Float[Array, ""]
    discounts: Float[Array, ""]
    slope: Float[Array, ""]


def descend(
    objective: Objective, loop: Callable[[Array], Array], theta: Array, free: Array
) -> tuple[Array, Descent]:
    """A local minimum over the `free` entries, with implicit derivatives. `loop` gives the loop's matrix."""

    def tangent(linear: Any, change: Array) -> Array:
        hessian = jax.jacfwd(linear)(change).reshape(change.size, -1) + jnp.diag(1 - free.reshape(-1))
        return jnp.linalg.solve(hessian, change.reshape(-1)).reshape(change.shape)

    slope = jax.grad(lambda theta: objective(theta, 0.0))
    return jax.lax.custom_root(
        slope, theta, lambda _, theta: _undiscount(objective, loop, theta), tangent, has_aux=True
    )


def _undiscount(objective: Objective, loop: Callable[[Array], Array], theta: Array) -> tuple[Array, Descent]:
    """Minimise at falling discount rates, at each of which the last gain is stable, then at none."""

    def lower(carry: Any) -> Any:
        theta, discount, (steps, discounts, _) = carry
        roots, first = jnp.linalg.eigvals(loop(theta)), discounts < 0
        growth = roots.real.max()
        scale = jnp.maximum(abs(roots[roots.real.argmax()]), 1e-3 * abs(roots).mean())
        wanted = jnp.where(first, 1.1 * growth + 0.1 * scale, 0.8 * growth + 0.2 * discount)
        discount = jnp.where(growth < -1e-9 * scale * first, 0, wanted)
        tolerance = jnp.where(discount > 0, 1e-2, 1e-10)
        theta, taken, slope = _minimise(lambda theta: objective(theta, discount), theta, tolerance)
        return theta, discount, Descent(steps + taken, discounts + 1, slope)

    def going(carry: Any) -> Bool[Array, ""]:
        _, discount, descent = carry
        return (discount > 0) & (descent.discounts + 1 < _MOST_ROUNDS)

    start: Any = theta, 1.0, Descent(*jnp.array([0, -1, np.inf]))
    theta, _, descent = jax.lax.while_loop(going, lower, start)
    return theta, descent


def _minimise(
    objective: Callable[[Array], Array], theta: Array, tolerance: Any
) -> tuple[Array, Array, Array]:
    """L-BFGS until the gradient is below `tolerance` or no step helps: (minimiser, steps, slope)."""
    search = optax.scale_by_zoom_linesearch(max_linesearch_steps=40, initial_guess_strategy="one")
    # From a single history the cost is ill-conditioned, and the usual memory of ten steps stalls.
    optimiser = optax.lbfgs(memory_size=min(3 * theta.size + 4, 100), linesearch=search)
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
