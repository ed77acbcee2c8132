"""The lifted model in the coordinates that suit its matrix equations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Bool, Float

from .lifting import Lifting, lift
from .matrix_equations import Square, lyapunov, optimum
from .plant import DelaySystem
from .weights import default_integral_weight


class Frame(NamedTuple):
    """Coordinates ξ = T z, with z = back ξ."""

    T: Square
    back: Square


class LiftedModel(NamedTuple):
    """ξ' = F ξ + G u, where ξ is z without its unread histories, and in `frame` if there is one.

    The integrators come last in any frame. Gains and values are on ξ unless stated.
    """

    F: Square
    G: Float[Array, "d m"]
    lifting: Lifting
    frame: Frame | None = None

    @classmethod
    def of(cls, plant: DelaySystem, lifting: Lifting, frame: Frame | None = None) -> LiftedModel:
        F, G = lift(plant, lifting)
        if lifting.unread:
            F, G = F[lifting.live][:, lifting.live], G[lifting.live]
        if frame is not None:
            F, G = _without_noise(frame.T @ F @ frame.back, 1e-13), _without_noise(frame.T @ G, 1e-11, axis=0)
        return cls(F, G, lifting, frame)

    def from_z(self, K: Float[Any, "... z"]) -> Float[Any, "... d"]:
        """A gain on z as a gain on ξ."""
        K = K[..., self.lifting.live] if self.lifting.unread else K
        return K if self.frame is None else K @ self.frame.back

    def to_z(self, K: Float[Array, "... d"]) -> Float[Array, "... z"]:
        """A gain on ξ as a gain on z."""
        K = K if self.frame is None else K @ self.frame.T
        if not self.lifting.unread:
            return K
        source = np.full(self.lifting.dimension, self.lifting.dimension)
        source[self.lifting.live] = np.arange(len(self.F))
        return jnp.take(K, source, -1, mode="fill", fill_value=0)

    def value_on_z(self, P: Float[Array, "... d d"]) -> Float[Array, "... z z"]:
        return self.to_z(self.to_z(P).mT).mT

    def weight(self, Q: Float[Array, "n n"]) -> Square:
        """The W for which ξ'W ξ is x'Q x."""
        states = self.from_z(jnp.eye(len(Q), self.lifting.dimension))
        W = states.T @ Q @ states
        return W if self.frame is None else _without_noise(W, 1e-14)

    def weight_with_integrators(self, Q: Float[Array, "n n"], R: Float[Array, "m m"], given: Any) -> Square:
        """`weight`, with the `given` weight on the integrators, or their default for None."""
        integral, W = self.lifting.integral, self.weight(Q)
        if not integral:
            return W
        if given is None:
            _, P, _ = self.optimum_without_integrators(Q, R)
            given = default_integral_weight(Q, self.value_on_z(P), integral)
        return W.at[-len(integral) :, -len(integral) :].set(given)

    def optimum_without_integrators(
        self, Q: Float[Array, "n n"], R: Float[Array, "m m"]
    ) -> tuple[Float[Array, "m d"], Square, Bool[Array, ""]]:
        extra = len(self.lifting.integral)
        k = len(self.F) - extra
        K, P, found = optimum(self.F[:k, :k], self.G[:k], self.weight(Q)[:k, :k], R)
        return jnp.pad(K, ((0, 0), (0, extra))), jnp.pad(P, (0, extra)), found

    def regret(
        self, K: Float[Array, "m d"], best: Float[Array, "m d"], R: Float[Array, "m m"]
    ) -> tuple[Square, Bool[Array, ""]]:
        """How far the value of K lies above that of the optimal gain `best`, and whether K stabilises.

        It is the cost of the difference between the two laws, so no digits cancel however small it is.
        """
        return lyapunov(self.F - self.G @ K, (K - best).T @ R @ (K - best))

    def cancels(self, P: Square) -> Bool[Array, ""]:
        """Whether the value of what flows into the histories is a difference that costs P many digits."""
        inflows = jnp.hstack([self.F[:, : self.lifting.n], self.G])
        return ~((abs(inflows) * (abs(P) @ abs(inflows)) - 1e7 * inflows * (P @ inflows)).sum(0) <= 0).all()


def _without_noise(matrix: Array, share: float, axis: int | None = None) -> Array:
    """Zeros where a change of frame left rounding errors, which would pass for a slow pole or a weak gain."""
    noise = abs(matrix) <= share * abs(matrix).max(axis, initial=0)
    return matrix - jax.lax.stop_gradient(noise * matrix)


def closed_loop(plant: DelaySystem, controller: Any, lifting: Lifting) -> Square:
    """The lifted loop's matrix, which is computed by NumPy unless something is traced."""
    model = LiftedModel.of(plant, lifting)
    return model.F if controller is None else model.F - model.G @ model.from_z(lifting.gain(controller))


def modal_frame(plant: DelaySystem, lifting: Lifting) -> Frame:
    """Schur coordinates, in which the modes that outlast the delay are states of their own.

    Such a mode is a prediction of the state over the delay. Where it grows by much in that time, an input
    reaches it only as a small difference between large entries of z.
    """
    F = LiftedModel.of(plant, lifting).F
    k, span = len(F) - len(lifting.integral), lifting.span
    balanced, (units, _) = scipy.linalg.matrix_balance(F[:k, :k], permute=False, separate=True)
    _, Z, _ = scipy.linalg.schur(balanced, sort=lambda real, _: real * span < -1)
    integrators = np.eye(len(F) - k)
    return Frame(*(scipy.linalg.block_diag(part, integrators) for part in (Z.T / units, units[:, None] * Z)))
