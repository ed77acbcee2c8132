"""The PID controller that rejects a load best, under a bound on Ms."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Complex, Float

from .. import checks
from ..design.cautious import UNSAFE, Trial
from ..design.detuning import checked_bound
from ..linear.classical import FILTER_RATIO, pid
from ..linear.controller import Controller
from ..linear.design import Design, Report, in_words
from ..linear.plant import DelaySystem, on_host, with_evidence
from ..linear.resolution import require_liftable
from ..results import JaxdelayError, Result, Status
from .characteristic import characteristic, determinant, invert, product
from .constrained import (
    Grid,
    Response,
    Solution,
    Stack,
    Vector,
    distances,
    least_cost,
    neighbours,
    open_loop,
    open_loop_grid,
    slopes,
)
from .frequency import in_blocks
from .peaks import largest_gain, sensitivity

# The integral and derivative times of the first guesses, in units of one over the crossover frequency.
_INTEGRAL_TIMES = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 40
_DERIVATIVE_TIMES = 0.003, 0.03, 0.1, 0.3, 1, 3
_STARTS = 4
_BACK_OFFS = 8
# Optimal state feedback can have Ms = 1, which a PID approaches only as its gain vanishes.
_LEAST_BOUND = 1.2


class PidStatus(Status):
    SUCCESS = 0, "The PID meets the bound on Ms."
    NOT_STABILISED = (
        1,
        "No PID was found that stabilises this plant, and there may be none: an unstable mode may be too fast "
        "for the dead time, or an input may have no lasting effect on its output. Check that input i belongs "
        "with output i, or use lqg.",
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
        cost: The integrated squared error after a unit load step at the input, summed over inputs and outputs.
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
    """The best PID on some of the outputs at this Ms, or else at the least, and whether it is safe on any evidence."""
    if len(outputs) < plant.m:
        raise JaxdelayError("The plant has more inputs than outputs.")
    read = np.eye(plant.p)[outputs]
    seen = with_evidence(plant.replaced(C=read @ plant.output_matrix, disturbance=None), plant.evidence)
    design: Any = _limited(seen, max(Ms, _LEAST_BOUND), True)[0]
    if design.result.code != PidStatus.TOO_SENSITIVE:
        design.result.raise_if_failed(None)
    gains = (np.atleast_1d(getattr(design.report, name))[:, None] * read for name in ("kp", "ki", "kd"))
    design = replace(design, controller=pid(*gains, plant=plant))
    return design, plant.evidence is None or _is_safe(design, plant)


def _limited(plant: DelaySystem, bound: float, derivative: bool) -> tuple[Design, DelaySystem]:
    """The design and the model that it was tuned on. Where nothing else limits a fit's gain, its tick does."""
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
    return replace(first, result=Result(np.asarray(PidStatus.UNSAFE), PidStatus))  # type: ignore[arg-type]


class _Loops:
    """The `Structure` of a PID in each loop. The parameters are the logarithms of |kp|, |ki| and any Td."""

    def __init__(self, plant: DelaySystem, omega: Grid, G: Response, signs: Float[np.ndarray, " m"]):
        self.plant, self.omega, self.G, self.signs = plant, omega, G, signs
        # The trapezoidal rule on Parseval's integral, whose integrand is flat below the first frequency.
        self.weights = np.diff(np.r_[0, (omega[1:] + omega[:-1]) / 2, omega[-1]]) / (np.pi * omega**2)

    def gains(self, thetas: Stack) -> tuple[Float[np.ndarray, "*stack m"], ...]:
        """kp, ki, kd and the filter's time constant."""
        kp, ki, *rest = np.moveaxis(np.exp(thetas).reshape(*thetas.shape[:-1], -1, self.plant.m), -2, 0)
        Td = rest[0] if rest else 0 * kp
        return self.signs * kp, self.signs * ki, self.signs * kp * Td, Td / FILTER_RATIO

    def controller(self, theta: Vector) -> Controller:
        return pid(*self.gains(theta))

    def loop_gain(self, thetas: Stack, omega: Grid, G: Response) -> Response:
        (kp, ki, kd, lag), s = (gain[:, None] for gain in self.gains(thetas)), 1j * omega[:, None]
        return (kp + ki * (1 / s) + kd * s / (lag * s + 1))[..., None] * G

    def costs(self, L: Response) -> Float[np.ndarray, " stack"]:
        errors = product(self.G, invert(np.eye(self.plant.m) + L))
        return np.log((errors.real**2 + errors.imag**2).sum((-2, -1)) @ self.weights + 1e-300)

    def cost(self, theta: Vector) -> tuple[float, Vector]:
        costs = self.costs(self.loop_gain(neighbours(theta), self.omega, self.G))
        return costs[0], slopes(costs)


