"""The choice of a structure within one family: first guesses from regressions, then a descent of Schwarz's criterion."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from . import neighbours
from .estimation import Budget, Estimate, Problem, estimate
from .model import Kind, Model
from .neighbours import Proposals
from .starts import Equation, Regressions, Term, as_model

_MOST_CHANGES = 60
# A larger model must have positive evidence for it, in the sense of Kass and Raftery, who put that at 2 to 6.
_POSITIVE = 4
# After this many floating-point operations, some seconds' worth, a search only tries to simplify.
WORK = 1e11
# A fresh regression starts far from its optimum, so it gets this many steps before it is judged.
_PATIENCE = 6
import os

DEBUG = os.environ.get("DBG")

Start = tuple[Regressions, list[Equation]]


class Search:
    """The search in one family of models: a block for each input if `separate`, else one for each output."""

    def __init__(self, problem: Problem, separate: bool, work: float = WORK):
        self.problem, self.log, self.separate = problem, problem.log, separate
        self.regressions = _regressions(problem)
        self.work, self.budget = work, Budget(work)
        self.restarted: set[Hashable] = set()

    def best(
        self, models: Iterable[Model], fit: Estimate | None = None, patience: int = 0
    ) -> Estimate | None:
        for model in models:
            if fit and self.budget.left < -self.work / 2:
                break
            rival = estimate(
                model, self.problem, fit.criterion if fit else math.inf, budget=self.budget, patience=patience
            )
            if DEBUG:
                print("   start", model.blocks, model.skip, len(model.free), rival and round(rival.criterion))
            fit = rival or fit
        return fit

    @functools.cached_property
    def simplest(self) -> list[Start]:
        orders = [1] if self.log.p > 1 or (self.separate and self.log.m > 1) else [2, 1]
        return [
            (one, self.equations(one, [order] * self.log.p)) for one in self.regressions for order in orders
        ]

    def dead_times_differ(self) -> bool:
        """Whether the simplest regressions find several dead times, as in a transfer matrix."""
        lags = [
            term.lag for equation in self.simplest[0][1] for term in equation.terms if term.kind == Kind.INPUT
        ]
        return len({lag for lag in lags if lag > 2}) > 1

    def first(self) -> Estimate | None:
        """The best of the simplest structures."""
        fit = self.best(self.models(*self.simplest))
        for output in self.unexplained(fit)[:1] if fit else ():
            fit = self.best(self.despite_a_hum(fit, output), fit, _PATIENCE)
        # With one output, a lag or a zero is a cheaper and likelier remedy, so that is tried before these.
        if fit is None or not self.regressions[0].skip or (self.log.p > 1 and self.unexplained(fit)):
            for _, model in self.other_starts(fit):
                fit = self.best([model], fit, _PATIENCE)
        return fit

    def despite_a_hum(self, fit: Estimate, output: int) -> list[Model]:
        """A regression takes a strong periodic disturbance for a resonance, unless it has a sinusoid to hand."""
        if not (omega := neighbours.hum(fit, output)):
            return []
        regressions, plain = self.simplest[0]
        tuned = regressions.with_sinusoid(omega)
        (model,) = self.models((tuned, [tuned.best_filter(one) for one in plain]), like=fit)
        return [one for _, one in neighbours.humming(model, self.log.step, output, omega)]

    def other_starts(self, fit: Estimate | None) -> Proposals:
        """The simplest structures with coloured sensor noise, or with a state delay. Once only."""
        if "others" in self.restarted:
            return
        self.restarted.add("others")
        # A slow filter gives nearly the least simulation error, which suits noise that does not pass the plant.
        slow = [
            (one, [one.scanned(each._replace(rate=one.rates[0], drift=False)) for each in plain])
            for one, plain in self.simplest
        ]
        models = self.models(*slow, at_sensor=True, like=fit)
        if not self.separate and (fit is None or self.unexplained(fit) or not fit.model.is_plain):
            models += self.models(
                *(
                    (one, delayed)
                    for one, plain in self.simplest
                    for delayed in self.state_delayed(one, plain)
                ),
                like=fit,
            )
        for k, model in enumerate(models):
            self.restarted.add(("start", k))
            yield ("start", k), model

    def equations(self, regressions: Regressions, orders: list[int], zeros: int = 0) -> list[Equation]:
        """A regression for each output, with up to this many `zeros` for each input."""
        equations = []
        for i, order in enumerate(orders):
            terms = [Term(Kind.INPUT, j, min(zeros, order - 1)) for j in range(self.log.m)]
            terms += [Term(Kind.OUTPUT, k, min(order, other) - 1) for k, other in enumerate(orders) if k != i]
            equations.append(regressions.best_filter(Equation(i, order, 1.0, True, tuple(terms))))
        return equations

    def state_delayed(self, regressions: Regressions, plain: list[Equation]) -> Iterator[list[Equation]]:
        """The same regressions with the outputs' past, at the lags that promise most."""
        lags: dict[int, float] = {}
        for degree in range(max(one.order for one in plain)):
            past = tuple(Term(Kind.OUTPUT, k, min(degree, one.order - 1)) for k, one in enumerate(plain))
            lags = regressions.state_lags(plain, past) | lags
        # A user's bound may well be the delay itself.
        named = [self.problem.longest] if self.problem.given is None else self.problem.given
        tried = [
            round(delay / self.log.step) for delay in named if 3 <= delay / self.log.step < regressions.most
        ]
        for lag in sorted(lags, key=lags.__getitem__, reverse=True):
            if (
                lags[lag] > 5 * self.problem.price
                and len(tried) < 3
                and all(abs(lag - one) > 0.3 / self.log.step for one in tried)
            ):
                tried.append(lag)
        for lag in tried:
            terms = tuple(term._replace(lag=lag) for term in past)
            yield [regressions.best_filter(one._replace(terms=one.terms + terms)) for one in plain]

    def models(self, *starts: Start, at_sensor: bool = False, like: Estimate | None = None) -> list[Model]:
        """Those that do not start at rest leave out the same samples, so that their likelihoods compare."""
        models, skip = [], like.model.skip if like else None
        for regressions, equations in starts:
            model = as_model(equations, regressions, separate=self.separate, at_sensor=at_sensor)
            skip = skip or neighbours.unknown_past(model, self.problem)
            own = max(skip, math.ceil(model.longest_delay / self.log.step))
            models.append(model.edited(skip=own) if regressions.skip else model)
        return models

    def unexplained(self, fit: Estimate) -> list[int]:
        """The outputs whose errors the past still predicts."""
        return np.flatnonzero(fit.whiteness.rejected).tolist()

    def afresh(self, fit: Estimate, outputs: list[int]) -> Proposals:
        """Regressions of higher order, which can find a resonance or a delay that is far from the fit's."""
        blocks, model, most = fit.model.blocks.values(), fit.model, self.problem.most_order
        orders = [max(block.order for block in blocks if block.output == i) for i in range(self.log.p)]
        regressions = self.regressions[0 if model.skip is not None else -1]
        for more, zeros in (1, most), (2, 0), (2, most), (1, 1), (0, most):
            higher = [order + more * (i in outputs) for i, order in enumerate(orders)]
            name = (*higher, min(zeros, max(higher) - 1))
            if max(higher) <= most and name not in self.restarted:
                self.restarted.add(name)
                (start,) = self.models((regressions, self.equations(regressions, higher, zeros)))
                yield name, start.edited(skip=model.skip, hold=model.hold)

    def nearby(self, fit: Estimate) -> Proposals:
        yield from neighbours.other_pasts(fit, self.problem)
        yield from neighbours.other_readings(fit, self.problem)
        yield from neighbours.simpler(fit, self.problem)
        yield from neighbours.stepwise(fit, self.problem, add=self.budget.left > 0)
        yield from neighbours.richer(fit, self.problem)

    def larger(self, fit: Estimate, fresh: bool) -> Proposals:
        """What may account for errors that are not white: more of the plant, or more disturbances."""
        outputs, model = self.unexplained(fit), fit.model
        # A slow disturbance can take up what a model lacks, and leave white errors. That is dangerous if it is
        # an unstable mode, and likely if the model has all the zeros that it can have.
        doubtful = self.problem.unseen_feedback and bool(model.of(Kind.RATE))
        if fresh and outputs:
            yield from self.other_starts(fit)
        if fresh and (outputs or doubtful or model.imitates):
            yield from self.afresh(fit, outputs or list(range(self.log.p)))
        if outputs:
            yield from neighbours.noisier(fit, self.problem, outputs)

    def better(
        self, fit: Estimate, proposals: Proposals, tried: set[Hashable], order: int | None
    ) -> Iterator[Estimate]:
        """The fits of those proposals that beat `fit` and each one before them."""
        best = fit.criterion - 1
        for name, model in proposals:
            more = len(model.free) - len(fit.model.free)
            if self.budget.left < -self.work:
                return
            if name not in tried and order in (None, model.order) and (more < 0 or self.budget.left > 0):
                tried.add(name)
                bar, patience = (
                    min(best, fit.criterion - _POSITIVE * (more > 0)),
                    _PATIENCE * (name in self.restarted),
                )
                rival = estimate(model, self.problem, bar, budget=self.budget, patience=patience)
                if DEBUG:
                    print(
                        "   ",
                        str(name).replace("Parameter", "").replace("kind=", ""),
                        round(fit.criterion),
                        rival and round(rival.criterion),
                    )
                if rival:
                    best = rival.criterion
                    yield rival

    def descend(self, fit: Estimate, *, order: int | None = None, fresh: bool = True) -> Estimate:
        """Go to a better neighbour until there is none. `order` keeps the number of states.

        Of the near ones the first will do. The larger ones compete, since a resonance of the plant and a hum
        can each pass for the other.
        """
        tried: set[Hashable] = set()
        since = fit.criterion
        for _ in range(_MOST_CHANGES):
            fit = self.recut(fit)
            # Near changes that add more and more roots may be approximating something else.
            astray = fresh and not fit.model.is_plain
            rival = (
                min(self.better(fit, self.other_starts(fit), tried, order), default=None) if astray else None
            )
            rival = rival or next(self.better(fit, self.nearby(fit), tried, order), None)
            if rival is None and self.budget.left > 0:
                rival = min(self.better(fit, self.larger(fit, fresh), tried, order), default=None)
            rival = rival or next(
                self.better(fit, neighbours.unconnected(fit, self.problem), tried, order), None
            )
            if rival is None and since - fit.criterion < 3 * self.problem.price:
                break
            # What failed beside a much worse model may succeed beside this one.
            if rival is None or since - rival.criterion > 0.05 * self.log.size:
                tried, since = set(), (rival or fit).criterion
            fit = rival or fit
        return fit

    def tidied(self, fit: Estimate) -> Estimate:
        """Without the terms and delays that the last changes made idle."""
        self.budget.left = self.work / 8
        while True:
            near = itertools.chain(
                neighbours.stepwise(fit, self.problem, add=False),
                neighbours.other_readings(fit, self.problem),
            )
            if (rival := next(self.better(fit, near, set(), fit.model.order), None)) is None:
                return fit
            fit = rival

    def resized(self, fit: Estimate | None, order: int) -> Estimate | None:
        """The best model with this many states that a pole at a time leads to."""
        while fit is not None and fit.model.order != order:
            states, wider = fit.model.order, fit.model.order < order
            near = neighbours.richer(fit, self.problem) if wider else neighbours.simpler(fit, self.problem)
            fresh = [] if wider or self.separate else self.lower(fit)
            models = [*(model for _, model in near), *fresh]
            fit = self.best(
                one
                for one in models
                if abs(one.order - order) < abs(states - order)
                and (one.order - order) * (states - order) >= 0
            )
        return fit and self.descend(fit, order=order, fresh=False)

    def lower(self, fit: Estimate) -> list[Model]:
        """Regressions with one state less, which is how a complex pair is broken up."""
        orders = np.array([block.order for block in fit.model.blocks.values()])
        lowered = [(orders - np.equal(range(len(orders)), i)).tolist() for i in np.flatnonzero(orders > 1)]
        starts = [(self.regressions[0], self.equations(self.regressions[0], one)) for one in lowered]
        return [model.edited(skip=fit.model.skip) for model in self.models(*starts)]

    def recut(self, fit: Estimate) -> Estimate:
        """With as many samples left out as the delays call for, if they have changed much."""
        model, skip = fit.model, neighbours.unknown_past(fit.model, self.problem)
        if (
            model.skip is None
            or model.longest_delay / self.log.step
            < model.skip
            < 2 * skip + 0.01 * self.log.size / len(self.log.runs)
        ):
            return fit
        return estimate(model.edited(skip=skip), self.problem) or fit


def _regressions(problem: Problem) -> list[Regressions]:
    """For runs that start on the move, at rest, or both where the inputs change mostly at the start."""
    log = problem.log
    most = math.ceil(min(problem.ceiling, log.duration / 2) / log.step)
    skip = max(min(most, round(np.median([run.y.shape[1] for run in log.runs]) / 5)), 1)
    early, late = (
        sum((np.diff(run.u[:, part]) ** 2).sum(1) for run in log.runs) for part in np.s_[: skip + 1, skip:]
    )
    moving = [Regressions(log, skip, skip, problem.undelayed)] if (late > 1e-6 * early).all() else []
    return moving + (
        [Regressions(log, most, 0, problem.undelayed)] if not moving or (early > late).any() else []
    )
