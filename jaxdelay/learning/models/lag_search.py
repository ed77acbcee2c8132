"""Finding the free lag of a point-delay model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..log.cells import Cells
from ..log.record import Record
from ..log.windows import Windows
from .point_delays import SEARCHED, Model, best_of, models_at
from .regression import lag_step

_SPACING, _MOST_STEPS = 1 / 48, 16


@jax.jit
def search_lag(
    cells: Cells, record: Record, windows: Windows, lags: Array, allowed: Bool[Array, " structures"]
) -> tuple[Array, Array]:
    """The lags with the free one found, and the structures left to choose from at those lags.

    Each structure is scanned and refined by itself, since a needless term would bias the lag.
    """
    structures = jnp.asarray(np.flatnonzero(SEARCHED))

    def at(lag: Array) -> Callable[[Array], Model]:
        return models_at(cells, record, windows, lags.at[-1].set(lag))

    def refine(job: tuple[Array, Array]) -> tuple[Any, Array]:
        structure, start = job
        low, high = jnp.maximum(start - _SPACING, _SPACING / 2), jnp.minimum(start + _SPACING, 1)

        def advance(carry: Any) -> Any:
            count, _, lag, _ = carry
            model = at(lag)(structure)
            moved = jnp.clip(lag + lag_step(model.regression), low, high)
            return count + 1, lag, moved, jnp.where(model.sound, model.score, np.inf)

        def going(carry: Any) -> Any:
            count, lag, moved, _ = carry
            return allowed[structure] & (count < _MOST_STEPS) & ((count == 0) | (jnp.abs(moved - lag) > 1e-7))

        _, lag, _, score = jax.lax.while_loop(going, advance, (0, start, start, np.inf))
        return score, lag

    def scan(lag: Array) -> Float[Array, " structures"]:
        model = at(lag)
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
    left = allowed & (~SEARCHED | (np.arange(len(SEARCHED)) == structures[best]))
    return lags.at[-1].set(found[best]), left
