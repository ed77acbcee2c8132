"""The outputs route: from a log to a fit by maximum likelihood. It runs on the host."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..data.resampling import Stretch, even_stretches, loads_as_inputs
from ..data.samples import Samples, prepare
from ..identification import excitation, plants
from ..identification.elements import elements
from ..identification.estimation import Estimate, Problem, significance
from ..identification.model import Kind, Model
from ..identification.operating_point import OperatingPoint, operating_point
from ..identification.search import Search
from ..identification.selection import search_for, select
from ..learning.layout import distinct_delays
from ..linear.plant import DelaySystem
from ..refusals import LearnStatus
from ..results import JaxdelayError, Result
from ..trajectory import Trajectory
from ..validation import hidden_modes
from ..validation.fit import Fit, StandardErrors

MOST_OUTPUTS, MOST_INPUTS, MOST_ORDER = 8, 8, 32
# An input's effect, in standard errors. Unless it is steps, a resonance can find a few of them by chance.
_LEAST_SIGNIFICANCE = 7


class Request(NamedTuple):
    """What the user said of a plant, in the log's units. `longest` bounds the delays, and `given` lists them."""

    longest: Any = None
    given: Any = None
    order: int | None = None
    delayed_input: bool | None = None
    setpoint: Any = None
    open_loop: bool | None = None


def request_for(
    runs: list[Trajectory],
    tau: Any,
    max_tau: Any,
    order: int | None,
    delayed_input: bool | None,
    setpoint: Any,
    open_loop: bool | None,
) -> Request:
    if tau is not None and max_tau is not None:
        raise JaxdelayError("Give tau if the delay is known, or max_tau to look for it, but not both.")
    given, p = None if tau is None else distinct_delays(tau), runs[0].xs.shape[1]
    longest = (
        given[-1]
        if given is not None
        else None
        if max_tau is None
        else checks.delays(max_tau, "max_tau").max()
    )
    order = None if order is None else checks.count("order", order, max(MOST_ORDER, p), least=p)
    setpoint = None if setpoint is None else checks.shaped("setpoint", setpoint, (p,))
    return Request(longest, given, order, delayed_input, setpoint, open_loop)


class Log(NamedTuple):
    """Runs on an even clock. The last `loads` columns of the inputs are measured disturbances."""

    stretches: list[Stretch]
    dt: Any
    hold: bool | None
    loads: int

    @classmethod
    def of(cls, runs: list[Trajectory]) -> tuple["Log", Any]:
        """The log, and whether traced time stamps were uneven."""
        stretches, dt, uneven = even_stretches([loads_as_inputs(run) for run in runs], 0.0)
        said, loads = {run.hold for run in runs} - {None}, stretches[0].us.shape[1] - runs[0].us.shape[1]
        return cls(stretches, dt, said.pop() if len(said) == 1 else None, loads), uneven

    @property
    def m(self) -> int:
        return self.stretches[0].us.shape[1] - self.loads


def within_limits(run: Trajectory) -> bool:
    loads = 0 if run.loads is None else run.loads.shape[1]
    return run.xs.shape[1] <= MOST_OUTPUTS and 0 < run.us.shape[1] <= MOST_INPUTS - loads


def require_within_limits(run: Trajectory) -> None:
    if not within_limits(run):
        raise JaxdelayError(
            f"A fit from outputs or with loads needs an input, and takes at most {MOST_OUTPUTS} outputs, and "
            f"{MOST_INPUTS} inputs and loads together. Check that xs and us have one row per sample, or split the plant."
        )


