"""The one pass over every sample: filter, decimate, scale, and measure the noise and the bandwidth.

One filter acts on states and inputs alike, so the result still obeys a linear plant's equations. From here on
time is in units of the span (the longest delay) and each channel in units of its standard deviation, which is
why no result depends on the log's units. Concrete logs stay in NumPy, so a new length compiles nothing.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ... import checks
from ...results import JaxdelayError, is_traced
from ...trajectory import Trajectory
from .resampling import Stretch, even_stretches

# Decimation leaves between this many cells to a span and twice as many.
CELLS_PER_SPAN = 48
# Each stretch starts on a multiple of this many cells, which is the longest stride between windows.
STRIDE = 4
_LENGTHS = 2**11, 2**13, 2**15, 2**17
_MOST_CHANNELS = 100
_SIXTH_DIFFERENCE = np.array([1, -6, 15, -20, 15, -6, 1]) / math.comb(12, 6) ** 0.5


class Units(NamedTuple):
    """What turns scaled quantities back into the log's own. `mean` and `scale` cover [x, u]."""

    mean: Float[Array, " channels"]
    scale: Float[Array, " channels"]
    span: Float[Array, ""]


class Record(NamedTuple):
    """Every run as one row of cells per channel: x, then u read as continuous, then u read as held."""

    cells: Float[Array, "n+2m length"]
    stretch: Int[Array, " length"]  # which stretch a cell belongs to; -1 in padding
    cell: Float[Array, ""]  # a cell's duration
    interval: Float[Array, ""]  # between samples
    duration: Float[Array, ""]  # a stretch's mean duration
    noise: Float[Array, " n"]  # variance of a cell's sensor noise, had it been white
    rates: Float[Array, " n"]  # each state's root-mean-square frequency
    moving: Bool[Array, " channels"]
    steps: Bool[Array, ""]  # whether the inputs are steps, which are held and are not feedback
    centred: Float[Array, ""]  # 1 to allow for an offset, else 0
    uneven: Bool[Array, ""]
    units: Units

    @property
    def n(self) -> int:
        return self.noise.shape[-1]

    @property
    def m(self) -> int:
        return self.moving.shape[-1] - self.n


def condition(runs: list[Trajectory], longest_delay: Any, *, offset: bool = True) -> Record:
    """The record of these runs, for windows that look back as far as `longest_delay`."""
    n, m = runs[0].xs.shape[1], runs[0].us.shape[1]
    if not 0 < n <= n + m <= _MOST_CHANNELS:
        raise JaxdelayError(
            f"The log has {n} states and {m} inputs. It needs a state, and the limit is {_MOST_CHANNELS} "
            "channels in all. Check that xs and us have one row per sample."
        )
    stretches, dt, uneven = even_stretches(runs, longest_delay)
    span, level = _decimation(longest_delay, dt)
    xp = checks.namespace(stretches, level)
    cells, stretch = _joined([_decimated(one, level) for one in stretches])
    factor, used = 2.0**level, stretch >= 0
    total = xp.maximum(used.sum(), 1)
    mean = cells.sum(1) / total
    cells -= (mean := xp.concatenate([mean[: n + m], mean[n : n + m]]))[:, None] * used
    variance = xp.einsum("ct,ct->c", cells, cells)[: n + m] / total
    moving = variance > (1e-13 * mean[: n + m]) ** 2
    scale = xp.sqrt(xp.where(moving, variance, 1))
    if not offset:
        cells, mean = cells + mean[:, None] * used, 0 * mean
    cells /= xp.concatenate([scale, scale[n:]])[:, None]
    noise, cell = _noise(stretches) / scale[:n] ** 2 / factor, factor * dt / span
    return Record(
        cells,
        stretch,
        cell,
        cell / factor,
        total * cell / len(stretches),
        noise,
        _rates(cells[:n], stretch, noise) / cell,
        moving,
        _steps(runs, span / dt),
        xp.asarray(float(offset)),
        xp.asarray(uneven),
        Units(mean[: n + m], scale, span),
    )


def _decimation(longest_delay: Any, dt: Any) -> tuple[Any, Any]:
    """The span, and how many times to halve the sampling rate. The samples' values play no part."""
    xp = checks.namespace(longest_delay, dt)
    span = xp.maximum(longest_delay, dt)
    return span, xp.maximum(xp.floor(xp.log2(span / dt / CELLS_PER_SPAN) + 1e-6), 0).astype(int)


