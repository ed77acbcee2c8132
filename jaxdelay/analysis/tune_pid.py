"""The PID controller that rejects a load best, under a bound on Ms."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from .. import checks
from ..design.cautious import UNSAFE, Trial
from ..design.detuning import checked_bound, ended
from ..linear.classical import pid
from ..linear.design import Design, Report, in_words
from ..linear.plant import DelaySystem, on_host, with_evidence
from ..linear.resolution import require_liftable
from ..results import JaxdelayError, Status
from .constrained import open_loop
from .peaks import sensitivity
from .pid_search import best_pid

_BACK_OFFS = 8
# Optimal state feedback can have Ms = 1, which a PID approaches only as its gain vanishes. Below the
# first of these, the PID to compare with gets the second, the lowest Ms that is usual.
_LEAST_BOUND, _USUAL_BOUND = 1.05, 1.2


class PidStatus(Status):
    SUCCESS = 0, "The PID meets the bound on Ms."
    NOT_STABILISED = (
        1,
        "No PID was found that stabilises this plant, and there may be none: an unstable mode may be too "
        "fast for the dead time, or an input may have no lasting effect on its output. Check that input i "
        "belongs with output i, or use lqg.",
    )
    TOO_SENSITIVE = 2, "No PID was found that keeps Ms within max_sensitivity. Raise it, or use lqg."
    UNBOUNDED = (
        3,
        "Nothing in this plant limits the gain, so no PID is best. Give it its dead time, which is at least "
        "half the sampling interval, or the lags of its sensor and actuator.",
    )
    UNSAFE = 4, UNSAFE


class PidReport(Report):
    """The gains as `pid` takes them: numbers for one loop, and else one for each.

    Attributes:
        cost: The integrated squared error after a unit load step at each input, summed over the outputs.
        sensitivity: Ms.
        bound: The bound on Ms.
        cautious: Whether a fit's evidence made that bound tighter than the user's.
    """

    kp: Float[np.ndarray, "*loops"]
    ki: Float[np.ndarray, "*loops"]
    kd: Float[np.ndarray, "*loops"]
    filter: Float[np.ndarray, "*loops"]
    cost: float
    sensitivity: float
    bound: float
    cautious: bool = False

    def rows(self) -> list[tuple[str, str]]:
        reason = ", since a bolder PID is not safe on the log's evidence" * self.cautious
        return [
            *((name, in_words(getattr(self, name))) for name in ("kp", "ki", "kd", "filter")),
            ("Ti, Td", f"{in_words(self.kp / self.ki)}, {in_words(self.kd / self.kp)}"),
            ("Ms", f"{self.sensitivity:.4g}, of at most {self.bound:.4g}{reason}"),
            ("load cost", f"{self.cost:.4g}, the integrated squared error after a unit step at the input"),
        ]


def tune_pid(
    plant: Any, *, max_sensitivity: float = 1.6, derivative: bool = True, throw: bool = True
) -> Design:
    """The PID with the least integrated squared error after a load step at the input, and Ms within a bound.

    Several loops are decentralised: output i drives input i. The derivative's filter is a tenth of the
    derivative time. The design has no `value` and no `iterates`.

    Args:
        plant: A `DelaySystem`, or a fit, which gets the best PID that is safe on its log's evidence.
        max_sensitivity: The bound on Ms. From 1.2 to 2 is usual, and a lower one gives a gentler loop.
        derivative: False tunes a PI controller.
        throw: Whether a failure raises. Otherwise it shows in `design.result`.
    """
    checks.require_doubles("tune_pid")
    require_liftable(plant := on_host(getattr(plant, "plant", plant)))
    bound = checked_bound(max_sensitivity, plant)
    if plant.p != plant.m:
        raise JaxdelayError(
            f"tune_pid pairs each input with an output, but the plant has {plant.m} inputs and {plant.p} "
            "outputs. Choose the outputs with plant.replaced(C=...)."
        )
    design, model = _limited(plant, bound, derivative)
    if plant.evidence is not None:
        design = _safe(design, plant, model, bound, derivative)
    if throw and design.result.code == PidStatus.TOO_SENSITIVE:
        report: Any = design.report
        raise JaxdelayError(f"{design.result.message} The least Ms found is {report.sensitivity:.3g}.")
    return design.result.raise_if_failed(design) if throw else design


def rival(plant: DelaySystem, outputs: list[int], Ms: float) -> tuple[Design, bool]:
    """The best PID on some outputs at this Ms, or else the nearest, and whether it is safe to run."""
    if len(outputs) < plant.m:
        raise JaxdelayError("The plant has more inputs than outputs.")
    read = np.eye(plant.p)[outputs]
    seen = with_evidence(plant.replaced(C=read @ plant.output_matrix, disturbance=None), plant.evidence)
    design: Any = _limited(seen, Ms if Ms >= _LEAST_BOUND else _USUAL_BOUND, True)[0]
    if design.result.code != PidStatus.TOO_SENSITIVE:
        design.result.raise_if_failed(None)
    gains = (np.atleast_1d(getattr(design.report, name))[:, None] * read for name in ("kp", "ki", "kd"))
    design = replace(design, controller=pid(*gains, plant=plant))
    return design, plant.evidence is None or _is_safe(design, plant)


def _limited(plant: DelaySystem, bound: float, derivative: bool) -> tuple[Design, DelaySystem]:
    """The design and the model that it was tuned on. If nothing else limits a fit's gain, its tick does."""
    design = _tuned(plant, plant, bound, derivative)
    if plant.evidence is None or design.result.code != PidStatus.UNBOUNDED:
        return design, plant
    model = _with_hold(plant, float(plant.evidence.tick))
    return _tuned(plant, model, bound, derivative), model


