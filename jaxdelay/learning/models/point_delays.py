"""Regression of the windowed derivative on the states and inputs at a few lags.

The lags are 0, the given delays, and one free lag. A structure says which of them enter for the states and
which for the inputs, and whether the input is held.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..algebra import masked, quadratic, solve
from ..log.cells import Cells
from ..log.moments import Moments, Sums, window_sums
from ..log.record import Record
from ..log.windows import Windows

NOW, GIVEN, FREE = range(3)
# The delayed lags of the states, and the lags of the inputs.
_TERMS: list[tuple[tuple[int, ...], tuple[int, ...]]] = [
    *(((), inputs) for inputs in ((NOW,), (GIVEN,), (NOW, GIVEN), (FREE,), (NOW, FREE), (GIVEN, FREE))),
    *(((lag,), inputs) for lag in (GIVEN, FREE) for inputs in ((NOW,), (lag,), (NOW, lag))),
    ((GIVEN, FREE), (NOW,)),
    ((GIVEN,), (FREE,)),
    ((FREE,), (GIVEN,)),
]
# Indexed by structure, lag (NOW, GIVEN, FREE) and kind of channel (state, input).
STRUCTURES = np.array([[(k in (NOW, *x), k in u) for k in range(3)] for x, u in _TERMS] * 2)
HELD = np.repeat([False, True], len(_TERMS))
SEARCHED = np.asarray(STRUCTURES[:, FREE].any(1))
# A structure with more terms than one delay needs can mimic a delay that it does not have.
_PLAIN = STRUCTURES.sum((1, 2)) - STRUCTURES[:, NOW + 1 :, 0].any(1) * STRUCTURES[:, NOW, 1] <= 2

_STATE_DELAY = _TERMS.index(((GIVEN,), (NOW,)))

_RIDGE = 1e-12
# Residuals below this share of the derivative's variance say nothing more about the structure.
_NEGLIGIBLE = 1e-8
# What each entry of theta adds to a score.
_CHARGE = 3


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


class Model(NamedTuple):
    """A regression with its structure, and a verdict on what it leaves over."""

    regression: Regression
    lags: Float[Array, " lags"]
    structure: Int[Array, ""]
    hold: Bool[Array, ""]
    plain: Bool[Array, ""]  # whether it has no more terms than one delay needs
    mask: Bool[Array, "lags channels"]
    mean: Float[Array, "lags+2 channels"]
    score: Float[Array, ""]  # lower is better
    sound: Bool[Array, ""]  # whether it is more than a difference quotient of the states
    variance: Float[Array, " n"]  # of the residual's mean, so that theta's covariance is this over the Gram
    bias: Float[Array, " n"]  # the residual's variance that neither noise nor a disturbance explains
    fits: Bool[Array, ""]
    windows: Float[Array, ""]
    independent: Float[Array, ""]
    # The regressors that may belong in the model, and their Gram matrix, for judging how uncertain it is.
    possible: Bool[Array, "lags channels"]
    possible_gram: Float[Array, "p p"]
    hold_unclear: Any = False  # whether the other reading of the input does about as well


def lag_taps(windows: Windows, lags: Float[Array, " lags"]) -> Array:
    """Taps for each lag, then for the derivative now and at the free lag."""
    values, slopes = windows.taps(lags)
    return jnp.hstack([values, slopes[:, :1], slopes[:, -1:]])


@jax.jit
def lag_sums(cells: Cells, windows: Windows, lags: Float[Array, " lags"]) -> Sums:
    return window_sums(cells, windows, lag_taps(windows, lags))


def regress(sums: Moments, mask: Bool[Array, "lags channels"], n: int) -> Regression:
    """Least squares on the masked regressors, or two-stage least squares if the moments are instrumented."""
    p, channels, keep = mask.size, mask.shape[1], mask.reshape(-1)
    regressors = masked(sums.gram[:p, :p], keep, _RIDGE)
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


@jax.jit
def assess(record: Record, sums: Moments, lags: Array, structure: Array) -> Model:
    """The model of one structure."""
    n, terms, hold = record.n, jnp.asarray(STRUCTURES)[structure], jnp.asarray(HELD)[structure]
    mask = terms[np.r_[NOW, [GIVEN] * (len(lags) - 2), FREE]][:, np.repeat([0, 1], [n, record.m])]
    sums = sums.reading(hold, n)
    fit, unknowns = regress(sums, mask, n), mask.sum()
    # A held input puts kinks in the states, which sums over samples miss to second order in the interval.
    # Behind a delay they fall between the samples, and the error follows the input's own frequencies.
    power = jnp.diag(sums.covariance).reshape(sums.mean.shape)[:, n:]
    fastest = (power[len(lags)] / (power[0] + 1e-30) * mask[1:, n:].any()).max(initial=0)
    kinks = hold * jnp.maximum(record.rates.max() ** 2, fastest) * record.interval**2 / 8
    floor, spare = (_NEGLIGIBLE + kinks**2) * fit.signal, jnp.maximum(sums.independent - unknowns, 1)
    variance = fit.residual / spare * jnp.maximum(sums.independent, 1) / spare
    if sums.instruments is not None:
        # The past must not predict the residual by more than chance.
        surplus = sums.instruments - unknowns
        bias = jnp.maximum(fit.predicted - variance * (surplus + 3 * jnp.sqrt(2 * surplus)), 0)
        fits, score = (bias <= floor).all(), (fit.predicted / variance).sum() + 2 * n * unknowns
    else:
        noise = fit.noise_gain @ record.noise
        bias, fits = jnp.maximum(fit.residual - 1.5 * noise, 0), (fit.residual <= 2 * noise + floor).all()
        # Residuals count in units of sensor noise, which a model cannot shrink by filtering both sides.
        # The floor stands in for noise in a clean log, but it excuses no model for amplifying it.
        passed = jnp.minimum(fit.noise_gain @ floor / sums.noise[-2, -2], floor)
        level = (fit.residual + floor) / (noise + passed)
        score = jnp.log(level).sum() * jnp.minimum(sums.independent / 2, 50)
    score += _CHARGE * n * unknowns + 6 * terms[FREE].any() + 2 * hold
    exact = (fit.residual <= _NEGLIGIBLE * fit.signal).all() & (lags * record.rates.max() > 0.5)
    trusted = (np.arange(len(lags)) < len(lags) - 1) | exact
    limit = jnp.where(fits, jnp.where(trusted, np.inf, 0.6), 0.25)
    sound = (_differencing(record, sums, fit, lags) <= limit).all()
    # Two lags that all but coincide would make a derivative too, out of large terms that cancel.
    close = jnp.abs(lags[1:-1] - lags[-1]) * record.rates.max() < 0.4
    sound &= ~(close[:, None] & mask[1:-1] & mask[-1]).any()
    kind, counts = (structure, hold, jnp.asarray(_PLAIN)[structure]), (sums.windows, sums.independent)
    return Model(
        fit, lags, *kind, mask, sums.mean, score, sound, variance, bias, fits, *counts, mask, fit.gram
    )


def _differencing(record: Record, sums: Moments, fit: Regression, lags: Array) -> Float[Array, " lags"]:
    """For each short lag, the share of the derivative that the model takes from x(t - lag) - x(t).

    That difference is the derivative itself, so it fits any log, and leaves the input with no effect.
    """
    n, k = record.n, np.arange(len(lags))
    block = sums.covariance.reshape(sums.mean.shape * 2)[:, :n, :, :n]
    difference = block[k, :, k] - block[k, :, 0] - block[0, :, k] + block[0, :, 0]
    Ad = fit.theta[..., :n]
    share = (jnp.einsum("ika,kab,ikb->ki", Ad, difference, Ad) / fit.signal).max(1)
    return jnp.sqrt(jnp.maximum(share, 1e-30)) * (lags**2 * jnp.mean(record.rates**2) < 1)


def models_at(cells: Cells, record: Record, windows: Windows, lags: Array) -> Callable[[Array], Model]:
    """From a structure to its model at these lags."""
    return functools.partial(assess, record, lag_sums(cells, windows, lags).moments(record), lags)


@jax.custom_jvp
def following(cells: Cells, record: Record, windows: Windows, lags: Array, model: Model) -> Model:
    """`model`, which is fitted already, with the derivatives that its least squares imply."""
    return model


@following.defjvp
def _following_jvp(primals: Any, tangents: Any) -> Any:
    model = primals[-1]
    free = model.mask[-1].any() & (model.lags[-1] < 1)

    def refit(cells: Cells, record: Record, windows: Windows, lags: Array) -> Model:
        # At the best free lag a Gauss-Newton step is zero, but the derivatives of a few add up to the lag's.
        def step(lags: Array, _: None) -> tuple[Array, Model]:
            fitted = models_at(cells, record, windows, lags)(model.structure)
            return lags.at[-1].add(free * lag_step(fitted.regression)), fitted

        _, steps = jax.lax.scan(step, jnp.asarray(lags).at[-1].set(model.lags[-1]), length=4)
        return jax.tree.map(lambda leaf: leaf[-1], steps)

    return model, jax.jvp(refit, primals[:-1], tangents[:-1])[1]


def best_model(record: Record, sums: Moments, lags: Array, allowed: Bool[Array, " structures"]) -> Model:
    """The model with the best score at these lags. At most one allowed structure may use the free lag."""
    order = jnp.argsort(~allowed, stable=True)[: (~SEARCHED).sum() + 1]
    fixed = jax.lax.stop_gradient((record, sums, lags))

    def standing(structure: Array) -> tuple[Array, Array, Array]:
        model = assess(*fixed, structure)
        return jnp.where(model.sound, model.score, np.inf), model.fits, model.mask

    scores, fits, masks = jax.lax.map(standing, order)
    model = assess(record, sums, lags, order[best_of(scores, allowed[order])])
    # A weak log lets a sparser structure win where the given state delay is real. If the log does not rule
    # that delay out, its terms count as unknown, not as zero.
    charge = _CHARGE * record.n**2 * (len(lags) - 2)
    rivals = (order % len(_TERMS) == _STATE_DELAY) & allowed[order] & fits
    rivals &= (scores - charge < model.score + 15) & (record.rates.max() > 0.25)
    possible = model.mask | (masks & rivals[:, None, None]).any(0)
    gram = sums.reading(model.hold, record.n).gram[: possible.size, : possible.size]
    unclear = (allowed[order] & (jnp.asarray(HELD)[order] != model.hold) & (scores < model.score + 6)).any()
    gram = masked(gram, possible.reshape(-1), _RIDGE)
    return model._replace(possible=possible, possible_gram=gram, hold_unclear=unclear)


def best_of(scores: Float[Array, " models"], allowed: Bool[Array, " models"]) -> Int[Array, ""]:
    """The allowed model with the lowest score, even if that is infinite or NaN."""
    return jnp.where(allowed, jnp.nan_to_num(scores, nan=1e300, posinf=1e300), np.inf).argmin()
