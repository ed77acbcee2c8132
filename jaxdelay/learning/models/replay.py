"""Simulating a fitted plant on its log."""

from typing import Any

import numpy as np

from ...analysis.roots import spectral_abscissa
from ...linear.plant import DelaySystem
from ...linear.simulate import simulate
from ...signals import Signal
from ...trajectory import Trajectory

_MOST_SAMPLES, _MOST_STARTS = 20_000, 8


def replay(plant: DelaySystem, run: Trajectory, hold: bool) -> list[tuple[Trajectory, Trajectory]]:
    """Pairs of logged and simulated stretches, driven by the logged input.

    The inputs before the log are unknown, so its first delay only serves as the history. An unstable plant
    would leave the log in time, so it starts afresh whenever its errors may have grown tenfold.
    """
    ts, first = np.unique(np.asarray(run.ts)[:_MOST_SAMPLES], return_index=True)
    ts, xs, us = ts - ts[0], np.asarray(run.xs)[first], np.asarray(run.us)[first]
    tau, growth = np.asarray(plant.tau), float(spectral_abscissa(plant))
    horizon = np.log(10) / growth if growth > 0 else np.inf
    longest_step = max(10 * np.median(np.diff(ts)), tau.max() / 20)
    # Delayed inputs enter as a disturbance, which lets them reach back before the start.
    undelayed = DelaySystem(
        plant.A, plant.B if plant.m else None, tau=tau, Ad=plant.Ad, x_op=plant.x_op, u_op=plant.u_op
    )
    pushes = [Signal(ts + lag, (us - plant.u_op) @ Bd.T, hold) for lag, Bd in zip(tau, plant.Bd, strict=True)]
    drive: dict[str, Any] = {"u": Signal(ts, us, hold)} if plant.m else {}
    if plant.delayed_input:
        drive["disturbance"] = pushes[0] if len(pushes) == 1 else lambda t: sum(push(t) for push in pushes)
    pairs: list[tuple[Trajectory, Trajectory]] = []
    for rows in np.split(np.arange(len(ts)), np.flatnonzero(np.diff(ts) > longest_step) + 1):
        rows = rows[ts[rows] >= ts[rows[0]] + tau.max()]
        length = max(np.searchsorted(ts[rows], ts[rows[:1]] + horizon).max(initial=0), 2)
        for start in range(0, len(rows) - length + 1, length):
            if len(pairs) < _MOST_STARTS:
                part = rows[start : start + length]
                simulated = simulate(undelayed, ts[part], Signal(ts, xs), **drive)
                logged = Trajectory(
                    ts[part],
                    xs[part],
                    us[part],
                    hold,
                    state_names=run.state_names,
                    input_names=run.input_names,
                )
                pairs.append((logged, simulated))
    return pairs
