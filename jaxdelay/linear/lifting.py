"""The lifted state z, in which value functionals are quadratic forms and controllers are gains."""

import dataclasses
import functools
from typing import Any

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lifting:
    """The layout z = [x; c; d; e].

    c[a] = ∫ φ_a(θ) x(t+θ) dθ over `x_basis`, d likewise for u over `u_basis` (each function's channels lie
    together), and e holds the time integrals of the states listed in `integral`. Nothing depends on
    the past of the states listed in `unread`, so solvers can leave it out.
    """

    x_basis: Legendre
    u_basis: Legendre
    n: int = dataclasses.field(metadata={"static": True})
    m: int = dataclasses.field(metadata={"static": True})
    integral: tuple[int, ...] = dataclasses.field(metadata={"static": True}, default=())
    unread: tuple[int, ...] = dataclasses.field(metadata={"static": True}, default=())

    @functools.cached_property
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
    def span(self) -> Any:
        """The longest lag, or zero without any history."""
        return checks.namespace(self).maximum(self.x_basis.span, self.u_basis.span)

    @property
    def widest(self) -> Any:
        """The width of the widest piece, or zero without any history."""
        widths = [basis.widths for basis in (self.x_basis, self.u_basis) if basis.size]
        return checks.namespace(widths).concatenate([np.zeros(1), *widths]).max()

    @functools.cached_property
    def live(self) -> np.ndarray:
        """The indices of z without the unread histories."""
        live = np.ones(self.dimension, bool)
        live[self.blocks[1]].reshape(-1, self.n)[:, list(self.unread)] = False
        return live.nonzero()[0]

    @property
    def constants(self) -> Float[Array, "d n"]:
        """z for each history that holds one state at 1, with past inputs and integrators at rest."""
        z = jnp.kron(jnp.append(1.0, self.x_basis.integrals)[:, None], np.eye(self.n))
        return jnp.pad(z, ((0, self.dimension - len(z)), (0, 0)))

    def resized(self, size: int) -> Lifting:
        """The same pieces, with `size` functions on each."""
        x_basis, u_basis = (Legendre(b.ends, size) if b.size else b for b in (self.x_basis, self.u_basis))
        return Lifting(x_basis, u_basis, self.n, self.m, self.integral, self.unread)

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


def projected(kernel: Kernel, basis: Legendre) -> Kernel:
    """The nearest kernel on `basis`."""
    row: Any = _row(kernel, basis)
    return _kernel(row, basis, kernel.weights.shape[2])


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
    xp = checks.namespace(basis, lags, active)
    widths, degree = basis.widths, np.arange(basis.size + 1)
    columns = xp.concatenate([np.ones(1), (widths**-0.5).repeat(basis.size)])
    inside = (lags[:, None] > basis.ends[:-1]).sum(1)[:, None] == np.arange(basis.pieces)
    s = xp.where(inside, (basis.ends - lags[:, None]) / widths, 0.5)
    # Just past the window the tangent serves, where the series itself would blow up.
    beyond = xp.where(s < 0, s, 0)
    values = legendre(s - beyond, len(degree)) * (
        inside[..., None] - beyond[..., None] * degree * (degree + 1)
    )
    reads = values.reshape(len(lags), -1) @ series.reshape(-1, len(columns))
    return columns[1:, None] * flow * columns, reads * columns


def lift(
    plant: DelaySystem, lifting: Lifting, active: tuple[Any, Any] = (None, None)
) -> tuple[Float[Array, "d d"], Float[Array, "d m"]]:
    """(F, G) of the finite model z' = F z + G u. The delays must lie within the lifting's windows.

    Costs and gains converge geometrically only if each delay is zero or the end of a piece.
    `active` holds basis sizes for x and u, which may be traced, up to the lifting's own. The model is then
    the one at those sizes, padded with states that decay by themselves.
    """
    xp, n, m = checks.namespace(plant, lifting, active), lifting.n, lifting.m
    c_flow, c_reads = _history(lifting.x_basis, active[0], plant.tau, plant.Ad)
    d_flow, d_reads = _history(lifting.u_basis, active[1], plant.tau, plant.Bd)
    c, d, e = len(c_flow), len(d_flow), len(lifting.integral)
    spread = 0.0 if plant.distributed is None else _row(plant.distributed, lifting.x_basis)
    rows = [
        [plant.A + c_reads[:, :n], c_reads[:, n:] + spread, d_reads[:, m:], xp.zeros((n, e))],
        [c_flow, xp.zeros((c, d + e))],
        [xp.zeros((d, n + c)), d_flow[:, m:], xp.zeros((d, e))],
        [np.eye(n, lifting.dimension)[list(lifting.integral)]],
    ]
    F = xp.concatenate([xp.concatenate(row, axis=1) for row in rows])
    return F, xp.concatenate([plant.B + d_reads[:, :m], xp.zeros((c, m)), d_flow[:, :m], xp.zeros((e, m))])


def _history(
    basis: Legendre, active: Any, tau: Float[Array, " delays"], matrices: Float[Array, "delays n k"]
) -> tuple[Any, Any]:
    """For a signal y of k channels, the rows over [y; c] that give c' and Σ matrices[j] y(t - tau[j])."""
    _, n, k = matrices.shape
    if not basis.size:
        return np.zeros((0, k)), matrices.sum(0)
    flow, reads = transport(basis, tau, active)
    columns = k * (1 + basis.dimension)
    each_channel = (flow[:, None, :, None] * np.eye(k)[:, None]).reshape(columns - k, columns)
    return each_channel, (reads.T @ matrices.swapaxes(0, 1)).reshape(n, columns)
