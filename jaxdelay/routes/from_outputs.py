"""`learn` by way of a fitted plant: identify it, then design as boldly as its evidence allows."""

import dataclasses
from typing import Any

from .. import checks
from ..design.cautious import carrying
from ..design.goal import Goal
from ..identification.model import Kind
from ..linear.caution import Caution
from ..linear.design import Design
from ..linear.plant import with_evidence
from ..refusals import LearnStatus
from ..results import is_traced
from ..validation.adequacy import loop_tests
from ..validation.report import OutputsReport
from . import traced
from .choice import Route
from .outputs import Identification


def from_outputs(route: Route, goal: Goal) -> Design:
    runs, draws = route.runs, None
    if route.traced or is_traced(goal, route.request):

        def judge(found: Identification, weights: Any) -> Caution:
            return _caution(dataclasses.replace(goal, **weights).design(found.plant, filtered=True))

        fit, caution = traced.identify(runs, route.structured, judge, goal.weights)
        design = goal.design(with_evidence(fit.plant, None), True, caution.effort, caution.noise)
        design = carrying(design, fit.plant, caution)
    else:
        found = route.identification
        fit, design = found.fit(runs), _designed(found, goal)
        caution, draws = _caution(design), None if found.fitted is None else found.fitted.draws()
    xp = checks.namespace(design, fit.result, caution)
    unsolved = ~design.result.ok & ~xp.asarray(caution.optimum.judged)
    result = fit.result.then(LearnStatus.NOT_STABILISABLE.when(unsolved), *loop_tests(caution.loop))
    names = {name: getattr(runs[0], name) for name in ("state_names", "input_names", "load_names")}
    report = OutputsReport(fit, design.report, caution, goal, draws, design.controller)
    return Design(
        dataclasses.replace(design.controller, **names), design.value, design.iterates, result, report
    )


def _caution(design: Any) -> Caution:
    return design.report.caution or Caution()


def _designed(found: Identification, goal: Goal) -> Design:
    """The whole state needs no filter, unless it has a slow disturbance or a load, or the log is weak."""
    plant = found.plant
    if found.fitted is None or found.status:
        # The design of a refused fit only fills its place.
        return dataclasses.replace(goal, basis_size=goal.basis_size or 1).design(plant, filtered=True)
    if plant.C is None and not plant.loads and not found.fitted.estimate.model.of(Kind.RATE):
        design = goal.design(plant, filtered=False)
        if _caution(design).optimum.safe:
            return design
    return goal.design(plant, filtered=True)
