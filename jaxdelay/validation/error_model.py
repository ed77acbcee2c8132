"""A second description of a log, which assumes no order and no delay: Ljung's model-error model.

The fitted predictor's errors ε are each regressed on their own past and on the inputs' past,

    ε = Γ(z) ε + Δ(z) v + e,

where v is each input as the model says that it shows in the errors. So Δ is the plant's relative error. In
closed loop v = T(z) ε, and the loop is stable on this description if det(I - Γ - Δ T) does not wind round
the origin.

Δ has a Gaussian prior that decays with the lag, in two parts. One is smooth over each octave of frequency
and is never below 50%, so a loop must not depend on frequencies where the log is silent. The other is as
detailed and as large as the marginal likelihood finds, which is how a resonance that the model lacks comes
in.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float, Int

from ..data.lags import lag_edges, past_means
from ..identification.predictor import Likelihood
from ..linear.discrete import Filter, in_blocks

# The standard deviations of the prior's smooth and detailed parts that the marginal likelihood chooses from.
_SMOOTH, _DETAILED = 0.5 * 4.0 ** np.arange(3), np.r_[0, 0.1 * 4.0 ** np.arange(4)]

Edges = Int[np.ndarray, " bins+1"]


class RelativeErrors(NamedTuple):
    """The posterior of Δ / (1 - Γ), and the phase of det(I - Γ). `square` is the unconjugated variance."""

    mean: Complex[np.ndarray, "omega p inputs"]
    variance: Float[np.ndarray, "omega p inputs"]
    square: Complex[np.ndarray, "omega p inputs"]
    phase: Float[np.ndarray, " omega"]


def relative_errors(
    likelihood: Likelihood, memory: int, omega: Float[np.ndarray, " omega"]
) -> RelativeErrors:
    """With Γ and Δ over `memory` samples, at the frequencies `omega` per sample."""
    p, (channels, ages) = likelihood.log.p, map(np.array, likelihood.predictor[4:])
    inputs = np.unique(channels)[p:] - p
    fine, coarse = (lag_edges(memory, per_octave) for per_octave in (4, 1))
    edges, smooth = [fine], [_spread(fine, coarse)]
    for j in inputs:
        # The bins are narrowest at the model's own delay, and reach back to the present.
        age = ages[channels == p + j].min()
        own, wide = (np.unique(np.maximum(np.r_[-one, 0, one], -age)) for one in (fine, coarse))
        edges.append(own)
        smooth.append(_spread(own, wide))
    posteriors = [_posterior(gram, smooth) for gram in _grams(likelihood, inputs, edges)]
    # Each bin's part in the weights' mean, and then in their independent errors.
    table = np.array([np.c_[weights, root] for weights, root in posteriors])
    parts = np.split(table, np.cumsum([len(one) - 1 for one in edges[:-1]]), 1)
    Gamma, *Deltas = (
        (_bins(one, omega) @ part).swapaxes(0, 1) for one, part in zip(edges, parts, strict=True)
    )
    colour, shape = 1 - Gamma[..., :1], (len(omega), p, likelihood.log.m)
    mean, variance, square = np.zeros(shape, complex), np.zeros(shape), np.zeros(shape, complex)
    for j, Delta in zip(inputs, Deltas, strict=True):
        ratio = Delta * likelihood.model.reaches()[:, j, None] / colour
        # An error in Γ alone changes the disturbance and not the loop, so it counts only through Δ.
        changes = ratio[..., 1:] + ratio[..., :1] * Gamma[..., 1:] / colour
        mean[..., j], variance[..., j], square[..., j] = (
            ratio[..., 0],
            (abs(changes) ** 2).sum(2),
            (changes**2).sum(2),
        )
    return RelativeErrors(mean, variance, square, np.unwrap(np.angle(colour.prod((1, 2)))))


def _grams(
    likelihood: Likelihood, inputs: np.ndarray, edges: list[Edges]
) -> Float[np.ndarray, "p bins+1 bins+1"]:
    """For each error, the sums of products of its regressors and, last, itself."""
    (F, G, C, _, channels, _), p = likelihood.predictor, likelihood.log.p
    unit, reached = likelihood.variance**-0.5, likelihood.model.reaches()[:, inputs]
    shown = Filter(F[:1], G[:1], unit * likelihood.whitening[:1] @ C[:1], np.zeros((1, p, len(channels))))
    grams = []
    for run, errors in likelihood.errors():
        z, kept = likelihood.signals(run), slice(run.y.shape[1] - errors.shape[1], run.y.shape[1])
        alone = [in_blocks(z * np.equal(channels, p + j)[:, None], shown.length) for j in inputs]
        vs = np.array([shown(one, 0.0)[0, :, : kept.stop] for one in alone]).swapaxes(0, 1)
        for error, own in zip(unit * errors, vs * reached[..., None], strict=True):
            pasts = (past_means(v[None], bins)[:, kept] for v, bins in zip(own, edges[1:], strict=True))
            rows = np.vstack([past_means(error[None], edges[0]), *pasts, error])
            rows -= rows.mean(1, keepdims=True)
            grams.append(rows @ rows.T)
    return np.reshape(grams, (-1, p, *grams[0].shape)).sum(0)


def _spread(fine: Edges, coarse: Edges) -> Float[np.ndarray, "fine coarse"]:
    """Each coarse bin's mean in terms of the fine ones', scaled so that all add up to a unit variance."""
    inside = (coarse[:-1] <= fine[:-1, None]) & (fine[:-1, None] < coarse[1:])
    return inside * np.diff(fine)[:, None] / np.diff(coarse) / (len(coarse) - 1) ** 0.5


def _posterior(gram: np.ndarray, smooth: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The weights' mean and a root of their covariance, under the prior of largest marginal likelihood."""
    own = smooth[0] @ smooth[0].T + 0.01 * np.eye(len(smooth[0]))
    others = scipy.linalg.block_diag(*(one @ one.T for one in smooth[1:]))
    detail = np.diag(np.concatenate([np.full(len(one), 1 / len(one)) for one in smooth[1:]]))
    found = []
    for large, fine in itertools.product(_SMOOTH, _DETAILED):
        root = np.linalg.cholesky(scipy.linalg.block_diag(own, large**2 * others + (fine**2 + 1e-8) * detail))
        seen = root.T @ gram[:-1, :-1] @ root
        lower = np.linalg.cholesky(seen + np.diag(1 + 1e-13 * seen.diagonal()))
        root = scipy.linalg.solve_triangular(lower, root.T, lower=True).T
        explained = root.T @ gram[:-1, -1]
        # A larger prior is one more parameter, which pays Akaike's price.
        price = 2 * np.count_nonzero([large > _SMOOTH[0], fine > 0])
        found.append(
            (explained @ explained - 2 * np.log(lower.diagonal()).sum() - price, root @ explained, root)
        )
    return max(found, key=lambda one: one[0])[1:]


def _bins(edges: Edges, omega: np.ndarray) -> Complex[np.ndarray, "omega bins"]:
    """The frequency response of the mean over each bin of lags."""
    return -np.diff(np.exp(-1j * omega[:, None] * edges)) / (np.diff(edges) * -np.expm1(-1j * omega[:, None]))