class Identification:
    """The stages of the route, each done when it is first asked for."""

    def __init__(self, log: Log, request: Request):
        self.log, self.request = log, request
        self.samples: Samples = prepare(*log)
        self.start: Model | None = None

    @functools.cached_property
    def problem(self) -> Problem:
        samples, request, T = self.samples, self.request, self.samples.time_unit
        longest = (
            samples.duration / 2
            if request.longest is None
            else min(request.longest / T, samples.duration / 2)
        )
        undelayed = tuple(range(self.log.m)) if request.delayed_input is False else ()
        return Problem(
            samples,
            longest,
            None if request.given is None else request.given / T,
            undelayed,
            request.order,
            max(request.order or 0, 8),
            self.unseen_feedback,
        )

    @functools.cached_property
    def search(self) -> Search:
        return search_for(self.problem)

    @functools.cached_property
    def unusable(self) -> LearnStatus:
        return excitation.refusal(self.samples, self.log.m)

    @functools.cached_property
    def sinusoids(self) -> int:
        return excitation.sinusoids(self.samples, self.log.m)

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        return None if self.unusable else select(self.problem, self.search, self.start)

    @functools.cached_property
    def point(self) -> OperatingPoint:
        assert self.estimate is not None
        return operating_point(self.estimate.likelihood, self.log.m, self.request.setpoint)

    @functools.cached_property
    def status(self) -> LearnStatus:
        if self.estimate is None:
            return self.unusable or (LearnStatus.WRONG_ORDER if self.request.order else LearnStatus.TOO_SHORT)
        model = self.estimate.model
        if any(
            significance(self.estimate, j) <= _LEAST_SIGNIFICANCE * (not self.open_loop)
            for j in range(self.log.m)
        ):
            return LearnStatus.INEFFECTIVE_INPUT
        if model.longest_delay >= 0.999 * self.problem.ceiling:
            return LearnStatus.DELAY_NOT_FOUND
        # A model must leave some of the log's numbers over to be tested by.
        unknowns = sum(key.kind <= Kind.OUTPUT or key.kind == Kind.DELAY for key in model.free) / (
            self.samples.p * self.log.m
        )
        if self.sinusoids < excitation.MANY and 2 * self.sinusoids < unknowns + 3:
            return LearnStatus.ONE_SINUSOID
        if not self.open_loop and (hidden := hidden_modes.refusal(self.estimate, self.unseen_feedback)):
            return hidden
        return LearnStatus.SUCCESS if self.point.held else LearnStatus.NO_EQUILIBRIUM

    @functools.cached_property
    def open_loop(self) -> bool:
        said = self.request.open_loop
        return excitation.are_steps(self.log.stretches, self.log.m) if said is None else said

    @functools.cached_property
    def unseen_feedback(self) -> bool:
        return not self.open_loop and not excitation.reads_the_outputs(self.samples, self.log.m)

    @functools.cached_property
    def arrays(self) -> tuple[plants.Arrays, plants.Arrays]:
        """The plant's numbers by name, and the derivatives of those that follow from the free parameters."""
        assert self.estimate is not None
        likelihood, p = self.estimate.likelihood, self.samples.p
        function = functools.partial(
            plants.arrays, likelihood.model, self.samples, likelihood.sensor_variance, self.problem.given
        )
        values, slopes = plants.with_slopes(self.estimate, function)
        values["x_op"], values["u_op"] = (
            np.linalg.pinv(values["C"]) @ self.point.value[:p],
            self.point.value[p:],
        )
        # Coloured noise can stand in for all of a sensor's white noise, but a faster tick would meet it.
        least = (
            0.01
            * likelihood.sensor_variance
            * likelihood.predictor.S[0].diagonal()
            * self.samples.scale[:p] ** 2
        )
        values["V_d"] = np.maximum(values["V_d"], np.diag(least) * self.samples.step * self.samples.time_unit)
        values["load_rates"] = plants.load_rates(self.samples, self.log.m)
        values["band"] = np.array(1 / self.samples.time_unit if likelihood.model.of(Kind.SIZE) else np.inf)
        return values, slopes

    def summary(self) -> plants.Arrays:
        """The rest of a fit's numbers. The standard errors have the names of their entries, after a ±."""
        assert self.estimate is not None
        likelihood, (_, slopes), p = self.estimate.likelihood, self.arrays, self.samples.p
        errors = plants.standard_errors(self.estimate, slopes) | {
            "y_op": self.point.error[:p],
            "u_op": self.point.error[p:],
        }
        residual, test = (
            np.sqrt(likelihood.sensor_variance * likelihood.predictor.S[0].diagonal()),
            self.estimate.whiteness,
        )
        return {f"±{name}": error for name, error in errors.items()} | {
            "hold": np.array(
                likelihood.model.hold[0] and self.samples.held[0]
                if self.samples.factor > 1
                else likelihood.model.hold[0]
            ),
            "disturbed": np.array(bool(likelihood.model.of(Kind.SIZE))),
            "residual": residual,
            "misfit": (residual * np.sqrt(test.share) * test.rejected).max(),
        }

    def fit(self, runs: list[Trajectory]) -> Fit:
        result, p, m = Result(np.array(self.status, np.int32), LearnStatus), self.samples.p, self.log.m
        if self.estimate is None:
            plant = DelaySystem(np.zeros((p, p)), np.zeros((p, m)), tau=0)
            errors = StandardErrors(plant.A, plant.B, plant.Ad, plant.Bd, plant.tau)
            return Fit(
                plant, errors, np.True_, np.False_, np.ones(p), np.ones(()), result, runs, route="outputs"
            )
        values, model = self.arrays[0] | self.summary(), self.estimate.model
        delayed = bool(values["Bd"][..., :m].any() or self.request.delayed_input)
        return as_fit(values, m, model.whole_state, delayed, result, runs, elements(self.estimate))


def as_fit(
    values: Any,
    m: int,
    whole_state: bool,
    delayed_input: bool,
    result: Result,
    runs: list[Trajectory],
    found: tuple = (),
) -> Fit:
    """From the numbers of `Identification.arrays` and `summary`."""
    plant, B, Bd = plants.as_plant(values, m, whole_state, delayed_input), values["±B"], values["±Bd"]
    loads = (B[:, m:], Bd[..., m:]) if plant.loads else (None, None)
    shaping = {name: values[f"±{name}_d"] for name in "ABCWV"}
    errors = StandardErrors(
        values["±A"],
        B[:, :m],
        values["±Ad"],
        Bd[..., :m],
        values["±tau"],
        *loads,
        values["±y_op"],
        values["±u_op"][:m],
        shaping,
    )
    verdicts = (values[name] for name in ("hold", "disturbed", "residual", "misfit"))
    return Fit(plant, errors, *verdicts, result, runs, found, "outputs")
