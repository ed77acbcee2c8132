"""From a log to a plant."""

import dataclasses
import functools

from jaxtyping import ArrayLike

from .. import checks
from ..compiled.staging import eagerly
from ..data.readings import screened
from ..data.resampling import as_runs
from ..learning.models.survey import Survey
from ..learning.regression_fit import regression_fit
from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory
from ..validation.fit import Fit
from . import traced
from .choice import Regression, Route
from .outputs import one_thread
from .request import Request


def identify(
    data: Trajectory | list[Trajectory],
    tau: ArrayLike | None = None,
    *,
    max_tau: ArrayLike | None = None,
    order: int | None = None,
    method: str | None = None,
    delayed_input: bool | None = None,
    setpoint: ArrayLike | None = None,
    open_loop: bool | None = None,
    throw: bool = True,
) -> Fit:
    """Fit a `DelaySystem` to a log: its order, its delays, its disturbances and its operating point.

    Args:
        data: A `Trajectory` or a list of them. Its columns need not be the whole state.
        tau: The delay or delays, where they are known.
        max_tau: Otherwise, the longest delay to look for.
        order: The number of states. By default the log decides. A traced log without it is the whole state.
        method: "state" for the regression on the whole state, or "outputs" for maximum likelihood. By
            default the log decides.
        delayed_input: False rules out an input delay, and True requires one.
        setpoint: The measured columns at the operating point. By default it is the origin if the log shows
            no offset, and otherwise the equilibrium nearest the log's mean.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        throw: Whether a refusal raises. Otherwise it shows in `fit.result`.
    """
    checks.require_doubles("identify")
    runs, bad_readings = screened(as_runs(data))
    if method not in (None, "state", "outputs"):
        raise JaxdelayError(f"method must be state or outputs, but is {method!r}.")
    request = Request.of(runs[0].xs.shape[1], tau, max_tau, order, delayed_input, setpoint, open_loop)
    options = runs, tau, max_tau, delayed_input

    @functools.cache
    def regress() -> tuple[Fit, Survey]:
        with eagerly(runs, request.longest):
            return regression_fit(*options, None if is_traced(setpoint) else request.setpoint, open_loop)

    route = Route(runs, request, method, lambda: Regression.of_fit(*regress()))
    # For one noisy column the likelihood has run anyway, and only its errors count a lag that the log hides.
    better = route.open and route.alone and not is_traced(setpoint) and not route.likelihood_fails
    if route.whole_state and not better:
        fit, _ = regression_fit(*options, request.setpoint, open_loop) if is_traced(setpoint) else regress()
    elif route.traced or is_traced(setpoint):
        fit, _ = traced.identify(runs, route.structured)
    else:
        with one_thread():
            fit = route.identification.fit(runs)
    fit = dataclasses.replace(fit, bad_readings=bad_readings)
    return fit.result.raise_if_failed(fit) if throw else fit
