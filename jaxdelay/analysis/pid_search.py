"""The search for the best PID gains: a scan of crossovers and shapes, then descent from the best few."""

import dataclasses
import functools
import itertools

import numpy as np
from jaxtyping import Bool, Complex, Float

from ..linear.classical import FILTER_RATIO, pid
from ..linear.controller import Controller
from ..linear.plant import DelaySystem
from .characteristic import characteristic, determinant, invert, product
from .constrained import (
    Grid,
    Response,
    Solution,
    Stack,
    Vector,
    distances,
    least_cost,
    open_loop,
    open_loop_grid,
    slopes,
)
from .frequency import in_blocks

# The integral and derivative times of the first guesses, in units of one over the crossover frequency.
_INTEGRAL_TIMES = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 40
_DERIVATIVE_TIMES = 0.003, 0.03, 0.1, 0.3, 1, 3
_STARTS = 4
# A derivative that lowers the cost by less than this share is left out.
_WORTHWHILE = 1e-3


@dataclasses.dataclass
class Loops:
    """The `Structure` of a PID in each loop. The parameters are the logarithms of |kp|, |ki| and Td."""

    plant: DelaySystem
    omega: Grid
    G: Response
    signs: Float[np.ndarray, " m"]
    derivative: Bool[np.ndarray, " m"]

    @functools.cached_property
    def weights(self) -> Grid:
        """The trapezoidal rule on Parseval's integral, whose integrand is flat below the first frequency."""
        omega = self.omega
        return np.diff(np.r_[0, (omega[1:] + omega[:-1]) / 2, omega[-1]]) / (np.pi * omega**2)

    def gains(self, thetas: Stack) -> tuple[Float[np.ndarray, "*stack m"], ...]:
        """kp, ki, kd and the filter's time constant."""
        kp, ki, Td = np.split(np.exp(thetas), 3, -1)
        Td = Td * self.derivative
        return self.signs * kp, self.signs * ki, self.signs * kp * Td + 0.0, Td / FILTER_RATIO

    def controller(self, theta: Vector) -> Controller:
        return pid(*self.gains(theta))

    def loop_gain(self, thetas: Stack, omega: Grid, G: Response) -> Response:
        (kp, ki, kd, lag), s = (gain[:, None] for gain in self.gains(thetas)), 1j * omega[:, None]
        return (kp + ki * (1 / s) + kd * s / (lag * s + 1))[..., None] * G

    def costs(self, L: Response) -> Float[np.ndarray, " stack"]:
        errors = product(self.G, invert(np.eye(self.plant.m) + L))
        return np.log((errors.real**2 + errors.imag**2).sum((-2, -1)) @ self.weights + 1e-300)

    def cost(self, theta: Vector) -> tuple[float, Vector]:
        def weigh(L: Response) -> Response:
            """The errors G S change by -G S dL S."""
            errors = product(self.G, S := invert(np.eye(self.plant.m) + L))
            return -2 * product(S, product(errors.conj().mT, errors)).mT

        cost = self.costs(self.loop_gain(theta[None], self.omega, self.G))[0]
        return cost, self.weights @ slopes(self, theta, self.omega, self.G, weigh) / np.exp(cost)

    def has_run_away(self, theta: Vector) -> bool:
        """Whether the loop still has gain where the grid ends, far above every pole and delay."""
        return abs(self.loop_gain(theta[None], self.omega[-1:], self.G[-1:])).max() > 0.2


def best_pid(plant: DelaySystem, bound: float, derivative: bool) -> tuple[Loops, Solution]:
    """Its Ms is inf if no stable loop was found."""
    omega, poles = open_loop_grid(plant)
    loops = Loops(plant, omega, open_loop(plant, omega), np.ones(plant.m), np.full(plant.m, derivative))
    found = [(loops, Solution(np.zeros(3 * plant.m), np.inf, np.inf))]
    for signs, theta in _starts(loops, poles, bound):
        signed = dataclasses.replace(loops, signs=signs)
        found += [(signed, best := least_cost(signed, theta, bound, signed.has_run_away))]
        if signed.has_run_away(best.theta) and best.sensitivity <= bound:
            return signed, best
    loops, best = min(found, key=lambda pair: pair[1].rank(bound))
    for k in range(plant.m if derivative and best.sensitivity <= bound else 0):
        loops, best = _without_idle_derivative(loops, best, k, bound)
    return loops, best


