"""Riemann sums of the record against smooth windows.

Each integral that the learners need is one column of taps applied to a patch of cells. A delay or a basis
function shifts the window instead of the data, so no delay need be a multiple of the sampling interval.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...linear.basis import gauss, legendre
from ..algebra import masked, solve
from .record import CELLS_PER_SPAN, STRIDE, Record

TAPS = 4 * CELLS_PER_SPAN
# Widths in cells. Below the first, Riemann sums lose digits that a clean log has.
NARROWEST, SHORT = 16, 8
_BUMP_AREA = 0.299538
# The bump's width over that of a box which averages noise equally well.
_WIDTH_PER_BOX = 2.46

Taps = Float[Array, "taps features"]


def bump(s: Array) -> Array:
    """The default window on -1 <= s <= 1. Its spectrum falls fast enough for sums to equal integrals."""
    return jnp.maximum(1 - s * s, 0) ** 8


class Windows(eqx.Module):
    """The windows laid over a record.

    Instrumented windows are short, and leave room for the earlier ones that serve as their instruments.
    `own_inputs` makes the inputs their own instruments, which is valid without feedback.
    """

    width: Float[Array, ""]
    room: Float[Array, ""]
    own_inputs: Bool[Array, ""] | None = None
    scale: int = eqx.field(static=True, default=1)  # how many times the usual taps and stride

    @classmethod
    def quiet(cls, record: Record) -> "Windows":
        """Windows that pass the states' bandwidth and little more, since noise grows with frequency."""
        width = jnp.minimum(3 / jnp.sqrt(jnp.mean(record.rates**2)), record.duration / 10)
        return cls(jnp.clip(width, NARROWEST * record.cell, cls.limits(record)[1]), jnp.zeros(()))

    @classmethod
    def instrumented(cls, record: Record, own_inputs: Any) -> "Windows":
        return cls(SHORT * record.cell, 10 * record.cell, jnp.asarray(own_inputs))

    @staticmethod
    def limits(record: Record) -> tuple[Any, Any]:
        """The shortest usable width, and the longest that fits in the taps beside one span of history."""
        return SHORT * record.cell, (TAPS - 2) * record.cell - 1

    @property
    def stride(self) -> int:
        return STRIDE * self.scale if self.own_inputs is None else STRIDE // 2

    def taps(self, record: Record, lags: Float[Array, " lags"]) -> tuple[Taps, Taps]:
        """The taps that give a channel's windowed mean at each lag, and those that give its derivative."""
        times = np.arange(TAPS * self.scale)[:, None] * record.cell - 1 - self.room - self.width / 2
        s = 2 * (times + lags) / self.width
        values, slopes = jax.jvp(bump, (s,), (jnp.full_like(s, -2 / self.width),))
        weight = record.cell / (_BUMP_AREA * self.width)
        return weight * values, weight * slopes


