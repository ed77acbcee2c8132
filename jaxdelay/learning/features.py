"""The windowed lifted state Z, its derivative Ż and the input U, and their moments."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ..linear.basis import Legendre, gauss, legendre
from .layout import Layout
from .log.cells import Cells
from .log.moments import Sums, over_log, window_sums
from .log.record import Record
from .log.windows import TAPS, Taps, Windows
from .models.point_delays import Model
from .options import Settings, Shape


class Features(NamedTuple):
    """The moments of [Z, U, Ż] over the windows."""

    mean: Float[Array, " 2d+m"]
    gram: Float[Array, "2d+m 2d+m"]
    noise: Float[Array, "d d"]  # the covariance of Z's sensor noise, with a floor for rounding errors


def features(
    cells: Cells, record: Record, windows: Windows, layout: Layout, model: Model, settings: Settings
) -> Features:
    """The moments over these windows. The model tells how to read the input, and bounds the noise."""
    sums = over_log(_lifted_sums, cells, windows, layout.lifting.x_basis, model.hold, settings)
    return _features(record, sums, layout, model)


@jax.jit
def _lifted_sums(cells: Cells, windows: Windows, basis: Legendre, hold: Array, settings: Settings) -> Sums:
    shaped = settings.method == "paired" and windows.own_inputs is None
    taps = lifted_taps(windows, basis, settings.rule, settings.window if shaped else None)
    return window_sums(cells, windows, taps, hold)


def lifted_taps(windows: Windows, basis: Legendre, rule: str, shape: Shape | None = None) -> Taps:
    """Taps for a channel now and for its integral against each basis function, then for their derivatives.

    With a `shape`, the windows are averaged with that weight over the room that they leave.
    """
    nodes, weights = quadrature_rule(rule, max(96 // basis.pieces, 2 * basis.size + 8))
    lags = basis.ends[:, None] - nodes * basis.widths[:, None]
    on_piece = weights[:, None] * legendre(nodes, basis.size)
    mixing = scipy.linalg.block_diag(1, *[on_piece] * basis.pieces)
    mixing = mixing * jnp.append(1, jnp.repeat(basis.widths**0.5, basis.size))
    taps = jnp.hstack([part @ mixing for part in windows.taps(jnp.append(0.0, lags))])
    if shape is None:
        return taps
    shifts = (np.arange(TAPS) - np.arange(TAPS)[:, None]) * windows.cell / windows.room
    average = jnp.where((shifts >= 0) & (shifts <= 1), evaluate(shape, 1 - 2 * shifts), 0)
    return average @ taps / average[0].sum()


def evaluate(shape: Shape, s: Any) -> Array:
    """A user's window at each of the points `s`, clipped to its support."""
    return jnp.vectorize(lambda point: jnp.asarray(shape(point), float))(jnp.clip(s, -1, 1))


@jax.jit
def _features(record: Record, raw: Sums, layout: Layout, model: Model) -> Features:
    n, d, sums = record.n, layout.lifting.dimension, raw.moments(record)
    feature, channel = layout.positions()
    flat = feature * (n + record.m) + channel
    gram = sums.gram[flat][:, flat]
    fit, (feature, channel) = model.regression, (feature[:d], channel[:d])
    # Kinks and disturbances inflate the differences, but the noise can be no more than the model leaves over.
    sensor = jnp.pad(jnp.minimum(record.noise, fit.predicted / jnp.diag(fit.noise_gain)), (0, record.m))
    noise = sums.noise[feature][:, feature] * (channel[:, None] == channel) * sensor[channel]
    # The inputs are exact, but their faint directions would soak up the equations' errors all the same.
    floor = 1e-13 + (channel >= n) * jnp.mean(fit.predicted / fit.signal) / 100
    return Features(sums.mean.reshape(-1)[flat], gram, noise + jnp.diag(floor))


@functools.cache
def quadrature_rule(name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """About `count` nodes on 0 <= s <= 1, and their weights."""
    if name == "gauss":
        return gauss(count)
    if name == "midpoint":
        return (np.arange(count) + 0.5) / count, np.full(count, 1 / count)
    inner = {"trapezoid": [2.0, 2.0], "simpson": [4.0, 2.0]}[name]
    weights = np.r_[1, np.tile(inner, count // 2)[:-1], 1]
    return np.linspace(0, 1, len(weights)), weights / weights.sum()
