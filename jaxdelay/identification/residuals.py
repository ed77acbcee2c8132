"""Whether a predictor's errors are what the model says they are: unpredictable from the past."""

from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from ..data.lags import lag_edges, past_means
from .predictor import Likelihood


class Whiteness(NamedTuple):
    """For each output, the Breusch-Godfrey test of its errors against the past of all errors and inputs.

    `share` is the part of their variance that the past explains beyond chance.
    """

    p_value: Float[np.ndarray, " p"]
    share: Float[np.ndarray, " p"]

    @property
    def rejected(self) -> Bool[np.ndarray, " p"]:
        """At the level of 1% for all outputs together, and by more than a very long log always is."""
        return (self.p_value < 0.01 / len(self.p_value)) & (self.share > 0.003)


def whiteness(likelihood: Likelihood, inputs: bool = True, ahead: bool = False) -> Whiteness:
    """Without `inputs`, only the errors' own past is tried. With `ahead`, only the inputs' future is."""
    log, count = likelihood.log, likelihood.count // likelihood.log.p
    edges = lag_edges(round(log.duration / log.step / 12), 4)
    edges = edges[: max(count // (4 * (log.p + log.m)), 2)]
    # An averaged input overlaps the next output's block, whose noise feedback may have passed on to it.
    grams, overlap = [], log.factor > 1
    for run, errors in likelihood.errors():
        own = past_means(errors[: log.p * (not ahead)], edges)
        others = past_means(run.u[: log.m * inputs], 2 - edges[::-1] if ahead else edges + overlap)
        # The rows are many times the size of the log, so they are not copied into one table.
        parts = own, others[:, -errors.shape[1] :], errors
        sums = np.concatenate([part.sum(1) for part in parts])
        products = np.block([[one @ other.T for other in parts] for one in parts])
        grams.append(products - np.outer(sums, sums) / errors.shape[1])
    gram = np.sum(grams, 0)
    k = len(gram) - log.p
    past, cross = gram[:k, :k] + np.diag(1e-10 * gram.diagonal()[:k] + 1e-30), gram[:k, k:]
    share = (cross * np.linalg.solve(past, cross)).sum(0) / gram.diagonal()[k:]
    return Whiteness(scipy.special.chdtrc(k, count * share), np.maximum(share - k / count, 0))