def over_windows(
    record: Record,
    windows: Windows,
    taps: Taps,
    summand: Callable[[Float[Array, "windows features channels"], Bool[Array, " windows"]], Any],
    *,
    hold: Any = None,
    overlap: int = 0,
    thin: bool = False,
) -> Any:
    """The sum of `summand(integrals, valid)` over chunks of windows. No valid window spans a gap.

    With `hold` the channels are [x, u], with u read as held or not. Each chunk also gets the first
    `overlap` windows of the next. `thin` takes a spread sample of a long log.
    """
    stride, size, length = windows.stride, 64 // windows.scale + 2 * overlap, len(record.stretch)
    reach = jnp.floor((1 + windows.room + windows.width) / record.cell - 1e-6).astype(int)
    margin = (size + overlap) * stride + len(taps)
    cells = record.cells if hold is None else record.cells[_reading(hold, record.n, record.m)]
    cells = jnp.pad(cells, ((0, 0), (0, margin)))
    stretch = jnp.pad(record.stretch, (0, margin), constant_values=-1)

    def chunk(start: Array) -> Any:
        starts = start + stride * np.arange(size + overlap)
        patches = jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(cells, i, len(taps), axis=1))(starts)
        valid = (stretch[starts] >= 0) & (stretch[starts] == stretch[starts + reach])
        return summand((patches @ taps).swapaxes(1, 2), valid)

    def add(total: Any, start: Array) -> tuple[Any, None]:
        used = jax.lax.dynamic_slice_in_dim(stretch, start, size * stride).max() >= 0
        return jax.lax.cond(used, lambda: jax.tree.map(jnp.add, total, chunk(start)), lambda: total), None

    starts = jnp.arange(0, length, size * stride * (max(length >> 15, 1) if thin else 1))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk, starts[0]))
    return jax.lax.scan(add, zeros, starts)[0]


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
    instruments: Float[Array, ""]

    def reading(self, hold: Any, n: int) -> "Moments":
        """The channels [x, u], with u read as held or as continuous."""
        keep = _reading(hold, n, (self.mean.shape[1] - n) // 2)
        flat = (np.arange(0, self.mean.size, self.mean.shape[1])[:, None] + keep).reshape(-1)
        covariance, gram = (block[flat][:, flat] for block in (self.covariance, self.gram))
        return self._replace(mean=self.mean[:, keep], covariance=covariance, gram=gram)


def _reading(hold: Any, n: int, m: int) -> Any:
    return np.arange(n + m) + m * hold * (np.arange(n + m) >= n)


def moments(record: Record, windows: Windows, taps: Taps, *, hold: Any = None, thin: bool = False) -> Moments:
    """The moments of the features that `taps` give."""
    shape = taps.shape[1], record.n + record.m * (2 if hold is None else 1)
    size, noise = shape[0] * shape[1], taps.T @ taps
    if windows.own_inputs is not None:
        extra, chosen = _instruments(record, windows, shape[1])
        taps = jnp.hstack([taps, extra])

    def summand(features: Array, valid: Array) -> Array:
        rows = jnp.hstack([np.ones((len(valid), 1)), features.reshape(len(valid), -1)]) * valid[:, None]
        return rows.T @ rows

    sums = over_windows(record, windows, taps, summand, hold=hold, thin=thin)
    count = sums[0, 0]
    sums = sums / jnp.maximum(count, 1)
    mean = sums[0, 1:] * record.centred
    joint = sums[1:, 1:] - jnp.outer(mean, mean)
    gram, instruments = joint[:size, :size], jnp.zeros(())
    if windows.own_inputs is not None:
        cross = chosen[:, None] * joint[size:, :size]
        gram, instruments = cross.T @ solve(masked(joint[size:, size:], chosen, 1e-11), cross), chosen.sum()
    independent = count * jnp.minimum(1, _WIDTH_PER_BOX * windows.stride * record.cell / windows.width)
    return Moments(
        mean[:size].reshape(shape), joint[:size, :size], gram, noise, count, independent, instruments
    )


def _instruments(
    record: Record, windows: Windows, channels: int
) -> tuple[Taps, Float[Array, " features_by_channels"]]:
    """Taps that see only what precedes a window, then some that see it, and which channels use each."""
    nodes, weights = gauss(64)
    lags = jnp.concatenate([np.array([0.0, 1.0]), 1 - nodes])
    mixing = jax.scipy.linalg.block_diag(np.eye(2), weights[:, None] * legendre(nodes, 8))
    values, slopes = windows.taps(record, lags + 6 * record.cell)
    earlier = windows.taps(record, 9 * record.cell * np.ones(1))
    past = jnp.hstack([values @ mixing, slopes[:, :2], *earlier])
    present = windows.taps(record, lags)[0] @ mixing
    index = np.arange(channels)
    early, own = index < record.n + record.m, (index >= channels - record.m) & jnp.asarray(windows.own_inputs)
    chosen = jnp.append(np.tile(early, past.shape[1]), jnp.tile(own, present.shape[1]))
    return jnp.hstack([past, present]), chosen.astype(float)
