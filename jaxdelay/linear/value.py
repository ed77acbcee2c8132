"""The value functional: the cost to go from a history."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import checks
from .lifting import Lifting


class Value(eqx.Module):
    """V = x'P0 x + 2 x' ∫ P1(θ) x(t+θ) dθ + ∫∫ x(t+ξ)' P2(ξ,θ) x(t+θ) dξ dθ, which is z'P z."""

    P: Float[Array, "d d"]
    lifting: Lifting
    x_op: Float[Array, " n"]

    @property
    def P0(self) -> Float[Array, "n n"]:
        return self.P[..., : self.lifting.n, : self.lifting.n]

    def P1(self, theta: Any) -> Float[Array, "*theta n n"]:
        return self.lifting.kernels(self.P[: self.lifting.n])[0](theta)

    def P2(self, xi: Any, theta: Any) -> Float[Array, "*broadcast n n"]:
        basis, n, c = self.lifting.x_basis, self.lifting.n, self.lifting.blocks[1]
        block = self.P[c, c].reshape(basis.dimension, n, basis.dimension, n)
        return jnp.einsum("...a,aibj,...b->...ij", basis(xi), block, basis(theta))

    def __call__(self, history: Any, *, x0: Any = None) -> Float[Array, ""]:
        """The cost from `history` (a constant, or a function of t <= 0), with past inputs at rest."""
        z = lifted_history(self.lifting, history, x0, self.x_op)
        return z @ self.P @ z


def lifted_history(lifting: Lifting, history: Any, x0: Any, x_op: Float[Array, " n"]) -> Float[Array, " d"]:
    """z at t = 0, in deviations from `x_op`, with past inputs and integrators at rest."""
    basis = lifting.x_basis

    def at(t: Any) -> Any:
        return checks.shaped("history", history(t) if callable(history) else history, (lifting.n,))

    theta, weights = basis.quadrature(2 * basis.size + 32)
    c = (weights[:, None] * basis(theta)).T @ (jax.vmap(at)(theta) - x_op)
    x = (at(0.0) if x0 is None else checks.shaped("x0", x0, (lifting.n,))) - x_op
    return jnp.concatenate([x, c.reshape(-1), jnp.zeros(lifting.dimension - lifting.blocks[1].stop)])


class ModelValue(Value):
    plant: Any
    K: Float[Array, "m d"]
    R: Float[Array, "m m"]