def _without_idle_derivative(loops: Loops, best: Solution, k: int, bound: float) -> tuple[Loops, Solution]:
    """Where a PI is as good, Td drifts to zero, or so far up that the filtered derivative is a gain."""
    m = loops.plant.m
    plain = dataclasses.replace(loops, derivative=loops.derivative & (np.arange(m) != k))
    for gain in 1, 1 + FILTER_RATIO:
        theta = best.theta + np.log(gain) * np.eye(3 * m)[k]
        if abs(plain.cost(theta)[0] - best.cost) < 10 * _WORTHWHILE:
            found = least_cost(plain, theta, bound)
            if found.sensitivity <= bound and found.cost < best.cost + _WORTHWHILE:
                return plain, found
    return loops, best


def _starts(
    loops: Loops, poles: Complex[np.ndarray, " poles"], bound: float
) -> list[tuple[Float[np.ndarray, " m"], Vector]]:
    """Signs and parameters of the most promising stable loops, among many crossovers and shapes.

    The cost has several local minima, so no two starts share their signs and their derivative time.
    """
    plant, omega, G = loops.plant, loops.omega[::2], loops.G[::2]
    m, slowest, fastest = plant.m, 0.02 * abs(poles.real).min(), 3 * abs(poles).max()
    crossovers = np.geomspace(slowest, fastest, 1 + int(4 * np.log10(fastest / slowest)))[:, None]
    sizes = abs(open_loop(plant, crossovers[:, 0]))
    reach = sizes.diagonal(0, 1, 2) + 1e-12 * sizes.max((1, 2))[:, None] + 1e-100
    # The phase of the plant's own characteristic function and the integrators', less that of a stable one.
    free, rate = Controller(np.zeros((m, plant.n))), np.sqrt(slowest * fastest)
    own = in_blocks(lambda omega: np.linalg.slogdet(characteristic(plant, free, 1j * omega))[0], omega, plant)
    own = own * 1j**m * np.exp(-1j * (plant.n + m) * np.arctan(omega / rate))
    # At low frequency a stable plant's response is real, and an integrating plant's imaginary.
    usual = np.where((G[0].real - G[0].imag).diagonal() < 0, -1.0, 1.0)
    patterns = np.unique(usual * np.vstack([np.ones(m), -np.ones(m), 1 - 2 * np.eye(m)]), axis=0)
    # Several loops share one shape, so that half as many of each time will do.
    stride, found = min(m, 2), []
    Ti = np.array(_INTEGRAL_TIMES[::stride])[:, None, None]
    times = _DERIVATIVE_TIMES[stride - 1 :: stride] if loops.derivative.any() else _DERIVATIVE_TIMES[:1]
    for signs, Td in itertools.product(patterns, times):
        kp = 1 / (reach * abs(1 + 1 / (1j * Ti) + 1j * Td / (1j * Td / FILTER_RATIO + 1)))
        thetas = np.log(np.concatenate([kp, kp * crossovers / Ti, Td / crossovers + 0 * kp], -1)).reshape(
            -1, 3 * m
        )
        coarse = Loops(plant, omega, G, signs, loops.derivative)
        L = coarse.loop_gain(thetas, omega, G)
        # Nyquist's criterion: the loop's characteristic function is positive at rest, and makes no turn.
        loop = own * determinant(np.eye(m) + L)
        turn = np.angle(loop[:, 1:] * loop[:, :-1].conj()).sum(1)
        if (stable := (loop[:, 0].real > 0) & (abs(turn) < np.pi / 2)).any():
            L = L[stable]
            # A start may miss the bound a little, since the scan's steps in gain are coarse.
            scores = coarse.costs(L) + 5 * np.maximum(1 / bound - distances(L).min(1), 0) / (1 - 1 / bound)
            found += [(scores.min(), signs, thetas[stable][scores.argmin()])]
    return [start[1:] for start in sorted(found, key=lambda start: start[0])[: _STARTS // stride]]
