"""The means and covariances of windowed features, which are all that the regressions need of a log."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ...compiled.staging import eagerly
from ...linear.basis import gauss, legendre
from ...linear.matrix_equations import solve
from ...results import is_traced
from ..algebra import masked
from .cells import Cells
from .record import Record
from .windows import Taps, Windows, over_windows

# The bump's width over that of a box which averages noise equally well.
_WIDTH_PER_BOX = 2.46


class Moments(NamedTuple):
    """Means and covariances, over the windows, of each feature of each channel.

    The entries run over the features, and over the channels within each. `gram` is the part of `covariance`
    that the instruments predict, or all of it without them.
    """

    mean: Float[Array, "features channels"]
    covariance: Float[Array, "entries entries"]
    gram: Float[Array, "entries entries"]
    noise: Float[Array, "features features"]  # the covariance that white cells of unit variance would give
    windows: Float[Array, ""]
    independent: Float[Array, ""]  # how many independent windows those are worth
    instruments: Float[Array, ""] | None  # how many there are

    def reading(self, hold: Any, n: int) -> Moments:
        """The channels [x, u], with u read as held or as continuous."""
        keep = _reading(hold, n, (self.mean.shape[1] - n) // 2)
        flat = (np.arange(0, self.mean.size, self.mean.shape[1])[:, None] + keep).reshape(-1)
        covariance, gram = (block[flat][:, flat] for block in (self.covariance, self.gram))
        return self._replace(mean=self.mean[:, keep], covariance=covariance, gram=gram)


def _reading(hold: Any, n: int, m: int) -> Any:
    return np.arange(n + m) + m * hold * (np.arange(n + m) >= n)


class Sums(NamedTuple):
    """The products of a constant and each feature of each channel, summed over windows."""

    products: Float[Array, "1+entries 1+entries"]
    noise: Any = None
    worth: Any = None  # how many independent windows one window is worth
    instruments: Any = None  # which of the entries after the features' own serve as instruments

    def moments(self, record: Record) -> Moments:
        chosen, count = self.instruments, self.products[0, 0]
        size = len(self.products) - 1 - (0 if chosen is None else len(chosen))
        means = self.products / jnp.maximum(count, 1)
        mean = means[0, 1:] * record.centred
        joint = means[1:, 1:] - jnp.outer(mean, mean)
        gram, instruments = joint[:size, :size], None
        if chosen is not None:
            cross = chosen[:, None] * joint[size:, :size]
            gram, instruments = (
                cross.T @ solve(masked(joint[size:, size:], chosen, 1e-11), cross),
                chosen.sum(),
            )
        mean = mean[:size].reshape(len(self.noise), -1)
        return Moments(mean, joint[:size, :size], gram, self.noise, count, count * self.worth, instruments)


def window_sums(cells: Cells, windows: Windows, taps: Taps, hold: Any = None) -> Sums:
    """The sums for the features that `taps` give."""
    noise, chosen = taps.T @ taps, None
    if windows.own_inputs is not None:
        extra, chosen = _instruments(
            windows, len(cells.rows[0]), len(cells.rows[1]), both_readings=hold is None
        )
        taps = jnp.hstack([taps, extra])

    def summand(integrals: Array, valid: Array) -> Array:
        return gram_of(jnp.vstack([np.ones(len(valid)), integrals.reshape(-1, len(valid))]) * valid)

    worth = jnp.minimum(1, _WIDTH_PER_BOX * windows.stride * windows.cell / windows.width)
    return Sums(over_windows(cells, windows, taps, summand, hold=hold), noise, worth, chosen)


def gram_of(rows: Float[Array, "rows windows"]) -> Float[Array, "rows rows"]:
    return jnp.tensordot(rows, rows, (1, 1))


def over_log[T](program: Callable[..., T], cells: Cells, *arguments: Any) -> T:
    """`program(cells, *arguments)`, which gives one or more `Sums`, added up over a concrete log's blocks."""
    if cells.filled is None or is_traced(arguments):
        return program(cells._replace(filled=None), *arguments)

    def add(total: T, more: T) -> T:
        def added(a: Sums, b: Sums) -> Sums:
            return a._replace(products=a.products + b.products)

        return jax.tree.map(added, total, more, is_leaf=lambda node: isinstance(node, Sums))

    with eagerly():
        return functools.reduce(add, (program(block, *arguments) for block in cells.blocks()))


def _instruments(
    windows: Windows, n: int, m: int, both_readings: bool
) -> tuple[Taps, Float[Array, " features_by_channels"]]:
    """Taps that see only what precedes a window, then some that see it, and which channels use each."""
    nodes, weights = gauss(64)
    lags = np.r_[0, 1, 1 - nodes]
    mixing = scipy.linalg.block_diag(np.eye(2), weights[:, None] * legendre(nodes, 8))
    values, slopes = windows.taps(lags + 6 * windows.cell)
    earlier = windows.taps(9 * windows.cell * np.ones(1))
    past = jnp.hstack([values @ mixing, slopes[:, :2], *earlier])
    present = windows.taps(lags)[0] @ mixing
    index = np.arange(n + m + m * both_readings)
    early, own = index < n + m, (index >= len(index) - m) & jnp.asarray(windows.own_inputs)
    chosen = jnp.append(np.tile(early, past.shape[1]), jnp.tile(own, present.shape[1]))
    return jnp.hstack([past, present]), chosen.astype(float)
