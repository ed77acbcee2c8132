"""A plant under feedback, written as one equation in y = [x; e; u], where e holds the integrators."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...compiled.records import STATIC, record
from ..controller import Controller
from ..plant import DelaySystem


@record
class Loop:
    """The right side Σ_k A[k] y(t - lags[k]) + ∫ K(θ) y(t+θ) dθ + offset, about the plant's operating point.

    It is the derivative of x and e, and the value of u, whose rows are the only ones that K acts on. `lags`
    holds zero, the plant's delays, and then the far end of each piece of K. Piece j starts at the lag with
    index `near[j]`, and `K[j]` are its weights on the Legendre functions of the unit interval.
    """

    lags: Float[Array, " lags"]
    A: Float[Array, "1+delays d d"]
    K: Float[Array, "pieces size m d"]
    offset: Float[Array, " d"]
    near: tuple[int, ...] = field(metadata=STATIC)

    @property
    def m(self) -> int:
        return self.K.shape[2]

    @property
    def d(self) -> int:
        return len(self.offset)

    @property
    def differential(self) -> Bool[np.ndarray, " d"]:
        """The rows of x and e."""
        return np.arange(self.d) < self.d - self.m

    @property
    def sides(self) -> np.ndarray:
        """The indices in `lags` of each piece's far end (row 0) and near end (row 1)."""
        return np.array([len(self.A) + np.arange(len(self.near)), self.near], dtype=int)

    @property
    def widths(self) -> Float[Array, " pieces"]:
        far, near = self.lags[self.sides]
        return far - near

    def on_inputs(self, u: Float[Array, "times m"]) -> Float[Array, "times d"]:
        """A value of the inputs as one of y."""
        return jnp.pad(u, [(0, 0), (self.d - self.m, 0)])

    def rate(self) -> float:
        """About how fast the loop can move, in any units. The arrays must be concrete."""
        gains, rest = np.abs(self.A).sum(0), self.d - self.m
        closed = gains[:rest, :rest] + gains[:rest, rest:] @ gains[rest:, :rest]
        return float(np.abs(np.linalg.eigvals(closed)).max())


def close_loop(plant: DelaySystem, controller: Controller, tracking: bool) -> tuple[Loop, Any]:
    """The loop and, if `tracking`, the matrix through which a change of set point enters it."""
    xp = checks.namespace(plant, controller)
    n, m = plant.n, plant.m
    d = n + len(controller.integral) + m
    x, u = np.eye(d)[:n], np.eye(d)[d - m :]
    law = xp.vstack(
        [x[list(controller.integral)], xp.hstack([-controller.K0, -controller.Ki, np.zeros((m, m))])]
    )
    now = xp.vstack([plant.A @ x + plant.B @ u, law])
    A = xp.concatenate([now[None], x.T @ (plant.Ad @ x + plant.Bd @ u)])

    size = max(controller.K1.basis.size, controller.Ku.basis.size)
    near: list[int] = []
    lags, K = [np.zeros(1), plant.tau], [np.zeros((0, size, m, d))]
    # What a constant y adds to the controller's rows.
    steady = xp.vstack([0 * x, law]) - u.T @ u
    for kernel, channels in (controller.K1, x), (controller.Ku, u):
        basis, first = kernel.basis, len(A) + len(near)
        if basis.size:
            near += [0, *range(first, first + basis.pieces - 1)]
            lags.append(basis.ends)
            weights = -(kernel.weights @ channels).reshape(basis.pieces, basis.size, m, d)
            weights = weights / xp.sqrt(basis.widths)[:, None, None, None]
            K.append(xp.pad(weights, [(0, 0), (0, size - basis.size), (0, 0), (0, 0)]))
            steady = steady + u.T @ xp.tensordot(basis.widths, weights[:, 0], 1)
    # The controller measures from its own operating point.
    offset = steady @ ((plant.x_op - controller.x_op) @ x + (plant.u_op - controller.u_op) @ u)
    reference = -steady @ (x.T + u.T @ controller.feedforward) if tracking else None
    return Loop(xp.concatenate(lags), A, xp.concatenate(K), offset, tuple(near)), reference
