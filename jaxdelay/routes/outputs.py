"""The outputs route: from a log to a fit by maximum likelihood. It runs on the host."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import threadpoolctl

from ..data.samples import prepare
from ..identification import excitation, plants, whole_state
from ..identification.averaging import from_lags, from_loads
from ..identification.elements import elements
from ..identification.estimation import Estimate, Problem, estimate
from ..identification.model import NONE, Kind, Model, Parameter
from ..identification.neighbours import with_dropped_terms
from ..identification.operating_point import operating_point
from ..identification.plants import Arrays
from ..identification.search import Search
from ..identification.selection import search_for, select
from ..linear.evidence import Evidence
from ..linear.plant import DelaySystem, with_evidence
from ..refusals import Finding, LearnStatus
from ..trajectory import Trajectory
from ..validation import adequacy, witness
from ..validation.fit import Element, Fit, StandardErrors
from .request import Log, Request

_DRAWS, _FIXED = 12, ("x_op", "u_op", "load_rates", "band")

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
        self.log, self.request, self.samples = log, request, prepare(*log[:4])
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
        dense = self.dense[0] if self.dense else None
        best = None if self.unusable else select(self.problem, self.search, self.start, dense)
        return None if best is None else Fitted(best, self)

    @functools.cached_property
    def stepped(self) -> bool:
        """Whether the log is a step test of a few columns, which may be the whole state."""
        few = 1 < self.samples.p <= whole_state.MOST_STATES and self.request.order in (None, self.samples.p)
        return few and excitation.are_steps(self.log.stretches, self.log.m) and not self.unusable

    @functools.cached_property
    def dense(self) -> list[Estimate]:
        """The fits of a step test as a whole state, if the best of them leaves white errors."""
        if not self.stepped or (self.log.m > 1 and self.search.guesses.dead_times_differ()):
            return []
        first, problem = self.search.guesses.simplest()[0], self.search.problem
        quiet = estimate(first.edited(without=first.of(Kind.SIZE)), problem, tolerance=3)
        fits = (
            whole_state.dense_fits(quiet.model, problem, self.start)
            if quiet and quiet.model.whole_state
            else []
        )
        return fits if fits and not fits[0].unexplained else []

    @functools.cached_property
    def finding(self) -> Finding:
        if self.fitted is None:
            no_model = LearnStatus.WRONG_ORDER if self.request.order else LearnStatus.TOO_SHORT
            return Finding.first((self.unusable or no_model).when(True))
        tests = adequacy.fit_tests(
            self.fitted.estimate, self.problem, self.log.m, self.sinusoids, self.open_loop
        )
        return Finding.first(*tests, LearnStatus.NO_EQUILIBRIUM.when(not self.fitted.point.held))

    @property
    def status(self) -> LearnStatus:
        return LearnStatus(int(self.finding.code))

    @functools.cached_property
    def evidence(self) -> Evidence | None:
        """A refused fit has none to offer."""
        if self.fitted is None or self.status:
            return None
        return witness.evidence(
            self.fitted.estimate,
            self.fitted.wide,
            self.fitted.added,
            self.problem,
            self.log.m,
            self.open_loop,
        )

    @functools.cached_property
    def bare(self) -> Fit:
        """The fit without its evidence, its elements and its runs."""
        p, m = self.samples.p, self.log.m
        if self.fitted is None:
            return as_fit(blank(p, p, m, self.log.loads, 1, 0), m, True, False, self.finding, [])
        values = self.fitted.values
        delayed = bool(values["Bd"][..., :m].any() or self.request.delayed_input)
        return as_fit(values, m, self.fitted.estimate.model.whole_state, delayed, self.finding, [])

    @property
    def plant(self) -> DelaySystem:
        return with_evidence(self.bare.plant, self.evidence)

    def fit(self, runs: list[Trajectory]) -> Fit:
        found = self.fitted.elements() if self.fitted else ()
        return dataclasses.replace(self.bare, plant=self.plant, runs=runs, elements=found)


class Fitted:
    """An estimate in the log's own units.

    Attributes:
        added: What the loads that the model may lack add to the estimate's covariance.
        covariance: That of the standard errors, which counts the lags that it may lack too.
        wide: The estimate with the terms that it holds at zero.
        values: The numbers of a `Fit` by name. A standard error has the name of its entry, after a ±.
        slopes: The derivatives of the plant's numbers in the estimate's free parameters.
    """

    def __init__(self, estimate: Estimate, found: Identification):
        likelihood, log, p, m = estimate.likelihood, found.samples, found.samples.p, found.log.m
        model, self.estimate = estimate.model, estimate
        self.added = from_loads(estimate, found.problem)
        self.covariance = estimate.covariance + self.added + from_lags(estimate, found.problem)
        self.wide = with_dropped_terms(estimate, found.problem.undelayed)
        self.point = point = operating_point(likelihood, m, found.request.setpoint)
        arrays = functools.partial(plants.arrays, model, log, likelihood.sensor_variance, found.problem.given)
        self.arrays, (values, self.slopes) = arrays, plants.with_slopes(estimate, arrays)
        errors = plants.standard_errors(self.covariance, self.slopes) | {
            "y_op": point.error[:p],
            "u_op": point.error[p:],
        }
        if found.dense and len(values["tau"]) == 1:
            errors |= whole_state.averaged_errors(values, found.dense)
        # Coloured noise can stand in for all of a sensor's white noise, but a faster tick would meet it.
        # And no sensor is better than its resolution.
        rounding = found.log.resolution**2 / 12 / log.factor
        least = (
            np.maximum((0.1 * likelihood.deviations * log.scale[:p]) ** 2, rounding)
            * log.step
            * log.time_unit
        )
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
        model, root = self.estimate.model, np.linalg.cholesky(self.estimate.covariance + self.added)
        changes = np.random.default_rng(0).standard_normal((_DRAWS, len(root))) @ root.T
        # The logarithm of a disturbance that the log hardly shows has a huge error, and yet a bound above.
        reach = np.where([key.kind >= Kind.SENSOR for key in model.free], 2, np.inf)
        stack = np.tile(self.estimate.likelihood.stack[0], (_DRAWS, 1))
        stack[:, [key not in model.fixed for key in model.values]] += np.clip(changes, -reach, reach)
        drawn = self.arrays(stack)
        drawn |= {"tau": np.abs(drawn["tau"]), "V_d": np.maximum(drawn["V_d"], self.values["V_d"] / 4)}
        return {
            name: np.broadcast_to(self.values[name], (_DRAWS, *np.shape(self.values[name])))
            for name in _FIXED
        } | drawn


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