def _tuned(plant: DelaySystem, model: DelaySystem, bound: float, derivative: bool) -> Design:
    """For `plant`, tuned on `model`."""
    omega, poles = open_loop_grid(model)
    G = open_loop(model, omega)
    loops = _Loops(model, omega, G, np.ones(plant.m))
    best = Solution(np.zeros((2 + derivative) * plant.m), np.inf, np.inf)
    for signs, theta in _starts(model, omega, G, poles, bound, derivative):
        found = least_cost(one := _Loops(model, omega, G, signs), theta, bound)
        if found.rank(bound) < best.rank(bound):
            loops, best = one, found
    gains = loops.gains(best.theta)
    law, cost = pid(*gains, plant=plant), np.inf
    Ms = best.sensitivity if model is plant else max(best.sensitivity, sensitivity(plant, law)[0])
    if np.isfinite(Ms):
        fine = np.interp(np.arange(0, len(omega) - 1, 0.125), np.arange(len(omega)), omega)
        finer = _Loops(plant, fine, open_loop(plant, fine), loops.signs)
        cost = float(np.exp(finer.costs(finer.loop_gain(best.theta[None], fine, finer.G))[0]))
    endless = largest_gain(loops.loop_gain(best.theta[None], omega[-1:], G[-1:])).max() > 0.2
    failures = {
        PidStatus.NOT_STABILISED: Ms == np.inf,
        PidStatus.UNBOUNDED: endless,
        PidStatus.TOO_SENSITIVE: Ms > bound,
    }
    code: Any = np.asarray(next((status for status, failed in failures.items() if failed), 0), np.int32)
    report = PidReport(*(gain.squeeze()[()] for gain in gains), cost, Ms, bound)  # type: ignore[call-arg]
    return Design(law, None, None, Result(code, PidStatus), report)  # type: ignore[arg-type]


def _starts(
    plant: DelaySystem,
    omega: Grid,
    G: Response,
    poles: Complex[np.ndarray, " poles"],
    bound: float,
    derivative: bool,
) -> list[tuple[Float[np.ndarray, " m"], Vector]]:
    """Signs and parameters of the most promising stable loops, among many crossovers and shapes.

    The cost has several local minima, so no two starts share their signs and their derivative time.
    """
    m, slowest, fastest = plant.m, 0.02 * abs(poles.real).min(), 3 * abs(poles).max()
    crossovers = np.geomspace(slowest, fastest, 1 + int(4 * np.log10(fastest / slowest)))
    reach = abs(np.diagonal(open_loop(plant, crossovers), axis1=1, axis2=2)) + 1e-100
    omega, G = omega[::2], G[::2]
    # The phase of the plant's own characteristic function and the integrators', less that of a stable one.
    free, rate = Controller(np.zeros((m, plant.n))), np.sqrt(slowest * fastest)
    own = in_blocks(lambda omega: np.linalg.slogdet(characteristic(plant, free, 1j * omega))[0], omega, plant)
    own = own * 1j**m * np.exp(-1j * (plant.n + m) * np.arctan(omega / rate))
    # At low frequency a stable plant's response is real, and an integrating plant's imaginary.
    usual = np.where((G[0].real - G[0].imag).diagonal() < 0, -1.0, 1.0)
    patterns = np.unique(usual * np.vstack([np.ones(m), -np.ones(m), 1 - 2 * np.eye(m)]), axis=0)
    Ti, found = np.array(_INTEGRAL_TIMES[:: min(m, 2)])[:, None, None], []
    for signs, Td in itertools.product(
        patterns, _DERIVATIVE_TIMES[m > 1 :: min(m, 2)] if derivative else [0]
    ):
        kp = 1 / (reach * abs(1 + 1 / (1j * Ti) + 1j * Td / (1j * Td / FILTER_RATIO + 1)))
        parts = [kp, kp * crossovers[:, None] / Ti] + [Td / crossovers[:, None] + 0 * kp] * derivative
        thetas, loops = (
            np.log(np.concatenate(parts, -1)).reshape(-1, len(parts) * m),
            _Loops(plant, omega, G, signs),
        )
        L = loops.loop_gain(thetas, omega, G)
        # Nyquist's criterion: the loop's characteristic function is positive at rest, and makes no turn.
        loop = own * determinant(np.eye(m) + L)
        turn = np.angle(loop[:, 1:] * loop[:, :-1].conj()).sum(1)
        if (stable := (loop[:, 0].real > 0) & (abs(turn) < np.pi / 2)).any():
            L = L[stable]
            short = np.maximum(1 / bound - distances(L).min(1), 0) / (1 - 1 / bound)
            scores = loops.costs(L) + 5 * short
            found += [(scores.min(), signs, thetas[stable][scores.argmin()])]
    return [start[1:] for start in sorted(found, key=lambda start: start[0])[:_STARTS]]
