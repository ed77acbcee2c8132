"""Holding a design to the evidence that a fitted plant brings from its log."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..linear.caution import EFFORT, EITHER, Attempt, Caution, best_safe
from ..linear.controller import Controller
from ..linear.design import Design
from ..linear.matrix_equations import Square
from ..linear.plant import DelaySystem, known, on_host, with_evidence
from ..linear.robustness import Response, Robustness, SampledPlant
from ..linear.sampled import SampledController, response
from ..results import JaxdelayError, Result, Status, is_traced
from .assumptions import cross_spectra

UNSAFE = (
    "No controller for these weights, however gentle, is safe on the evidence of the log that this plant was "
    "fitted to. Probe harder or for longer. To trust the fit as it is, pass plant.replaced(evidence=None)."
)


class Trial:
    """Runs controllers at the log's tick on a plant's evidence, and prices them for the weights Q and R."""

    def __init__(self, plant: DelaySystem, Q: Square, R: Square):
        assert plant.evidence is not None
        self.plant, self.Q, self.R = plant, Q, R
        self.sampled = SampledPlant(plant.evidence, float(plant.evidence.tick))
        self.spectra: tuple[Response, Any] | None = None

    def law(self, controller: Controller, stable: bool = False) -> SampledController | None:
        """The controller at the tick, unless it destabilises the fit. `stable` spares that check."""
        try:
            law = controller.sample(self.sampled.dt, back_off=False)
        except JaxdelayError:
            return None
        # An lqg law was designed for this tick.
        redesigned = law.observer is not None and not controller.classical
        return law if stable or redesigned or law.decay_rate(self.plant) > 0 else None

    def cost(self, controller: Controller, K: Response) -> float:
        """The mean cost under the first design's disturbances, or else under white noise at the inputs."""
        G, own = self.sampled.G, controller.plant
        if self.spectra is None and controller.observer is not None and own and own.disturbance:
            self.spectra = (
                cross_spectra(own, own.disturbance, self.sampled.omega),
                np.asarray(own.disturbance.V),
            )
        outputs, inputs = self.sampled.covariances(K, *(self.spectra or (G @ G.conj().mT, 0 * self.Q)))
        return float(np.vdot(self.Q, outputs) + np.vdot(self.R, inputs))

    def price(self, controller: Controller) -> float:
        """`cost`, or NaN for a controller that destabilises the fit."""
        law = self.law(controller)
        return np.nan if law is None else self.cost(controller, response(law, self.sampled.omega))

    def __call__(self, design: Design, usable: bool, stable: bool = False) -> Attempt:
        controller = known(design.controller)
        if not usable or (law := self.law(controller, stable)) is None:
            return Attempt(design, Robustness(frequency=np.pi / self.sampled.dt))
        K = response(law, self.sampled.omega)
        return Attempt(design, self.sampled.robustness(K), self.cost(controller, K))


def cautious(
    solve: Callable[[DelaySystem, Any, Any], Design], plant: DelaySystem, Q: Square, R: Square, unsafe: Status
) -> Design:
    """The best design that is safe. `solve` takes the plant, and the factors on R and on the sensors' noise.

    A compiled program cannot search, so there the optimum only passes the evidence on.
    """
    design = solve(bare := with_evidence(plant, None), 1.0, 1.0)
    if plant.evidence is None:
        return design
    fixed, caution = known((plant, Q, R, design.controller, design.result)), None
    if not is_traced(fixed) and fixed[-1].ok:
        trial, first = Trial(*fixed[:3]), design

        def attempt(effort: float, noise: float) -> Attempt:
            one = first if effort == noise == 1 else solve(bare, effort, noise)
            return trial(one, bool(known(one.result).ok))

        ways = EFFORT if design.controller.observer is None else EITHER
        design, caution = best_safe(attempt, () if fixed[0].evidence.may_hide_a_mode else ways)
    failed = caution is not None and not caution.loop.safe
    result = Result(on_host(design.result.code) + int(unsafe), type(unsafe)) if failed else design.result
    return replace(carrying(design, plant, caution), result=result)


def carrying(design: Design, plant: DelaySystem, caution: Caution | None) -> Design:
    """With the plant's evidence on its controller, and the caution in its report."""
    own, report = design.controller.plant, design.report
    assert own is not None
    controller = replace(design.controller, plant=with_evidence(own, plant.evidence))
    return replace(design, controller=controller, report=replace(report, caution=caution))  # type: ignore[call-arg]
