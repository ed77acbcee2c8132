"""A likelihood's estimate as the numbers of a `Fit`, in the log's own units."""

import functools
from typing import Any

import numpy as np

from ..identification import plants, whole_state
from ..identification.averaging import from_lags, from_loads
from ..identification.elements import elements
from ..identification.estimation import Estimate, Problem, square_root
from ..identification.model import NONE, Kind, Parameter
from ..identification.neighbours import with_dropped_terms
from ..identification.operating_point import operating_point
from ..identification.plants import Arrays
from ..refusals import Finding
from ..trajectory import Trajectory
from ..validation.fit import Element, Fit, StandardErrors
from .request import Log

_DRAWS, _FIXED = 12, ("x_op", "u_op", "load_rates", "band")


class Fitted:
    """An estimate in the log's own units.

    Attributes:
        added: What the loads that the model may lack add to the estimate's covariance.
        covariance: That of the standard errors, which counts the lags that it may lack too.
        wide: The estimate with the terms that it holds at zero.
        values: The numbers of a `Fit` by name. A standard error has the name of its entry, after a ±.
        slopes: The derivatives of the plant's numbers in the estimate's free parameters.
    """

    def __init__(
        self, estimate: Estimate, problem: Problem, logged: Log, setpoint: Any, dense: list[Estimate]
    ):
        """`dense` are the rivals of a fit of the whole state, if there are any."""
        likelihood, log, p, m = estimate.likelihood, problem.log, problem.log.p, logged.m
        model, self.estimate = estimate.model, estimate
        self.added = from_loads(estimate, problem)
        self.covariance = estimate.covariance + self.added + from_lags(estimate, problem)
        self.wide = with_dropped_terms(estimate, problem.undelayed)
        self.point = point = operating_point(likelihood, m, setpoint)
        arrays = functools.partial(plants.arrays, model, log, likelihood.sensor_variance, problem.given)
        self.arrays, (values, self.slopes) = arrays, plants.with_slopes(estimate, arrays)
        errors = plants.standard_errors(self.covariance, self.slopes) | {
            "y_op": point.error[:p],
            "u_op": point.error[p:],
        }
        if dense and len(values["tau"]) == 1:
            errors |= whole_state.averaged_errors(values, dense)
        # Coloured noise can stand in for all of a sensor's white noise, but a faster tick would meet it.
        # And no sensor is better than its resolution.
        rounding, interval = logged.resolution**2 / 12 / log.factor, log.step * log.time_unit
        least = np.maximum((0.1 * likelihood.deviations * log.scale[:p]) ** 2, rounding) * interval
        disturbed, test = bool(model.of(Kind.SIZE)), estimate.whiteness
        self.values = values | {f"±{name}": error for name, error in errors.items()}
        self.values |= {
            "V_d": np.maximum(values["V_d"], np.diag(least)),
            "x_op": np.linalg.pinv(values["C"]) @ point.value[:p],
            "u_op": point.value[p:],
            "load_rates": plants.load_rates(log, m),
            "band": np.array(1 / log.time_unit if disturbed else np.inf),
            "hold": np.array(log.held[0] if log.factor > 1 else model.hold[0]),
            "disturbed": np.array(disturbed),
            "residual": likelihood.deviations,
            "misfit": (likelihood.deviations * np.sqrt(test.share) * test.rejected).max(),
        }

    def elements(self) -> tuple[Element, ...]:
        wide, errors = self.wide.model, np.sqrt(self.wide.covariance.diagonal())
        paths = [key for key in wide.of(Kind.INPUT) if key.delay != NONE and not wide.delay(key.delay)]
        prompt = {
            key.signal: errors[wide.free.index(Parameter(Kind.DELAY, signal=key.delay))] for key in paths
        }
        return elements(self.estimate, self.covariance, prompt)

    def draws(self) -> Arrays:
        """`values` for seeded draws from the estimate's distribution, along a new first axis."""
        model, root = self.estimate.model, square_root(self.estimate.covariance + self.added)
        changes = np.random.default_rng(0).standard_normal((_DRAWS, len(root))) @ root.T
        # The logarithm of a disturbance that the log hardly shows has a huge error, and yet a bound above.
        reach = np.where([key.kind >= Kind.SENSOR for key in model.free], 2, np.inf)
        stack = np.tile(self.estimate.likelihood.stack[0], (_DRAWS, 1))
        stack[:, [key not in model.fixed for key in model.values]] += np.clip(changes, -reach, reach)
        drawn = self.arrays(stack)
        drawn |= {"tau": np.abs(drawn["tau"]), "V_d": np.maximum(drawn["V_d"], self.values["V_d"] / 4)}
        return drawn | {name: np.array([self.values[name]] * _DRAWS) for name in _FIXED}


def blank(n: int, p: int, m: int, loads: int, delays: int, filter_states: int) -> Arrays:
    """`Fitted.values` of these sizes, for a plant that does nothing."""
    k, inputs = filter_states, m + loads
    shapes = {
        "A": (n, n),
        "B": (n, inputs),
        "Ad": (delays, n, n),
        "Bd": (delays, n, inputs),
        "tau": (delays,),
    }
    shapes |= {"A_d": (k, k), "B_d": (n, k), "C_d": (p, k), "W_d": (n + k, n + k), "V_d": (p, p)}
    shapes |= {"C": (p, n), "u_op": (inputs,)}
    shapes |= {f"±{name}": shape for name, shape in shapes.items()}
    shapes |= {"±y_op": (p,), "x_op": (n,), "residual": (p,), "load_rates": (loads,)}
    values = {name: np.zeros(shape) for name, shape in shapes.items()}
    values |= {name: np.zeros(()) for name in ("hold", "disturbed", "misfit")}
    return values | {
        "A": -np.eye(n),
        "A_d": -np.eye(k),
        "V_d": np.eye(p),
        "load_rates": np.ones(loads),
        "band": np.ones(()),
    }


def as_fit(
    values: Any,
    m: int,
    whole_state: bool,
    delayed_input: bool,
    result: Finding,
    runs: list[Trajectory],
) -> Fit:
    """From `Fitted.values`, for m inputs."""
    plant, B, Bd = plants.as_plant(values, m, whole_state, delayed_input), values["±B"], values["±Bd"]
    errors = StandardErrors(
        A=values["±A"],
        B=B[:, :m],
        Ad=values["±Ad"],
        Bd=Bd[..., :m],
        tau=values["±tau"],
        E=B[:, m:] if plant.loads else None,
        Ed=Bd[..., m:] if plant.loads else None,
        y_op=values["±y_op"],
        u_op=values["±u_op"][:m],
        disturbance={name: values[f"±{name}_d"] for name in "ABCWV"},
    )
    hold, disturbed = values["hold"] > 0, values["disturbed"] > 0
    return Fit(
        plant, errors, hold, disturbed, values["residual"], values["misfit"], result, runs, (), "outputs"
    )
