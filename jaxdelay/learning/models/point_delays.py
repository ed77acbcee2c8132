"""Point-delay models of a log, and the choice between them.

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

from ..layout import MOST_DELAYS
from ..log.cells import Cells
from ..log.moments import Moments
from ..log.record import Record
from ..log.windows import Windows
from .regression import Regression, lag_step, lag_sums, regress, regressor_gram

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

STATE_DELAY = _TERMS.index(((GIVEN,), (NOW,)))

# Residuals below this share of the derivative's variance say nothing more about the structure.
_NEGLIGIBLE = 1e-8
# What each entry of theta adds to a score.
_CHARGE = 3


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

    @property
    def tapped(self) -> bool:
        """Whether it is the model of many lags. No user's delays are as many."""
        return len(self.lags) > 2 + MOST_DELAYS


@jax.jit
def assess(record: Record, sums: Moments, lags: Array, structure: Array) -> Model:
    """The model of one structure."""
    n = record.n
    terms, hold, plain = (jnp.asarray(table)[structure] for table in (STRUCTURES, HELD, _PLAIN))
    mask = terms[np.r_[NOW, [GIVEN] * (len(lags) - 2), FREE]][:, np.repeat([0, 1], [n, record.m])]
    sums = sums.reading(hold, n)
    fit, unknowns = regress(sums, mask, n), mask.sum()
    floor = (_NEGLIGIBLE + (hold * _kinks(record, sums, mask)) ** 2) * fit.signal
    spare = jnp.maximum(sums.independent - unknowns, 1)
    variance = fit.residual / spare * jnp.maximum(sums.independent, 1) / spare
    if sums.instruments is None:
        score, bias, fits = _against_noise(record, sums, fit, floor)
    else:
        score, bias, fits = _against_chance(fit, floor, variance, sums.instruments, unknowns)
    return Model(
        regression=fit,
        lags=lags,
        structure=structure,
        hold=hold,
        plain=plain,
        mask=mask,
        mean=sums.mean,
        score=score + _CHARGE * n * unknowns + 6 * terms[FREE].any() + 2 * hold,
        sound=_sound(record, sums, fit, lags, mask, fits),
        variance=variance,
        bias=bias,
        fits=fits,
        windows=sums.windows,
        independent=sums.independent,
        possible=mask,
        possible_gram=fit.gram,
    )


def _kinks(record: Record, sums: Moments, mask: Array) -> Float[Array, ""]:
    """The relative error of sums over samples, where a held input puts kinks in the states.

    Behind a delay the kinks fall between the samples, and the error follows the input's own frequencies.
    """
    power = jnp.diag(sums.covariance).reshape(sums.mean.shape)[:, record.n :]
    fastest = (power[len(mask)] / (power[0] + 1e-30) * mask[1:, record.n :].any()).max(initial=0)
    return jnp.maximum(record.rates.max() ** 2, fastest) * record.interval**2 / 8


def _against_noise(
    record: Record, sums: Moments, fit: Regression, floor: Array
) -> tuple[Array, Array, Array]:
    """(score, bias, fits), in units of sensor noise, which no model can shrink by filtering both sides."""
    noise = fit.noise_gain @ record.noise
    # The floor stands in for noise in a clean log, but it excuses no model for amplifying it.
    passed = jnp.minimum(fit.noise_gain @ floor / sums.noise[-2, -2], floor)
    score = jnp.log((fit.residual + floor) / (noise + passed)).sum() * jnp.minimum(sums.independent / 2, 50)
    return score, jnp.maximum(fit.residual - 1.5 * noise, 0), (fit.residual <= 2 * noise + floor).all()


def _against_chance(
    fit: Regression, floor: Array, variance: Array, instruments: Array, unknowns: Array
) -> tuple[Array, Array, Array]:
    """(score, bias, fits), where the instruments must not predict the residual by more than chance."""
    surplus = instruments - unknowns
    bias = jnp.maximum(fit.predicted - variance * (surplus + 3 * jnp.sqrt(2 * surplus)), 0)
    return (fit.predicted / variance).sum() + 2 * len(variance) * unknowns, bias, (bias <= floor).all()


def _sound(record: Record, sums: Moments, fit: Regression, lags: Array, mask: Array, fits: Array) -> Array:
    exact = (fit.residual <= _NEGLIGIBLE * fit.signal).all() & (lags * record.rates.max() > 0.5)
    trusted = (np.arange(len(lags)) < len(lags) - 1) | exact
    limit = jnp.where(fits, jnp.where(trusted, np.inf, 0.6), 0.25)
    # Two lags that all but coincide would make a derivative too, out of large terms that cancel.
    close = jnp.abs(lags[1:-1] - lags[-1]) * record.rates.max() < 0.4
    doubled = (close[:, None] & mask[1:-1] & mask[-1]).any()
    return (_differencing(record, sums, fit, lags) <= limit).all() & ~doubled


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

    def standing(structure: Array) -> tuple[Array, Array, Array]:
        model = assess(record, sums, lags, structure)
        return jnp.where(model.sound, model.score, np.inf), model.fits, model.mask

    scores, fits, masks = jax.lax.map(standing, order)
    model = assess(record, sums, lags, order[best_of(scores, allowed[order])])
    # A weak log lets a sparser structure win where the given state delay is real. If the log does not rule
    # that delay out, its terms count as unknown, not as zero.
    charge = _CHARGE * record.n**2 * (len(lags) - 2)
    rivals = (order % len(_TERMS) == STATE_DELAY) & allowed[order] & fits
    rivals &= (scores - charge < model.score + 15) & (record.rates.max() > 0.25)
    possible = model.mask | (masks & rivals[:, None, None]).any(0)
    gram = regressor_gram(sums.reading(model.hold, record.n), possible)
    unclear = (allowed[order] & (jnp.asarray(HELD)[order] != model.hold) & (scores < model.score + 6)).any()
    return model._replace(possible=possible, possible_gram=gram, hold_unclear=unclear)


def best_of(scores: Float[Array, " models"], allowed: Bool[Array, " models"]) -> Int[Array, ""]:
    """The allowed model with the lowest score, even if that is infinite or NaN."""
    return jnp.where(allowed, jnp.nan_to_num(scores, nan=1e300, posinf=1e300), np.inf).argmin()
