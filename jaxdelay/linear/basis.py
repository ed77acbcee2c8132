"""Orthonormal Legendre functions on the pieces of a history, and kernels expanded in them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced

_MOST_TERMS = 96


def legendre(s: Float[Array | np.ndarray, "*points"], size: int) -> Float[Any, "*points size"]:
    """The first `size` Legendre polynomials, scaled to be orthonormal on 0 <= s <= 1."""
    xp = checks.namespace(s)
    y = 2 * xp.asarray(s) - 1
    if xp is np:
        values = np.polynomial.legendre.legvander(y, max(size - 1, 0))[..., :size].reshape(*y.shape, size)
    else:

        def step(pair: Any, k: Any) -> Any:
            before, now = pair
            return (now, ((2 * k + 1) * y * now - k * before) / (k + 1)), now

        _, values = jax.lax.scan(step, (xp.zeros_like(y), xp.ones_like(y)), np.arange(size, dtype=y.dtype))
        values = xp.moveaxis(values, 0, -1)
    return values * np.sqrt(2 * np.arange(size) + 1)


@functools.cache
def derivative_matrix(size: int) -> Float[np.ndarray, "size size"]:
    """D with d/ds legendre(s) = D legendre(s)."""
    a, b = np.indices((size, size))
    return np.where((b < a) & ((a + b) % 2 == 1), 2 * np.sqrt((2 * a + 1) * (2 * b + 1)), 0.0)


@functools.cache
def gauss(count: int) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, " count"]]:
    """Gauss-Legendre nodes and weights on 0 <= s <= 1."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


# Every call makes a few of these, and an equinox module takes ten times as long to make.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Legendre:
    """`size` functions of θ on each piece -ends[k] <= θ <= -ends[k-1], the most recent piece first.

    `ends` are positive lags in increasing order. Function `k * size + a` has degree a on piece k and is zero
    elsewhere. A basis of size 0 is empty.
    """

    ends: Float[Any, " pieces"]
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    @functools.cache
    def empty(cls) -> Legendre:
        return cls(np.ones(1), 0)

    @property
    def pieces(self) -> int:
        return self.ends.shape[-1]

    @property
    def dimension(self) -> int:
        return self.pieces * self.size

    @property
    def span(self) -> Float[Array, ""]:
        """The length of history covered."""
        return self.ends[-1] * (self.size > 0)

    @property
    def starts(self) -> Float[Array, " pieces"]:
        """The lag at each piece's recent end."""
        return checks.namespace(self.ends).concatenate([np.zeros(1), self.ends[:-1]])

    @property
    def widths(self) -> Float[Array, " pieces"]:
        return self.ends - self.starts

    @property
    def integrals(self) -> Float[Array, " dimension"]:
        """The integral of each function, which is its coefficient in a history of ones."""
        return (self.widths[:, None] ** 0.5 * np.eye(1, self.size)).reshape(-1)

    def __call__(self, theta: Any) -> Float[Array, "*theta dimension"]:
        xp = checks.namespace(theta, self.ends)
        lag = -xp.asarray(theta, dtype=float)[..., None]
        ends, widths = xp.asarray(self.ends), self.widths
        # Rounding must not push θ = -tau out of the window.
        beyond = lag > ends * (1 + 1e-14)
        inside = ~beyond & xp.concatenate([lag >= 0, beyond[..., :-1]], axis=-1)
        s = xp.where(inside, (ends - lag) / widths, 0.5)
        values = legendre(s, self.size) * (inside / xp.sqrt(widths))[..., None]
        return values.reshape(*lag.shape[:-1], self.dimension)

    def quadrature(self, count: int) -> tuple[Float[Array, " nodes"], Float[Array, " nodes"]]:
        """Nodes θ and weights, `count` to a piece, for integrals over the whole history."""
        nodes, weights = gauss(count)
        widths = self.widths[:, None]
        return (nodes * widths - self.ends[:, None]).reshape(-1), (weights * widths).reshape(-1)


class Kernel(eqx.Module):
    """A matrix function of θ, Σ_a weights[a] φ_a(θ), which is zero outside its basis's window."""

    basis: Legendre
    weights: Float[Any, "dimension rows columns"]

    @classmethod
    @functools.cache
    def zero(cls, rows: int, columns: int) -> Kernel:
        return cls(Legendre.empty(), np.zeros((0, rows, columns)))

    @classmethod
    def of(cls, function: Callable[[Any], Any], ends: Any, size: int | None = None) -> Kernel:
        """The Legendre series of a matrix function on -max(ends) <= θ <= 0, whose jumps are at -ends.

        Without a `size` it keeps as many terms on each piece as give ten digits.
        """
        basis = Legendre(
            checks.delays(ends, "ends"), _MOST_TERMS if size is None else checks.count("size", size, 512)
        )
        checked_kernel("the kernel", cls(basis, np.zeros((basis.dimension, 1, 1))), 1, 1)
        theta, weights = basis.quadrature(basis.size + 8)
        values = checks.real_array("The kernel's values", [function(angle) for angle in theta])
        xp = checks.namespace(values, theta)
        series = xp.tensordot(
            (weights[:, None] * basis(theta)).T, values.reshape(len(theta), *(values.shape[1:] or (1, 1))), 1
        )
        if size is not None:
            return cls(basis, series)
        if xp is not np:
            raise JaxdelayError("A traced kernel cannot choose its number of terms. Give size.")
        series = series.reshape(basis.pieces, basis.size, *series.shape[1:])
        sizes = abs(series).reshape(basis.pieces, basis.size, -1).max((0, 2))
        size = 1 + np.flatnonzero(sizes >= 1e-10 * sizes.max())[-1] * bool(sizes.any())
        if size > _MOST_TERMS - 4:
            raise JaxdelayError(
                f"{_MOST_TERMS} terms do not resolve this kernel. List the lags of its jumps, kinks and "
                "narrow peaks in `ends`, or give size to accept an approximation."
            )
        return cls(Legendre(basis.ends, int(size)), series[:, :size].reshape(-1, *series.shape[2:]))

    def __call__(self, theta: Any) -> Float[Array, "*theta rows columns"]:
        return checks.namespace(theta, self).tensordot(self.basis(theta), self.weights, axes=1)


def checked_kernel(name: str, kernel: Kernel | None, rows: int, columns: int) -> Kernel:
    if kernel is None:
        return Kernel.zero(rows, columns)
    if not isinstance(kernel, Kernel):
        raise JaxdelayError(f"{name} must be a Kernel, such as Kernel.of(function, ends), but is {kernel!r}.")
    ends = checks.real_array(f"The ends of {name}", kernel.basis.ends).reshape(-1)
    if kernel.basis.size and not is_traced(ends) and not (np.diff(ends, prepend=0.0) > 0).all():
        raise JaxdelayError(f"The ends of {name} must be positive lags in increasing order, but are {ends}.")
    basis = Legendre(ends, checks.count(f"The size of {name}", kernel.basis.size, 100_000, least=0))
    shape = basis.dimension, rows, columns
    return Kernel(
        basis,
        checks.shaped(f"The weights of {name}", kernel.weights, shape) if basis.size else np.zeros(shape),
    )
