"""Whether a log can support a model at all."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .algebra import masked, solve
from .record import Record
from .status import LearnStatus
from .survey import Survey
from .windows import Windows, moments

# A misfit of more than this share of the derivative may hide an unstable mode that feedback held down.
_MOST_MISFIT = 0.03

Failures = list[tuple[Bool[Array, ""], LearnStatus]]


def misfit(found: Survey) -> Float[Array, ""]:
    """The share of a derivative's amplitude that neither the model, noise nor a disturbance explains."""
    return jnp.sqrt((found.model.bias / found.model.regression.signal).max() + 1e-30) * ~found.model.fits


def significance(found: Survey) -> Float[Array, " m"]:
    """Each input's effect on the derivatives, in standard errors."""
    model = found.model
    n, lags, channels = model.regression.theta.shape
    covariance = solve(model.regression.gram, np.eye(lags * channels)).reshape(lags, channels, lags, channels)
    # The lags of one input are nearly collinear, so what counts is their sum.
    spread = jnp.einsum("kj,kjlj,lj->j", model.mask, covariance, model.mask)
    alone = model.regression.theta**2 / jnp.einsum("kjkj->kj", covariance)
    effect = jnp.maximum(model.regression.theta.sum(1) ** 2 / spread, alone.max(1))
    return jnp.sqrt((effect / (model.variance + model.bias / 10)[:, None]).max(0)[n:] + 1e-30)


def unusable(record: Record, found: Survey) -> Failures:
    """The reasons for which no method can learn from this log."""
    model, n = found.model, record.n
    present = model.regression.gram[: n + record.m, : n + record.m]
    return [
        (record.uneven, LearnStatus.UNEVEN_TRACED),
        (~record.moving[n:].all(), LearnStatus.CONSTANT_INPUT),
        ((model.count < 2 * model.mask.sum()) | (model.independent < 6), LearnStatus.TOO_SHORT),
        (~record.moving.all() | (record.noise > 0.8).any(), LearnStatus.IDLE_STATE),
        ((_own_share(present, model.mask[0])[n:] < 1e-7).any(), LearnStatus.FEEDBACK_ONLY),
    ]


def unconvincing(found: Survey) -> Failures:
    """The reasons for which a model of this log cannot be trusted."""
    return [
        ((significance(found) < 5).any(), LearnStatus.INEFFECTIVE_INPUT),
        ((misfit(found) > _MOST_MISFIT) & ~found.open_loop, LearnStatus.UNEXPLAINED),
    ]


def one_sinusoid(record: Record, found: Survey) -> Any:
    """Whether an input is all but proportional to its own second difference."""
    windows = Windows(found.width, jnp.zeros(()))
    step = jnp.minimum(found.width / 8, 0.5)
    taps = windows.taps(record, step * np.arange(3))[0] @ np.array([[0, 1], [1, -2], [0, 1]])
    sums = moments(record, windows, taps, hold=False, thin=True)
    covariance = jnp.einsum("ajbj->abj", sums.covariance.reshape(sums.mean.shape * 2))[..., record.n :]
    return (covariance[0, 1] ** 2 > 0.98 * covariance[0, 0] * covariance[1, 1]).any()


def _own_share(gram: Array, mask: Array) -> Float[Array, " channels"]:
    """The share of each channel's variance that the others do not explain."""
    return 1 / (jnp.diag(solve(masked(gram, mask), np.eye(len(gram)))) * jnp.diag(gram))
