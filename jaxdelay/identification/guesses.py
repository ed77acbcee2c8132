"""Models from fresh regressions, which take a search where no small change of structure would."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from . import neighbours
from .estimation import Estimate, Problem
from .model import NONE, Kind, Model
from .neighbours import Proposal, Proposals
from .regressions import Equation, Regressions, Term, as_model

Start = tuple[Regressions, list[Equation]]

_MOST_STATE_DELAYS = 3


class Guesses:
    """With `separate`, each input has its own block. Otherwise each output has one, fed by the others."""

    def __init__(self, problem: Problem, separate: bool):
        self.problem, self.log, self.separate = problem, problem.log, separate
        self.regressions = _regressions(problem)
        self.orders_tried: set[tuple[int, ...]] = set()

    @property
    def only_at_rest(self) -> bool:
        """Whether the inputs change only at the start, as in a step test."""
        return not self.regressions[0].skip

    @functools.cached_property
    def starts(self) -> list[Start]:
        orders = [1] if self.log.p > 1 or (self.separate and self.log.m > 1) else [2, 1]
        return [(one, self._equations(one, [k] * self.log.p)) for one in self.regressions for k in orders]

    def dead_times_differ(self) -> bool:
        """Whether the simplest regressions find several dead times, as in a transfer matrix."""
        terms = [term for equation in self.starts[0][1] for term in equation.terms]
        return len({term.lag for term in terms if term.kind == Kind.INPUT and term.lag > 2}) > 1

    def simplest(self) -> list[Model]:
        return self._models(self.starts, None)

    def despite_a_hum(self, fit: Estimate) -> list[Model]:
        """A regression takes a strong hum for a resonance, unless it has a sinusoid to hand."""
        if not fit.unexplained or not (omega := neighbours.hum(fit, fit.unexplained[0])):
            return []
        regressions, plain = self.starts[0]
        tuned = regressions.with_sinusoid(omega)
        (model,) = self._models([(tuned, [tuned.best_filter(one) for one in plain])], fit)
        return [one.model for one in neighbours.humming(model, self.log.step, fit.unexplained[0], omega)]

    def other_kinds(self, fit: Estimate | None) -> list[Model]:
        """The simplest structures with coloured sensor noise, or with a state delay."""
        # A slow filter gives nearly the least simulation error, which suits noise that bypasses the plant.
        slow = [
            (one, [one.scanned(equation._replace(rate=one.rates[0], drift=False)) for equation in plain])
            for one, plain in self.starts
        ]
        models = self._models(slow, fit, at_sensor=True)
        if self.separate or (fit and not fit.unexplained and fit.model.is_plain):
            return models
        return models + self._models(
            (one for start in self.starts for one in self._state_delayed(*start)), fit
        )

    def further_state_delays(self, fit: Estimate) -> Proposals:
        """With one more state delay beside the fit's own."""
        model, regressions = fit.model, self.regressions[0]
        lags = {round(model.delay(number) / self.log.step) for number in model.state_delays}
        if not 0 < len(lags) < _MOST_STATE_DELAYS or self.separate or max(lags) >= regressions.most:
            return
        plain = self._equations(regressions, [block.order for block in model.blocks.values()])
        degrees = {key.signal: key.power for key in sorted(model.of(Kind.OUTPUT)) if key.delay != NONE}
        own = tuple(Term(Kind.OUTPUT, k, degree, lag) for lag in lags for k, degree in degrees.items())
        starts = self._state_delayed(
            regressions, [one._replace(terms=one.terms + own) for one in plain], lags
        )
        for k, start in enumerate(self._models(starts, fit)):
            yield Proposal(("state delays", len(lags), k), start, distant=True)

    def higher(self, fit: Estimate, outputs: list[int]) -> Proposals:
        """With more states for these outputs, which can find a resonance or a delay far from the fit's."""
        model, most = fit.model, self.problem.most_order
        orders = [
            max(order for output, order in model.blocks.values() if output == i) for i in range(model.p)
        ]
        regressions = self.regressions[0 if model.skip is not None else -1]
        for more, zeros in (1, most), (2, 0), (2, most), (1, 1), (0, most):
            higher = [order + more * (i in outputs) for i, order in enumerate(orders)]
            name = (*higher, min(zeros, max(higher) - 1))
            if max(higher) <= most and name not in self.orders_tried:
                self.orders_tried.add(name)
                (start,) = self._models([(regressions, self._equations(regressions, higher, zeros))], fit)
                yield Proposal(name, start.edited(skip=model.skip, hold=model.hold), distant=True)

    def lower(self, fit: Estimate) -> list[Model]:
        """With one state less, which is how a complex pair is broken up."""
        orders = np.array([block.order for block in fit.model.blocks.values()])
        lowered = [] if self.separate else (orders - np.eye(len(orders), dtype=int))[orders > 1].tolist()
        return self._models(
            [(self.regressions[0], self._equations(self.regressions[0], one)) for one in lowered], fit
        )

    def _equations(self, regressions: Regressions, orders: list[int], zeros: int = 0) -> list[Equation]:
        """A regression for each output, with up to this many `zeros` for each input."""
        equations = []
        for i, order in enumerate(orders):
            terms = [Term(Kind.INPUT, j, min(zeros, order - 1)) for j in range(self.log.m)]
            terms += [Term(Kind.OUTPUT, k, min(order, other) - 1) for k, other in enumerate(orders) if k != i]
            equations.append(regressions.best_filter(Equation(i, order, 1.0, True, tuple(terms))))
        return equations

    def _state_delayed(
        self, regressions: Regressions, plain: list[Equation], taken: Iterable[int] = ()
    ) -> Iterator[Start]:
        """The same regressions with the outputs' past, at the three lags that promise most."""
        saved: dict[int, float] = {}
        for degree in range(max(one.order for one in plain)):
            past = tuple(Term(Kind.OUTPUT, k, min(degree, one.order - 1)) for k, one in enumerate(plain))
            saved = regressions.state_lags(plain, past) | saved
        # A user's bound may well be the delay itself.
        step, named = (
            self.log.step,
            [self.problem.longest] if self.problem.given is None else self.problem.given,
        )
        lags = [round(delay / step) for delay in named if 3 <= delay / step < regressions.most]
        for lag in sorted(saved, key=saved.__getitem__, reverse=True):
            new = all(abs(lag - other) * step > 0.3 for other in lags)
            lags += [lag] if new and len(lags) < 3 and saved[lag] > 5 * self.problem.price else []
        for lag in (lag for lag in lags if all(abs(lag - other) > 2 for other in taken)):
            terms = tuple(term._replace(lag=lag) for term in past)
            yield (
                regressions,
                [regressions.best_filter(one._replace(terms=one.terms + terms)) for one in plain],
            )

    def _models(self, starts: Iterable[Start], like: Estimate | None, at_sensor: bool = False) -> list[Model]:
        """Those that do not start at rest leave out the same samples, so that their likelihoods compare."""
        models, skip = [], like.model.skip if like else None
        for regressions, equations in starts:
            model = as_model(equations, regressions, separate=self.separate, at_sensor=at_sensor)
            skip = skip or neighbours.unknown_past(model, self.problem)
            own = max(skip, math.ceil(model.longest_delay / self.log.step))
            models.append(model.edited(skip=own) if regressions.skip else model)
        return models


def _regressions(problem: Problem) -> list[Regressions]:
    """For runs that start on the move, at rest, or both where the inputs change mostly at the start."""
    log = problem.log
    most = math.ceil(min(problem.ceiling, log.duration / 2) / log.step)
    skip = max(min(most, round(np.median([run.y.shape[1] for run in log.runs]) / 5)), 1)
    early, late = (
        np.sum([(np.diff(run.u[:, part]) ** 2).sum(1) for run in log.runs], 0)
        for part in np.s_[: skip + 1, skip:]
    )
    # A load may stand still all the time.
    moving = [Regressions(log, skip, skip, problem.undelayed)] if (late >= 1e-6 * early).all() else []
    return moving + ([Regressions(log, most, 0, problem.undelayed)] if (early > late).any() else [])
