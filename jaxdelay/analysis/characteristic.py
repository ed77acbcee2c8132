"""The exact characteristic matrix of a loop, and Newton's method on its determinant."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from .. import checks
from ..linear.basis import Kernel, gauss, legendre
from ..linear.controller import Controller
from ..linear.plant import DelaySystem
from .control_flow import scan

Scalar = Complex[Array, ""]
Matrix = Complex[Array, "size size"]
# Concrete points are worked on by NumPy, which has nothing to compile.
Points = Complex[Any, "*points"]
Matrices = Complex[Any, "*points rows columns"]


def lag(s: Points, tau: Float[Array, " delays"]) -> Complex[Array, "*points delays"]:
    """exp(-s tau), kept finite far to the left so that a zero coefficient still cancels it."""
    xp = checks.namespace(s, tau)
    exponent = -xp.asarray(s)[..., None] * tau
    return xp.exp(xp.where(exponent.real > 200, 200, exponent))


def laplace(kernel: Kernel, s: Points) -> Matrices:
    """∫ kernel(θ) exp(sθ) dθ, for any s."""
    basis, size = kernel.basis, kernel.basis.size
    if not size:
        return np.zeros(np.shape(s) + kernel.weights.shape[1:], complex)
    xp, ends, widths = checks.namespace(kernel, s), basis.ends, basis.widths
    nodes, weights = gauss(2 * size + 32)
    waves = lag(s, (ends[:, None] - widths[:, None] * nodes).reshape(-1)).reshape(-1, len(nodes))
    by_gauss = (waves @ (weights[:, None] * legendre(nodes, size))).reshape(*np.shape(s), len(ends), size)
    # Where exp(sθ) is too fast for the nodes, the recurrence of the spherical Bessel functions is stable.
    z = xp.asarray(s)[..., None] * widths / 2
    fast = (abs(z) > 2 * size + 8) & (size**2 * abs(z.real) < 8 * abs(z) ** 2)
    z = xp.where(fast, z, 1j * (2 * size + 8))
    recent, old = lag(s, basis.starts), lag(s, ends)

    def step(pair: Any, degree: Any) -> Any:
        before, now = pair
        return (now, before - (2 * degree + 1) / z * now), now

    _, bessel = scan(step, ((recent + old) / (2 * z), (recent - old) / (2 * z)), np.arange(size))
    moments = xp.where(
        fast[..., None], xp.moveaxis(bessel, 0, -1) * np.sqrt(2 * np.arange(size) + 1), by_gauss
    )
    return xp.tensordot((moments * widths[:, None] ** 0.5).reshape(*np.shape(s), -1), kernel.weights, 1)


def blocks(plant: DelaySystem, law: Controller, s: Points) -> tuple[Matrices, Matrices, Matrices]:
    """(A, B, K) at the frequency s, for the state [x; integrators]: x' = A x + B u and u = -K x - Ku u."""
    lags = lag(s, plant.tau)

    def delayed(matrices: Array) -> Matrices:
        return product(lags[..., None, :], matrices.reshape(len(matrices), -1)).reshape(
            np.shape(s) + matrices.shape[1:]
        )

    A, B, K = plant.A + delayed(plant.Ad), plant.B + delayed(plant.Bd), law.K0 + laplace(law.K1, s)
    A = A if plant.distributed is None else A + laplace(plant.distributed, s)
    if not (extra := len(law.integral)):
        return A, B, K

    def padded(matrices: Matrices, rows: int, columns: int) -> Matrices:
        return checks.namespace(matrices).pad(matrices, [(0, 0)] * np.ndim(s) + [(0, rows), (0, columns)])

    own = np.eye(extra, plant.n + extra, plant.n)
    integrate = own.T @ np.eye(plant.n + extra)[list(law.integral)]
    return padded(A, extra, extra) + integrate, padded(B, extra, 0), padded(K, 0, extra) + law.Ki @ own


def shifted(s: Points, A: Matrices) -> Matrices:
    """s I - A."""
    return checks.namespace(s).asarray(s)[..., None, None] * np.eye(A.shape[-1]) - A


def bordered(plant: DelaySystem, law: Controller, s: Points) -> Matrices:
    """The loop's equations at the frequency s, over [x; integrators; u]."""
    A, B, K = blocks(plant, law, s)
    rows = [[shifted(s, A), -B], [K, np.eye(plant.m) + laplace(law.Ku, s)]]
    return checks.namespace(rows).block(rows)


def characteristic(plant: DelaySystem, law: Controller, s: Points) -> Matrices:
    """Δ(s), whose determinant is an entire function with the loop's characteristic roots as its zeros."""
    if law.Ku.basis.size:
        # Solving for u would bring in the controller's own poles.
        return bordered(plant, law, s)
    A, B, K = blocks(plant, law, s)
    return shifted(s, A) + product(B, K)


