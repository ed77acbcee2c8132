"""Finding the free lag of a point-delay model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..log.record import Record
from ..log.windows import Windows, moments
from .point_delays import SEARCHED, Model, assess, best_of, lag_step, lag_taps

_SPACING, _MOST_STEPS = 1 / 48, 16


def search_lag(
    record: Record, windows: Windows, lags: Array, allowed: Bool[Array, " structures"]
) -> tuple[Array, Array]:
    """The lags with the free one found, and the structures left to choose from at those lags.

    Each structure is scanned and refined by itself, since a needless term would bias the lag.
    """
    fixed, structures = jax.lax.stop_gradient((record, windows, lags)), jnp.asarray(np.flatnonzero(SEARCHED))

    def refine(job: tuple[Array, Array]) -> tuple[Any, Array]:
        structure, start = job
        low, high = jnp.maximum(start - _SPACING, _SPACING / 2), jnp.minimum(start + _SPACING, 1)

        def advance(carry: Any) -> Any:
            count, _, lag, _ = carry
            model = jax.tree.map(lambda leaf: leaf[0], _models(*fixed, lag, structure[None]))
            moved = jnp.clip(lag + lag_step(model.regression), low, high)
            return count + 1, lag, moved, jnp.where(model.sound, model.score, np.inf)

        def going(carry: Any) -> Any:
            count, lag, moved, _ = carry
            return allowed[structure] & (count < _MOST_STEPS) & ((count == 0) | (jnp.abs(moved - lag) > 1e-7))

        _, lag, _, score = jax.lax.while_loop(going, advance, (0, start, start, np.inf))
        return score, lag

    grid = _SPACING * jnp.arange(1, round(1 / _SPACING) + 1)
    scores = jax.lax.map(lambda lag: _models(*fixed, lag, structures).score, grid)
    # Every log fits better and better as the lag goes to zero, so a minimum further in is preferred.
    rising = jnp.diff(scores, axis=0, prepend=-np.inf, append=np.inf) > 0
    starts = grid[jnp.where(~rising[:-1] & rising[1:], scores, np.inf).argmin(0)]
    scores, found = jax.lax.map(refine, (structures, starts))
    best = best_of(scores, allowed[structures])
    lags = _at_minimum(record, windows, lags.at[-1].set(found[best]), structures[best])
    return lags, allowed & (~SEARCHED | (np.arange(len(SEARCHED)) == structures[best]))


def _models(record: Record, windows: Windows, lags: Array, free: Array, structures: Array) -> Model:
    lags = lags.at[-1].set(free)
    sums = moments(record, windows, lag_taps(record, windows, lags), thin=True)
    return jax.lax.map(lambda structure: assess(record, windows, sums, lags, structure), structures)


@jax.custom_jvp
def _at_minimum(record: Record, windows: Windows, lags: Array, structure: Array) -> Float[Array, " lags"]:
    """`lags`, whose free one is at this structure's best already, with the derivatives that this implies."""
    return lags


@_at_minimum.defjvp
def _at_minimum_jvp(primals: Any, tangents: Any) -> Any:
    def improved(record: Record, windows: Windows, lags: Array, structure: Array) -> Array:
        fit = _models(record, windows, lags, lags[-1], structure[None]).regression
        return lags.at[-1].add(jnp.where(lags[-1] < 1, lag_step(jax.tree.map(lambda leaf: leaf[0], fit)), 0))

    return primals[2], jax.jvp(improved, primals, tangents)[1]
