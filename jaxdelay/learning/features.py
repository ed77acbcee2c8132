"""The windowed lifted state Z, its derivative Ż and the input U, and their moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..linear.basis import Legendre
from .layout import Layout
from .log.cells import Cells
from .log.moments import Sums, over_log, window_sums
from .log.record import Record
from .log.windows import Windows
from .options import Settings
from .reading import Reading
from .taps import lifted_taps


class Features(NamedTuple):
    """The moments of [Z, U, Ż] over the windows."""

    mean: Float[Array, " 2d+m"]
    gram: Float[Array, "2d+m 2d+m"]
    noise: Float[Array, "d d"]  # the covariance of Z's sensor noise, with a floor for rounding errors


def features(
    cells: Cells, record: Record, windows: Windows, layout: Layout, reading: Reading, settings: Settings
) -> Features:
    """The moments over these windows."""
    sums = over_log(_lifted_sums, cells, windows, layout.lifting.x_basis, reading.hold, settings)
    return _features(record, sums, layout, reading)


@jax.jit
def _lifted_sums(cells: Cells, windows: Windows, basis: Legendre, hold: Array, settings: Settings) -> Sums:
    shaped = settings.method == "paired" and windows.own_inputs is None
    taps = lifted_taps(windows, basis, settings.rule, settings.window if shaped else None)
    return window_sums(cells, windows, taps, hold)


@jax.jit
def _features(record: Record, raw: Sums, layout: Layout, reading: Reading) -> Features:
    n, d, sums = record.n, layout.lifting.dimension, raw.moments(record)
    feature, channel = layout.positions()
    flat = feature * (n + record.m) + channel
    gram = sums.gram[flat][:, flat]
    feature, channel, sensor = feature[:d], channel[:d], jnp.pad(reading.noise, (0, record.m))
    noise = sums.noise[feature][:, feature] * (channel[:, None] == channel) * sensor[channel]
    # The inputs are exact, but their faint directions would soak up the equations' errors all the same.
    floor = 1e-13 + (channel >= n) * reading.unexplained / 100
    return Features(sums.mean.reshape(-1)[flat], gram, noise + jnp.diag(floor))
