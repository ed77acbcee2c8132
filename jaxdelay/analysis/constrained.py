"""The least cost of a controller of fixed structure, under a bound on Ms. It runs on the host."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import scipy.optimize
from jaxtyping import Complex, Float

from ..linear.controller import Controller
from ..linear.model import closed_loop
from ..linear.plant import DelaySystem
from ..linear.resolution import largest_size, lifting_for
from .characteristic import invert
from .frequency import frequency_grid, in_blocks, transfer
from .peaks import largest_gain, sensitivity

Vector = Float[np.ndarray, " parameters"]
Stack = Float[np.ndarray, "stack parameters"]
Grid = Float[np.ndarray, " points"]
Response = Complex[np.ndarray, "*stack points rows columns"]

_MOST_ROUNDS = 40
_MOST_POLES = 20
_STEP = 1e-7
_BESIDE_PEAK = np.array([-0.02, -0.004, 0, 0.004, 0.02])
# The price, in log cost, of a distance from -1 that falls short by 1 - 1 / Ms.
_PENALTY = 100


class Structure(Protocol):
    """Controllers of one plant. A unit change in a parameter should be a large change of the loop."""

    plant: DelaySystem
    omega: Grid
    G: Response

    def controller(self, theta: Vector) -> Controller: ...

    def loop_gain(self, thetas: Stack, omega: Grid, G: Response) -> Response:
        """L, given the plant's response G at `omega`."""

    def cost(self, theta: Vector) -> tuple[float, Vector]:
        """The logarithm of the cost, and its gradient."""


class Solution(NamedTuple):
    """`cost` is the logarithm. `sensitivity` is exact, and above the bound if that was out of reach."""

    theta: Vector
    cost: float
    sensitivity: float

    def rank(self, bound: float) -> tuple[float, float]:
        return max(self.sensitivity, bound), self.cost


def open_loop(plant: DelaySystem, omega: Grid) -> Response:
    law = Controller(np.zeros((plant.m, plant.n)))
    return in_blocks(lambda omega: transfer(plant, law, omega), omega, plant)


def open_loop_grid(plant: DelaySystem) -> tuple[Grid, Complex[np.ndarray, " poles"]]:
    """Frequencies that follow the plant's response, and the poles and delay rates that they reflect."""
    free = DelaySystem(plant.A, tau=plant.tau, Ad=plant.Ad, distributed=plant.distributed)
    lifting = lifting_for(free, None, 1, ())
    poles = np.linalg.eigvals(closed_loop(free, None, lifting.resized(min(12, largest_size(lifting)))))
    delays, span = plant.tau[plant.tau > 0], float(plant.memory)
    # Rounding moves a double integrator by the square root of its error.
    poles = poles[(poles.imag >= 0) & (abs(poles) > 1e-7 * abs(poles).max())]
    poles = -np.maximum(abs(poles.real), 1e-6 * abs(poles)) + 1j * poles.imag
    kept = np.unique([*np.argsort(-poles.real)[:_MOST_POLES], *np.argsort(-abs(poles))[:1]]).astype(int)
    # Without dead time, only zeros limit the loop's speed, and they may lie far above the poles.
    limits = [1 / span, 1 / delays.min(initial=span)] if span else [100 * (abs(poles).max(initial=0) or 1)]
    poles = np.append(poles[kept], -np.unique(limits))
    return frequency_grid(poles, span), poles


def distances(L: Response) -> Float[np.ndarray, "*stack points"]:
    """1 / |S|, which for one loop is the distance of L from -1."""
    return 1 / largest_gain(invert(np.eye(L.shape[-1]) + L))


def slopes(
    structure: Structure, theta: Vector, omega: Grid, G: Response, weigh: Callable[[Response], Response]
) -> Float[np.ndarray, "points parameters"]:
    """At each frequency, the gradient of a function that changes by Re Σ weigh(L) * dL."""
    L = structure.loop_gain(theta + _STEP * np.eye(len(theta) + 1, len(theta), -1), omega, G)
    return np.einsum("wij,kwij->wk", weigh(L[0]), L[1:] - L[0]).real / _STEP


