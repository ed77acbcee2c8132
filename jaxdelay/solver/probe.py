"""A second copy of the state that keeps the steps short enough for the gradients.

Steps chosen for the solution alone can be far too long for its derivatives: at an equilibrium, or where a
parameter of zero hides a fast input. So a solve that is being differentiated also integrates the response to
one arbitrary change in the history and the parameters, and controls the error of that too.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..compiled.switches import Switched
from ..signals import Signal


class Probe(NamedTuple):
    """The change in the history, and in those arrays of the right-hand side that are varied."""

    history: Float[Array, " n"]
    rhs: Switched

    @classmethod
    def of(cls, rhs: Switched, varied: Switched, x0: Float[Array, " n"]) -> Probe:
        return cls(arbitrary(x0), jax.tree.map(lambda y, v: v if v is None else arbitrary(y), rhs, varied))

    def response(self, rhs: Switched, t: Array, point: Any, change: Any, modes: Array) -> Float[Array, " n"]:
        """The change in the slope at `point`. It is never differentiated itself."""
        if rhs.function.uses("custom_vjp_call"):  # Probing needs forward mode.
            return jnp.zeros_like(self.history)
        rhs, t, point, change = lax.stop_gradient((rhs, t, point, change))
        varied = jax.tree.map(lambda y, change: None if change is None else y, rhs, self.rhs)
        _, response = jax.jvp(
            lambda varied, point: eqx.combine(varied, rhs)(t, *point, modes=modes)[0],
            (varied, point),
            (self.rhs, change),
        )
        # Nor may it fail the solve, by growing without bound or where f has no derivative.
        return jnp.where(jnp.abs(response) < np.finfo(response.dtype).max ** 0.75, response, 0)


def with_change(signal: Signal, varied: bool) -> Signal:
    """A signal that carries the change in its values along a last axis."""
    return Signal(signal.ts, jnp.stack([signal.values, varied * arbitrary(signal.values)], -1), signal.hold)


def arbitrary(value: Array) -> Array:
    """A change of about the size of `value`, in no special direction."""
    size = lax.stop_gradient(jnp.abs(value))
    # A reduction over a long array would keep the loop from compiling as one function.
    typical = size.ravel()[:1000].max(initial=0)
    size = jnp.where(size > 0, size, jnp.where(typical > 0, typical, 1))
    return size * jnp.sin(1 + 2.4 * jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
