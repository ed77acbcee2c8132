"""The report of a controller that was learned by way of a fitted plant."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ..data.readings import BadReadings
from ..design.assumptions import with_drift
from ..design.cautious import Trial
from ..design.goal import Goal
from ..identification.averaging import DRIFT_CYCLES
from ..identification.plants import Arrays, as_plant
from ..linear.caution import Caution
from ..linear.controller import Controller
from ..linear.design import Report
from ..linear.plant import DelaySystem
from .fit import Fit
from .terms import UPPER_BOUND


class OutputsReport(Report):
    """How `learn` went by way of a fitted plant: the `fit`, the report of its `design`, and any `caution`."""

    fit: Fit
    design: Report
    caution: Caution
    goal: Goal = eqx.field(repr=False)
    draws: Arrays | None = eqx.field(repr=False)
    controller: Controller = eqx.field(repr=False)

    @property
    def expected_excess(self) -> float:
        """The expected J/J* - 1 on the true plant, under the log's disturbances.

        If the log shows none, it is under those that were designed for.
        Without an observer, it is after a kick.
        """
        return self._excesses()[0]

    @property
    def excess_bound(self) -> float:
        """The upper end of its 95% interval."""
        return self._excesses()[1]

    def _excesses(self) -> tuple[float, float]:
        plant = jax.device_get(self.fit.plant)
        if self.draws is None or plant.evidence is None:
            return np.nan, np.nan
        price = worst = float(self.caution.cost)
        if self.fit.disturbed and self.controller.observer is not None:
            # A design also assumes loads of its own, and at worst the log hides a drift.
            rate = 1 / float(plant.evidence.duration)
            price = np.fmax(price, self._regret(plant))
            worst = np.fmax(price, self._regret(with_drift(plant, 2 * np.pi * DRIFT_CYCLES * rate, rate)))
        chance = self._bootstrap(plant, self.draws)
        return price + (1 + price) * chance, worst + (1 + worst) * UPPER_BOUND * chance

    def _regret(self, plant: DelaySystem) -> float:
        """J/J* - 1 under this plant's own disturbances."""
        trial, observer = Trial(plant, self.goal.Q, self.goal.R), self.controller.observer
        assert observer is not None
        least = trial.price(replace(self.controller, plant=plant, observer=replace(observer, R=self.goal.R)))
        return trial.price(self.controller) / least - 1

    def _bootstrap(self, plant: DelaySystem, draws: Arrays) -> float:
        """The mean change of cost, as the controllers of plants like the fit are run on the fit."""
        trial, filtered = Trial(plant, self.goal.Q, self.goal.R), self.controller.observer is not None
        own, costs = trial.price(self.controller), []
        for k in range(len(draws["A"])):
            drawn = as_plant(
                {name: stack[k] for name, stack in draws.items()},
                plant.m,
                plant.C is None,
                plant.delayed_input,
            )
            design = self.goal.design(drawn, filtered, float(self.caution.effort), float(self.caution.noise))
            costs.append(trial.price(design.controller) if design.result.ok else np.nan)
        return np.nan_to_num(np.abs(np.array(costs) / own - 1), nan=1).mean()

    @property
    def route(self) -> str:
        return "outputs"

    @property
    def hold(self) -> Array:
        return self.fit.hold

    @property
    def disturbed(self) -> Array:
        return self.fit.disturbed

    @property
    def misfit(self) -> Array:
        return self.fit.misfit

    @property
    def bad_readings(self) -> BadReadings:
        return self.fit.bad_readings

    @property
    def delayed_input(self) -> bool:
        return self.fit.plant.delayed_input

    def rows(self) -> list[tuple[str, str]]:
        route, *rows = self.fit.rows()
        if not self.fit.result.ok:
            return [route, *rows]
        first = self.caution.rows()
        rows = [
            *first,
            (route[0], f"{route[1]}; then the optimal controller of that model"),
            *rows,
            *(row for row in self.design.rows() if row[0] == "method"),
            ("stability", str(self.caution.loop)),
        ]
        expected, bound = self._excesses() if self.caution.loop.safe else (np.nan, np.nan)
        uncertainty = (
            "cost uncertainty",
            f"{expected:.2g} above the optimum, and at most {bound:.2g} with 95% confidence",
        )
        return rows + [uncertainty] * bool(np.isfinite(expected))
