"""A second copy of the state that keeps the steps short enough for the gradients.

Steps chosen for the solution alone can be far too long for its derivatives: at an equilibrium, or where a
parameter of zero hides a fast input. So a solve that is being differentiated also integrates the response to
one arbitrary change in the history and the parameters, and controls the error of that too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .equation import Equation


def with_probe(equation: Equation, varied: Equation) -> Equation:
    """`equation` with the probe. `varied` is None at the leaves that the derivative holds fixed."""
    change = _arbitrary(equation.x0)
    history = equation.history
    history = _History(history, change) if callable(history) else jnp.concatenate([history, change])
    rhs = _Rhs(
        equation.rhs, jax.tree.map(lambda y, v: v if v is None else _arbitrary(y), equation.rhs, varied.rhs)
    )
    return replace(equation, rhs=rhs, history=history, x0=jnp.concatenate([equation.x0, change]))


class _History(eqx.Module):
    history: Callable[[Array], Array]
    change: Array

    def __call__(self, t: Array) -> Array:
        return jnp.concatenate([self.history(t), self.change])


class _Rhs(eqx.Module):
    rhs: Callable[..., Array]
    change: Any

    def __call__(self, t: Array, x: Array, lagged: Array, pieces: Array) -> Array:
        # The probe itself is never differentiated.
        rhs, t_, x_, lagged_ = lax.stop_gradient((self.rhs, t, x, lagged))
        varied = jax.tree.map(lambda y, change: None if change is None else y, rhs, self.change)
        _, response = jax.jvp(
            lambda varied, x, lagged: eqx.combine(varied, rhs)(t_, x, lagged, pieces),
            (varied, x_[:1], lagged_[:, :1]),
            (self.change, x_[1:], lagged_[:, 1:]),
        )
        # Nor may it fail the solve, by growing without bound or where f has no derivative.
        response = jnp.where(jnp.abs(response) < np.finfo(x.dtype).max ** 0.75, response, 0)
        return jnp.concatenate([self.rhs(t, x[:1], lagged[:, :1], pieces), response])


def _arbitrary(value: Array) -> Array:
    """A change of about the size of `value`, in no special direction."""
    size = lax.stop_gradient(jnp.abs(value))
    size = jnp.where(size > 0, size, jnp.where(size.any(), size.max(initial=0), 1))
    return size * jnp.sin(1 + 2.4 * jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
