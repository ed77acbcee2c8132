"""From a log to the optimal controller."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from .. import checks
from ..compiled.staging import eagerly
from ..data.readings import BadReadings, screened
from ..data.resampling import as_runs
from ..design.lqg import lqg
from ..design.lqr import lqr
from ..identification.model import Kind
from ..learning.integrals import Integrals, integrals
from ..learning.models.survey import Survey
from ..learning.options import METHODS, Safeguards
from ..learning.regression_fit import regression_fit
from ..learning.sizes import best_design
from ..linear.design import Design
from ..linear.matrix_equations import Square
from ..linear.plant import DelaySystem
from ..linear.weights import integral_action
from ..refusals import LearnStatus
from ..results import JaxdelayError, Result, is_traced
from ..trajectory import Trajectory
from ..validation.caution import Caution, OutputsReport, safest_best
from ..validation.fit import Fit
from ..validation.witness import STANDARD_ERRORS
from . import traced
from .choice import Regression, Route
from .outputs import Identification, one_thread
from .request import Request

_TOO_WEAK = LearnStatus.UNCERTAIN, LearnStatus.NOT_CONVERGED, LearnStatus.FAR_FROM_OPTIMAL


def learn(
    data: Trajectory | list[Trajectory],
    tau: ArrayLike | None,
    Q: ArrayLike,
    R: ArrayLike,
    *,
    initial: Any = None,
    basis_size: int | None = None,
    method: str | None = None,
    max_tau: ArrayLike | None = None,
    order: int | None = None,
    delayed_input: bool | None = None,
    setpoint: ArrayLike | None = None,
    integral: Any = (),
    integral_weight: ArrayLike | None = None,
    open_loop: bool | None = None,
    safeguards: Safeguards = Safeguards(),
    throw: bool = True,
) -> Design:
    """The controller that minimises the cost x'Q x + u'R u for the linear time-delay plant behind a log.

    If the log's columns x are the whole state, it is `policy_iteration` on the log's `integrals`. If not, it
    is `lqg` on the plant from `identify`. The report says which. A log that does not show a controller to be
    stabilising is refused, with the cause.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The delay or delays, or an upper bound on them, in the log's unit of time. None finds them.
        Q, R: The weights on the measured columns and on the inputs: a number, a diagonal or a matrix.
        initial: A stabilising gain or `Controller` to iterate from. Every iterate is kept.
        basis_size: Legendre functions per piece of history. By default it follows from the log.
        method: "paired", or "paper" for Algorithm 1 of Cui, Pang and Jiang, both for the whole state; or
            "outputs". By default the log decides, unless `initial`, `basis_size` or `safeguards` is given.
        max_tau: With `tau=None`, the longest delay to look for.
        order: The number of states. By default the log decides. A traced log without it is the whole state.
        delayed_input: Whether the input acts through a delay. By default the log decides.
        setpoint: The values to regulate the columns to. By default it is the origin if the log shows no
            offset, and otherwise the equilibrium nearest the log's mean.
        integral, integral_weight: Integral action on some of the columns, as in `lqr`.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        safeguards: Which safeguards of the state route are on.
        throw: Whether a refusal raises. Otherwise it shows in `design.result`.
    """
    checks.require_doubles("learn")
    runs, bad_readings = screened(as_runs(data))
    if method not in (None, *METHODS, "outputs"):
        raise JaxdelayError(f"method must be one of {', '.join(METHODS)}, outputs, but is {method!r}.")
    if not runs[0].us.shape[1]:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    request = Request.of(runs[0].xs.shape[1], tau, max_tau, order, delayed_input, setpoint, open_loop)
    # The delays serve only as a bound, since an upper bound will do for them.
    request = request._replace(given=None)
    Q, R = checks.weights(Q, R, runs[0].xs.shape[1], runs[0].us.shape[1])
    integral, integral_weight = integral_action(integral, integral_weight, Q, len(R))
    # A basis size also serves the design on the outputs route, where other arguments call for that.
    sized = basis_size is not None and method is None and order is None and runs[0].loads is None
    state = method in METHODS or sized or initial is not None or safeguards != Safeguards()

    @functools.cache
    def fitted() -> tuple[Fit, Survey]:
        return regression_fit(runs, None, max_tau, delayed_input, None, open_loop)

    @functools.cache
    def built() -> Integrals:
        options: Any = {"basis_size": basis_size, "delayed_input": delayed_input, "open_loop": open_loop}
        delays = fitted()[0].plant.tau if tau is None else tau
        return integrals(runs, delays, method=method or "paired", safeguards=safeguards, **options)

    def regression() -> Regression:
        with eagerly():
            return Regression.of_fit(*fitted()) if tau is None else Regression.of_integrals(built())

    route = Route(runs, request, "state" if state else method, regression)
    if route.whole_state:
        design = best_design(
            built(),
            Q,
            R,
            initial=initial,
            setpoint=setpoint,
            integral=integral,
            integral_weight=integral_weight,
        )
        if tau is None:
            vague = fitted()[0].result.code == LearnStatus.DELAY_NOT_FOUND
            code = checks.namespace(design, vague).where(
                vague, int(LearnStatus.DELAY_NOT_FOUND), design.result.code
            )
            design = dataclasses.replace(design, result=Result(code, LearnStatus))
    if not route.whole_state or _needs_caution(route, design):
        with one_thread():
            design = _from_outputs(route, _Goal(Q, R, integral_weight, integral, basis_size))
    design = _reporting(design, bad_readings) if any(bad_readings) else design
    return design.result.raise_if_failed(design) if throw else design


def _reporting(design: Design, bad_readings: BadReadings) -> Design:
    report: Any = design.report
    if isinstance(report, OutputsReport):
        report = dataclasses.replace(report, fit=dataclasses.replace(report.fit, bad_readings=bad_readings))
    else:
        report = dataclasses.replace(report, bad_readings=bad_readings)
    return dataclasses.replace(design, report=report)


def _needs_caution(route: Route, design: Design) -> bool:
    """Whether to turn from the state route after all. One noisy column can hide a lag without showing it."""
    if not route.open or route.runs[0].xs.shape[1] > 1 or is_traced(design):
        return False
    if not design.result.ok:
        return int(design.result.code) in _TOO_WEAK or (route.alone and not route.identification.status)
    if not route.alone or (found := route.identification).status:
        return False
    with one_thread():
        law = design.controller.sample(float(found.log.dt))
        if not law.is_stable(found.fit([]).plant):
            return True
        # Under feedback from outside the log, a gentler controller is no safer.
        return not (found.problem.unseen_feedback or found.witness.judge(law).safe)


class _Goal(NamedTuple):
    """What a controller of the outputs route is designed for, checked."""

    Q: Square
    R: Square
    integral_weight: Square | None
    integral: tuple[int, ...]
    basis_size: int | None

    def design(self, plant: DelaySystem, filtered: bool, effort: Any = 1.0, noise: Any = 1.0) -> Design:
        """With R and the sensors' noise times these factors."""
        options: Any = {
            "integral": self.integral,
            "integral_weight": self.integral_weight,
            "basis_size": self.basis_size,
        }
        if filtered:
            return lqg(plant, self.Q, effort * self.R, caution=noise, throw=False, **options)
        return lqr(plant, self.Q, effort * self.R, throw=False, **options)

    def judged(self, found: Identification, plant: DelaySystem, filtered: bool) -> tuple[Design, Caution]:
        """The whole state needs no filter, unless it has a slow disturbance or a load.

        But a law without one acts at every frequency, where a hidden resonance may be. So it must have twice
        the usual margin.
        """
        if found.fitted is None or found.status:
            return self.design(plant, True), Caution()
        weights = np.asarray(self.Q), np.asarray(self.R)
        best = functools.partial(safest_best, witness=found.witness, dt=float(found.log.dt), weights=weights)
        if not (filtered or plant.C is not None or plant.loads or found.fitted.estimate.model.of(Kind.RATE)):
            design, caution = best(functools.partial(self.design, plant, False), rungs=0)
            if caution.margin >= 2 * STANDARD_ERRORS:
                return design, caution
        return best(functools.partial(self.design, plant, True))


def _from_outputs(route: Route, goal: _Goal) -> Design:
    """Identify, design, and back off as far as the witness demands."""
    runs = route.runs
    if route.traced or is_traced(goal, route.request):

        def judge(found: Identification, weights: Any) -> Caution:
            return _Goal._make((*weights, *goal[3:])).judged(found, found.fit([]).plant, True)[1]

        fit, caution = traced.identify(runs, route.structured, judge, goal[:3])
        design = goal.design(fit.plant, True, caution.effort, caution.noise)
    else:
        fit = route.identification.fit(runs)
        design, caution = goal.judged(route.identification, fit.plant, False)
    xp = checks.namespace(design, fit.result, caution)
    code = xp.where(caution.margin < STANDARD_ERRORS, int(LearnStatus.UNCERTAIN), 0)
    code = xp.where(design.result.ok, code, int(LearnStatus.NOT_STABILISABLE))
    result = Result(xp.where(fit.result.ok, code, fit.result.code), LearnStatus)
    names = {name: getattr(runs[0], name) for name in ("state_names", "input_names", "load_names")}
    controller = dataclasses.replace(design.controller, **names)
    return Design(
        controller, design.value, design.iterates, result, OutputsReport(fit, design.report, caution)
    )