def _decimated(stretch: Stretch, level: Any) -> tuple[Float[Array, "n+2m length"], Any]:
    """The cells of one stretch at 2**level samples to a cell, and how many of them are not padding."""
    xp, held = checks.namespace(stretch, level), stretch.held.T
    # The continuous input that moves the sampled states as the held one did, to third order in the interval.
    equivalent = (7 * (held[:, 1:-2] + held[:, 2:-1]) - held[:, :-3] - held[:, 3:]) / 12
    rows = [*stretch.xs[2:-1].T, *stretch.us[2:-1].T, *equivalent]
    samples = len(rows[0])
    if not is_traced(level):
        cells = _spline_filter(xp.stack(rows), 2 ** int(level))
        return cells, cells.shape[1]

    def padded(factor: int, ys: Array) -> tuple[Array, int]:
        cells = _spline_filter(ys, factor)
        return jnp.pad(cells, ((0, 0), (0, samples - cells.shape[1]))), cells.shape[1]

    branches = [
        functools.partial(padded, 2**k) for k in range(max(samples // CELLS_PER_SPAN, 1).bit_length() + 1)
    ]
    return jax.lax.switch(level, branches, jnp.stack(rows))


def _spline_filter(ys: Float[Array, "channels samples"], factor: int) -> Float[Array, "channels cells"]:
    """Every `factor`-th sample after a cubic B-spline, whose zeros lie where aliases would come from."""
    count = ys.shape[1] // factor
    if factor == 1 or count < 4:
        return ys if factor == 1 else ys[:, :0]
    phases = ys[:, : count * factor].reshape(len(ys), count, factor) @ _spline(factor)
    return phases[:, :-3, 0] + phases[:, 1:-2, 1] + phases[:, 2:-1, 2] + phases[:, 3:, 3]


@functools.cache
def _spline(factor: int) -> Float[np.ndarray, "factor 4"]:
    box = np.fft.rfft(np.ones(factor) / factor, 4 * factor)
    return np.fft.irfft(box**4).reshape(4, factor).T


def _joined(parts: list[tuple[Any, Any]]) -> tuple[Float[Array, "n+2m length"], Any]:
    """The stretches end to end, and padded to one of few lengths so that logs share compiled programs."""
    xp, lengths = checks.namespace(parts), [-(-cells.shape[1] // STRIDE) * STRIDE for cells, _ in parts]
    total = sum(lengths)
    bucket = next((size for size in _LENGTHS if total <= size), 0)
    lengths[-1] += bucket - total if bucket else -total % 2 ** (total.bit_length() - 3)
    blocks, labels = [], []
    for k, ((cells, count), length) in enumerate(zip(parts, lengths, strict=True)):
        blocks += [cells, np.zeros((len(cells), length - cells.shape[1]))]
        labels.append(checks.namespace(count).where(np.arange(length) < count, np.int32(k), np.int32(-1)))
    return xp.hstack(blocks), checks.namespace(labels).concatenate(labels)


def _noise(stretches: list[Stretch]) -> Float[Array, " n"]:
    """Each state's noise variance, from sixth differences, in which a smooth signal vanishes."""
    hop = 1 + sum(len(one.xs) for one in stretches) // 2000
    squares: Any = 0.0
    count = 0
    for xs, *_ in stretches:
        xp = checks.namespace(xs)
        shifted = xp.stack([xs[k : len(xs) - 6 + k : hop].T for k in range(7)], axis=1)
        squares, count = squares + ((_SIXTH_DIFFERENCE @ shifted) ** 2).sum(1), count + shifted.shape[2]
    return squares / count


def _rates(xs: Float[Array, "n length"], stretch: Any, noise: Float[Array, " n"]) -> Float[Array, " n"]:
    """The root-mean-square frequency of each state, per cell, less the noise's share."""
    xp = checks.namespace(xs, stretch)
    means, last = xs.reshape(len(xs), -1, STRIDE) @ np.full(STRIDE, 1 / STRIDE), stretch[STRIDE - 1 :: STRIDE]
    inside = (last[1:] == last[:-1]) & (last[1:] >= 0)
    squares = (means[:, 1:] - means[:, :-1]) ** 2 @ (inside / xp.maximum(inside.sum(), 1))
    return xp.sqrt(xp.maximum(squares - 2 * noise / STRIDE, squares / 10) + 1e-30) / STRIDE


def _steps(runs: list[Trajectory], samples_per_span: Any) -> Any:
    """Whether every input changes seldom and by large steps, or only switches between two levels."""
    xp = checks.namespace(runs)
    us = xp.hstack([run.us.T for run in runs])
    low, high = us.min(1, keepdims=True), us.max(1, keepdims=True)
    jumps = xp.abs(us[:, 1:] - us[:, :-1])
    changes = (jumps > 0).sum(1)
    seldom = changes * checks.namespace(samples_per_span).maximum(samples_per_span, 20) < 2 * us.shape[1]
    large = jumps.sum(1) > changes * (high - low)[:, 0] / 8
    return ((seldom & large) | ((us == low) | (us == high)).all(1)).all() & (len(us) > 0)
