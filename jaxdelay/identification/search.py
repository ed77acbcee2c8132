"""The choice of a structure within one family of models, by a descent of Schwarz's criterion."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator

from . import neighbours
from .estimation import Budget, Estimate, Problem, estimate
from .guesses import Guesses
from .model import Kind, Model
from .neighbours import Proposal, Proposals
from .resonances import resonant

_MOST_CHANGES = 60
# A larger model must have positive evidence for it, in the sense of Kass and Raftery, who put that at 2 to 6.
_POSITIVE = 4
# After this many floating-point operations, some seconds' worth, a search only tries to simplify.
WORK = 1e11
# A fresh regression starts far from its optimum, so it gets this many steps before it is judged.
_PATIENCE = 6


class Search:
    """With `separate`, each input has its own block. Otherwise each output has one, fed by the others."""

    def __init__(self, problem: Problem, separate: bool, work: float = WORK):
        self.problem, self.guesses = problem, Guesses(problem, separate)
        self.work, self.budget = work, Budget(work)
        self.tried_other_kinds = False

    def best(
        self, models: Iterable[Model], fit: Estimate | None = None, patience: int = 0
    ) -> Estimate | None:
        """The best fit of `models`, or `fit` if none beats it."""
        for model in models:
            if fit and self.budget.left < -self.work / 2:
                break
            bar = fit.criterion if fit else math.inf
            fit = estimate(model, self.problem, bar, budget=self.budget, patience=patience) or fit
        return fit

    def first(self) -> Estimate | None:
        """The best of the simplest structures."""
        fit = self.best(self.guesses.simplest())
        fit = fit and self.best(self.guesses.despite_a_hum(fit), fit, _PATIENCE)
        # With one output, a lag or a zero is a cheaper and likelier remedy, so that is tried before these.
        if fit is None or self.guesses.only_at_rest or (fit.model.p > 1 and fit.unexplained):
            fit = self.best((one.model for one in self._other_kinds(fit)), fit, _PATIENCE)
        return fit

    def descend(self, fit: Estimate, *, order: int | None = None, fresh: bool = True) -> Estimate:
        """Go to a better structure until there is none.

        Of the near ones the first will do. The larger ones compete, since a resonance of the plant and a hum
        can each pass for the other.

        Args:
            order: The number of states to keep to.
            fresh: Whether to try fresh regressions too, whose delays are free.
        """
        tried: dict[Hashable, Estimate] = {}
        since = fit.criterion

        def better(proposals: Proposals) -> Iterator[Estimate]:
            return self._better(fit, proposals, tried, order)

        for _ in range(_MOST_CHANGES):
            fit, rival = self._recut(fit), None
            # Near changes that add more and more roots may be approximating something else.
            if fresh and not fit.model.is_plain:
                rival = min(better(self._other_kinds(fit)), default=None)
            rival = rival or next(better(self._nearby(fit)), None)
            # One more pole may be the first of an approximation to one more delay.
            if fresh and rival and rival.model.order > fit.model.order and fit.unexplained:
                rival = min([rival, *better(self.guesses.further_state_delays(fit))])
            rival = rival or min(better(self._larger(fit, fresh)), default=None)
            rival = rival or next(better(resonant(fit, self.problem)), None)
            rival = rival or next(better(neighbours.unconnected(fit, self.problem)), None)
            if rival is None and since - fit.criterion < 3 * self.problem.price:
                break
            # What failed beside a much worse model may succeed beside this one.
            if rival is None or since - rival.criterion > 0.05 * self.problem.log.size:
                since = (rival or fit).criterion
                tried = {name: beside for name, beside in tried.items() if beside is (rival or fit)}
            fit = rival or fit
        return fit

    def with_a_delay_for_roots(self, first: Estimate, last: Estimate) -> Estimate:
        """The poles and zeros that a descent from `first` to `last` added may be imitating a state delay."""
        model = last.model
        zeros = any(key.power for key in model.of(Kind.INPUT))
        prompt = model.longest_delay < 2 * self.problem.log.step
        if (
            model.state_delays
            or model.order <= first.model.order
            or (model.is_plain and not (zeros and prompt))
        ):
            return last
        self.budget.left = max(self.budget.left, self.work / 4)
        rival = self.best(
            (one.model for one in neighbours.with_a_state_delay(first, self.problem)), first, _PATIENCE
        )
        return min(last, self.descend(rival, fresh=False)) if rival and rival.model.state_delays else last

    def finished(self, fit: Estimate) -> Estimate:
        """About the origin if the log allows it, and without the terms that the last changes made idle."""
        self.budget.left = self.work / 4
        rival = self.best(neighbours.about_the_origin(fit.model, self.problem), fit)
        while rival:
            fit, problem = rival, self.problem
            near = itertools.chain(
                neighbours.stepwise(fit, problem, add=False), neighbours.other_readings(fit, problem)
            )
            rival = next(self._better(fit, near, {}, fit.model.order), None)
        return fit

    def resized(self, fit: Estimate | None, order: int) -> Estimate | None:
        """The best model with this many states that a pole at a time leads to."""
        while fit is not None and (states := fit.model.order) != order:
            if states < order:
                models = [
                    one.model for one in neighbours.richer(fit, self.problem) if one.model.order > states
                ]
            else:
                near = [
                    *(one.model for one in neighbours.simpler(fit, self.problem)),
                    *self.guesses.lower(fit),
                ]
                models = [model for model in near if order <= model.order < states]
            fit = self.best(models)
        return fit and self.descend(fit, order=order, fresh=False)

    def _other_kinds(self, fit: Estimate | None) -> Proposals:
        if not self.tried_other_kinds:
            self.tried_other_kinds = True
            yield from (
                Proposal(k, model, distant=True) for k, model in enumerate(self.guesses.other_kinds(fit))
            )

    def _nearby(self, fit: Estimate) -> Proposals:
        yield from neighbours.other_pasts(fit, self.problem)
        yield from neighbours.other_readings(fit, self.problem)
        yield from neighbours.simpler(fit, self.problem)
        yield from neighbours.stepwise(fit, self.problem, add=self.budget.left > 0)
        yield from neighbours.richer(fit, self.problem)

    def _larger(self, fit: Estimate, fresh: bool) -> Proposals:
        """What may account for errors that are not white: more of the plant, or more disturbances."""
        if self.budget.left < 0:
            return
        if fresh and fit.unexplained:
            yield from self._other_kinds(fit)
            yield from self.guesses.further_state_delays(fit)
            yield from () if self.guesses.separate else neighbours.with_a_state_delay(fit, self.problem)
        # A slow disturbance can take up what a model lacks, and leave white errors. That is dangerous if it
        # is an unstable mode, and likely if the model has all the zeros that it can have.
        doubtful = fit.model.imitates or (self.problem.unseen_feedback and fit.model.of(Kind.RATE))
        if fresh and (fit.unexplained or doubtful):
            yield from self.guesses.higher(fit, fit.unexplained or list(range(fit.model.p)))
        if fit.unexplained:
            yield from neighbours.noisier(fit, self.problem)

    def _better(
        self, fit: Estimate, proposals: Proposals, tried: dict[Hashable, Estimate], order: int | None
    ) -> Iterator[Estimate]:
        """The fits of those proposals that beat `fit` and each one before them."""
        best = fit.criterion - 1
        for name, model, distant in proposals:
            if self.budget.left < -self.work:
                return
            more = len(model.free) - len(fit.model.free)
            if name not in tried and order in (None, model.order) and (more < 0 or self.budget.left > 0):
                tried[name] = fit
                bar = min(best, fit.criterion - _POSITIVE * (more > 0))
                if rival := estimate(
                    model, self.problem, bar, budget=self.budget, patience=_PATIENCE * distant
                ):
                    best = rival.criterion
                    yield rival

    def _recut(self, fit: Estimate) -> Estimate:
        """With as many samples left out as the delays call for, if those have changed much."""
        model, log, skip = fit.model, self.problem.log, neighbours.unknown_past(fit.model, self.problem)
        ample = 2 * skip + 0.01 * log.size / len(log.runs)
        if model.skip is None or model.longest_delay / log.step < model.skip < ample:
            return fit
        return estimate(model.edited(skip=skip), self.problem) or fit
