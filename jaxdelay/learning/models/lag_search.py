"""Finding the free lag of a point-delay model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..log.cells import Cells
from ..log.record import Record
from ..log.windows import Windows
from .point_delays import SEARCHED, Model, assess, best_of, lag_step, lag_sums

_SPACING, _MOST_STEPS = 1 / 48, 16

Log = tuple[Cells, Record, Windows]


@jax.jit
def search_lag(
    cells: Cells, record: Record, windows: Windows, lags: Array, allowed: Bool[Array, " structures"]
) -> tuple[Array, Array]:
    """The lags with the free one found, and the structures left to choose from at those lags.

    Each structure is scanned and refined by itself, since a needless term would bias the lag.
    """
    log, structures = (cells, record, windows), jnp.asarray(np.flatnonzero(SEARCHED))
    fixed = jax.lax.stop_gradient((log, lags))

    def refine(job: tuple[Array, Array]) -> tuple[Any, Array]:
        structure, start = job
        low, high = jnp.maximum(start - _SPACING, _SPACING / 2), jnp.minimum(start + _SPACING, 1)

        def advance(carry: Any) -> Any:
            count, _, lag, _ = carry
            model = _at(*fixed, lag)(structure)
            moved = jnp.clip(lag + lag_step(model.regression), low, high)
            return count + 1, lag, moved, jnp.where(model.sound, model.score, np.inf)

        def going(carry: Any) -> Any:
            count, lag, moved, _ = carry
            return allowed[structure] & (count < _MOST_STEPS) & ((count == 0) | (jnp.abs(moved - lag) > 1e-7))

        _, lag, _, score = jax.lax.while_loop(going, advance, (0, start, start, np.inf))
        return score, lag

    def scan(lag: Array) -> Float[Array, " structures"]:
        model = _at(*fixed, lag)
        return jax.lax.map(
            lambda k: jax.lax.cond(allowed[k], lambda: model(k).score, lambda: 0.0), structures
        )

    grid = _SPACING * jnp.arange(1, round(1 / _SPACING) + 1)
    scores = jax.lax.map(scan, grid)
    # Every log fits better and better as the lag goes to zero, so a minimum further in is preferred.
    rising = jnp.diff(scores, axis=0, prepend=-np.inf, append=np.inf) > 0
    starts = grid[jnp.where(~rising[:-1] & rising[1:], scores, np.inf).argmin(0)]
    scores, found = jax.lax.map(refine, (structures, starts))
    best = best_of(scores, allowed[structures])
    lags = _at_minimum(log, lags.at[-1].set(found[best]), structures[best])
    return lags, allowed & (~SEARCHED | (np.arange(len(SEARCHED)) == structures[best]))


def _at(log: Log, lags: Array, free: Array) -> Callable[[Array], Model]:
    """The model of any structure with the free lag here."""
    (cells, record, windows), lags = log, lags.at[-1].set(free)
    return functools.partial(assess, record, lag_sums(cells, windows, lags).moments(record), lags)


@jax.custom_jvp
def _at_minimum(log: Log, lags: Array, structure: Array) -> Float[Array, " lags"]:
    """`lags`, whose free one is at this structure's best already, with the derivatives that this implies."""
    return lags


@_at_minimum.defjvp
def _at_minimum_jvp(primals: Any, tangents: Any) -> Any:
    def improved(log: Log, lags: Array, structure: Array) -> Array:
        fit = _at(log, lags, lags[-1])(structure).regression
        return lags.at[-1].add(jnp.where(lags[-1] < 1, lag_step(fit), 0))

    return primals[1], jax.jvp(improved, primals, tangents)[1]
