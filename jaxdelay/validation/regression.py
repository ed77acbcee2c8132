"""The tests that a log of the whole state must pass for its regression to count."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..learning.log.record import Record
from ..learning.models.survey import Survey
from ..linear.matrix_equations import solve
from ..refusals import LearnStatus, Outcome, Test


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


def unusable(record: Record, found: Survey) -> list[Outcome]:
    """The reasons for which no method can learn from this log."""
    model, n = found.model, record.n
    return [
        LearnStatus.UNEVEN_TRACED.when(record.uneven),
        Test.LENGTH.at_least(model.windows, 2 * model.mask.sum()),
        Test.LENGTH.at_least(model.independent),
        LearnStatus.CONSTANT_INPUT.when(~record.moving[n:].all()),
        LearnStatus.IDLE_STATE.when(~record.moving.all() | (record.noise > 0.8).any()),
        LearnStatus.FEEDBACK_ONLY.when(found.inputs.feedback_only),
    ]


def unconvincing(found: Survey, one_sinusoid: Bool[Array, ""]) -> list[Outcome]:
    """The reasons for which a model of this log cannot be trusted.

    A misfit may be an unstable mode that feedback held down. A model with more terms than one delay needs
    can absorb most of such a mode, so it must fit better.
    """
    return [
        Test.PERSISTENCE.at_least(1, where=one_sinusoid),
        Test.WALD.at_least(significance(found).min(initial=np.inf)),
        Test.RESIDUAL.at_most(
            found.misfit, Test.RESIDUAL.limit / jnp.where(found.model.plain, 1, 3), ~found.open_loop
        ),
    ]
