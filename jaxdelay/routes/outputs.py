"""The outputs route: from a log to a fit by maximum likelihood. It runs on the host."""

import contextlib
import functools
from typing import Any

import numpy as np
import threadpoolctl

from ..data.samples import prepare
from ..identification import excitation, plants
from ..identification.elements import elements
from ..identification.estimation import Estimate, Problem
from ..identification.model import Kind, Model
from ..identification.operating_point import operating_point
from ..identification.plants import Arrays
from ..identification.search import Search
from ..identification.selection import search_for, select
from ..refusals import LearnStatus
from ..results import Result
from ..trajectory import Trajectory
from ..validation import adequacy
from ..validation.fit import Element, Fit, StandardErrors
from ..validation.witness import Witness
from .request import Log, Request

_threads = functools.cache(threadpoolctl.ThreadpoolController)


def one_thread() -> contextlib.AbstractContextManager:
    """A context for many small products, which BLAS's threads would slow down."""
    return _threads().limit(limits=1, user_api="blas")


class Identification:
    """The stages of the route, each done when it is first asked for.

    Attributes:
        start: A model of the whole state for the search to go on from, if there is one by then.
    """

    def __init__(self, log: Log, request: Request):
        self.log, self.request, self.samples = log, request, prepare(*log)
        self.start: Model | None = None

    @functools.cached_property
    def unusable(self) -> LearnStatus:
        return excitation.refusal(self.samples, self.log.m)

    @functools.cached_property
    def sinusoids(self) -> int:
        return excitation.sinusoids(self.samples, self.log.m)

    @functools.cached_property
    def open_loop(self) -> bool:
        said = self.request.open_loop
        return excitation.are_steps(self.log.stretches, self.log.m) if said is None else said

    @functools.cached_property
    def problem(self) -> Problem:
        samples, (longest, given, order, delayed_input, _, _) = self.samples, self.request
        return Problem(
            samples,
            longest=min(np.inf if longest is None else longest / samples.time_unit, samples.duration / 2),
            given=None if given is None else given / samples.time_unit,
            undelayed=tuple(range(self.log.m)) if delayed_input is False else (),
            order=order,
            most_order=max(order or 0, Problem._field_defaults["most_order"]),
            unseen_feedback=not self.open_loop and not excitation.reads_the_outputs(samples, self.log.m),
        )

    @functools.cached_property
    def search(self) -> Search:
        return search_for(self.problem)

    @functools.cached_property
    def fitted(self) -> "Fitted | None":
        best = None if self.unusable else select(self.problem, self.search, self.start)
        return None if best is None else Fitted(best, self)

    @functools.cached_property
    def status(self) -> LearnStatus:
        if self.fitted is None:
            return self.unusable or (LearnStatus.WRONG_ORDER if self.request.order else LearnStatus.TOO_SHORT)
        refused = adequacy.refusal(
            self.fitted.estimate, self.problem, self.log.m, self.sinusoids, self.open_loop
        )
        return refused or (LearnStatus.SUCCESS if self.fitted.point.held else LearnStatus.NO_EQUILIBRIUM)

    @functools.cached_property
    def witness(self) -> Witness:
        assert self.fitted is not None
        return Witness(self.fitted.estimate, self.problem, self.open_loop)

    def fit(self, runs: list[Trajectory]) -> Fit:
        code: Any = np.array(self.status, np.int32)
        result, p, m = Result(code, LearnStatus), self.samples.p, self.log.m
        if self.fitted is None:
            return as_fit(blank(p, p, m, self.log.loads, 1, 0), m, True, False, result, runs)
        values, estimate = self.fitted.values, self.fitted.estimate
        delayed = bool(values["Bd"][..., :m].any() or self.request.delayed_input)
        return as_fit(values, m, estimate.model.whole_state, delayed, result, runs, elements(estimate))


class Fitted:
    """An estimate in the log's own units.

    Attributes:
        values: The numbers of a `Fit` by name. A standard error has the name of its entry, after a ±.
        slopes: The derivatives of the plant's numbers in the estimate's free parameters.
    """

    def __init__(self, estimate: Estimate, found: Identification):
        likelihood, log, p, m = estimate.likelihood, found.samples, found.samples.p, found.log.m
        model, self.estimate = estimate.model, estimate
        self.point = point = operating_point(likelihood, m, found.request.setpoint)
        arrays = functools.partial(plants.arrays, model, log, likelihood.sensor_variance, found.problem.given)
        values, self.slopes = plants.with_slopes(estimate, arrays)
        errors = plants.standard_errors(estimate, self.slopes) | {
            "y_op": point.error[:p],
            "u_op": point.error[p:],
        }
        # Coloured noise can stand in for all of a sensor's white noise, but a faster tick would meet it.
        least = (0.1 * likelihood.deviations * log.scale[:p]) ** 2 * log.step * log.time_unit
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
    result: Result,
    runs: list[Trajectory],
    found: tuple[Element, ...] = (),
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
        plant, errors, hold, disturbed, values["residual"], values["misfit"], result, runs, found, "outputs"
    )
