"""What a model's residual shows above and below the band that it was fitted in, and what the inputs hold."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..algebra import solve
from ..log.record import Record
from ..log.windows import NARROWEST, Windows, moments
from .point_delays import Model, lag_taps, leftover

_WIDER = 4


class Inputs(NamedTuple):
    """Two ways in which inputs can vary and still tell nothing."""

    sinusoid: Bool[Array, ""]
    feedback_only: Bool[Array, ""]


def high_band(record: Record, model: Model, width: Array) -> tuple[Float[Array, " n"], Inputs]:
    """The variance per cell of a white disturbance on each derivative, and what the inputs hold.

    A disturbance is what the residual holds beyond sensor noise above the band of any smooth probe, where the
    model's own errors have died away.
    """
    narrow, quiet = Windows(NARROWEST * record.cell, jnp.zeros(())), Windows(width, 3 * record.cell)
    fast = jnp.diff(jnp.pad(lag_taps(record, narrow, model.lags), ((3, 0), (0, 0))), 3, axis=0)
    lags = jnp.minimum(width / 8, 0.5) * np.arange(3)
    curved = quiet.taps(record, lags)[0] @ np.array([[0, 1], [1, -2], [0, 1]])
    sums = moments(record, quiet, jnp.hstack([fast, curved]))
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


def slow_misfit(
    record: Record, model: Model, width: Array, disturbance: Float[Array, " n"]
) -> Float[Array, ""]:
    """The share of a derivative's slow motion that the model leaves unexplained.

    Wide windows pass little sensor noise, so a slow mode that is not measured stands out in them.
    """
    windows = Windows(jnp.clip(record.duration / 4, width, _WIDER * width), jnp.zeros(()), scale=_WIDER)
    sums = moments(record, windows, lag_taps(record, windows, model.lags), hold=model.hold, thin=True)
    residual, noise_gain = leftover(sums, model.regression.theta)
    expected = noise_gain @ record.noise + disturbance * sums.noise[0, 0] + model.variance
    beyond = residual - expected * (1.5 + 4 * jnp.sqrt(2 / jnp.maximum(sums.independent, 1)))
    signal = jnp.diag(sums.covariance)[model.mask.size :][: record.n] + 0.01 * model.regression.signal
    return jnp.sqrt(jnp.maximum(beyond / signal, 1e-30).max()) * (beyond > 1e-8 * signal).any()
