"""Whether a log's columns are the whole state of its plant, which decides its route.

The state route stands if its model leaves white errors, or if the likelihood finds none that is much better.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ..identification import plants
from ..identification.estimation import Estimate, Problem, estimate, likelihood_of
from ..identification.model import Kind, Model, Parameter
from ..identification.residuals import whiteness
from ..learning.models.plants import as_plant, operating_point, unscaled
from ..learning.models.survey import Survey
from ..learning.safeguarded import Integrals
from ..linear.plant import DelaySystem
from ..refusals import LearnStatus
from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory
from ..validation.fit import Fit
from ..validation.replay import replay
from .outputs import Identification, one_thread
from .request import Log, Request, require_within_limits, within_limits

# The level of the test that rejects the whole state.
_LEVEL = 1e-3
# Errors that the past predicts to less than this share of an output's spread are no reason for another model.
_NEGLIGIBLE = 2e-3
# A model predicts, or replays, much better than another if its errors' variance is smaller by these factors.
_PREDICTS_BETTER, _REPLAYS_BETTER = 0.99, 0.5
# The least factor that the approximation of a state delay could account for.
_LINE = 0.9
_TESTED_SAMPLES = 2**13
# The band in which the outputs move, as a multiple of their typical rate.
_BAND = 4

_operating_point = jax.jit(operating_point)


class Regression(NamedTuple):
    """What the state route made of a log: its refusal or zero, and its model."""

    code: int
    plant: Callable[[], DelaySystem]
    survey: Survey

    @classmethod
    def of_fit(cls, fit: Fit, survey: Survey) -> Regression:
        return cls(int(fit.result.code), lambda: jax.device_get(fit.plant), survey)

    @classmethod
    def of_integrals(cls, built: Integrals) -> Regression:
        def plant() -> DelaySystem:
            model, units = jax.device_get((built.summary.found.model, built.summary.record.units))
            point = np.asarray(_operating_point(model, units, None)[0])
            return as_plant(unscaled(model.regression.theta, units), units.span * model.lags, True, point)

        return cls(int(built.result.code), plant, built.summary.found)

    @property
    def exact(self) -> bool:
        """Whether it leaves nothing of the derivatives, as only a clean log of the whole state allows."""
        model = self.survey.model
        residual, signal = np.asarray(model.regression.residual), np.asarray(model.regression.signal)
        return not self.code and bool(model.plain) and bool((residual <= _NEGLIGIBLE**2 * signal).all())


class Route:
    """The way that a log goes.

    Attributes:
        open: Whether the log may decide. It cannot if it is traced, or if its delays are.
        testable: Whether the likelihood could fit the log, whatever route the user chose.
    """

    def __init__(
        self, runs: list[Trajectory], request: Request, method: str | None, regress: Callable[[], Regression]
    ):
        self.runs, self.request, self.regress, run = runs, request, functools.cache(regress), runs[0]
        self.traced = is_traced(runs, request.longest)
        needed = method == "outputs" or run.loads is not None or request.order not in (None, run.xs.shape[1])
        if method == "state" and needed:
            raise JaxdelayError(
                "The state route takes the columns for the whole state, and has no loads. Leave out order "
                "and the loads, or else the options that choose it (method, initial, safeguards)."
            )
        if needed:
            require_within_limits(run)
        self.testable = not self.traced and within_limits(run)
        self.open = self.testable and not (needed or method == "state")
        self.whole_state = self.explained if self.open else not needed

    @functools.cached_property
    def identification(self) -> Identification:
        setpoint = None if is_traced(self.request.setpoint) else self.request.setpoint
        return Identification(Log.of(self.runs)[0], self.request._replace(setpoint=setpoint))

    @functools.cached_property
    def alone(self) -> bool:
        """Whether the log has one column, and a noisy one."""
        return self.runs[0].xs.shape[1] == 1 and _is_noisy(self.runs[0])

    @property
    def likelihood_fails(self) -> bool:
        with one_thread():
            return self.identification.sinusoids == 1 or bool(self.identification.status)

    @property
    def structured(self) -> Request:
        """The request for a traced call, whose order must be fixed beforehand."""
        if self.traced or (fitted := self.identification.fitted) is None:
            return self.request
        return self.request._replace(order=fitted.estimate.model.order)

    @functools.cached_property
    def explained(self) -> bool:
        """Whether the state route's model stands."""
        # The regression takes seconds to compile, and is slow to search for a delay. So the likelihood goes
        # first for one noisy column, which is seldom a whole state, and for several inputs of several delays.
        run, alone = self.runs[0], self.alone
        several = self.request.longest is None or np.size(self.request.given) > 1
        if alone or (several and run.us.shape[1] > 1 and _is_noisy(run)):
            with one_thread():
                if _beyond_the_regression(self.identification, alone):
                    return False
        if self.open and _is_noisy(run) and not self.regress().exact:
            with one_thread():
                if (found := self.identification).stepped:
                    # Under a few steps, sensor noise biases the regression, which only gives a start.
                    found.start = plants.as_model(self.regress().plant(), found.samples, True, False)
                    if found.dense and not found.status:
                        return False
        # The model of many lags is too large for the likelihood, and has passed a test of its own.
        if self.regress().exact or (self.regress().survey.model.tapped and not self.regress().code):
            return True
        with one_thread():
            # A sinusoid shows two numbers of a plant, so it cannot reveal a hidden state.
            return self.identification.sinusoids == 1 or self._stands(
                self.regress(), self.identification, alone
            )

    def _stands(self, regression: Regression, found: Identification, alone: bool) -> bool:
        if regression.code:
            return False
        # The regression's terms beyond those of one delay are idle if the likelihood does without them.
        if alone and not regression.survey.model.plain and not found.status and found.bare.order == 1:
            return False
        # Averaging commits a log to one reading of its inputs, and one that looks smooth may have been held.
        hold = bool(regression.survey.model.hold)
        if found.samples.factor > 1 and found.log.hold is None and hold and not found.samples.held[0]:
            self.identification = found = Identification(found.log._replace(hold=hold), found.request)
        problem = found.problem._replace(log=found.samples.liveliest(_TESTED_SAMPLES))
        guess = plants.as_model(regression.plant(), problem.log, hold, bool(regression.survey.disturbed))
        if not alone and _white_as_it_is(guess, problem):
            return True
        own, white = _refitted(guess, regression.survey, problem)
        if own is None or (white and not alone):
            return white
        # Instruments stand a disturbance that unseen feedback passes on, and the likelihood does not.
        instrumented = bool(regression.survey.disturbed) and not found.open_loop
        if instrumented and problem.unseen_feedback:
            return True

        found.start = dataclasses.replace(own.model, fixed=frozenset())
        if found.fitted is None:
            return white or instrumented
        model, variance = found.fitted.estimate.model, found.fitted.estimate.likelihood.variance
        # The likelihood's delay line is itself off by some percent, for states that bend at every sample.
        approximate = guess.state_delays and regression.survey.misfit < _NEGLIGIBLE and not white
        if approximate and variance > _LINE * own.likelihood.variance:
            return True
        # The likelihood may take a real plant's slow response for drift, which a replay of the log shows.
        if found.open_loop and self._replayed(regression.plant()) < _REPLAYS_BETTER * self._replayed(
            found.bare.plant
        ):
            return True
        if found.status:
            return white or instrumented or (model.whole_state and found.status == LearnStatus.ONE_SINUSOID)
        if _misses_the_start(guess, found.fitted.estimate, found.problem):
            return False
        rates = [model.values[key] for key in model.of(Kind.RATE)]
        if white and not (rates and own.likelihood.deviations.max() > 2 * _NEGLIGIBLE):
            return True
        # A disturbance that is faster than the plant is as good as white.
        if instrumented and model.whole_state and min(rates, default=1) > 0:
            return True
        rival = estimate(model.edited(origin=False, skip=own.model.skip), problem, tolerance=3)
        return rival is None or rival.likelihood.variance > _PREDICTS_BETTER * own.likelihood.variance

    def _replayed(self, plant: DelaySystem) -> float:
        """The geometric mean of the variances of the outputs' errors."""
        errors = [logged.xs - model.xs for run in self.runs for logged, model in replay(plant, run, True)]
        return float(np.exp(np.log(np.vstack(errors).var(0)).mean())) if errors else np.inf


