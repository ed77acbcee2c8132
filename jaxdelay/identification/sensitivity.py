"""How an estimate moves with the samples of its log, by the implicit function theorem."""

import dataclasses

import numpy as np
from jaxtyping import Float

from ..data.resampling import Stretch
from ..data.samples import pull_back
from .estimation import Estimate, Problem, at_a_bound, regularised
from .predictor import Likelihood


def sensitivity(
    fit: Estimate, problem: Problem, stretches: list[Stretch]
) -> Float[np.ndarray, "free+1 data"]:
    """The derivatives of the free parameters, and last that of the logarithm of the first sensor's variance.

    The data are each stretch's outputs and then its inputs, row by row. Gauss-Newton's information is only
    near the deviance's curvature, so that is taken from differences of the gradient.
    """
    model, log, keys = fit.model, fit.likelihood.log, fit.model.free
    theta, moving = np.array([model.values[key] for key in keys]), ~at_a_bound(model, problem)

    def in_data(likelihood: Likelihood) -> np.ndarray:
        runs = pull_back(log, likelihood.gradient_in_data(), stretches)
        return np.concatenate([table.T.ravel() for run in runs for table in run])

    def at(theta: np.ndarray) -> np.ndarray:
        values = model.values | dict(zip(keys, theta.tolist(), strict=True))
        likelihood = Likelihood(dataclasses.replace(model, values=values), log, fit.likelihood.space)
        return np.r_[
            np.log(likelihood.sensor_variance), likelihood.derivatives()[0][moving], in_data(likelihood) / 2
        ]

    steps = 0.01 / np.sqrt(fit.information.diagonal() + 1)
    rows = np.array(
        [(at(theta + step) - at(theta - step)) / (2 * step.sum()) for step in np.diag(steps)[moving]]
    )
    variance, curvature, mixed = np.split(rows, [1, 1 + moving.sum()], 1)
    slopes = np.zeros((len(keys) + 1, mixed.shape[1]))
    slopes[:-1][moving] = -np.linalg.solve(regularised((curvature + curvature.T) / 2), mixed)
    slopes[-1] = in_data(fit.likelihood) / (log.size * log.p) + variance[:, 0] @ slopes[:-1][moving]
    return slopes
