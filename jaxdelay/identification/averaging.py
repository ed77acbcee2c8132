"""Standard errors that count the choice of a structure, by Buckland's model averaging.

Schwarz's criterion drops a lag or a slow load that the log shows only faintly. The first then hides in a dead
time, and the second biases a gain, by far more than Fisher's errors. So each is put back and fitted, and what
that changes is weighted by Akaike's criterion. A drift that shows only in the log's lowest few frequencies
cannot be told from chance at all, so it counts at even odds.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special
from jaxtyping import Float

from . import edits
from .estimation import Budget, Estimate, Problem, estimate, likelihood_of, regularised, slopes_of
from .model import NONE, Kind, Model, Parameter

# Floating-point operations for the rivals of one kind, a few tenths of a second's worth.
_WORK = 2e9
DRIFT_CYCLES = 3

Covariance = Float[np.ndarray, "free free"]


def from_loads(fit: Estimate, problem: Problem) -> Covariance:
    """What slow loads that the fit lacks add to its covariance."""
    model, step, added = fit.model, fit.likelihood.log.step, _from_drift(fit) / 2
    slow = {key.signal for key in model.of(Kind.RATE) if model.values[key] < 0}
    sizes = [key for key in model.of(Kind.SIZE) if key.signal in slow]
    loaded = {key.power if key.block == NONE else model.blocks[key.block].output for key in sizes}
    rivals = [
        (edits.with_disturbance(model, step, Parameter(Kind.SIZE, b), at=0.1, rate=0.1), _terms(model))
        for output, b in _driven(model).items()
        if output not in loaded
    ]
    for weight, own, moved, covariance in _fitted(fit, problem, rivals):
        added[own] += weight * (np.outer(moved, moved) + _beyond(covariance, fit.covariance[own]))
    return added


def from_lags(fit: Estimate, problem: Problem) -> Covariance:
    """What lags that the fit lacks add to its dead times' covariance. They hardly change its response."""
    model, step, added, rivals = fit.model, fit.likelihood.log.step, np.zeros_like(fit.covariance), []
    for b in () if model.of(Kind.OUTPUT) else model.blocks:
        used = {path.delay for path in edits.paths(model, b)}
        if delays := [key for key in model.free if key.kind == Kind.DELAY and key.signal in used]:
            fastest = 1 / max(np.abs(np.roots(model.denominator(b))).max(), 0.3)
            rivals.append(
                (edits.with_lag(model, b, max(min(model.values[delays[0]], fastest) / 4, step / 2)), delays)
            )
    for weight, own, moved, _ in _fitted(fit, problem, rivals):
        added[own] += weight * np.outer(moved, moved)
    return added


def _fitted(
    fit: Estimate, problem: Problem, rivals: list[tuple[Model, list[Parameter]]]
) -> Iterator[tuple[float, Any, np.ndarray, np.ndarray]]:
    """Each rival's weight and, for the parameters that it shares: their places, changes and covariance."""
    model, budget = fit.model, Budget(_WORK)
    for rival, keys in rivals:
        if budget.left > fit.likelihood.work and (
            other := estimate(rival, problem._replace(log=fit.likelihood.log), tolerance=0.5, budget=budget)
        ):
            gained = fit.likelihood.deviance - other.likelihood.deviance
            own, its = (np.ix_(*[[one.free.index(key) for key in keys]] * 2) for one in (model, rival))
            moved = np.array([other.model.values[key] - model.values[key] for key in keys])
            yield (
                scipy.special.expit(gained / 2 - len(rival.free) + len(model.free)),
                own,
                moved,
                other.covariance[its],
            )


def _driven(model: Model) -> dict[int, int]:
    """For each output that the inputs move directly, a block that they enter."""
    return {model.blocks[path.block].output: path.block for path in edits.paths(model)}


def _from_drift(fit: Estimate) -> Covariance:
    """What a load would add that doubles each output's spectrum at a few cycles over the log."""
    model, log, added = fit.model, fit.likelihood.log, np.zeros_like(fit.covariance)
    for b in _driven(model).values():
        model = edits.with_disturbance(
            model,
            log.step,
            Parameter(Kind.SIZE, b),
            at=2 * np.pi * DRIFT_CYCLES / log.duration,
            rate=1 / log.duration,
        )
    held = frozenset(model.values) - set(keys := _terms(fit.model))
    if (
        fit.likelihood.work < _WORK
        and keys
        and (rival := likelihood_of(dataclasses.replace(model, fixed=held), log))
        and (slopes := slopes_of(rival))
    ):
        own = np.ix_(*[[fit.model.free.index(key) for key in rival.model.free]] * 2)
        added[own] = _beyond(np.linalg.inv(regularised(slopes[1])), fit.covariance[own])
    return added


def _terms(model: Model) -> list[Parameter]:
    return [key for key in model.free if key.of_the_plant]


def _beyond(wide: np.ndarray, narrow: np.ndarray) -> np.ndarray:
    """The positive semidefinite part of their difference."""
    unit = np.outer(*[np.sqrt(narrow.diagonal())] * 2)
    values, vectors = np.linalg.eigh((wide - narrow) / unit)
    return vectors * np.maximum(values, 0) @ vectors.T * unit
