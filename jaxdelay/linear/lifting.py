"""The lifted state z, in which value functionals are quadratic forms and controllers are gains."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from .basis import Kernel, Legendre, derivative_matrix, legendre
from .controller import Controller
from .plant import DelaySystem

# Lags closer than this share of the longest are one end of a piece.
SAME_LAG = 2e-6


class Lifting(eqx.Module):
    """The layout z = [x; c; d; e].

    c[a] = ∫ φ_a(θ) x(t+θ) dθ over `x_basis`, d likewise for u over `u_basis` (each function's channels lie
    together), and e holds the time integrals of the states listed in `integral`. Nothing depends on
    the past of the states listed in `unread`, so solvers can leave it out.
    """

    x_basis: Legendre
    u_basis: Legendre
    n: int = eqx.field(static=True)
    m: int = eqx.field(static=True)
    integral: tuple[int, ...] = eqx.field(static=True, default=())
    unread: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def blocks(self) -> tuple[slice, slice, slice, slice]:
        """Where x, c, d and e lie in z."""
        c = self.n * (1 + self.x_basis.dimension)
        d = c + self.m * self.u_basis.dimension
        return slice(0, self.n), slice(self.n, c), slice(c, d), slice(d, d + len(self.integral))

    @property
    def dimension(self) -> int:
        return self.blocks[-1].stop

    @property
    def size(self) -> int:
        """Legendre functions per piece, or zero without any history."""
        return max(self.x_basis.size, self.u_basis.size)

    @property
    def live(self) -> np.ndarray:
        """The indices of z without the unread histories."""
        starts = self.n * np.arange(1, 1 + self.x_basis.dimension)
        return np.delete(np.arange(self.dimension), np.add.outer(starts, np.array(self.unread, int)))

    @property
    def constants(self) -> Float[Array, "d n"]:
        """z for each history that holds one state at 1, with past inputs and integrators at rest."""
        z = jnp.kron(jnp.append(1.0, self.x_basis.integrals)[:, None], np.eye(self.n))
        return jnp.pad(z, ((0, self.dimension - len(z)), (0, 0)))

    def restrict(self, matrix: Float[Array, "d d"]) -> Float[Array, "live live"]:
        return matrix[self.live][:, self.live] if self.unread else matrix

    def extend(
        self, matrix: Float[Array, "... live"], axes: tuple[int, ...] = (-2, -1)
    ) -> Float[Array, "... d"]:
        """`matrix` with zeros for the unread histories along `axes`."""
        source = np.full(self.dimension, self.dimension)
        source[self.live] = np.arange(len(self.live))
        for axis in axes if self.unread else ():
            matrix = jnp.take(matrix, source, axis, mode="fill", fill_value=0)
        return matrix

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


def _row(kernel: Kernel, basis: Legendre) -> Float[Array | np.ndarray, "rows _"]:
    _, rows, channels = kernel.weights.shape
    if not kernel.basis.size or not basis.size:
        return np.zeros((rows, basis.dimension * channels))
    xp = checks.namespace(kernel, basis)
    theta, weights = basis.quadrature((basis.size + kernel.basis.size) // 2 + 1)
    # Where an end of the kernel's pieces all but meets one of the basis's, the sliver between them counts as
    # a point mass. It is negligible in value, but carries part of the derivative with respect to a delay.
    own = xp.asarray(kernel.basis.ends)
    nearest = xp.asarray(basis.ends)[abs(own[:, None] - basis.ends).argmin(1)]
    sliver = xp.where(abs(own - nearest) <= SAME_LAG * basis.span, own - nearest, 0)
    functions = xp.hstack([weights, sliver, -sliver])[:, None] * basis(xp.hstack([theta, -nearest, -nearest]))
    values = kernel(xp.hstack([theta, -own, -own * (1 + 1e-13)]))
    return xp.einsum("qa,qrc->rac", functions, values).reshape(rows, basis.dimension * channels)


@functools.cache
def _unit_transport(size: int, pieces: int, active: int) -> tuple[np.ndarray, np.ndarray]:
    """On pieces of unit width, as rows over [y; c]: c', and the coefficients of each piece's series."""
    recent, old = legendre(np.array([1.0, 0.0]), active + 1)
    inflow, flows = np.eye(1, 1 + pieces * size)[0], []
    series = np.zeros((pieces, size + 1, len(inflow)))
    for k in range(pieces):
        used, idle = np.split(np.eye(size, len(inflow), 1 + k * size), [active])
        series[k, : active + 1] = closed = np.vstack([used, (inflow - recent[:-1] @ used) / recent[-1]])
        flows += [(derivative_matrix(active + 1).T @ closed)[:-1], -idle]
        inflow = old @ closed
    return np.vstack(flows), series


def transport(
    basis: Legendre, lags: Float[Array, " lags"], active: Any = None
) -> tuple[Float[Array, "a 1+a"], Float[Array, "lags 1+a"]]:
    """The tau method's model of one channel y: the rows over [y; c] that give c' and y(t - lags).

    Each piece's series gets one more term, which makes it equal to the piece's inflow at its recent end. Its
    outflow is read off the other end, and a lag is read off the series of the piece that it lies in.
    """
    if active is None:
        flow, series = _unit_transport(basis.size, basis.pieces, basis.size)
    else:
        every = [_unit_transport(basis.size, basis.pieces, size) for size in range(basis.size + 1)]
        flow, series = jax.tree.map(lambda *tables: jnp.asarray(np.stack(tables))[active], *every)
    ends, widths = jnp.asarray(basis.ends), jnp.asarray(basis.widths)
    columns = jnp.append(1.0, jnp.repeat(widths**-0.5, basis.size))
    piece = (lags[:, None] > ends[:-1]).sum(1)
    s, degree = (ends[piece] - lags) / widths[piece], np.arange(basis.size + 1)
    # Just past the window the tangent serves, where the series itself would blow up.
    values = legendre(jnp.where(s < 0, 0, s), len(degree)) * (
        1 - jnp.where(s < 0, s, 0)[:, None] * degree * (degree + 1)
    )
    reads = jnp.einsum("ka,kac->kc", values, jnp.asarray(series)[piece])
    return columns[1:, None] * flow * columns, reads * columns


def lift(
    plant: DelaySystem, lifting: Lifting, active: tuple[Any, Any] = (None, None)
) -> tuple[Float[Array, "d d"], Float[Array, "d m"]]:
    """(F, G) of the finite model z' = F z + G u. The delays must lie within the lifting's windows.

    Costs and gains converge geometrically only if each delay is zero or the end of a piece.
    `active` holds basis sizes for x and u, which may be traced, up to the lifting's own. The model is then
    the one at those sizes, padded with states that decay by themselves.
    """
    n, m, size = lifting.n, lifting.m, lifting.dimension
    x, c, d, e = lifting.blocks
    u = slice(size, size + m)
    model = jnp.zeros((size, size + m)).at[x, x].set(plant.A).at[x, u].set(plant.B)
    channels = (lifting.x_basis, active[0], x, c, plant.Ad), (lifting.u_basis, active[1], u, d, plant.Bd)
    for basis, used, now, past, matrices in channels:
        if not basis.size:
            model = model.at[x, now].add(matrices.sum(0))
            continue
        flow, reads = transport(basis, plant.tau, used)
        width = matrices.shape[-1]
        delayed = jnp.einsum("ka,kij->iaj", reads, matrices).reshape(n, reads.shape[1] * width)
        flow = jnp.kron(flow, np.eye(width))
        model = model.at[past, now].set(flow[:, :width]).at[past, past].set(flow[:, width:])
        model = model.at[x, now].add(delayed[:, :width]).at[x, past].set(delayed[:, width:])
    model = model.at[e, x].set(np.eye(n)[list(lifting.integral)])
    return model[:, :size], model[:, size:]
