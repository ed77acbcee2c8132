"""From a log to the optimal controller."""

import dataclasses
import functools
from typing import Any

from jaxtyping import ArrayLike

from .. import checks
from ..compiled.staging import eagerly
from ..data.resampling import as_runs
from ..design.lqg import lqg
from ..design.lqr import lqr
from ..identification.model import Kind
from ..identification.selection import one_thread
from ..learning.integrals import Integrals, integrals
from ..learning.models.survey import Survey
from ..learning.options import METHODS, Safeguards
from ..learning.regression_fit import regression_fit
from ..learning.sizes import best_design
from ..linear.design import Design
from ..linear.plant import DelaySystem
from ..linear.weights import integral_action
from ..refusals import LearnStatus
from ..results import JaxdelayError, Result, is_traced
from ..trajectory import Trajectory
from ..validation.caution import Caution, OutputsReport, safest_best
from ..validation.fit import Fit
from ..validation.witness import STANDARD_ERRORS, Witness
from . import traced
from .choice import Regression, Route
from .outputs import Identification, request_for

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

    If the log's columns x are the whole state, it is `policy_iteration` on the log's `integrals`. If not, it is
    `lqg` on the plant from `identify`. The report says which. A log that does not show a controller to be
    stabilising is refused, with the cause.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The plant's delay or delays, or an upper bound on them, in the log's unit of time. None finds them.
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
    runs = as_runs(data)
    if method not in (None, *METHODS, "outputs"):
        raise JaxdelayError(f"method must be one of {', '.join(METHODS)}, outputs, but is {method!r}.")
    if not runs[0].us.shape[1]:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    request = request_for(runs, tau, max_tau, order, delayed_input, setpoint, open_loop)
    # The delays serve only as a bound, since an upper bound will do for them.
    request = request._replace(given=None)
    action = {"integral": integral, "integral_weight": integral_weight}
    weights = checks.weights(Q, R, runs[0].xs.shape[1], runs[0].us.shape[1])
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
        design = best_design(built(), Q, R, initial=initial, setpoint=setpoint, **action)
        if tau is None:
            vague = fitted()[0].result.code == LearnStatus.DELAY_NOT_FOUND
            code = checks.namespace(design, vague).where(
                vague, int(LearnStatus.DELAY_NOT_FOUND), design.result.code
            )
            design = dataclasses.replace(design, result=Result(code, LearnStatus))
    # The likelihood makes more of one noisy column than the regression does, and can be cautious.
    second = route.open and runs[0].xs.shape[1] == 1 and route.whole_state and not is_traced(design.result)
    if not route.whole_state or (second and int(design.result.code) in _TOO_WEAK):
        with one_thread():
            design = _from_outputs(route, weights, action | {"basis_size": basis_size})
    return design.result.raise_if_failed(design) if throw else design


def _from_outputs(route: Route, weights: Any, options: dict[str, Any]) -> Design:
    """Identify, design, and back off as far as the witness demands."""
    options["integral"], options["integral_weight"] = integral_action(
        options["integral"], options["integral_weight"], weights[0], len(weights[1])
    )
    runs = route.runs
    if not route.traced and not is_traced(weights, options, route.request):
        fit = route.identification.fit(runs)
        design, caution = _judged(route.identification, fit, weights, options)
    else:
        numbers = weights, options["integral_weight"]

        def judge(found: Identification, weights: Any, integral_weight: Any) -> Caution:
            return _judged(
                found, found.fit([]), weights, options | {"integral_weight": integral_weight}, True
            )[1]

        fit, caution = traced.identify(runs, route.structured, judge, numbers)
        design = _designed(fit.plant, weights, options, True, caution.effort, caution.noise)
    xp = checks.namespace(design, fit.result, caution)
    code = xp.where(caution.margin < STANDARD_ERRORS, int(LearnStatus.UNCERTAIN), 0)
    code = xp.where(
        fit.result.ok, xp.where(design.result.ok, code, int(LearnStatus.NOT_STABILISABLE)), fit.result.code
    )
    names = {name: getattr(runs[0], name) for name in ("state_names", "input_names")}
    names |= {"load_names": runs[0].load_names} if design.controller.load_op is not None else {}
    controller = dataclasses.replace(design.controller, **names)
    return Design(
        controller,
        design.value,
        design.iterates,
        Result(code, LearnStatus),
        OutputsReport(fit, design.report, caution),
    )


def _judged(
    found: Identification, fit: Fit, weights: Any, options: Any, filtered: bool = False
) -> tuple[Design, Caution]:
    """The whole state needs no filter, unless there is a disturbance to estimate or a load to feed forward."""
    plant, estimate = fit.plant, found.estimate
    if estimate is None or not fit.result.ok:
        return _designed(plant, weights, options, True, 1.0, 1.0), Caution()
    filtered = filtered or plant.C is not None or bool(plant.loads or estimate.model.of(Kind.RATE))
    design = functools.partial(_designed, plant, weights, options, filtered)
    return safest_best(
        design, Witness(estimate, found.open_loop, found.unseen_feedback), float(found.log.dt), *weights
    )


def _designed(
    plant: DelaySystem, weights: Any, options: Any, filtered: bool, effort: Any, noise: Any
) -> Design:
    Q, R = weights
    if not filtered:
        return lqr(plant, Q, effort * R, throw=False, **options)
    return lqg(plant, Q, effort * R, throw=False, caution=noise, **options)
