"""Riemann sums of the cells against smooth windows.

Each integral that the learners need is one column of taps applied to a patch of cells. A delay or a basis
function shifts the window instead of the data, so no delay need be a multiple of the sampling interval.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...compiled import records
from .cells import CELLS_PER_SPAN, MARGIN, STRIDE, Cells
from .record import Record

TAPS = 4 * CELLS_PER_SPAN
# Widths in cells. Below the first, Riemann sums lose digits that a clean log has.
NARROWEST, SHORT = 16, 8
_BUMP_AREA = 0.299538
# This many windows share one patch of cells, which makes a faster product than a patch for each.
_GROUP = 8

Taps = Float[Array, "taps features"]


def bump(s: Array) -> Array:
    """The default window on -1 <= s <= 1. Its spectrum falls fast enough for sums to equal integrals."""
    return jnp.maximum(1 - s * s, 0) ** 8


@records.record
class Windows:
    """The windows laid over a log's cells.

    Instrumented windows are short, and leave room for the earlier ones that serve as their instruments.
    `own_inputs` makes the inputs their own instruments, which is valid without feedback.
    """

    cell: Float[Array, ""]
    width: Float[Array, ""]
    room: Float[Array, ""] | float = 0.0
    own_inputs: Bool[Array, ""] | None = None
    scale: int = dataclasses.field(default=1, metadata=records.STATIC)  # times the usual taps and stride

    @classmethod
    def quiet(cls, record: Record) -> Windows:
        """Windows that pass the states' bandwidth and little more, since noise grows with frequency."""
        xp = checks.namespace(record.rates, record.duration)
        width = xp.minimum(3 / (record.rates**2).mean() ** 0.5, record.duration / 10)
        return cls(record.cell, xp.minimum(xp.maximum(width, NARROWEST * record.cell), cls.limits(record)[1]))

    @classmethod
    def instrumented(cls, record: Record, own_inputs: Any) -> Windows:
        return cls(record.cell, SHORT * record.cell, 10 * record.cell, own_inputs)

    @staticmethod
    def limits(record: Record) -> tuple[Any, Any]:
        """The shortest usable width, and the longest that fits in the taps beside one span of history."""
        return SHORT * record.cell, (TAPS - 2) * record.cell - 1

    @property
    def stride(self) -> int:
        return STRIDE * self.scale if self.own_inputs is None else STRIDE // 2

    def taps(self, lags: Float[Array, " lags"]) -> tuple[Taps, Taps]:
        """The taps that give a channel's windowed mean at each lag, and those that give its derivative."""
        times = np.arange(TAPS * self.scale)[:, None] * self.cell - 1 - self.room - self.width / 2
        s = 2 * (times + lags) / self.width
        values, slopes = jax.jvp(bump, (s,), (jnp.full_like(s, -2 / self.width),))
        weight = self.cell / (_BUMP_AREA * self.width)
        return weight * values, weight * slopes


def over_windows(
    cells: Cells,
    windows: Windows,
    taps: Taps,
    summand: Callable[[Float[Array, "features channels windows"], Bool[Array, " windows"]], Array],
    *,
    hold: Any = None,
    overlap: int = 0,
) -> Array:
    """The sum of `summand(integrals, valid)` over chunks of windows. No valid window spans a gap.

    With `hold` the channels are [x, u], with u read as held or not. Each chunk also gets the first
    `overlap` windows of the next.
    """
    stride, size = windows.stride, 64 // windows.scale + 2 * overlap
    reach = jnp.floor((1 + windows.room + windows.width) / windows.cell - 1e-6).astype(int)
    starts, shifts = stride * np.arange(size + overlap), range(0, stride * _GROUP, stride)
    band = jnp.stack([jnp.pad(taps, ((k, shifts[-1] - k), (0, 0))) for k in shifts], axis=-1)

    def chunk(start: Array) -> Array:
        length = starts[-_GROUP] + len(band)
        xs, us, held = (jax.lax.dynamic_slice_in_dim(ys, start, length, 1) for ys in cells.rows)
        rows = jnp.vstack([xs, us, held] if hold is None else [xs, jnp.where(hold, held, us)])
        patches = jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(rows, i, len(band), 1))(starts[::_GROUP])
        integrals = jnp.tensordot(patches, band, 1).transpose(2, 1, 0, 3).reshape(-1, len(rows), len(starts))
        first, last = jnp.asarray(cells.stretch)[start + jnp.stack([starts, starts + reach])]
        return summand(integrals, (first >= 0) & (first == last))

    def add(k: Array, total: Array) -> Array:
        start = k * size * stride
        if cells.filled is not None:
            return total + chunk(start)
        # At a traced sampling rate most cells may be padding, and a gradient needs a fixed number of turns.
        used = jax.lax.dynamic_slice_in_dim(cells.stretch, start, size * stride).max() >= 0
        return jax.lax.cond(
            eqxi.unvmap_any(used), lambda: total + jax.checkpoint(chunk)(start), lambda: total
        )

    length = len(cells.stretch) - MARGIN if cells.filled is None else cells.filled
    return jax.lax.fori_loop(0, -(-length // (size * stride)), add, jnp.zeros(jax.eval_shape(chunk, 0).shape))
