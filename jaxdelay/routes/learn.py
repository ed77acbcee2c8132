"""From a log to the optimal controller."""

import dataclasses
import functools
from typing import Any

from jaxtyping import ArrayLike

from .. import checks
from ..compiled.staging import eagerly
from ..data.readings import BadReadings, screened
from ..data.resampling import as_runs
from ..design.detuning import checked_bound, detuned
from ..design.goal import Goal
from ..design.lqg import LqgStatus
from ..learning.integrals import integrals
from ..learning.iteration import policy_iteration
from ..learning.models.survey import Survey
from ..learning.options import METHODS, Safeguards
from ..learning.regression_fit import regression_fit
from ..linear.design import Design
from ..linear.weights import integral_action
from ..refusals import Finding, LearnStatus
from ..results import JaxdelayError
from ..trajectory import Trajectory
from ..validation.fit import Fit
from ..validation.report import OutputsReport
from .choice import Regression, Route
from .from_outputs import from_outputs
from .from_state import from_state
from .outputs import one_thread
from .request import Request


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
    max_sensitivity: float | None = None,
    open_loop: bool | None = None,
    safeguards: Safeguards | None = Safeguards(),
    throw: bool = True,
) -> Design:
    """The controller that minimises the cost x'Q x + u'R u for the linear time-delay plant behind a log.

    If the log's columns x are the whole state, it is `policy_iteration` on the log's `integrals`. If not, it
    is `lqg` on the plant from `identify`. The report says which. Where the log does not show the optimum to
    be stabilising, it is the best controller that is. A log that shows none is refused, with the cause.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The delay or delays, or an upper bound on them, in the log's unit of time. None finds them.
        Q, R: The weights on the measured columns and on the inputs: a number, a diagonal or a matrix.
        initial: A stabilising gain or `Controller` to iterate from. Every iterate is kept.
        basis_size: Legendre functions per piece of history. By default it follows from the log.
        method: For the whole state: "paired", or with no model "paper" (Algorithm 1 of Cui, Pang and Jiang)
            or "value" (their value iteration). Else "outputs".
            By default the log decides, unless `initial`, `basis_size` or `safeguards` is given.
        max_tau: With `tau=None`, the longest delay to look for.
        order: The number of states. By default the log decides. A traced log without it is the whole state.
        delayed_input: Whether the input acts through a delay. By default the log decides.
        setpoint: The values to regulate the columns to. By default it is the origin if the log shows no
            offset, and otherwise the equilibrium nearest the log's mean.
        integral, integral_weight: Integral action on some of the columns, as in `lqr`.
        max_sensitivity: A bound on Ms on the fitted plant, which is met as in `lqg`.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        safeguards: Which safeguards of the state route are on. None is the paper to the letter.
        throw: Whether a refusal raises. Otherwise it shows in `design.result`.
    """
    checks.require_doubles("learn")
    runs, bad_readings = screened(as_runs(data)) if safeguards else (as_runs(data), BadReadings())
    if method not in (None, *METHODS, "outputs"):
        raise JaxdelayError(f"method must be one of {', '.join(METHODS)}, outputs, but is {method!r}.")
    if not runs[0].us.shape[1]:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    request = Request.of(runs[0].xs.shape[1], tau, max_tau, order, delayed_input, setpoint, open_loop)
    # The delays serve only as a bound, since an upper bound will do for them.
    request = request._replace(given=None)
    Q, R = checks.weights(Q, R, runs[0].xs.shape[1], runs[0].us.shape[1])
    integral, integral_weight = integral_action(integral, integral_weight, Q, len(R))
    goal = Goal(Q, R, integral_weight, integral, basis_size)
    bound = None if max_sensitivity is None else checked_bound(max_sensitivity, runs, goal, request, initial)
    # A basis size also serves the design on the outputs route, where other arguments call for that.
    sized = basis_size is not None and method is None and order is None and runs[0].loads is None
    state = method in METHODS or sized or initial is not None or safeguards != Safeguards()

    @functools.cache
    def fitted() -> tuple[Fit, Survey]:
        return regression_fit(runs, None, max_tau, delayed_input, None, open_loop)

    @functools.cache
    def built() -> Any:
        options: Any = {"basis_size": basis_size, "delayed_input": delayed_input, "open_loop": open_loop}
        delays = fitted()[0].plant.tau if tau is None else tau
        return integrals(runs, delays, method=method or "paired", safeguards=safeguards, **options)

    def regression() -> Regression:
        with eagerly():
            return Regression.of_fit(*fitted()) if tau is None else Regression.of_integrals(built())

    def solve(goal: Goal, effort: Any) -> Design:
        options: Any = {
            "initial": initial,
            "setpoint": setpoint,
            "integral": integral,
            "integral_weight": integral_weight,
        }
        design: Any = policy_iteration(built(), goal.Q, effort * goal.R, throw=False, **options)
        if tau is not None:
            return design
        found = fitted()[0].result.outcome
        vague = found._replace(failed=found.status == LearnStatus.DELAY_NOT_FOUND)
        return dataclasses.replace(design, result=Finding.first(vague, design.result.outcome))

    route = Route(runs, request, "state" if state else method, regression)

    def designed(goal: Goal) -> Design:
        if route.whole_state:
            if not (safeguards and safeguards.verify):
                return solve(goal, 1.0)
            back_off = method in (None, "paired")
            if (
                design := from_state(route, functools.partial(solve, goal), goal, may_back_off=back_off)
            ) is not None:
                return design
        with one_thread():
            return from_outputs(route, goal)

    def scaled(effort: float, noise: float) -> Design:
        return designed(dataclasses.replace(goal, R=effort * goal.R, caution=float(noise)))

    if bound is None:
        design = designed(goal)
    else:
        with eagerly():
            design = detuned(scaled, bound, goal.Q, goal.R, LqgStatus.TOO_SENSITIVE)
    design = _reporting(design, bad_readings) if any(bad_readings) else design
    return design.result.raise_if_failed(design) if throw else design


def _reporting(design: Design, bad_readings: BadReadings) -> Design:
    report: Any = design.report
    if isinstance(report, OutputsReport):
        report = dataclasses.replace(report, fit=dataclasses.replace(report.fit, bad_readings=bad_readings))
    else:
        report = dataclasses.replace(report, bad_readings=bad_readings)
    return dataclasses.replace(design, report=report)
