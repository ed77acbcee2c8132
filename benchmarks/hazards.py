"""Seeded simulated logs with what makes real ones treacherous, each with its true plant at the log's tick.

The plants and logs come from NumPy and SciPy alone. The weight R runs over six decades.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial import Polynomial

from . import campaign
from .processes import Law, Process, chain, lags, optimal_law, transfer_matrix
from .truth import Model, probed

PLANTS = (
    "one lag",
    "hidden lags",
    "ringing actuator",
    "ringing actuator, two states",
    "anti-alias filter",
    "inverse response",
    "integrator",
    "unstable",
    "resonance",
    "dead time for each channel",
)
LOGS = "second row", "drift", "bad readings", "coarse sensor", "few steps"
LOOPS = "under PI", "saturation", "friction", "jitter"
WHOLE_STATE = ("whole state",) * 3 + ("whole state, hidden actuator",)
KINDS = PLANTS + LOGS + LOOPS + WHOLE_STATE


class Case(NamedTuple):
    """`bound` is what the user says of the delay, and `truth` the gain and the dead time of a single loop.

    `process` can price a controller. There is none where the true loop is not linear.
    """

    kind: str
    runs: list
    dt: float
    sampled: tuple
    R: float
    bound: float | None
    integral: list
    probed: bool
    process: Process | None = None
    truth: tuple | None = None

    def is_stable(self, law):
        """Under a discrete controller from y to u, with its minus sign."""
        A, B, C = self.sampled
        loop = np.block([[A + B @ law.D @ C, B @ law.C], [law.B @ C, law.A]])
        return bool(np.isfinite(loop).all() and abs(np.linalg.eigvals(loop)).max() < 1)


def draw(seed):
    rng, kind = np.random.default_rng([seed, 13]), KINDS[seed % len(KINDS)]
    return (_whole_state if kind in WHOLE_STATE else _process)(rng, kind)


def _pair(omega, damping):
    return Polynomial([1, 2 * damping / omega, omega**-2])


def _matrices(rng, kind, slow, fast, dead):
    ringing = _pair(rng.uniform(0.2, 1.5), rng.uniform(0.02, 0.15))
    if kind == "dead time for each channel":
        gains = np.array([[1, -rng.uniform(0.3, 0.7)], [rng.uniform(0.3, 0.7), 1]])
        rows = [[(*chain(lags(rng.uniform(15, 50)), [k]), rng.uniform(1, 20)) for k in row] for row in gains]
        return transfer_matrix(rows)
    if kind == "ringing actuator, two states":
        actuator, column = chain(ringing)
        F = scipy.linalg.block_diag(np.array([[-1, 0.6], [0.6, -rng.uniform(1, 2)]]) / slow, actuator)
        F[0, 2] = 1 / slow
        return F, [(np.r_[0, 0, column], 0, dead)], np.eye(4, 1) / slow, np.eye(2, 4)
    denominator = {
        "one lag": lags(slow),
        "hidden lags": lags(slow, rng.uniform(0.3, 3), rng.uniform(0.3, 2)),
        "ringing actuator": lags(slow) * ringing,
        "anti-alias filter": lags(slow, fast) * _pair(rng.uniform(0.5, 2), 0.7),
        "inverse response": lags(slow, fast, 2),
        "integrator": lags(fast) * Polynomial([0, slow]),
        "unstable": lags(fast / 2) * Polynomial([-1, 2 * slow]),
        "resonance": _pair(2 * np.pi / rng.uniform(20, 100), rng.uniform(0.02, 0.3)) * lags(fast / 3),
    }.get(kind, lags(slow, fast))
    numerator = [1, -rng.uniform(1, 12)] if kind == "inverse response" else [1]
    return transfer_matrix([[(*chain(denominator, numerator), dead)]])


def _process(rng, kind):
    """Time is in samples, and the gain is one."""
    slow, fast, dead = rng.uniform(15, 80), rng.uniform(2, 12), rng.uniform(0, 20) * (rng.random() < 0.85)
    dead, weak = dead / (1 + (kind == "unstable")), kind in ("few steps", "second row")
    loads = {"drift": (-0.6, 0), "few steps": (-1.5, 0), "second row": (-4, -2)}.get(kind, (-2.5, -0.5))
    noises = (-2, -0.5) if kind == "few steps" else (-2.7, -1.3)
    holds = [150, 300] if weak else [200] if kind in LOOPS else [20, 60, 150]
    levels = 10 ** rng.uniform(*loads), rng.uniform(100, 400), 10 ** rng.uniform(*noises)
    matrices = _matrices(rng, kind, slow, fast, dead)
    plant = Process(kind, *matrices, *levels, R=10 ** rng.uniform(-6, 0), hold_time=rng.choice(holds))
    samples = int(rng.choice([400, 700] if weak else [1500, 3000]))
    if kind in LOOPS:
        gain = (slow + fast / 2) / (2 * dead + fast + 6)  # Skogestad's rule
        law = Law(np.eye(1), np.eye(1), -gain / min(slow, 8 * dead + 30) * np.eye(1), -gain * np.eye(1))
        runs = [plant.log(rng, samples, law, set_point=True, actuator=_actuator(rng, kind, gain))]
    elif kind == "second row":
        sizes = [1, -1, 0.5][: rng.integers(1, 4)]
        runs = [plant.log(rng, samples, steps=size * (np.arange(samples) > 0)[:, None]) for size in sizes]
    else:
        closed = kind in ("integrator", "unstable") or (kind in PLANTS and rng.random() < 0.3)
        gentle = plant.A, plant.B, plant.C, plant.push @ plant.push.T, plant.V, 0 * plant.C.T, 1.0
        runs = [plant.log(rng, samples, optimal_law(*gentle) if closed else None)]
    runs = [_spoilt(rng, kind, *run) for run in runs]
    longest = max(max(delay for _, _, delay in plant.paths), 1)
    bound = [None, longest, longest * rng.uniform(1.5, 10) + 5][rng.integers(3)]
    integral = list(range(plant.B.shape[1])) * (rng.random() < 0.4)
    simple = kind in ("one lag", "under PI", "inverse response", "unstable", *LOGS)
    truth = (1 - 2 * (kind == "unstable"), dead) if simple else None
    sampled, linear = (plant.A, plant.B, plant.C), kind not in ("coarse sensor", *LOOPS[1:])
    return Case(
        kind,
        runs,
        1.0,
        sampled,
        plant.R,
        bound,
        integral,
        kind != "few steps",
        plant if linear else None,
        truth,
    )


def _actuator(rng, kind, gain):
    """From the present command and the last value to the next value."""
    limit, slack = (1 + gain) * rng.uniform(0.9, 1.5), rng.uniform(0.01, 0.08)
    return {
        "saturation": lambda u, _: np.clip(u, -limit, limit),
        "friction": lambda u, last: np.clip(last, u - slack, u + slack),
        "jitter": lambda u, last: last if rng.random() < 0.25 else u,
    }.get(kind)


def _spoilt(rng, kind, ts, ys, us):
    if kind == "drift":
        ys = ys + rng.uniform(-1, 1) * ts[:, None] / len(ts)
    elif kind == "jitter":
        ts = ts + rng.uniform(-0.2, 0.2, len(ts))
    elif kind == "coarse sensor":
        step = ys.std() * rng.uniform(0.1, 0.4)
        ys = step * np.round(ys / step)
    elif kind == "bad readings":
        ys[rng.integers(len(ys), size=5)] += rng.uniform(3, 20, (5, 1)) * rng.choice([-1, 1], (5, 1))
        start = rng.integers(len(ys) // 10, len(ys) * 4 // 5)
        ys[start : start + len(ys) // 12] = ys[start]
        ys = np.minimum(ys, np.quantile(ys, rng.choice([0.95, 1])))
        ys[rng.integers(len(ys))] = -999
    return ts, ys, us


def _whole_state(rng, kind):
    """The kinds of `campaign` with up to three states, or sinusoids behind a fast lag or resonance."""
    R = 10 ** rng.uniform(-5, 1)
    if kind == "whole state":
        case = campaign.draw(int(rng.integers(10**9)), campaign.SHAPES[rng.integers(3)])
        plant, run, bound, kind = case.plant, (case.log.ts, case.log.xs, case.log.us), case.tau, case.kind
    else:
        n, rate = rng.integers(1, 3), 10 ** rng.uniform(1, 1.9)
        plant, _ = campaign.random_plant(rng, n, 1)
        actuator, column = chain(
            _pair(rate, rng.uniform(0.05, 0.7)) if rng.random() < 0.6 else lags(1 / rate)
        )
        unit = rate ** np.arange(len(column))
        actuator, column = actuator * unit / unit[:, None], column / unit
        A, Ad = (scipy.linalg.block_diag(*two) for two in [(plant.A, actuator), (plant.Ad[0], 0 * actuator)])
        A[:n, n] = plant.B[:, 0]
        plant = type(plant)(A, np.r_[np.zeros(n), column], tau=plant.tau, Ad=Ad)
        ts, bound = np.arange(0, 40, 0.02), plant.tau[0]
        xs, us = probed(plant, ts, rng.uniform(-10, 10, (1, 50)), hold=True)
        noise = rng.choice([0, 0.001, 0.01, 0.03]) * xs.std(0) * rng.normal(size=xs.shape)
        run = ts, (xs + noise)[:, :n], us
    dt, well_probed = run[0][1], kind not in {*campaign.FAULTS} - {"loud noise", "unmeasured state"}
    A, B = _held(plant, dt)
    return Case(kind, [run], dt, (A, B, np.eye(run[1].shape[1], len(A))), R, bound, [], well_probed)


def _held(plant, dt):
    """(A, B) between ticks. A sharp predictor needs its dead time exactly, and a state delay does not."""
    if plant.Bd.any():
        paths = [(dt * column, j, plant.tau[0] / dt) for j, column in enumerate(plant.Bd[0].T)]
        exact = Process("", dt * plant.A, paths, 0 * plant.B, np.eye(plant.n), 0, 1, 0, 0, 0)
        return exact.A, exact.B
    F, G, *_ = Model.of(plant, 24)
    return np.hsplit(
        scipy.linalg.expm(dt * np.pad(np.hstack([F, G]), ((0, plant.m), (0, 0))))[: len(F)], [len(F)]
    )