def _is_safe(design: Design, plant: DelaySystem) -> bool:
    return bool(Trial(plant, np.eye(plant.p), np.eye(plant.m))(design, True).loop.safe)


def _with_hold(plant: DelaySystem, tick: float) -> DelaySystem:
    """With half a tick more of dead time, which is what holding the input amounts to."""
    return DelaySystem(
        plant.A,
        0 * plant.B,
        tau=np.r_[plant.tau, tick / 2, plant.tau + tick / 2],
        Ad=np.pad(plant.Ad, ((0, len(plant.tau) + 1), (0, 0), (0, 0))),
        Bd=np.concatenate([0 * plant.Bd, plant.B[None], plant.Bd]),
        distributed=plant.distributed,
        C=plant.C,
    )


def _safe(first: Design, plant: DelaySystem, model: DelaySystem, bound: float, derivative: bool) -> Design:
    """The first design, or else one under an ever tighter bound, that is safe on the plant's evidence."""
    if not first.result.ok:
        return first
    for step in range(_BACK_OFFS):
        design = _tuned(plant, model, 1 + (bound - 1) * 0.7**step, derivative) if step else first
        if not design.result.ok:
            break
        if _is_safe(design, plant):
            return replace(design, report=replace(design.report, cautious=step > 0))  # type: ignore[call-arg]
    return replace(first, result=ended(PidStatus.UNSAFE))


def _tuned(plant: DelaySystem, model: DelaySystem, bound: float, derivative: bool) -> Design:
    """For `plant`, tuned on `model`."""
    loops, best = best_pid(model, bound, derivative)
    gains, omega, theta = loops.gains(best.theta), loops.omega, best.theta[None]
    law, cost = pid(*gains, plant=plant), np.inf
    Ms = best.sensitivity if model is plant else max(best.sensitivity, sensitivity(plant, law)[0])
    if np.isfinite(Ms):
        fine = np.interp(np.arange(0, len(omega) - 1, 0.125), np.arange(len(omega)), omega)
        finer = replace(loops, omega=fine, G=open_loop(plant, fine))
        cost = float(np.exp(finer.costs(finer.loop_gain(theta, fine, finer.G))[0]))
    failures = {
        PidStatus.NOT_STABILISED: Ms == np.inf,
        PidStatus.UNBOUNDED: loops.has_run_away(best.theta),
        PidStatus.TOO_SENSITIVE: Ms > bound,
    }
    report = PidReport(*(gain.squeeze()[()] for gain in gains), cost, Ms, bound)  # type: ignore[call-arg]
    status = next((status for status, failed in failures.items() if failed), PidStatus.SUCCESS)
    return Design(law, None, None, ended(status), report)  # type: ignore[arg-type]
