"""Whether a log can support a model at all."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...linear.matrix_equations import solve
from ...refusals import LearnStatus
from ..log.record import Record
from .survey import Survey

# A misfit of more than this share of the derivative may hide an unstable mode that feedback held down. A
# model with more terms than one delay needs can absorb most of such a mode, so it must fit better.
_MOST_MISFIT, _MOST_MISFIT_ELABORATE = 0.03, 0.01

Failures = list[tuple[Bool[Array, ""], LearnStatus]]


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
    return [
        (record.uneven, LearnStatus.UNEVEN_TRACED),
        ((model.windows < 2 * model.mask.sum()) | (model.independent < 6), LearnStatus.TOO_SHORT),
        (~record.moving[n:].all(), LearnStatus.CONSTANT_INPUT),
        (~record.moving.all() | (record.noise > 0.8).any(), LearnStatus.IDLE_STATE),
        (found.inputs.feedback_only, LearnStatus.FEEDBACK_ONLY),
    ]


def unconvincing(found: Survey, one_sinusoid: Bool[Array, ""]) -> Failures:
    """The reasons for which a model of this log cannot be trusted."""
    most = jnp.where(found.model.plain, _MOST_MISFIT, _MOST_MISFIT_ELABORATE)
    return [
        (one_sinusoid, LearnStatus.ONE_SINUSOID),
        ((significance(found) < 4).any(), LearnStatus.INEFFECTIVE_INPUT),
        ((found.misfit > most) & ~found.open_loop, LearnStatus.UNEXPLAINED),
    ]
