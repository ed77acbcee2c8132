"""Seeded random plants with only their outputs measured: simulated logs, and a judge of controllers.

It uses NumPy and SciPy alone. Time is in samples. Each input has a slow load added to it, and each sensor has
white noise. The cost is the long-run mean of |y|² + R |u|², where y is without the sensors' noise.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial import Polynomial

BASIC = "two lags", "inverse response", "integrator", "resonance", "unstable", "column"
FURTHER = "four lags", "state delay", "three outputs", "finely sampled", "shared unstable mode", "under PI"


class Law(NamedTuple):
    """A discrete controller from y to u, with its minus sign."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


def optimal_law(A, B, C, W, V, cross, R):
    """The LQG controller that reads the present sample. `cross` is the covariance of the two noises."""
    effort = R * np.eye(B.shape[1])
    value = scipy.linalg.solve_discrete_are(A, B, C.T @ C, effort)
    error = scipy.linalg.solve_discrete_are(A.T, C.T, W, V, s=cross)
    gain = (A @ error @ C.T + cross) @ np.linalg.inv(V + C @ error @ C.T)
    ahead = -np.linalg.inv(effort + B.T @ value @ B) @ B.T @ value
    predictor, acted = A - gain @ C, np.eye(len(A)) + B @ ahead
    return Law(acted @ predictor, acted @ gain, ahead @ predictor, ahead @ gain)


@dataclass
class Process:
    """x' = F x + Σ column u_j(t - delay) + loads d and y = H x, for each (column, j, delay) in `paths`."""

    kind: str
    F: np.ndarray
    paths: list
    loads: np.ndarray
    H: np.ndarray
    load: float
    load_time: float
    noise: float
    R: float
    hold_time: float  # the mean time between the probe's steps

    def __post_init__(self):
        n, m = self.loads.shape
        depth = 1 + int(max(delay for _, _, delay in self.paths))
        size = n + m + m * depth

        def area(time):
            return scipy.linalg.expm(time * np.block([[self.F, np.eye(n)], [np.zeros((n, 2 * n))]]))[:n]

        # The columns are x, the loads, and then u from `depth` ticks ago to the present.
        table, (flow, whole) = np.zeros((size, size + m)), np.hsplit(area(1), 2)
        table[:n, : n + m] = np.hstack([flow, whole @ self.loads])
        table[n : n + m, n : n + m] = np.exp(-1 / self.load_time) * np.eye(m)
        table[n + m :, n + 2 * m :] = np.eye(m * depth)
        for column, j, delay in self.paths:
            newer, place = area(1 - delay % 1)[:, n:] @ column, size + j - m * int(delay)
            table[:n, place] += newer
            table[:n, place - m] += whole @ column - newer
        self.A, self.B, self.C = table[:, :size], table[:, size:], self.H @ np.eye(n, size)
        self.push = self.load * np.sqrt(-np.expm1(-2 / self.load_time)) * np.eye(size, m, -n)
        self.V = self.noise**2 * np.eye(len(self.H))

    def optimal(self, factor=1):
        return optimal_law(
            self.A, self.B, self.C, self.push @ self.push.T, self.V, 0 * self.C.T, factor * self.R
        )

    def loop(self, law):
        """(A, B, C, D) from the sensors' noise to u. The plant's states come first."""
        A = np.block([[self.A + self.B @ law.D @ self.C, self.B @ law.C], [law.B @ self.C, law.A]])
        return A, np.vstack([self.B @ law.D, law.B]), np.hstack([law.D @ self.C, law.C]), law.D

    def cost(self, law):
        """It is inf for an unstable loop."""
        A, B, C, D = self.loop(law)
        if not np.isfinite(A).all() or abs(np.linalg.eigvals(A)).max() >= 1:
            return np.inf
        push, y = np.eye(len(A), len(self.A)) @ self.push, self.C @ np.eye(len(self.A), len(A))
        X = scipy.linalg.solve_discrete_lyapunov(A, push @ push.T + B @ self.V @ B.T)
        cost = np.trace(y @ X @ y.T) + self.R * np.trace(C @ X @ C.T + D @ self.V @ D.T)
        # A loop that is stable only by rounding can come out negative.
        return cost if cost > 0 else np.inf

    @functools.cached_property
    def least_cost(self):
        return self.cost(self.optimal())

    def excess(self, law):
        return self.cost(Law(*map(np.atleast_2d, (law.A, law.B, law.C, law.D)))) / self.least_cost - 1

    def log(self, rng, samples, law=None, *, set_point=False, steps=None, actuator=None):
        """(t, y, u) under `steps`, by default random. They add to the output of `law`, or to its set point.

        `actuator` takes the logged command and its own last value to what acts on the plant.
        """
        (p, n), m = self.C.shape, self.B.shape[1]
        law = law or Law(np.zeros((0, 0)), np.zeros((0, p)), np.zeros((m, 0)), np.zeros((m, p)))
        changes = np.cumsum(rng.random((samples, m)) < 1 / self.hold_time, axis=0)
        if steps is None:
            steps = np.take_along_axis(rng.uniform(-1.5, 1.5, (samples + 1, m)), changes, 0)
        noise, pushes = self.noise * rng.normal(size=(samples, p)), rng.normal(size=(samples, m))
        x, s, ys, us = np.zeros(n), np.zeros(len(law.A)), np.empty((samples, p)), np.empty((samples, m))
        acting = np.zeros(m)
        for k in range(samples):
            ys[k] = self.C @ x + noise[k]
            seen = ys[k] - steps[k] if set_point else ys[k]
            us[k] = law.C @ s + law.D @ seen + (0 if set_point else steps[k])
            acting = us[k] if actuator is None else actuator(us[k], acting)
            x, s = self.A @ x + self.B @ acting + self.push @ pushes[k], law.A @ s + law.B @ seen
        return np.arange(float(samples)), ys, us


