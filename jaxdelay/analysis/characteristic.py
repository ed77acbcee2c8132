"""The exact characteristic matrix of a loop, and Newton's method on its determinant."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from ..linear.basis import Kernel, gauss, legendre
from ..linear.controller import Controller
from ..linear.plant import DelaySystem

Scalar = Complex[Array, ""]
Matrix = Complex[Array, "size size"]


def lag(s: Scalar, tau: Float[Array, "*delays"]) -> Complex[Array, "*delays"]:
    """exp(-s tau), kept finite far to the left so that a zero coefficient still cancels it."""
    exponent = -s * tau
    return jnp.exp(jnp.where(exponent.real > 200, 200, exponent))


def laplace(kernel: Kernel, s: Scalar) -> Complex[Array, "rows columns"]:
    """∫ kernel(θ) exp(sθ) dθ, for any s."""
    basis, size = kernel.basis, kernel.basis.size
    if not size:
        return jnp.zeros(kernel.weights.shape[1:], complex)
    ends, widths = basis.ends, basis.widths
    nodes, weights = gauss(2 * size + 32)
    by_gauss = lag(s, ends[:, None] - widths[:, None] * nodes) @ (weights[:, None] * legendre(nodes, size))
    # Where exp(sθ) is too fast for the nodes, the recurrence of the spherical Bessel functions is stable.
    z = s * widths / 2
    fast = (abs(z) > 2 * size + 8) & (size**2 * abs(z.real) < 8 * abs(z) ** 2)
    z = jnp.where(fast, z, 1j * (2 * size + 8))
    recent, old = lag(s, basis.starts), lag(s, ends)

    def step(pair: Any, degree: Any) -> Any:
        before, now = pair
        return (now, before - (2 * degree + 1) / z * now), now

    _, bessel = jax.lax.scan(step, ((recent + old) / (2 * z), (recent - old) / (2 * z)), np.arange(size))
    moments = jnp.where(fast[:, None], bessel.T * np.sqrt(2 * np.arange(size) + 1), by_gauss)
    return jnp.tensordot((moments * widths[:, None] ** 0.5).reshape(-1), kernel.weights, 1)


def blocks(plant: DelaySystem, law: Controller, s: Scalar) -> tuple[Array, Array, Array]:
    """(A, B, K) at the frequency s, for the state [x; integrators]: x' = A x + B u and u = -K x - Ku u."""
    lags, extra = lag(s, plant.tau)[:, None, None], len(law.integral)
    spread = 0.0 if plant.distributed is None else laplace(plant.distributed, s)
    A = jnp.vstack([plant.A + (lags * plant.Ad).sum(0) + spread, np.eye(plant.n)[list(law.integral)]])
    B = jnp.pad(plant.B + (lags * plant.Bd).sum(0), ((0, extra), (0, 0)))
    return jnp.pad(A, ((0, 0), (0, extra))), B, jnp.hstack([law.K0 + laplace(law.K1, s), law.Ki])


def bordered(plant: DelaySystem, law: Controller, s: Scalar) -> Matrix:
    """The loop's equations at the frequency s, over [x; integrators; u]."""
    A, B, K = blocks(plant, law, s)
    return jnp.block([[s * jnp.eye(len(A)) - A, -B], [K, jnp.eye(plant.m) + laplace(law.Ku, s)]])


def characteristic(plant: DelaySystem, law: Controller, s: Scalar) -> Matrix:
    """Δ(s), whose determinant is an entire function with the loop's characteristic roots as its zeros."""
    if law.Ku.basis.size:
        # Solving for u would bring in the controller's own poles.
        return bordered(plant, law, s)
    A, B, K = blocks(plant, law, s)
    return s * np.eye(len(A)) - A + product(B, K)


def product(left: Array, right: Array) -> Array:
    """left @ right. Batches of tiny products run far faster as elementwise work than as library calls."""
    return (left[:, :, None] * right).sum(1) if len(right) <= 4 else left @ right


def invert(matrix: Matrix) -> Matrix:
    """The inverse, in closed form where a library call would cost many times the arithmetic."""
    if len(matrix) == 1:
        return 1 / matrix
    if len(matrix) == 2:
        (a, b), (c, d) = matrix
        return jnp.array([[d, -b], [-c, a]]) * (1 / (a * d - b * c))
    return jnp.linalg.inv(matrix)


def solve(matrix: Matrix, right: Array) -> Array:
    return product(invert(matrix), right) if len(matrix) <= 2 else jnp.linalg.solve(matrix, right)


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
        return cls(value, slope, inverse, jnp.trace(ratio), (inverse.T * bend - ratio.T * ratio).sum())


def log_slopes(plant: DelaySystem, law: Controller, s: Scalar) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    """The first two derivatives of log det Δ at s, and whether det Δ is zero to rounding there."""
    value, slope, inverse, first, second = Slopes.of(lambda s: characteristic(plant, law, s), s)
    terms = abs(s * slope) + jnp.pad(abs(s) * np.eye(plant.n) + abs(plant.A), (0, len(value) - plant.n))
    singular = ~((abs(inverse.T) * (terms + abs(value))).sum() < 3e14) & jnp.isfinite(value).all()
    return first, second, singular


def polish(
    plant: DelaySystem, law: Controller, s: Scalar, wanted: Bool[Array, ""]
) -> tuple[Scalar, Bool[Array, ""]]:
    """The root near s, and whether it was reached.

    This is Newton's method on det Δ over its derivative, which converges as fast to a multiple root.
    """

    def step(carry: Any) -> Any:
        count, s, _ = carry
        first, second, singular = log_slopes(plant, law, s)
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
