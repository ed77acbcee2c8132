"""What a model's residual shows above and below the band that it was fitted in, and what the inputs hold."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...linear.matrix_equations import solve
from ..log.cells import Cells
from ..log.moments import Moments, Sums, window_sums
from ..log.record import Record
from ..log.windows import NARROWEST, Windows
from .point_delays import Model
from .regression import lag_taps, leftover

_WIDER = 4


class Inputs(NamedTuple):
    """Two ways in which inputs can vary and still tell nothing."""

    sinusoid: Bool[Array, ""]
    feedback_only: Bool[Array, ""]


def high_band_sums(cells: Cells, quiet: Windows, lags: Array) -> Sums:
    """Third differences of a model's features in narrow windows, then a channel and its second difference."""
    narrow, windows = (
        Windows(quiet.cell, NARROWEST * quiet.cell),
        Windows(quiet.cell, quiet.width, 3 * quiet.cell),
    )
    fast = jnp.diff(jnp.pad(lag_taps(narrow, lags), ((3, 0), (0, 0))), 3, axis=0)
    nearby = windows.taps(jnp.minimum(quiet.width / 8, 0.5) * np.arange(3))[0]
    return window_sums(cells, windows, jnp.hstack([fast, nearby @ np.array([[0, 1], [1, -2], [0, 1]])]))


def high_band(record: Record, model: Model, sums: Moments) -> tuple[Float[Array, " n"], Inputs]:
    """The variance per cell of a white disturbance on each derivative, and what the inputs hold.

    A disturbance is what the residual holds beyond sensor noise above the band of any smooth probe, where the
    model's own errors have died away.
    """
    residual, noise_gain = leftover(sums.reading(model.hold, record.n), model.regression.theta)
    channels = slice(record.n + record.m)
    covariance = sums.covariance.reshape(sums.mean.shape * 2)[-2:, channels, -2:, channels]
    inputs = _inputs(covariance, record.noise * sums.noise[-2, -2])
    return jnp.maximum(residual - 1.5 * noise_gain @ record.noise, 0) / sums.noise[0, 0], inputs


def _inputs(covariance: Float[Array, "2 channels 2 channels"], noise: Float[Array, " n"]) -> Inputs:
    """From the channels and their second differences, to which a sinusoid is proportional."""
    n, present = len(noise), covariance[0, :, 0]
    pair, eye = jnp.einsum("ajbj->abj", covariance)[..., n:], np.eye(len(present))
    # Each input's regression on all other channels leaves 1 / precision over.
    rows = solve(present + 1e-12 * eye, eye)[n:]
    precision = jnp.diag(rows[:, n:])
    follows = precision < 2 * rows[:, :n] ** 2 @ noise + 1e-7 * precision**2
    return Inputs((pair[0, 1] ** 2 > 0.98 * pair[0, 0] * pair[1, 1]).any(), follows.any())


def slow_sums(cells: Cells, quiet: Windows, lags: Array, duration: Array) -> Sums:
    """A model's features in wide windows. They pass little sensor noise, so a slow mode stands out."""
    windows = Windows(quiet.cell, jnp.clip(duration / 4, quiet.width, _WIDER * quiet.width), scale=_WIDER)
    return window_sums(cells, windows, lag_taps(windows, lags))


def slow_misfit(record: Record, model: Model, sums: Moments, disturbance: Float[Array, " n"]) -> Array:
    """The share of a derivative's slow motion that the model leaves unexplained."""
    sums = sums.reading(model.hold, record.n)
    residual, noise_gain = leftover(sums, model.regression.theta)
    expected = noise_gain @ record.noise + disturbance * sums.noise[0, 0] + model.variance
    beyond = residual - expected * (1.5 + 4 * jnp.sqrt(2 / jnp.maximum(sums.independent, 1)))
    signal = jnp.diag(sums.covariance)[model.mask.size :][: record.n] + 0.01 * model.regression.signal
    return jnp.sqrt(jnp.maximum(beyond / signal, 1e-30).max()) * (beyond > 1e-8 * signal).any()