def _is_noisy(run: Trajectory) -> bool:
    column = np.asarray(run.xs)[:2000, 0]
    return len(column) > 6 and bool(np.median(np.abs(np.diff(column, 6))) > 1e-4 * column.std())


def _beyond_the_regression(found: Identification, alone: bool) -> bool:
    """Whether the likelihood's model has what the regression's cannot: a hidden lag or several dead times."""
    if found.sinusoids == 1 or not (
        alone or (not found.unusable and found.search.guesses.dead_times_differ())
    ):
        return False
    if found.fitted is None or found.status:
        return found.unusable == LearnStatus.CONSTANT_INPUT
    fit = found.fitted.estimate
    model, step = fit.model, found.samples.step
    if len(model.of(Kind.DELAY)) > 1 and not model.state_delays and not fit.unexplained:
        return True
    # Without a dead time, zeros and fast poles may be imitating a state delay.
    if model.state_delays or model.longest_delay < (1 / _BAND**2 if model.imitates else 2 * step):
        return alone and model.relative_degree(min(1 / step, _BAND)) > 1
    return alone and (model.imitates or model.relative_degree(1 / step) > 1)


def _white_as_it_is(model: Model, problem: Problem) -> bool:
    """Most logs of the whole state need no fit to show it."""
    likelihood = likelihood_of(dataclasses.replace(model, fixed=frozenset(model.values)), problem.log)
    return likelihood is not None and bool((whiteness(likelihood).p_value > _LEVEL / model.p).all())


def _terms(model: Model) -> frozenset[Parameter]:
    return frozenset(key for key in model.values if key.of_the_plant)


def _misses_the_start(model: Model, best: Estimate, problem: Problem) -> bool:
    """The regression leaves out each run's first delay, which in a step test from rest holds the answer."""
    if best.model.skip is not None:
        return False
    at_rest = dataclasses.replace(model, skip=None, origin=best.model.origin, fixed=_terms(model))
    own = estimate(at_rest, problem._replace(log=best.likelihood.log), tolerance=3)
    return own is not None and best.likelihood.variance < _REPLAYS_BETTER * own.likelihood.variance


def _refitted(model: Model, survey: Survey, problem: Problem) -> tuple[Estimate | None, bool]:
    """The regression's plant with the noise that suits it, and whether its errors are white.

    If they are not, its terms are fitted afresh, since the regression is less efficient than the likelihood.
    """
    disturbed, explained, fit = bool(survey.disturbed), bool(survey.misfit < 5 * _NEGLIGIBLE), None
    for fixed in _terms(model), frozenset[Parameter]():
        if (fit := estimate(dataclasses.replace(model, fixed=fixed), problem, tolerance=3)) is None:
            break
        # Feedback from other sensors tells of a disturbance before the log's columns show it.
        (p_value, share), model = whiteness(fit.likelihood, inputs=not disturbed), fit.model
        # A slow plant's errors over one sample are always small, so the derivatives must be explained too.
        negligible = explained & (share**0.5 * fit.likelihood.deviations < _NEGLIGIBLE)
        if ((p_value > _LEVEL / model.p) | negligible).all():
            return fit, True
    return fit, False
