"""The lifted state z, in which value functionals are quadratic forms and controllers are gains."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from .basis import Kernel, Legendre, derivative_matrix, legendre
from .controller import Controller
from .plant import DelaySystem


class Lifting(eqx.Module):
    """The layout z = [x; c; d; e].

    c[a] = ∫ φ_a(θ) x(t+θ) dθ over `x_basis`, d likewise for u over `u_basis` (each function's channels lie
    together), and e holds the time integrals of the states listed in `integral`.
    """

    x_basis: Legendre
    u_basis: Legendre
    n: int = eqx.field(static=True)
    m: int = eqx.field(static=True)
    integral: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def blocks(self) -> tuple[slice, slice, slice, slice]:
        """Where x, c, d and e lie in z."""
        c = self.n * (1 + self.x_basis.dimension)
        d = c + self.m * self.u_basis.dimension
        return slice(0, self.n), slice(self.n, c), slice(c, d), slice(d, d + len(self.integral))

    @property
    def dimension(self) -> int:
        return self.blocks[-1].stop

    def kernels(self, matrix: Float[Array, "rows d"]) -> tuple[Kernel, Kernel]:
        """The kernels on past states and past inputs that `matrix @ z` applies."""
        _, c, d, _ = self.blocks
        return _kernel(matrix[:, c], self.x_basis, self.n), _kernel(matrix[:, d], self.u_basis, self.m)

    def controller(self, K: Float[Array, "m d"], **fields: Any) -> Controller:
        """The law u = -K z. `fields` are passed on to `Controller`."""
        x, _, _, e = self.blocks
        return Controller(K[:, x], *self.kernels(K), Ki=K[:, e], integral=self.integral, **fields)

    def gain(self, controller: Controller) -> Float[Array, "m d"]:
        """The K for which -K z is nearest to the controller's law.

        It is exact where the controller's pieces end where this lifting's do.
        """
        xp = checks.namespace(self, controller)
        Ki = controller.Ki @ np.equal.outer(controller.integral, self.integral).astype(float)
        return xp.hstack(
            [controller.K0, _row(controller.K1, self.x_basis), _row(controller.Ku, self.u_basis), Ki]
        )


def _kernel(block: Float[Array, "rows _"], basis: Legendre, channels: int) -> Kernel:
    return Kernel(basis, block.reshape(len(block), basis.dimension, channels).swapaxes(0, 1))


def _row(kernel: Kernel, basis: Legendre) -> Float[Array, "rows _"]:
    _, rows, channels = kernel.weights.shape
    if not kernel.basis.size or not basis.size:
        return np.zeros((rows, basis.dimension * channels))
    theta, weights = basis.quadrature((basis.size + kernel.basis.size) // 2 + 1)
    xp = checks.namespace(kernel, basis)
    return xp.einsum("qa,qrc->rac", weights[:, None] * basis(theta), kernel(theta)).reshape(rows, -1)


def transport(basis: Legendre) -> tuple[Float[Array, "a a"], Float[Array, " a"], Float[Array, "pieces 1+a"]]:
    """The tau method's model of one channel's history: (F, g, H) with c' = F c + g y.

    Row k of H reads the channel at the lag `basis.ends[k]` from [y; c]. Each piece's series gets one more
    term, which makes it equal to the piece's inflow at its recent end; its outflow is read off the other end.
    """
    N, pieces = basis.size, basis.pieces
    recent, old = legendre(np.array([1.0, 0.0]), N)
    sign = (-1.0) ** N
    # Both ends of every piece, on pieces of unit width, as rows over [y; c].
    ends = np.zeros((pieces + 1, 1 + pieces * N))
    ends[0, 0] = 1
    for k in range(pieces):
        ends[k + 1] = sign * ends[k]
        ends[k + 1, 1 + k * N : 1 + (k + 1) * N] = old - sign * recent
    flow = np.kron(ends[:-1], recent[:, None]) - np.kron(ends[1:], old[:, None])
    flow[:, 1:] -= np.kron(np.eye(pieces), derivative_matrix(N))
    scale = jnp.repeat(basis.widths**-0.5, N)
    columns = jnp.concatenate([jnp.ones(1), scale])
    flow = scale[:, None] * flow * columns
    return flow[:, 1:], flow[:, 0], ends[1:] * columns


def lift(plant: DelaySystem, lifting: Lifting) -> tuple[Float[Array, "d d"], Float[Array, "d m"]]:
    """(F, G) of the finite model z' = F z + G u. Each delay must be zero or the end of a piece."""
    n, m, size = lifting.n, lifting.m, lifting.dimension
    x, c, d, e = lifting.blocks
    u = slice(size, size + m)
    model = jnp.zeros((size, size + m)).at[x, x].set(plant.A).at[x, u].set(plant.B)
    for basis, now, past, matrices in (lifting.x_basis, x, c, plant.Ad), (lifting.u_basis, u, d, plant.Bd):
        if not basis.size:
            model = model.at[x, now].add(matrices.sum(0))
            continue
        F, g, H = transport(basis)
        eye = np.eye(matrices.shape[-1])
        nearest = jnp.abs(plant.tau[:, None] - jnp.append(0.0, basis.ends)).argmin(1)
        reads = jnp.vstack([np.eye(1, H.shape[1]), H])[nearest]
        delayed = jnp.einsum("ka,kij->iaj", reads, matrices).reshape(n, -1)
        model = model.at[past, past].set(jnp.kron(F, eye)).at[past, now].set(jnp.kron(g[:, None], eye))
        model = model.at[x, now].add(delayed[:, : len(eye)]).at[x, past].set(delayed[:, len(eye) :])
    model = model.at[e, x].set(np.eye(n)[list(lifting.integral)])
    return model[:, :size], model[:, size:]
