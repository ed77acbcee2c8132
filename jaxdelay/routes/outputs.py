"""The outputs route: from a log to a fit by maximum likelihood. It runs on the host."""

import contextlib
import dataclasses
import functools

import numpy as np
import threadpoolctl

from ..data.samples import prepare
from ..identification import excitation, whole_state
from ..identification.estimation import Estimate, Problem, estimate
from ..identification.model import Kind, Model
from ..identification.search import Search
from ..identification.selection import search_for, select
from ..linear.evidence import Evidence, Terms
from ..linear.plant import DelaySystem, with_evidence
from ..refusals import Finding, LearnStatus
from ..trajectory import Trajectory
from ..validation import adequacy, witness
from ..validation.fit import Fit
from .fitted import Fitted, as_fit, blank
from .request import Log, Request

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
    def fitted(self) -> Fitted | None:
        dense = self.dense[0] if self.dense else None
        best = None if self.unusable else select(self.problem, self.search, self.start, dense)
        return (
            None if best is None else Fitted(best, self.problem, self.log, self.request.setpoint, self.dense)
        )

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
        if quiet is None or not quiet.model.whole_state:
            return []
        fits = whole_state.dense_fits(quiet.model, problem, self.start)
        return fits if fits and not fits[0].unexplained else []

    @functools.cached_property
    def terms(self) -> Terms:
        fitted = self.fitted
        assert fitted is not None
        return witness.term_errors(fitted.estimate.model, fitted.wide, fitted.added, self.log.m)

    @functools.cached_property
    def finding(self) -> Finding:
        if self.fitted is None:
            no_model = LearnStatus.WRONG_ORDER if self.request.order else LearnStatus.TOO_SHORT
            return Finding.first((self.unusable or no_model).when(True))
        tests = adequacy.fit_tests(
            self.fitted.estimate, self.terms, self.problem, self.sinusoids, self.open_loop
        )
        return Finding.first(*tests, LearnStatus.NO_EQUILIBRIUM.when(not self.fitted.point.held))

    @property
    def status(self) -> LearnStatus:
        return LearnStatus(int(self.finding.code))

    @functools.cached_property
    def evidence(self) -> Evidence | None:
        """A refused fit has none to offer."""
        if (fitted := self.fitted) is None or self.status:
            return None
        return witness.evidence(fitted.estimate, self.terms, self.problem, self.open_loop)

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
