"""A plant under feedback, written as one equation in y = [x; e; u], where e holds the integrators."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..controller import Controller
from ..plant import DelaySystem


class Loop(eqx.Module):
    """E y' = Σ_k A[k] y(t - lags[k]) + ∫ K(θ) y(t+θ) dθ + offset + drive(t), about the plant's operating point.

    E is one on the rows of x and e, and zero on those of u, which are the only rows that K acts on. `lags`
    holds zero, the plant's delays, and then the far end of each piece of K. Piece j starts at the lag with
    index `near[j]`, and `K[j]` are its weights on the Legendre functions of the unit interval.
    """

    lags: Float[Array, " lags"]
    A: Float[Array, "1+delays d d"]
    K: Float[Array, "pieces size m d"]
    offset: Float[Array, " d"]
    near: tuple[int, ...] = eqx.field(static=True)

    @property
    def far(self) -> np.ndarray:
        return len(self.A) + np.arange(len(self.near))

    @property
    def E(self) -> Float[np.ndarray, " d"]:
        m, d = self.K.shape[-2:]
        return 1.0 * (np.arange(d) < d - m)


def close_loop(plant: DelaySystem, controller: Controller) -> Loop:
    n, m, count = plant.n, plant.m, len(controller.integral)
    d = n + count + m
    x, u = np.eye(d)[:n], np.eye(d)[d - m :]
    control = jnp.hstack([-controller.K0, -controller.Ki, -np.eye(m)])
    now = jnp.vstack([plant.A @ x + plant.B @ u, x[list(controller.integral)], control])
    A = jnp.concatenate([now[None], x.T @ (plant.Ad @ x + plant.Bd @ u)])

    size = max(controller.K1.basis.size, controller.Ku.basis.size)
    lags, near, K = [jnp.zeros(1), plant.tau], [], [jnp.zeros((0, size, m, d))]
    # The controller measures from its own operating point.
    shift = (plant.x_op - controller.x_op) @ x + (plant.u_op - controller.u_op) @ u
    offset = (now @ shift).at[:n].set(0.0)
    for kernel, channels in (controller.K1, x), (controller.Ku, u):
        basis = kernel.basis
        if basis.size:
            first = len(A) + len(near)
            near += [0, *range(first, first + basis.pieces - 1)]
            lags.append(basis.ends)
            weights = -(kernel.weights @ channels).reshape(basis.pieces, basis.size, m, d)
            weights /= jnp.sqrt(basis.widths)[:, None, None, None]
            K.append(jnp.pad(weights, [(0, 0), (0, size - basis.size), (0, 0), (0, 0)]))
            offset += basis.widths @ weights[:, 0] @ shift @ u
    return Loop(jnp.concatenate(lags), A, jnp.concatenate(K), offset, tuple(near))


class Source(eqx.Module):
    """A user's function of t, in time since the start and as a deviation from `origin`."""

    function: Any
    start: Float[Array, ""]
    origin: Float[Array, " channels"]

    def __call__(self, times: Float[Array, " times"]) -> Float[Array, "times channels"]:
        values = jax.vmap(lambda t: jnp.asarray(self.function(t), float).reshape(-1))(self.start + times)
        return values - self.origin


class Drive(eqx.Module):
    """All that acts on the loop from outside. `history` gives x before the start, and `x0` at it."""

    history: Source
    x0: Float[Array, " n"]
    u: Source
    disturbance: Source

    def initial(self, d: int) -> Float[Array, " d"]:
        return jnp.pad(self.x0, (0, d - len(self.x0)))

    def before(self, times: Float[Array, " times"], d: int) -> Float[Array, "times d"]:
        """y before the start."""
        return jnp.pad(self.history(jnp.minimum(times, 0.0)), [(0, 0), (0, d - len(self.x0))])

    def after(self, times: Float[Array, " times"], d: int) -> Float[Array, "times d"]:
        """The forcing from the start on."""
        times = jnp.maximum(times, 0.0)
        push, u = self.disturbance(times), self.u(times)
        return jnp.hstack([push, jnp.zeros((len(times), d - push.shape[1] - u.shape[1])), u])
