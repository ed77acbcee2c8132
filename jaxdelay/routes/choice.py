"""Whether a log's columns are the whole state of its plant, which decides its route."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ..identification import plants
from ..identification.estimation import Estimate, Problem, estimate
from ..identification.model import Kind
from ..identification.residuals import whiteness
from ..identification.selection import one_thread
from ..learning.integrals import Integrals
from ..learning.models.plants import as_plant, unscaled
from ..learning.models.survey import Survey
from ..linear.plant import DelaySystem
from ..refusals import LearnStatus
from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory
from ..validation.fit import Fit
from ..validation.replay import replay
from .outputs import Identification, Log, Request, require_within_limits, within_limits

# Errors that the past predicts to less than this share of an output's spread are no reason for another model.
_NEGLIGIBLE = 2e-3
# The level of the test that rejects the whole state.
_LEVEL = 1e-3
# Another model is much better if the variance of its errors is smaller by this factor.
_MATERIAL = 1.01
# A model replays the log far better if its errors are smaller by this factor.
_FAR_BETTER = 0.7


class Regression(NamedTuple):
    """What the state route made of a log."""

    code: int
    plant: Callable[[], DelaySystem]
    survey: Survey

    @classmethod
    def of_fit(cls, fit: Fit, survey: Survey) -> "Regression":
        return cls(int(fit.result.code), lambda: jax.device_get(fit.plant), survey)

    @classmethod
    def of_integrals(cls, built: Integrals) -> "Regression":
        def plant() -> DelaySystem:
            model, units = jax.device_get((built.summary.found.model, built.summary.record.units))
            return as_plant(unscaled(model.regression.theta, units), units.span * model.lags, True)

        return cls(int(built.result.code), plant, built.summary.found)

    @property
    def exact(self) -> bool:
        """Whether it leaves nothing of the derivatives over, as only a clean log of the whole state allows."""
        model = self.survey.model
        residual, signal = np.asarray(model.regression.residual), np.asarray(model.regression.signal)
        return not self.code and bool(model.plain) and (residual <= 1e-8 * signal).all()


class Route:
    """The way that a log goes.

    Attributes:
        open: Whether the log may decide. It cannot if it is traced, or its delays are.
    """

    def __init__(
        self, runs: list[Trajectory], request: Request, method: str | None, regress: Callable[[], Regression]
    ):
        self.runs, self.request, run = runs, request, runs[0]
        self.traced = is_traced(runs, request.longest)
        needed = method == "outputs" or run.loads is not None or request.order not in (None, run.xs.shape[1])
        if method == "state" and needed:
            raise JaxdelayError(
                "The state route takes the columns for the whole state, and has no loads. Leave out order and "
                "the loads, or else the options that choose it (method, initial, safeguards)."
            )
        if needed:
            require_within_limits(run)
        self.open = not (needed or self.traced or method == "state") and within_limits(run)
        self.whole_state = self._is_whole_state(functools.cache(regress)) if self.open else not needed

    @functools.cached_property
    def identification(self) -> Identification:
        setpoint = None if is_traced(self.request.setpoint) else self.request.setpoint
        return Identification(Log.of(self.runs)[0], self.request._replace(setpoint=setpoint))

    @property
    def structured(self) -> Request:
        """The request for a traced call, whose order must be fixed beforehand."""
        if self.traced or (found := self.identification.estimate) is None:
            return self.request
        return self.request._replace(order=found.model.order)

    def _needs_more_than_a_state(self, alone: bool) -> bool:
        """Whether the likelihood's model has what the regression's cannot: a hidden lag, or several dead times."""
        found = self.identification
        if found.sinusoids == 1 or not (alone or (not found.unusable and found.search.dead_times_differ())):
            return False
        if found.estimate is None or found.status:
            return bool(found.unusable)
        model = found.estimate.model
        several = (
            len(model.of(Kind.DELAY)) > 1
            and not model.state_delays
            and not found.estimate.whiteness.rejected.any()
        )
        return several or (alone and model.relative_degree(1 / found.samples.step) > 1)

    def _is_whole_state(self, regress: Callable[[], Regression]) -> bool:
        """The state route stands if its model's errors are white, or if the likelihood finds none better."""
        run, noisy = self.runs[0], _is_noisy(self.runs[0])
        alone = noisy and run.xs.shape[1] == 1
        # The regression takes seconds to compile, and is slow to search for a delay. Where it is unlikely to
        # stand, the likelihood goes first.
        if alone or (noisy and self.request.longest is None and run.us.shape[1] > 1):
            with one_thread():
                if self._needs_more_than_a_state(alone):
                    return False
        if not alone and regress().exact:
            return True
        with one_thread():
            found = self.identification
            # A sinusoid shows two numbers of a plant, so it cannot reveal a hidden state.
            if found.sinusoids == 1:
                return True
            # A log that is too weak for a model of the whole state is too weak for any other.
            if (code := regress().code) and (alone or code != LearnStatus.UNCERTAIN):
                return False
            # Terms beyond those of one delay can imitate a hidden lag.
            if alone and not regress().survey.model.plain and not found.status:
                return False
            problem = found.problem._replace(log=found.samples.liveliest(2**13))
            start, white = _refitted(regress(), problem)
            if start is None or code or (white and not alone):
                return white
            found.start = dataclasses.replace(start.model, fixed=frozenset())
            # Instruments stand a disturbance that unseen feedback passes on, and the likelihood does not.
            instrumented = bool(regress().survey.disturbed) and not found.open_loop
            if instrumented and found.unseen_feedback:
                return True
            if found.estimate is None or found.status:
                return white or instrumented
            model = found.estimate.model
            if white and not (model.of(Kind.RATE) and start.likelihood.variance > (2 * _NEGLIGIBLE) ** 2):
                return True
            if (
                instrumented
                and model.whole_state
                and all(model.values[key] > 0 for key in model.of(Kind.RATE))
            ):
                return True
            # The likelihood may take a real plant's slow response for drift. A replay of the log shows that.
            if found.open_loop and _replay_error(regress().plant(), self.runs) < _FAR_BETTER * _replay_error(
                found.fit([]).plant, self.runs
            ):
                return True
            rival = estimate(model.edited(origin=False, skip=start.model.skip), problem, tolerance=3)
            return rival is None or start.likelihood.variance < _MATERIAL * rival.likelihood.variance


