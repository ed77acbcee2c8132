"""Standard errors that count the choice of a structure, by Buckland's model averaging.

Schwarz's criterion drops a lag or a slow load that the log shows only faintly. The first then hides in a dead
time, and the second biases a gain, by far more than Fisher's errors. So each is put back and fitted, and what
that changes is weighted by Akaike's criterion. A drift that shows only in the log's lowest few frequencies
cannot be told from chance at all, so it counts at even odds.
"""

import dataclasses

import numpy as np
import scipy.special
from jaxtyping import Float

from . import edits
from .estimation import Budget, Estimate, Problem, estimate, likelihood_of, regularised
from .model import NONE, Kind, Model, Parameter

# Floating-point operations for all rivals together, a few tenths of a second's worth.
_WORK = 2e9
_CYCLES = 3


def added_covariance(fit: Estimate, problem: Problem) -> Float[np.ndarray, "free free"]:
    """What the rivals add to `fit.covariance`."""
    model, problem = fit.model, problem._replace(log=fit.likelihood.log)
    added, budget = _from_drift(fit) / 2, Budget(_WORK)
    for rival, keys in _rivals(model, problem):
        if budget.left < fit.likelihood.work or not keys:
            continue
        if (other := estimate(rival, problem, tolerance=0.5, budget=budget)) is None:
            continue
        gained = fit.likelihood.deviance - other.likelihood.deviance
        weight = scipy.special.expit(gained / 2 - len(rival.free) + len(model.free))
        own, its = ([one.free.index(key) for key in keys] for one in (model, rival))
        moved = np.array([other.model.values[key] - model.values[key] for key in keys])
        # A rival's own errors mean nothing where its further lag has vanished.
        if rival.order == model.order:
            added[np.ix_(own, own)] += weight * _beyond(other.covariance[np.ix_(its, its)], fit.covariance[np.ix_(own, own)])
        added[np.ix_(own, own)] += weight * np.outer(moved, moved)
    return added


def _from_drift(fit: Estimate) -> Float[np.ndarray, "free free"]:
    """What a load would add that doubles each output's spectrum at a few cycles over the log."""
    model, log, added = fit.model, fit.likelihood.log, np.zeros_like(fit.covariance)
    for b in {model.blocks[path.block].output: path.block for path in edits.paths(model)}.values():
        model = edits.with_disturbance(model, log.step, Parameter(Kind.SIZE, b), at=2 * np.pi * _CYCLES / log.duration, rate=1 / log.duration)
    held = frozenset(model.values) - set(keys := _terms(fit.model))
    if fit.likelihood.work < _WORK and keys and (rival := likelihood_of(dataclasses.replace(model, fixed=held), log)):
        own = np.ix_(*[[fit.model.free.index(key) for key in rival.model.free]] * 2)
        added[own] = _beyond(np.linalg.inv(regularised(rival.derivatives()[1])), fit.covariance[own])
    return added


def _terms(model: Model) -> list[Parameter]:
    return [key for key in model.free if key.kind < Kind.SENSOR and key.kind != Kind.ENTRY]


def _rivals(model: Model, problem: Problem) -> list[tuple[Model, list[Parameter]]]:
    """Each with the parameters that mean the same in it."""
    step, rivals = problem.log.step, []
    slow = {key.signal for key in model.of(Kind.RATE) if model.values[key] < 0}
    drifting = {model.blocks[key.block].output if key.block != NONE else key.power for key in model.of(Kind.SIZE) if key.signal in slow}
    for b, block in model.blocks.items():
        if not (paths := edits.paths(model, b)):
            continue
        if block.output not in drifting:
            drifting.add(block.output)
            loaded = edits.with_disturbance(model, step, Parameter(Kind.SIZE, b), at=0.1, rate=0.1)
            rivals.append((loaded, _terms(model)))
        delays = [key for key in model.free if key.kind == Kind.DELAY and key.signal in {path.delay for path in paths}]
        if delays and not model.of(Kind.OUTPUT):
            fastest = 1 / max(np.abs(np.roots(model.denominator(b))).max(), 0.3)
            rivals.append((edits.with_lag(model, b, max(min(model.values[delays[0]], fastest) / 4, step / 2)), delays))
    return rivals


def _beyond(wide: np.ndarray, narrow: np.ndarray) -> np.ndarray:
    """The positive semidefinite part of their difference."""
    unit = np.outer(*[np.sqrt(narrow.diagonal())] * 2)
    values, vectors = np.linalg.eigh((wide - narrow) / unit)
    return vectors * np.maximum(values, 0) @ vectors.T * unit
