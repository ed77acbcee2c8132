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

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float, Int

from ..data.lags import lag_edges, past_means
from ..identification.predictor import Likelihood
from ..linear.discrete import Filter, in_blocks

# The standard deviations of the prior's smooth and detailed parts that the marginal likelihood chooses from.
_SMOOTH, _DETAILED = 0.5 * 4.0 ** np.arange(3), np.r_[0, 0.1 * 4.0 ** np.arange(4)]
# This much of the loop's return difference must be spare, however certain the rest.
_SPARE = 0.2

Edges = Int[np.ndarray, " bins+1"]


class ErrorModel:
    """Γ and Δ over `memory` samples, at the frequencies `omega` per sample."""

    def __init__(self, likelihood: Likelihood, memory: int, omega: Float[np.ndarray, " omega"]):
        p, (channels, ages) = likelihood.log.p, map(np.array, likelihood.predictor[4:])
        self.inputs = np.unique(channels)[p:] - p
        self.reached = likelihood.model.reaches()[:, self.inputs]
        fine, coarse = (lag_edges(memory, per_octave) for per_octave in (4, 1))
        edges, smooth = [fine], [_spread(fine, coarse)]
        for j in self.inputs:
            # The bins are narrowest at the model's own delay, and reach back to the present.
            age = ages[channels == p + j].min()
            own, wide = (np.unique(np.maximum(np.r_[-one, 0, one], -age)) for one in (fine, coarse))
            edges.append(own)
            smooth.append(_spread(own, wide))
        posteriors = [_posterior(gram, smooth) for gram in self._grams(likelihood, edges)]
        self.weights, self.roots = (np.array(part) for part in zip(*posteriors, strict=True))
        self.own_bins, *self.input_bins = (_bins(one, omega) for one in edges)

    def _grams(self, likelihood: Likelihood, edges: list[Edges]) -> Float[np.ndarray, "p bins+1 bins+1"]:
        """For each error, the sums of products of its regressors and, last, itself."""
        (F, G, C, _, channels, _), p = likelihood.predictor, likelihood.log.p
        unit = likelihood.variance**-0.5
        shown = Filter(F[:1], G[:1], unit * likelihood.whitening[:1] @ C[:1], np.zeros((1, p, len(channels))))
        grams = []
        for run, errors in likelihood.errors():
            z, kept = likelihood.signals(run), slice(run.y.shape[1] - errors.shape[1], run.y.shape[1])
            alone = [in_blocks(z * np.equal(channels, p + j)[:, None], shown.length) for j in self.inputs]
            vs = np.array([shown(one, 0.0)[0, :, : kept.stop] for one in alone]).swapaxes(0, 1)
            for error, own in zip(unit * errors, vs * self.reached[..., None], strict=True):
                inputs = (past_means(v[None], bins)[:, kept] for v, bins in zip(own, edges[1:], strict=True))
                rows = np.vstack([past_means(error[None], edges[0]), *inputs, error])
                rows -= rows.mean(1, keepdims=True)
                grams.append(rows @ rows.T)
        return np.reshape(grams, (-1, p, *grams[0].shape)).sum(0)

    def margins(self, shown: Complex[np.ndarray, "omega p inputs p"]) -> Float[np.ndarray, " omega"]:
        """A loop's distance from instability, in standard errors. It is zero throughout for an unstable one.

        `shown` is the loop's response from the errors to each input's part in each error.
        """
        shown, eye, k = (
            shown[:, :, self.inputs] * self.reached[..., None],
            np.eye(len(self.weights)),
            self.own_bins.shape[1],
        )
        by_inputs = np.concatenate(
            [bins[:, None, :, None] * shown[:, :, None, j] for j, bins in enumerate(self.input_bins)], 2
        )
        colour = 1 - self.own_bins @ self.weights[:, :k].T
        error = (self.weights[:, None, k:] @ by_inputs)[:, :, 0] / colour[..., None]
        # How log |det| changes with each error's weights. An error in Γ alone changes the disturbance and not
        # the loop, so it counts only through Δ.
        changes = np.concatenate([self.own_bins[:, None, :, None] * error[:, :, None], by_inputs], 2)
        inverse = np.linalg.inv(eye - error) / colour[:, None]
        slopes = (changes @ inverse.mT[..., None])[..., 0].real
        spread = np.linalg.norm(slopes.swapaxes(0, 1) @ self.roots, axis=(0, 2))
        room = np.maximum(1 - _SPARE / np.abs(np.linalg.eigvals(eye - error)).min(1), 0)
        phase = np.unwrap(np.angle(np.linalg.det(eye - error) * colour.prod(1)))
        return room / (spread + 1e-300) * (np.abs(phase[[0, -1]]).max() < np.pi / 2)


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
