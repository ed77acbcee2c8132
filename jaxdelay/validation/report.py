"""The report of a controller that was learned by way of a fitted plant."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from ..data.readings import BadReadings
from ..design.cautious import Trial
from ..design.goal import Goal
from ..identification.plants import Arrays, as_plant
from ..linear.caution import Caution
from ..linear.controller import Controller
from ..linear.design import Report
from ..linear.sampled import response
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
        """
        return self._excesses()[0]

    @property
    def excess_bound(self) -> float:
        """The upper end of its 95% interval."""
        return self._excesses()[1]

    def _excesses(self) -> tuple[float, float]:
        """By a parametric bootstrap: the optimal controllers of plants like the fit are run on the fit."""
        plant, filtered = jax.device_get(self.fit.plant), self.controller.observer is not None
        if self.draws is None or plant.evidence is None:
            return np.nan, np.nan
        trial = Trial(plant, self.goal.Q, self.goal.R)
        factors = float(self.caution.effort), float(self.caution.noise)

        def cost(controller: Any) -> float:
            law = trial.law(controller)
            return np.nan if law is None else trial.cost(controller, response(law, trial.sampled.omega))

        # A design also assumes disturbances of its own, at a price that the fit's own optimum shows.
        price, costs = float(self.caution.cost), []
        if self.fit.disturbed and (observer := self.controller.observer) is not None:
            least = cost(replace(self.controller, plant=plant, observer=replace(observer, R=self.goal.R)))
            price = np.fmax(price, cost(self.controller) / least - 1)
        own = cost(self.controller)
        for k in range(len(self.draws["A"])):
            values = {name: stack[k] for name, stack in self.draws.items()}
            drawn = self.goal.design(
                as_plant(values, plant.m, plant.C is None, plant.delayed_input), filtered, *factors
            )
            costs.append(cost(drawn.controller) if drawn.result.ok else np.nan)
        chance = np.nan_to_num(np.abs(np.array(costs) / own - 1), nan=1).mean()
        return price + (1 + price) * chance, price + (1 + price) * UPPER_BOUND * chance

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
