"""Every way in which one delay could enter a plant whose columns are its states.

Under a few steps the states and their past move almost alike. Sensor noise then biases any regression, and
the likelihood has several minima in the delay. So each is fitted with all of its terms, from a grid of lags.
The best starts the search, and together they give the standard errors.
"""

import functools
import itertools
import math

import numpy as np
import scipy.special

from . import plants
from .estimation import Budget, Estimate, Problem, estimate
from .model import NONE, Kind, Model, Parameter

MOST_STATES = 4
_LAGS, _LINE, _WORK = 1.6 ** -np.arange(5), 12, 3e10


def dense_fits(model: Model, problem: Problem, hint: Model | None = None) -> list[Estimate]:
    """From a model of the whole state without a disturbance. The best comes first.

    A `hint` is a further start, at its own delay.
    """
    step, given = problem.log.step, problem.given
    lags = min(problem.longest, problem.longest_memory, 8.0) * _LAGS if given is None else given
    inputs = [max(model.delay(key.delay) for key in model.of(Kind.INPUT))] if given is None else given
    starts = [_dense(model, Kind.INPUT, lag) for lag in inputs if not problem.undelayed]
    if hint is not None and len(hint.state_delays) == 1 and given is None:
        starts.append(_dense(hint, Kind.OUTPUT, hint.longest_delay))
    starts += [_dense(model, Kind.OUTPUT, lag) for lag in lags if lag > 3 * step]
    skip, fits = model.skip and math.ceil(1.2 * max(*lags, *inputs) / step) + 3, list[Estimate]()
    budget = Budget(_WORK)
    for start in starts:
        bar = min(fits).criterion + 12 * problem.price if fits else math.inf
        start = start.edited(
            skip=skip, hold=model.hold, fixed=frozenset(start.of(Kind.DELAY) * (given is not None))
        )
        if budget.left > 0 and (fit := estimate(start, problem, bar, budget=budget, patience=4)):
            fits += [fit] * (not any(_alike(fit.model, other.model) for other in fits))
    return sorted(fits)


def _dense(model: Model, delayed: Kind, lag: float) -> Model:
    """With the same steady state, and with either the states' past or the inputs' at this lag."""
    blocks, late = (
        {block.output: b for b, block in model.blocks.items()},
        0 if delayed == Kind.INPUT else NONE,
    )
    values = {key: model.values[key] for key in model.of(Kind.SENSOR)} | {
        Parameter(Kind.DELAY, signal=0): lag
    }
    for (i, b), j in itertools.product(blocks.items(), range(model.p)):
        values[Parameter(Kind.DENOMINATOR, b) if i == j else Parameter(Kind.OUTPUT, b, j)] = 0.0
        values |= {Parameter(Kind.OUTPUT, b, j, 0, 0): 0.0} if delayed == Kind.OUTPUT else {}
    values |= {
        Parameter(Kind.INPUT, b, j, 0, late): 0.0 for b in model.blocks for j in range(len(model.hold))
    }
    for key in model.of(Kind.DENOMINATOR, Kind.INPUT, Kind.OUTPUT):
        values[key._replace(delay=late if key.kind == Kind.INPUT else min(key.delay, 0))] += model.values[key]
    return Model(model.blocks, values, model.hold, model.skip, _LINE, simulated=True)


def _alike(one: Model, other: Model) -> bool:
    """Whether two starts led to the same minimum."""
    apart = abs(one.longest_delay / (other.longest_delay + 1e-9) - 1)
    return one.state_delays == other.state_delays and apart < 0.03


def averaged_errors(values: plants.Arrays, rivals: list[Estimate]) -> plants.Arrays:
    """The standard errors of a plant's terms, by Buckland's average over the rivals with Akaike's weights."""
    weights = scipy.special.softmax([-fit.likelihood.deviance / 2 - len(fit.model.free) for fit in rivals])
    squares = dict.fromkeys(("A", "B", "Ad", "Bd", "tau"), np.zeros(()))
    for weight, rival in zip(weights, rivals, strict=True):
        arrays = functools.partial(plants.arrays, rival.model, rival.likelihood.log, 1.0, None)
        own, slopes = plants.with_slopes(rival, arrays)
        errors = plants.standard_errors(rival.covariance, slopes)
        for name in squares:
            squares[name] = squares[name] + weight * (errors[name] ** 2 + (own[name] - values[name]) ** 2)
    return {name: np.sqrt(total) for name, total in squares.items()}
