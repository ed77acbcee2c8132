"""A log's cells in standard units, and what they show of its noise and its bandwidth.

From here on time is in units of the span (the longest delay) and each channel in units of its standard
deviation, which is why no result depends on the log's units.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...compiled.staging import pieces
from ...data.bands import band_powers
from ...data.resampling import Stretch, even_stretches
from ...results import JaxdelayError
from ...trajectory import Trajectory
from .cells import CELLS_PER_SPAN, STRIDE, Cells, decimate

_MOST_CHANNELS = 100
_SIXTH_DIFFERENCE = np.array([1, -6, 15, -20, 15, -6, 1]) / math.comb(12, 6) ** 0.5


class Units(NamedTuple):
    """What turns scaled quantities back into the log's own. `mean` and `scale` cover [x, u]."""

    mean: Float[Array, " channels"]
    scale: Float[Array, " channels"]
    span: Float[Array, ""]


class Record(NamedTuple):
    """What is known of a log before any model is fitted to it."""

    cell: Float[Array, ""]  # a cell's duration
    interval: Float[Array, ""]  # between samples
    duration: Float[Array, ""]  # a stretch's mean duration
    noise: Float[Array, " n"]  # variance of a cell's sensor noise, had it been white
    rates: Float[Array, " n"]  # each state's root-mean-square frequency
    moving: Bool[Array, " channels"]
    steps: Bool[Array, ""]  # whether the inputs are steps, which are held and are not feedback
    centred: float  # 1 to allow for an offset, else 0
    uneven: Bool[Array, ""]
    units: Units
    cells: Float[Array, ""]  # how many are filled
    powers: Float[Array, "bands m"]  # the inputs' sums of squares in the bands of the evidence

    @property
    def n(self) -> int:
        return self.noise.shape[-1]

    @property
    def m(self) -> int:
        return self.moving.shape[-1] - self.n


def condition(runs: list[Trajectory], longest_delay: Any, *, offset: bool = True) -> tuple[Cells, Record]:
    """The cells and the record of these runs, for windows that look back as far as `longest_delay`."""
    n, m = runs[0].xs.shape[1], runs[0].us.shape[1]
    if not 0 < n <= n + m <= _MOST_CHANNELS:
        raise JaxdelayError(
            f"The log has {n} states and {m} inputs. It needs a state, and the limit is {_MOST_CHANNELS} "
            "channels in all. Check that xs and us have one row per sample."
        )
    stretches, dt, uneven = even_stretches(runs, longest_delay)
    clock = checks.namespace(longest_delay, dt)
    span = clock.maximum(longest_delay, dt)
    level = clock.maximum(clock.floor(clock.log2(span / dt / CELLS_PER_SPAN) + 1e-6), 0).astype(int)
    cells, mean, scale, moving = _standardised(decimate(stretches, level), offset)
    noise, cell = _noise(stretches) / scale[:n] ** 2 / 2.0**level, 2.0**level * dt / span
    return cells, Record(
        cell,
        dt / span,
        (cells.stretch >= 0).sum() * cell / len(stretches),
        noise,
        _rates(cells.rows[0], cells.stretch, noise) / cell,
        moving,
        _steps(runs, span / dt),
        float(offset),
        uneven,
        Units(mean, scale, span),
        (cells.stretch >= 0).sum(),
        _powers(cells),
    )


def _standardised(cells: Cells, offset: bool) -> tuple[Cells, Array, Array, Array]:
    """The cells, rescaled in place, and each channel's mean, standard deviation and whether it moves."""
    xp, used, (xs, us, held) = checks.namespace(cells), cells.stretch >= 0, cells.rows
    count, n = xp.maximum(used.sum(), 1), len(xs)
    mean = xp.concatenate([xs.sum(1), us.sum(1)]) / count

    def centred(ys: Array, mean: Array) -> Array:
        ys -= mean[:, None]
        ys *= used
        return ys

    xs, us, held = centred(xs, mean[:n]), centred(us, mean[n:]), centred(held, mean[n:])
    variance = xp.concatenate([xp.einsum("ct,ct->c", ys, ys) for ys in (xs, us)]) / count
    moving = variance > (1e-13 * mean) ** 2
    scale = xp.sqrt(xp.where(moving, variance, 1))
    if not offset:
        xs, us, held = centred(xs, -mean[:n]), centred(us, -mean[n:]), centred(held, -mean[n:])
    xs /= scale[:n, None]
    us /= scale[n:, None]
    held /= scale[n:, None]
    return cells._replace(rows=[xs, us, held]), mean * offset, scale, moving


def _powers(cells: Cells) -> Float[Array, "bands m"]:
    """From parts of a long log. The changes fade in and out over a delay, so that no edge counts."""
    some = cells if len(cells.stretch) < 2**15 else cells.sample()
    xp, us, stretch = checks.namespace(some), some.rows[1][:, : some.filled], some.stretch[: some.filled]
    edges = xp.pad((stretch[1:] != stretch[:-1]) | (stretch[1:] < 0), CELLS_PER_SPAN, constant_values=True)
    ramp = np.hanning(CELLS_PER_SPAN + 1)
    near = xp.convolve(edges * 1.0, np.ones(CELLS_PER_SPAN + 1), "valid") > 0
    taper = 1 - xp.convolve(near * 1.0, ramp / ramp.sum(), "valid")
    return (
        band_powers((us[:, 1:] - us[:, :-1]) * taper)
        * (cells.stretch >= 0).sum()
        / xp.maximum((stretch >= 0).sum(), 1)
    )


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
    parts = [run.us[rows].T for run in runs for rows in pieces(len(run.us), xp is not np, overlap=1)]
    low, high, changes, travel = np.inf, -np.inf, 0, 0.0
    for part in parts:
        us = part.copy()
        jumps = xp.abs(us[:, 1:] - us[:, :-1])
        low, high = xp.minimum(low, us.min(1)), xp.maximum(high, us.max(1))
        changes, travel = changes + (jumps > 0).sum(1), travel + jumps.sum(1)
    samples, swing = sum(len(run.us) for run in runs), changes * (high - low)
    seldom = changes * checks.namespace(samples_per_span).maximum(samples_per_span, 20) < 2 * samples
    two_levels = travel >= swing * (1 - 1e-9)
    return ((seldom & (travel > swing / 8)) | two_levels).all() & bool(len(parts[0]))
