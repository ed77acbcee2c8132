"""Between a fitted model, which is in standard units, and a `DelaySystem` in the log's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft
from jaxtyping import Float

from ..data.samples import Samples
from ..linear.plant import DelaySystem, Disturbance
from .estimation import Estimate
from .model import NONE, Block, Kind, Model, Parameter
from .regressions import line_size
from .state_space import StateSpace

Arrays = dict[str, np.ndarray]


def arrays(
    model: Model, log: Samples, variance: float, given: Any, theta: Float[np.ndarray, "stack parameters"]
) -> Arrays:
    """For a stack of parameters, the plant's matrices and its disturbance's, whose names end in `_d`.

    B and Bd cover the loads too. `variance` is that of the first output's sensor. The plant lists each of
    the delays that were `given`, if the model has taken them.
    """
    space, n, p, T = StateSpace(model, lines=False), model.order, log.p, log.time_unit
    A, B, E, C, sensors, _ = space(theta)
    y_unit, u_unit = log.scale[:p], log.scale[p:]
    unit = np.ones(space.d)
    unit[:n] = np.concatenate([np.full(order, y_unit[output]) for output, order in model.blocks.values()])
    keys = sorted(model.of(Kind.DELAY), key=model.values.__getitem__)
    tau = theta[:, [space.keys.index(key) for key in keys]] if keys else np.zeros((len(theta), 1))
    # The first place on the second axis is for the terms without a delay.
    places = {NONE: 0} | {key.signal: 1 + k for k, key in enumerate(keys)}
    if given is not None and model.fixed.issuperset(keys):
        places |= {key.signal: 1 + np.abs(given - model.values[key]).argmin() for key in keys}
        tau = np.tile(given, (len(theta), 1))
    on_x, on_u = (np.zeros((len(theta), 1 + tau.shape[1], n, k)) for k in (n, log.m))
    on_x[:, 0] = A[:, :n, :n]
    for k, (kind, signal, delay) in enumerate(space.paths):
        place = places[delay]
        if kind == Kind.INPUT:
            on_u[:, place, :, signal] += B[:, :n, k]
        else:
            on_x[:, place] += B[:, :n, k, None] * C[:, None, signal, :n]
    on_x, on_u = on_x * unit[:n, None] / (T * unit[:n]), on_u * unit[:n, None] / (T * u_unit)
    A, C, E = A * unit[:, None] / (T * unit), C * y_unit[:, None] / unit, E * unit[:, None]
    return {
        "A": on_x[:, 0],
        "B": on_u[:, 0],
        "Ad": on_x[:, 1:],
        "Bd": on_u[:, 1:],
        "tau": T * tau,
        "C": C[..., :n],
        "A_d": A[:, n:, n:],
        "B_d": A[:, :n, n:],
        "C_d": C[..., n:],
        "W_d": variance / T * E @ E.mT,
        "V_d": variance * T * log.step * (sensors * y_unit**2)[:, None] * np.eye(p),
    }


def with_slopes(fit: Estimate, function: Callable[[np.ndarray], Arrays]) -> tuple[Arrays, Arrays]:
    """A function of a stack of parameters at the estimate, and its derivatives in the free ones."""
    values, steps = function(fit.likelihood.stack), fit.likelihood.steps
    slopes = {name: ((stack[1:] - stack[0]).T / steps).T for name, stack in values.items()}
    return {name: stack[0] for name, stack in values.items()}, slopes


def standard_errors(covariance: Float[np.ndarray, "free free"], slopes: Arrays) -> Arrays:
    """By the delta method."""
    squares = {name: (slope * np.tensordot(covariance, slope, 1)).sum(0) for name, slope in slopes.items()}
    return {name: np.sqrt(np.maximum(square, 0)) for name, square in squares.items()}


def as_plant(values: Any, m: int, whole_state: bool, delayed_input: bool) -> DelaySystem:
    """From one member of `arrays`, with `x_op`, `u_op`, `load_rates` and `band`. There are m true inputs."""
    B, Bd, u_op = values["B"], values["Bd"], values["u_op"]
    loads = {"E": B[:, m:], "Ed": Bd[..., m:], "load_op": u_op[m:]} if len(u_op) > m else {}
    shaping = [values[name] for name in ("A_d", "B_d", "C_d", "W_d", "V_d", "load_rates", "band")]
    return DelaySystem(
        values["A"],
        B[:, :m],
        tau=values["tau"],
        Ad=values["Ad"],
        Bd=Bd[..., :m] if delayed_input else None,
        C=None if whole_state else values["C"],
        x_op=values["x_op"],
        u_op=u_op[:m],
        disturbance=Disturbance(*shaping),
        **loads,
    )


def load_rates(log: Samples, m: int) -> Float[np.ndarray, " loads"]:
    """One over the lag at which each load's autocorrelation falls to 1 / e, in the log's unit of time."""
    loads = max((run.u[m:] for run in log.runs), key=np.size)
    loads = loads - loads.mean(1, keepdims=True)
    length = scipy.fft.next_fast_len(2 * loads.shape[1], real=True)
    products = scipy.fft.irfft(np.abs(scipy.fft.rfft(loads, length)) ** 2, length)[:, : loads.shape[1]]
    # Leaving out the lag of zero leaves out the sensor's noise.
    lags = (products[:, 1:] <= products[:, 1:2] / math.e).argmax(1)
    return 1 / (np.maximum(lags, 1) * log.step * log.time_unit)


def as_model(plant: DelaySystem, log: Samples, hold: bool, disturbed: bool) -> Model:
    """A plant whose states are the log's outputs, with a faint white disturbance on each of them.

    Feedback passes a disturbance on to the input, which then is too rough to be extrapolated.
    """
    n, T = plant.n, log.time_unit
    values = {Parameter(Kind.SIZE, i, i): math.log(log.step) / 2 - 1 for i in range(n)}
    values |= {Parameter(Kind.ENTRY, i, k): 0.0 for i in range(n * disturbed) for k in range(i)}
    values |= {Parameter(Kind.SENSOR, signal=i): 0.0 for i in range(1, n)}
    values |= {Parameter(Kind.DELAY, signal=k): float(tau) / T for k, tau in enumerate(plant.tau)}
    tables = np.concatenate([np.hstack([plant.A, plant.B])[None], np.dstack([plant.Ad, plant.Bd])])
    for (k, i, j), value in np.ndenumerate(tables * T * log.scale / log.scale[:n, None]):
        delay = k - 1 if k and plant.tau[k - 1] else NONE
        key = Parameter(Kind.OUTPUT, i, j, 0, delay) if j < n else Parameter(Kind.INPUT, i, j - n, 0, delay)
        if (i, delay) == (j, NONE):
            key, value = Parameter(Kind.DENOMINATOR, i), -value
        if value:
            values[key] = values.get(key, 0.0) + value
    holds = (hold or disturbed or log.factor > 1,) * log.m
    skip, line = math.ceil(1.25 * plant.tau.max() / T / log.step) + 3, line_size(float(plant.tau.max()) / T)
    return Model({i: Block(i, 1) for i in range(n)}, values, holds, skip, line).edited()
