"""Regression of the windowed derivative on the states and inputs at a few lags, the last of them free."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...linear.matrix_equations import solve
from ..algebra import masked, quadratic
from ..log.cells import Cells
from ..log.moments import Moments, Sums, window_sums
from ..log.windows import Windows

_RIDGE = 1e-12


class Regression(NamedTuple):
    """x' = Σ_k theta[:, k] [x, u](t - lags[k]) + a constant. Vectors have an entry for each state's row."""

    theta: Float[Array, "n lags channels"]
    gram: Float[Array, "p p"]  # of the regressors
    signal: Float[Array, " n"]  # variance of the derivative
    residual: Float[Array, " n"]  # variance of the residual
    predicted: Float[Array, " n"]  # the part of it that the instruments predict
    noise_gain: Float[Array, "n n"]  # its response to each state's sensor noise
    # A Gauss-Newton step in the free lag: half the derivatives of `predicted`, and that of theta.
    slope: Float[Array, " n"]
    curvature: Float[Array, " n"]
    drift: Float[Array, "n p"]


def lag_taps(windows: Windows, lags: Float[Array, " lags"]) -> Array:
    """Taps for each lag, then for the derivative now and at the free lag."""
    values, slopes = windows.taps(lags)
    return jnp.hstack([values, slopes[:, :1], slopes[:, -1:]])


@jax.jit
def lag_sums(cells: Cells, windows: Windows, lags: Float[Array, " lags"]) -> Sums:
    return window_sums(cells, windows, lag_taps(windows, lags))


def regressor_gram(sums: Moments, mask: Bool[Array, "lags channels"]) -> Float[Array, "p p"]:
    return masked(sums.gram[: mask.size, : mask.size], mask.reshape(-1), _RIDGE)


def regress(sums: Moments, mask: Bool[Array, "lags channels"], n: int) -> Regression:
    """Least squares on the masked regressors, or two-stage least squares if the moments are instrumented."""
    p, channels, keep = mask.size, mask.shape[1], mask.reshape(-1)
    regressors = regressor_gram(sums, mask)
    solved = solve(regressors, keep[:, None] * sums.gram[:p, p:])
    theta = solved[:, :n].T.reshape(n, *mask.shape)
    # The residual's derivative in the free lag, less what the regressors can absorb of it.
    drift = theta[:, -1] @ solved[:, channels:].T
    change = jnp.hstack([-drift, np.zeros((n, channels)), theta[:, -1]])
    signal, error = jnp.diag(sums.covariance)[p : p + n] + 1e-30, _error(sums, theta)
    residual, noise_gain = leftover(sums, theta)
    return Regression(
        theta,
        regressors,
        signal,
        jnp.maximum(residual, 1e-14 * signal),
        jnp.maximum(quadratic(error, sums.gram, error), 1e-14 * signal),
        noise_gain,
        quadratic(change, sums.gram, error),
        jnp.maximum(quadratic(change, sums.gram, change), 0),
        drift,
    )


def leftover(sums: Moments, theta: Array) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The variance of each row's residual, and its response to each state's sensor noise."""
    error, n = _error(sums, theta), len(theta)
    on_states = error.reshape(n, *sums.mean.shape)[..., :n]
    return quadratic(error, sums.covariance, error), (on_states * (sums.noise @ on_states)).sum(1)


def _error(sums: Moments, theta: Float[Array, "n lags channels"]) -> Float[Array, "n entries"]:
    """The rows that give the residuals, where the features start with those of `lag_taps`."""
    n = len(theta)
    return jnp.hstack([-theta.reshape(n, -1), np.eye(n, sums.mean.size - theta[0].size)])


def lag_step(regression: Regression) -> Float[Array, ""]:
    """The Gauss-Newton step in the free lag, with each row weighted by its own precision."""
    weights = 1 / (regression.residual + 1e-10 * regression.signal)
    return -(weights @ regression.slope) / (weights @ regression.curvature + 1e-30)