def _replay_error(plant: DelaySystem, runs: list[Trajectory]) -> float:
    """The geometric mean of the outputs' root-mean-square errors."""
    errors = [logged.xs - simulated.xs for run in runs for logged, simulated in replay(plant, run, True)]
    return float(np.exp(np.log(np.vstack(errors).var(0)).mean() / 2)) if errors else np.inf


def _is_noisy(run: Trajectory) -> bool:
    column = np.asarray(run.xs[:2000, 0])
    return len(column) > 6 and np.median(np.abs(np.diff(column, 6))) > 1e-4 * column.std()


def _refitted(regression: Regression, problem: Problem) -> tuple[Estimate | None, bool]:
    """The regression's plant with the noise that suits it, and whether its errors are white.

    If they are not, its terms are fitted afresh, since the regression is less efficient than the likelihood.
    """
    hold, disturbed = bool(regression.survey.model.hold), bool(regression.survey.disturbed)
    model = plants.as_model(regression.plant(), problem.log, hold, disturbed)
    given = frozenset(key for key in model.values if key.kind < Kind.SENSOR and key.kind != Kind.ENTRY)
    fit = estimate(dataclasses.replace(model, fixed=given), problem, tolerance=3)
    # Feedback from other sensors than the log's tells of a disturbance that the log's columns do not show yet.
    if fit is None or _is_white(fit, inputs=not disturbed):
        return fit, fit is not None
    fit = estimate(dataclasses.replace(fit.model, fixed=frozenset()), problem, tolerance=3)
    return fit, fit is not None and _is_white(fit, inputs=not disturbed)


def _is_white(fit: Estimate, inputs: bool) -> bool:
    likelihood = fit.likelihood
    test, variances = (
        whiteness(likelihood, inputs),
        likelihood.sensor_variance * likelihood.predictor.S[0].diagonal(),
    )
    return bool(
        ((test.p_value > _LEVEL / likelihood.log.p) | (test.share * variances < _NEGLIGIBLE**2)).all()
    )
