"""The best controller of a fitted plant that the log shows to be safe, and its report."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from ..data.readings import BadReadings
from ..linear.design import Design, Report
from ..results import JaxdelayError
from .fit import Fit
from .witness import STANDARD_ERRORS, Verdict, Witness

# Each rung multiplies R, the assumed sensor noise or both by this.
_RUNG, _RUNGS = 4.0, 14


class Caution(NamedTuple):
    """How far a design was backed off, and what the witness says of it.

    Attributes:
        effort, noise: The factors on R and on the sensors' noise that it was designed with.
        cost: How much that adds to the mean cost on the fitted plant, as a share of the optimum.
        margin: The loop's distance from instability, in standard errors.
        optimum_margin, frequency: That of the optimal loop, and the angular frequency where it is least.
    """

    effort: Any = 1.0
    noise: Any = 1.0
    cost: Any = 0.0
    margin: Any = 0.0
    optimum_margin: Any = 0.0
    frequency: Any = 0.0


def safest_best(
    design: Callable[[float, float], Design],
    witness: Witness,
    dt: float,
    weights: tuple[np.ndarray, np.ndarray],
    rungs: int = _RUNGS,
) -> tuple[Design, Caution]:
    """`design` takes the factors on R and on the noise. Its controller is judged as it runs every `dt`."""
    Q, R = weights

    def tried(effort: float, noise: float) -> tuple[Design, Verdict]:
        one, nothing = design(effort, noise), Verdict(0.0, np.pi / dt, 0 * Q, 0 * R)
        try:
            law = one.controller.sample(dt) if one.result.ok else None
        except JaxdelayError:
            law = None
        # A law with an observer was designed for this tick, so it stabilises its model.
        return one, witness.judge(law) if law and (law.observer is not None or law.is_stable()) else nothing

    def cost(verdict: Verdict) -> float:
        return np.vdot(Q, verdict.outputs - sensors) + np.vdot(R, verdict.inputs)

    optimal, first = tried(1.0, 1.0)
    caution = Caution(margin=first.margin, optimum_margin=first.margin, frequency=first.frequency)
    # If the plant may be unstable without the model's knowing, a gentler controller is no safer.
    if first.safe or not rungs or not optimal.result.ok or witness.may_hide_a_mode:
        return optimal, caution
    assert optimal.controller.plant and optimal.controller.plant.disturbance
    sensors = optimal.controller.plant.disturbance.V / witness.tick
    found = []
    for powers in [(1, 1), (1, 0), (0, 1)]:
        for rung in range(1, rungs + 1):
            effort, noise = _RUNG ** (rung * np.array(powers))
            one, verdict = tried(effort, noise)
            if verdict.safe:
                found.append(
                    (cost(verdict), one, caution._replace(effort=effort, noise=noise, margin=verdict.margin))
                )
                rungs = min(rungs, 2 * rung + 1)
                break
    if not found:
        return optimal, caution
    least, best, caution = min(found, key=lambda one: one[0])
    return best, caution._replace(cost=max(least / cost(first) - 1, 0) if cost(first) > 0 else np.nan)


class OutputsReport(Report):
    """How `learn` went by way of a fitted plant: the `fit`, the report of its `design`, and any `caution`."""

    fit: Fit
    design: Report
    caution: Caution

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
        caution, (route, *rows) = Caution(*map(float, self.caution)), self.fit.rows()
        if not self.fit.result.ok:
            return [route, *rows]
        rows = [
            (route[0], f"{route[1]}; then the optimal controller of that model"),
            *rows,
            *self.design.rows()[:1],
        ]
        rows.append(
            (
                "stability",
                f"{caution.margin:.3g} standard errors from instability, whatever the plant's order",
            )
        )
        if caution.optimum_margin >= STANDARD_ERRORS:
            return rows
        cause = (
            f"the optimum is only {caution.optimum_margin:.2g} standard errors from instability. To use it, "
            f"probe harder or for longer near {caution.frequency:.2g} rad per unit of time"
        )
        if caution.margin < STANDARD_ERRORS:
            return [("refused", cause), *rows]
        price = f"costs {caution.cost:.1%} more" if np.isfinite(caution.cost) else "is gentler"
        factors = f"R × {caution.effort:g}, sensor noise × {caution.noise:g}"
        return [("caution", f"this controller {price} ({factors}): {cause}"), *rows]
