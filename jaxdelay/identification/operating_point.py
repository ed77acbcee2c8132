"""The equilibrium that a fitted plant is regulated about."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..data.samples import Samples
from ..linear.discrete import Filter, in_blocks
from . import edits
from .model import Kind, Parameter
from .predictor import Likelihood, Predictor, predictor
from .state_space import StateSpace


class OperatingPoint(NamedTuple):
    """The outputs, then the inputs and the loads, in the log's units.

    Attributes:
        error: The standard errors, from the disturbances that a log of this length does not average out.
        follows_mean: How the point moves with the channels' means.
        held: Whether the plant can rest there.
    """

    value: Float[np.ndarray, " channels"]
    error: Float[np.ndarray, " channels"]
    follows_mean: Float[np.ndarray, "channels channels"]
    held: bool


def _steady_gains(predictor: Predictor, log: Samples) -> Float[np.ndarray, "p channels"]:
    """From constant outputs and inputs to the predictor's errors."""
    gains = np.eye(log.p, predictor.G.shape[2]) - predictor.C[0] @ predictor.steady[0]
    return gains @ np.eye(len(log.mean))[predictor.channels]


def _equilibria(likelihood: Likelihood) -> tuple[Float[np.ndarray, "p channels"], Float[np.ndarray, " p"]]:
    """The equations, gains @ [y, u] = level, of the plant's points of rest under its mean disturbance.

    An observer that knows of no slow disturbance shows that mean in its errors.
    """
    model, log = likelihood.model, likelihood.log
    model = model.edited(
        {Parameter(Kind.SENSOR, signal=i): 0.0 for i in range(1, log.p)}, model.of(Kind.SIZE)
    )
    for b in model.blocks:
        model = edits.with_disturbance(model, log.step, Parameter(Kind.SIZE, b), at=1.0, rate=0.0)
    space = StateSpace(model)
    observer = predictor(model, space, space(), log)
    gains = _steady_gains(observer, log)
    if model.origin:
        return gains, gains @ (-log.mean / log.scale)
    errors, total = (
        Filter(observer.F, observer.G, -observer.C, np.eye(log.p, observer.G.shape[2])[None]),
        np.zeros(log.p + 1),
    )
    for run in log.runs:
        z, window = observer.signals(run), np.hanning(run.y.shape[1])
        means = errors(in_blocks(z, errors.length), observer.steady @ z[:, 0])[0, :, : len(window)] @ window
        total += np.append(means, window.sum())
    return gains, total[:-1] / total[-1]


def operating_point(likelihood: Likelihood, m: int, setpoint: np.ndarray | None) -> OperatingPoint:
    """The `setpoint`; else the origin if the log shows no offset; else the equilibrium nearest its mean.

    Only the first m inputs may be chosen. The loads stay at their means.
    """
    log, channels = likelihood.log, len(likelihood.log.mean)
    p, (gains, level) = log.p, _equilibria(likelihood)

    def nearest(point: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inverse = np.linalg.pinv(gains * free, 1e-9)
        return point + inverse @ (level - gains @ point), inverse

    # The mean of a disturbance over the log is as uncertain as its spectrum at zero says.
    spread = gains @ np.linalg.pinv(_steady_gains(likelihood.predictor, log), 1e-9)
    spread = spread @ np.linalg.cholesky(likelihood.sensor_variance * likelihood.predictor.S[0] / log.size)
    point, inverse = nearest(np.zeros(channels), np.arange(channels) < p + m)
    errors = np.linalg.norm(inverse @ spread, axis=1)
    if setpoint is not None:
        wanted = np.r_[(setpoint - log.mean[:p]) / log.scale[:p], point[p:]]
        point, inverse = nearest(wanted, (np.arange(channels) >= p) & (np.arange(channels) < p + m))
        missed = np.linalg.pinv(gains) @ (level - gains @ point)
        held = np.linalg.norm(missed) <= 0.1 * (1 + np.linalg.norm(wanted)) + 3 * np.linalg.norm(errors)
        value = np.r_[setpoint, (log.mean + log.scale * point)[p:]]
        follows = (np.eye(channels) - inverse @ gains) * (np.arange(channels) >= p) + inverse @ gains
        errors = np.linalg.norm(inverse @ spread, axis=1)
        return OperatingPoint(value, log.scale * errors, follows * log.scale[:, None] / log.scale, bool(held))
    if likelihood.model.origin:
        return OperatingPoint(0 * errors, log.scale * errors, np.zeros((channels, channels)), True)
    return OperatingPoint(log.mean + log.scale * point, log.scale * errors, np.eye(channels), True)
