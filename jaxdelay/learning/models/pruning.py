"""Keeping only the entries of a model that the data support."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...linear.matrix_equations import solve
from ..log.cells import Cells
from ..log.moments import Sums, over_log
from ..log.record import Record
from ..log.windows import Windows
from .point_delays import Model
from .regression import Regression, lag_step, lag_sums, regress

# An entry stays if it is this many standard errors from zero.
_SIGNIFICANT = 2.5

Masks = Bool[Array, "n lags channels"]


class Pruned(NamedTuple):
    model: Model
    errors: Float[Array, "n lags channels"]  # standard errors, zero where an entry was dropped
    lag_error: Float[Array, ""]  # that of a searched delay


def pruned(cells: Cells, record: Record, windows: Windows, model: Model, searched: bool) -> Pruned:
    """The model without its insignificant entries.

    Entries go one at a time, while the delay is refitted. That matters wherever x2 is the derivative of x1,
    since a term in x2(t - tau) can then stand in for an error in tau.
    """
    masks, lags = _significant(cells.sample(), record, windows, model, searched)
    return _refit(record, over_log(lag_sums, cells, windows, lags), model, masks, lags, searched)


@jax.jit
def _significant(
    cells: Cells, record: Record, windows: Windows, model: Model, searched: Array
) -> tuple[Masks, Array]:
    cells, record, windows, model = jax.lax.stop_gradient((cells, record, windows, model))

    def prune(carry: Any) -> Any:
        count, _, masks, lags = carry
        new, errors, _ = _refit(record, lag_sums(cells, windows, lags), model, masks, lags, searched)
        ratios = jnp.where(masks, jnp.abs(new.regression.theta) / errors, np.inf)
        drop = (ratios < _SIGNIFICANT) & (ratios == ratios.min((1, 2), keepdims=True))
        return count + 1, drop.any() | (jnp.abs(new.lags - lags).max() > 1e-9), masks & ~drop, new.lags

    start = 0, True, jnp.broadcast_to(model.mask, (record.n, *model.mask.shape)), model.lags
    return jax.lax.while_loop(lambda c: c[1] & (c[0] < model.mask.size + 12), prune, start)[2:]


@jax.jit
def _refit(record: Record, sums: Sums, model: Model, masks: Masks, lags: Array, searched: Array) -> Pruned:
    """Each row's regression on its own entries, and then one Gauss-Newton step in a searched delay.

    At the optimum that step is tiny, but it carries the delay's derivative with respect to the data.
    """
    n = record.n
    moments = sums.moments(record).reading(model.hold, n)

    def row(job: tuple[Array, Array]) -> tuple[Regression, Array]:
        fit = regress(moments, job[1], n)
        return jax.tree.map(lambda leaf: leaf[job[0]], fit), jnp.diag(solve(fit.gram, np.eye(len(fit.gram))))

    rows, own = jax.lax.map(row, (np.arange(n), masks))
    variance = jax.lax.stop_gradient(model.variance / model.regression.residual) * rows.residual
    lag_variance = searched / ((rows.curvature / variance).sum() + 1e-12)
    errors = jnp.sqrt(variance[:, None] * own + lag_variance * rows.drift**2).reshape(masks.shape)
    lag = jnp.clip(lags[-1] + searched * jnp.clip(lag_step(rows), -0.02, 0.02), 0, 1)
    theta = rows.theta + (rows.drift * (lag - lags[-1])).reshape(masks.shape)
    regression = model.regression._replace(theta=theta, residual=rows.residual)
    model = model._replace(regression=regression, lags=lags.at[-1].set(lag), mean=moments.mean)
    return Pruned(model, errors * masks, lag_variance**0.5)
