"""Keeping only the entries of a model that the data support."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..algebra import solve
from ..log.record import Record
from ..log.windows import Windows, moments
from .point_delays import Model, Regression, lag_step, lag_taps, regress

# An entry stays if it is this many standard errors from zero.
_SIGNIFICANT = 2.5

Masks = Bool[Array, "n lags channels"]


def pruned(
    record: Record, windows: Windows, model: Model, searched: bool
) -> tuple[Model, Array, Float[Array, ""]]:
    """The model without its insignificant entries, their standard errors, and that of a searched delay.

    Entries go one at a time, while the delay is refitted. That matters wherever x2 is the derivative of x1,
    since a term in x2(t - tau) can then stand in for an error in tau.
    """
    n = record.n

    def refit(record: Record, windows: Windows, masks: Masks, lags: Array, thin: bool) -> Any:
        sums = moments(record, windows, lag_taps(record, windows, lags), hold=model.hold, thin=thin)

        def row(job: tuple[Array, Array]) -> Regression:
            fit = regress(sums, job[1], n)
            return jax.tree.map(lambda leaf: leaf[job[0]], fit)._replace(gram=fit.gram)

        rows = jax.lax.map(row, (np.arange(n), masks))
        variance = jax.lax.stop_gradient(model.variance / model.regression.residual) * rows.residual
        lag_variance = searched / ((rows.curvature / variance).sum() + 1e-12)
        own = jax.lax.map(lambda gram: jnp.diag(solve(gram, np.eye(len(gram)))), rows.gram)
        errors = jnp.sqrt(variance[:, None] * own + lag_variance * rows.drift**2).reshape(masks.shape)
        step = searched * jnp.clip(lag_step(rows), -0.02, 0.02)
        return rows, errors, lag_variance**0.5, lags.at[-1].set(jnp.clip(lags[-1] + step, 0, 1)), sums.mean

    def prune(carry: Any) -> Any:
        count, _, masks, lags = carry
        rows, errors, _, moved, _ = refit(*jax.lax.stop_gradient((record, windows)), masks, lags, True)
        ratios = jnp.where(masks, jnp.abs(rows.theta) / errors, np.inf)
        drop = (ratios < _SIGNIFICANT) & (ratios == ratios.min((1, 2), keepdims=True))
        return count + 1, drop.any() | (jnp.abs(moved - lags).max() > 1e-9), masks & ~drop, moved

    start = 0, True, jnp.broadcast_to(model.mask, (n, *model.mask.shape)), jax.lax.stop_gradient(model.lags)
    _, _, masks, lags = jax.lax.while_loop(lambda c: c[1] & (c[0] < model.mask.size + 12), prune, start)
    rows, errors, lag_error, moved, mean = refit(record, windows, masks, lags, False)
    # One more step, which is tiny, carries the delay's derivative with respect to the data.
    theta = rows.theta + (rows.drift * (moved - lags)[-1]).reshape(masks.shape)
    regression = model.regression._replace(theta=theta, residual=rows.residual)
    return model._replace(regression=regression, lags=moved, mean=mean), errors * masks, lag_error