def product(left: Matrices, right: Matrices) -> Matrices:
    """left @ right. Batches of tiny products run far faster as elementwise work than as library calls."""
    if not 0 < right.shape[-2] <= 4:
        return left @ right
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return functools.reduce(
            np.add, (left[..., k, None] * right[..., k, None, :] for k in range(left.shape[-1]))
        )
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def determinant(matrix: Matrices) -> Points:
    if matrix.shape[-1] == 2:
        return matrix[..., 0, 0] * matrix[..., 1, 1] - matrix[..., 0, 1] * matrix[..., 1, 0]
    return matrix[..., 0, 0] if matrix.shape[-1] == 1 else checks.namespace(matrix).linalg.det(matrix)


def invert(matrix: Matrices) -> Matrices:
    """The inverse, in closed form where a library call would cost many times the arithmetic."""
    if matrix.shape[-1] == 1:
        return 1 / matrix
    if matrix.shape[-1] == 2:
        adjugate = matrix[..., ::-1, ::-1].mT * np.array([[1, -1], [-1, 1]])
        return adjugate * (1 / determinant(matrix))[..., None, None]
    return checks.namespace(matrix).linalg.inv(matrix)


def solve(matrix: Matrices, right: Matrices) -> Matrices:
    if matrix.shape[-1] <= 2:
        return product(invert(matrix), right)
    return checks.namespace(matrix, right).linalg.solve(matrix, right)


def derivative(function: Callable[[Any], Any], at: Any) -> tuple[Any, Any]:
    return jax.jvp(function, (at,), (jnp.ones_like(at),))


class Slopes(NamedTuple):
    """A matrix function at one point, with the first two derivatives of the logarithm of its determinant."""

    value: Matrix
    slope: Matrix
    inverse: Matrix
    first: Scalar
    second: Scalar

    @classmethod
    def of(cls, matrix: Callable[[Scalar], Matrix], s: Scalar) -> Slopes:
        (value, slope), (_, bend) = derivative(lambda s: derivative(matrix, s), s)
        inverse = invert(value)
        ratio = product(inverse, slope)
        first, squares = jnp.trace(ratio), ratio.T * ratio
        second = (inverse.T * bend - squares).sum()
        # Near a root of high multiplicity that sum cancels. A simple root's value then stands in for it.
        lost = abs(squares).sum() > 1e13 * abs(second)
        return cls(value, slope, inverse, first, jnp.where(lost, -(first**2), second))


def log_slopes(plant: DelaySystem, law: Controller, s: Scalar) -> tuple[Scalar, Scalar, Float[Array, ""]]:
    """The first two derivatives of log det Δ at s, and the share of det Δ that may be rounding error."""
    value, slope, inverse, first, second = Slopes.of(lambda s: characteristic(plant, law, s), s)
    terms = abs(s * slope) + jnp.pad(abs(s) * np.eye(plant.n) + abs(plant.A), (0, len(value) - plant.n))
    noise = jnp.nan_to_num((abs(inverse.T) * (terms + abs(value))).sum() / 3e14, nan=np.inf)
    return first, second, jnp.where(jnp.isfinite(value).all(), noise, 0)


def polish(
    plant: DelaySystem, law: Controller, s: Scalar, wanted: Bool[Array, ""]
) -> tuple[Scalar, Bool[Array, ""]]:
    """The root near s, and whether it was reached.

    This is Newton's method on det Δ over its derivative, which converges as fast to a multiple root.
    """

    def step(carry: Any) -> Any:
        count, s, _ = carry
        first, second, noise = log_slopes(plant, law, s)
        singular = noise >= 1
        move = jnp.where(singular, 0, first / second)
        # A root at the origin is tried exactly, since the sign of a tiny one would decide stability.
        moved = jnp.where(abs(s + move) < 1e-9 * abs(move), 0, s + move)
        # Short steps also occur where the derivative vanishes, but there `first` is small.
        return count + 1, moved, singular | (abs(first * s) > 1e9)

    _, s, done = jax.lax.while_loop(lambda carry: (carry[0] < 20) & ~carry[2], step, (0, s, ~wanted))
    return s, done & wanted


@jax.custom_jvp
def moving_root(plant: DelaySystem, law: Controller, s: Scalar) -> Scalar:
    """s, which is a root already, with the derivatives that det Δ(s) = 0 implies."""
    return s


@moving_root.defjvp
def _moving_root_jvp(primals: Any, tangents: Any) -> Any:
    plant, law, _ = primals
    s = moving_root(*primals)
    finite = jnp.isfinite(s)
    # Δ has no inverse at the root, but close to it the root's pole dominates both traces.
    near = jnp.where(
        finite & (s != 0), s * (1 + 1e-10), 1e-10j / jnp.where(plant.tau.any(), plant.tau.max(), 1)
    )
    value, change = jax.jvp(lambda plant, law: characteristic(plant, law, near), (plant, law), tangents[:2])
    inverse, slope = invert(value), derivative(lambda s: characteristic(plant, law, s), near)[1]
    return s, -(inverse.T * change).sum() * jnp.where(finite, 1 / (inverse.T * slope).sum(), 0)
