"""`learn` on a log of the whole state: policy iteration, held to the best evidence that the log gives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from ..design.cautious import Trial
from ..design.goal import Goal
from ..linear.caution import EFFORT, Attempt, best_safe
from ..linear.design import Design
from ..linear.plant import DelaySystem
from ..linear.robustness import STANDARD_ERRORS, Robustness
from ..refusals import Finding, LearnStatus, Test
from ..results import is_traced
from ..validation.adequacy import loop_tests
from .choice import Route
from .outputs import one_thread


def from_state(
    route: Route, solve: Callable[[Any], Design], goal: Goal, *, may_back_off: bool
) -> Design | None:
    """The design, or None if the outputs route should take the log. `solve` takes a factor on R."""
    design = solve(1.0)
    if is_traced(design):
        return design
    status = int(design.result.code)
    if not status and route.regress().exact:
        return design
    with one_thread():
        # One noisy column can hide a lag without showing it, so the likelihood's fit is always its witness.
        alone = route.open and route.alone
        if _converged(design) or (status == LearnStatus.UNCERTAIN and may_back_off and not alone):
            plant = _witness(route, design)
            if isinstance(plant, Finding):
                return dataclasses.replace(design, result=plant)
            design = _held_to(plant, design, solve, goal, may_back_off and not alone)
        retry = not design.result.ok and route.open and not route.regress().exact
        return None if retry and not route.likelihood_fails else design


def _converged(design: Any) -> bool:
    """Whether it passed every test but the estimate of its loop at the tick, which is now made exactly."""
    return bool(design.result.ok or design.result.test == Test.HOLD)


def _witness(route: Route, design: Any) -> DelaySystem | Finding:
    """The regression's plant if it explains the log, and else the likelihood's, or its refusal."""
    survey = route.regress().survey
    # Instruments bring Sargan's test of the model with them, which spares a chosen method a long search.
    tested = survey.disturbed and survey.model.fits and survey.model.plain
    if route.testable and (route.alone or not (tested or route.explained)):
        if not route.likelihood_fails:
            return route.identification.plant
        if not route.explained:
            return route.identification.finding
    return jax.device_get(design.controller.plant)


def _held_to(
    plant: DelaySystem, first: Any, solve: Callable[[Any], Design], goal: Goal, back_off: bool
) -> Design:
    assert plant.evidence is not None
    trial, own = Trial(plant, goal.Q, goal.R), plant.evidence.model_error is None

    def attempt(effort: float, _: float) -> Attempt:
        one: Any = first if effort == 1 else solve(effort)
        if one.result.test == Test.MARGIN:
            # The regression's own test asks for more standard errors, since it counts fewer causes.
            margin = STANDARD_ERRORS * one.result.value / one.result.level
            return Attempt(one, Robustness(margin, 0.0, abs(one.report.decay_rate)))
        # A design that succeeded has passed the small-gain test for the hold, on its own plant.
        return trial(one, _converged(one), stable=own and bool(one.result.ok))

    design, caution = best_safe(attempt, EFFORT if back_off and not plant.evidence.may_hide_a_mode else ())
    if not _converged(design):
        return design
    return dataclasses.replace(
        design,
        controller=dataclasses.replace(design.controller, plant=plant),
        result=Finding.first(*loop_tests(caution.loop)),
        report=dataclasses.replace(design.report, caution=caution),
    )
