"""The log after one low-pass filter and decimation, as rows of cells.

The filter acts on states and inputs alike, so the cells still obey a linear plant's equations. Compiled
programs see a concrete log only in blocks of one size, so a log of another length compiles nothing.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ... import checks
from ...compiled.staging import pieces
from ...data.resampling import Stretch
from ...results import is_traced

# Decimation leaves between this many cells to a span and twice as many.
CELLS_PER_SPAN = 48
# Each stretch starts on a multiple of this many cells, which is the usual stride between windows.
STRIDE = 4
# Windows start only before the margin, which is longer than any of them.
MARGIN = 768
_CHUNK, _BLOCK, _SAMPLE_BLOCKS = 512, 4096, 8


class Cells(NamedTuple):
    """Every run end to end, then the margin."""

    rows: list[Float[Array, "_ length"]]  # x, then u read as continuous, then u read as held
    stretch: Int[Array, " length"]  # which stretch a cell belongs to; -1 in padding
    filled: int | None  # the cell from which all is padding, unless the log is traced

    def blocks(self) -> Iterator[Cells]:
        """Each block's margin is the start of the next."""
        assert self.filled is not None
        for start in range(0, self.filled, _BLOCK):
            part = slice(start, start + _BLOCK + MARGIN)
            yield Cells(
                [ys[:, part] for ys in self.rows], self.stretch[part], min(self.filled - start, _BLOCK)
            )

    def sample(self) -> Cells:
        """Evenly spread blocks of a long log, or all of a short one, for searches that make many passes."""
        length, size = len(self.stretch) - MARGIN, _SAMPLE_BLOCKS * _BLOCK
        xp, cells = jnp if self.filled is None else np, self
        if length > size:
            block, offset = np.divmod(np.arange(size, dtype=np.int32), _BLOCK)
            taken = block * (length // _SAMPLE_BLOCKS) + offset
            # Each block counts as a stretch of its own, so that no window spans two.
            stretch = self.stretch[taken] + (self.stretch[taken] >= 0) * block
            cells = Cells([ys[:, taken] for ys in self.rows], stretch, self.filled and size)
        elif self.filled is None:
            return self
        spare = size + MARGIN - len(cells.stretch)
        rows = [xp.pad(ys, ((0, 0), (0, spare))) for ys in cells.rows]
        return Cells(rows, xp.pad(cells.stretch, (0, spare), constant_values=-1), cells.filled)


def decimate(stretches: list[Stretch], level: Any) -> Cells:
    """The stretches at 2**level samples to a cell."""
    xp, parts, labels, filled = checks.namespace(stretches, level), [], [], 0
    for k, stretch in enumerate(stretches):
        filtered, count = _at_traced_level(stretch, level) if is_traced(level) else _at_level(stretch, level)
        length = sum(part[0].shape[1] for part in filtered)
        spare = STRIDE - length % STRIDE
        filled += length + spare
        if k == len(stretches) - 1:
            spare += -filled % (_CHUNK if xp is jnp else _BLOCK) + MARGIN
        parts += [*filtered, [np.zeros((len(rows), spare)) for rows in filtered[0]]]
        used = np.arange(length + spare, dtype=np.int32) < count
        labels.append(checks.namespace(count).where(used, np.int32(k), np.int32(-1)))
    rows = [xp.hstack(group) for group in zip(*parts, strict=True)]
    return Cells(rows, checks.namespace(labels).concatenate(labels), None if xp is jnp else filled)


def _at_level(stretch: Stretch, level: Any) -> tuple[list[list[Array]], int]:
    factor = 2 ** int(level)
    slices = pieces(
        len(stretch.xs), is_traced(stretch), 3 + 3 * factor * (factor > 1), max(2**15, 16 * factor)
    )
    parts = [[_spline_filter(ys, factor) for ys in _rows(*(a[rows] for a in stretch))] for rows in slices]
    return parts, sum(part[0].shape[1] for part in parts)


def _at_traced_level(stretch: Stretch, level: Array) -> tuple[list[list[Array]], Array]:
    """The cells padded to the samples' length, and how many are not padding."""
    rows, (samples, n), m = jnp.vstack(_rows(*stretch)), stretch.xs.shape, stretch.us.shape[1]

    def padded(factor: int, ys: Array) -> tuple[Array, int]:
        cells = _spline_filter(ys, factor)
        return jnp.pad(cells, ((0, 0), (0, ys.shape[1] - cells.shape[1]))), cells.shape[1]

    levels = range(max(samples // CELLS_PER_SPAN, 1).bit_length() + 1)
    cells, count = jax.lax.switch(level, [functools.partial(padded, 2**k) for k in levels], rows)
    return [jnp.split(cells, [n, n + m])], count


def _rows(xs: Array, us: Array, held: Array) -> list[Float[Array, "channels samples"]]:
    # The continuous input that moves the sampled states as the held one did, to third order in the interval.
    equivalent = (7 * (held[1:-2] + held[2:-1]) - held[:-3] - held[3:]) / 12
    return [xs[2:-1].T, us[2:-1].T, equivalent.T]


def _spline_filter(ys: Float[Array, "channels samples"], factor: int) -> Float[Array, "channels cells"]:
    """Every `factor`-th sample after a cubic B-spline, whose zeros lie where aliases would come from."""
    count = ys.shape[1] // factor
    if factor == 1 or count < 4:
        return ys if factor == 1 else ys[:, :0]
    phases = ys[:, : count * factor].copy().reshape(len(ys), count, factor) @ _spline(factor)
    return phases[:, :-3, 0] + phases[:, 1:-2, 1] + phases[:, 2:-1, 2] + phases[:, 3:, 3]


@functools.cache
def _spline(factor: int) -> Float[np.ndarray, "factor 4"]:
    box = np.fft.rfft(np.ones(factor) / factor, 4 * factor)
    return np.fft.irfft(box**4).reshape(4, factor).T.copy()