def chain(denominator, numerator=(1,)):
    """(F, column) of a transfer function whose output is the first state. Coefficients rise in power."""
    n = denominator.degree()
    F = np.eye(n, k=1) - np.outer(denominator.coef[-2::-1] / denominator.coef[-1], np.eye(n)[0])
    return F, np.pad(numerator, (0, n - len(numerator)))[::-1] / denominator.coef[-1]


def lags(*times):
    return np.prod([Polynomial([1, time]) for time in times])


def transfer_matrix(elements):
    """A transfer matrix of (F, column, dead time). Each load moves only the output of its own number."""
    flat = [(i, j, *element) for i, row in enumerate(elements) for j, element in enumerate(row)]
    F = scipy.linalg.block_diag(*(one[2] for one in flat))
    columns, firsts = (
        scipy.linalg.block_diag(*parts)
        for parts in zip(*((one[3], np.eye(len(one[3]))[0]) for one in flat), strict=True)
    )
    outputs, inputs = (np.eye(len(elements))[[one[k] for one in flat]] for k in (0, 1))
    paths = [(column, one[1], one[4]) for column, one in zip(columns, flat, strict=True)]
    return F, paths, columns.T @ (inputs * outputs), outputs.T @ firsts


def _regenerative(w, damping, share, delay):
    """x'' + 2 z w x' + w² x = share w² (x(t - delay) - x) + w² u, with the delay as a Padé approximant."""
    size = 12
    odd, (i, j) = 2 * np.arange(size) + 1.0, np.indices((size, size))
    line = -np.sqrt(np.outer(odd, odd)) * np.where(j >= i, 1, (-1.0) ** (i - j)) / delay
    F = scipy.linalg.block_diag([[0, w], [-w * (1 + share), -2 * damping * w]], line)
    F[2:, 0], F[1, 2:] = np.sqrt(odd) * (-1.0) ** np.arange(size) / delay, share * w * np.sqrt(odd)
    return F, w * np.eye(len(F))[1]


def draw(seed, kind):
    rng = np.random.default_rng([seed, 1])
    slow, fast, dead = rng.uniform(20, 60), rng.uniform(3, 12), rng.uniform(3, 25)
    w, damping, rate = (
        2 * np.pi / rng.uniform(40, 100),
        rng.uniform(0.05, 0.3),
        20 if kind == "finely sampled" else 1,
    )
    if kind in ("column", "three outputs"):
        p = 2 if kind == "column" else 3
        gains = np.eye(p) + (np.tri(p, k=-1) - np.tri(p, k=-1).T) * rng.uniform(0.3, 0.7, (p, p))
        parts = transfer_matrix(
            [
                [(*chain(lags(rng.uniform(15, 50)), [gain]), rng.uniform(2, 20)) for gain in row]
                for row in gains
            ]
        )
    elif kind == "shared unstable mode":
        F = np.array([[0.5 / slow, 0.5 / slow, 0], [0, -1 / fast, 1 / fast], [0, 0, -2 / fast]])
        parts = (
            F,
            [(np.eye(3)[2] * 2 / fast, 0, dead / 2)],
            np.eye(3)[:, 2:] * 2 / fast,
            np.array([[1, 0, 0], [1, 0.5, 0]]),
        )
    else:
        element = {
            "inverse response": lambda: (*chain(lags(slow, fast, 3), [1, -rng.uniform(4, 12)]), dead / 2),
            "integrator": lambda: (*chain(lags(fast) * Polynomial([0, slow])), dead),
            "resonance": lambda: (*chain(Polynomial([1, 2 * damping / w, w**-2])), dead),
            "unstable": lambda: (*chain(lags(fast / 2) * Polynomial([-1, 2 * slow])), dead / 2),
            "four lags": lambda: (*chain(lags(slow, 2 * fast, fast, rng.uniform(2, 6))), dead / 2),
            "state delay": lambda: (
                *_regenerative(w, damping, rng.uniform(0.2, 0.8), rng.uniform(2, 5) / w),
                0.0,
            ),
            "finely sampled": lambda: (*chain(lags(rate * slow, rate * fast)), rate * dead / 2),
        }.get(kind, lambda: (*chain(lags(slow, fast)), dead))()
        parts = transfer_matrix([[element]])
    levels = (
        rng.uniform(0.2, 0.5),
        rate * rng.uniform(100, 400),
        rng.uniform(0.005, 0.03),
        10 ** rng.uniform(-2, -1),
    )
    return Process(kind, *parts, *levels, hold_time=rate * (150 if kind == "under PI" else 40)), (
        slow,
        fast,
        dead,
    )


def experiment(seed, kind=None, samples=3000):
    """A plant and its log. The kinds take turns, and half of the stable plants are under feedback too."""
    kind = kind or BASIC[seed % len(BASIC)]
    (plant, (slow, fast, dead)), rng = draw(seed, kind), np.random.default_rng([seed, 2])
    if kind == "under PI":
        # Skogestad's rule, and no probe but steps of the set point.
        gain = (slow + fast / 2) / (2 * dead + fast)
        law = Law(np.eye(1), np.eye(1), -gain / min(slow, 8 * dead) * np.eye(1), -gain * np.eye(1))
        return plant, plant.log(rng, samples, law, set_point=True)
    closed = rng.random() < 0.5 or np.linalg.eigvals(plant.F).real.max() > -1e-9
    return plant, plant.log(
        rng, samples * (20 if kind == "finely sampled" else 1), plant.optimal(30) if closed else None
    )