def _least_singular_vectors(L: Response) -> Response:
    """The weights of `slopes` for `distances`."""
    if L.shape[-1] == 1:
        return (1 + L).conj() / abs(1 + L)
    left, _, right = np.linalg.svd(np.eye(L.shape[-1]) + L)
    return (left[..., -1:] * right[..., -1:, :]).conj()


def least_cost(
    structure: Structure, theta: Vector, bound: float, hopeless: Callable[[Vector], bool] = lambda _: False
) -> Solution:
    """A local minimum from a stabilising `theta`, or else the least Ms. It stops at a `hopeless` point.

    Each round is sequential quadratic programming on a grid of frequencies, within a trust region that keeps
    it from leaping over -1 into instability. The exact loop then judges the result, and the frequency of its
    peak joins the grid (the exchange method).
    """
    omega, G, radius = structure.omega, structure.G, 1.0
    now = best = Solution(
        theta, structure.cost(theta)[0], sensitivity(structure.plant, structure.controller(theta))[0]
    )
    for _ in range(_MOST_ROUNDS if np.isfinite(now.sensitivity) else 0):
        theta, short = _round(structure, now.theta, radius, bound, omega, G)
        exact, peak = sensitivity(structure.plant, structure.controller(theta))
        if not np.isfinite(exact):
            if (radius := min(radius, abs(theta - now.theta).max()) / 3) < 1e-4:
                break
            continue
        before, now = now, Solution(theta, structure.cost(theta)[0], exact)
        best = min(best, now, key=lambda solution: solution.rank(bound))
        moving = abs(theta - before.theta).max() > 0.99 * radius and not np.allclose(
            now[1:], before[1:], 0, 1e-5
        )
        if hopeless(theta) and exact <= bound:
            return now
        # Where the grid shows the bound to be out of reach, the exact loop need only agree with it.
        if not moving and exact <= (1.001 / (1 / bound - short) if short else bound):
            break
        if peak > 0:
            # The peak moves a little with the parameters.
            added = peak + peak / max(1, peak * float(structure.plant.memory)) * _BESIDE_PEAK
            omega, G = np.append(omega, added), np.concatenate([G, open_loop(structure.plant, added)])
    return best


def _round(
    structure: Structure, theta: Vector, radius: float, bound: float, omega: Grid, G: Response
) -> tuple[Vector, float]:
    """The minimum in a box, and how far the distance from -1 falls short under an exact penalty."""
    # Aiming a little inside the bound leaves room for the gaps of the grid.
    least, unit = 1 / bound + 2e-5 * (1 - 1 / bound), (1 - 1 / bound) / _PENALTY

    def objective(point: Vector) -> tuple[float, Vector]:
        cost, gradient = structure.cost(point[:-1])
        return cost + point[-1], np.append(gradient, 1)

    def room(point: Vector) -> Grid:
        return distances(structure.loop_gain(point[None, :-1], omega, G))[0] - least + unit * point[-1]

    def room_slopes(point: Vector) -> Float[np.ndarray, "points parameters"]:
        changes = slopes(structure, point[:-1], omega, G, _least_singular_vectors)
        return np.column_stack([changes, np.full(len(omega), unit)])

    start = np.append(theta, max(-room(np.append(theta, 0)).min(), 0) / unit)
    found = scipy.optimize.minimize(
        objective,
        start,
        jac=True,
        method="SLSQP",
        bounds=[*((value - radius, value + radius) for value in theta), (0, None)],
        constraints={"type": "ineq", "fun": room, "jac": room_slopes},
        options={"ftol": 1e-9, "maxiter": 30 + 10 * len(theta)},
    ).x
    return (found[:-1], unit * found[-1] * (found[-1] > 1e-4)) if np.isfinite(found).all() else (theta, 0.0)
