"""Simulating a fitted plant on its log."""

import numpy as np
from jaxtyping import Float

from ..data.resampling import loads_as_inputs
from ..linear.discrete import Filter, in_blocks
from ..linear.held import Held, held
from ..linear.plant import DelaySystem
from ..linear.regulated import with_loads_as_inputs
from ..trajectory import Trajectory

_MOST_SAMPLES, _MOST_STARTS, _LEAST_SIZE = 100_000, 8, 8


def replay(plant: DelaySystem, run: Trajectory, hold: bool) -> list[tuple[Trajectory, Trajectory]]:
    """Pairs of logged and simulated stretches, driven by the logged inputs and loads.

    The inputs before the log are unknown, so its first delay is left out, and each stretch starts from the
    state that fits it best. An unstable plant would leave the log in time, so it starts afresh whenever its
    errors may have grown tenfold.
    """
    ts, first = np.unique(np.asarray(run.ts)[:_MOST_SAMPLES], return_index=True)
    ys, us = (np.asarray(table)[first] for table in (run.xs, loads_as_inputs(run).us))
    ts, plant = ts - ts[0], with_loads_as_inputs(plant)
    dt, tau = float(np.median(np.diff(ts))), float(plant.tau.max())
    model = held(plant, dt, _LEAST_SIZE)
    growth = np.log(np.abs(np.linalg.eigvals(model.F)).max()) / dt
    horizon = max(np.log(10) / growth, 2 * tau, 8 * len(model.F) * dt) if growth > 0 else np.inf
    # The inputs' integral gives their mean over any interval.
    levels = (us[:-1] if hold else (us[:-1] + us[1:]) / 2) - plant.u_op
    area = np.vstack([0 * us[:1], (levels * np.diff(ts)[:, None]).cumsum(0)])
    names = {"state_names": run.state_names, "input_names": run.input_names}
    pairs: list[tuple[Trajectory, Trajectory]] = []
    for rows in np.split(np.arange(len(ts)), np.flatnonzero(np.diff(ts) > max(10 * dt, tau / 20)) + 1):
        rows = rows[ts[rows] >= ts[rows[0]] + tau]
        length = max(np.searchsorted(ts[rows], ts[rows[:1]] + horizon).max(initial=0), 2)
        for start in range(0, len(rows) - length + 1, length)[: _MOST_STARTS - len(pairs)]:
            part = rows[start : start + length]
            grid = ts[part[0]] + dt * np.arange(
                -model.ages.max(initial=0), (ts[part[-1]] - ts[part[0]]) / dt + 2
            )
            means = (
                np.diff([np.interp(grid, ts, column) for column in area.T]).reshape(plant.m, len(grid) - 1)
                / dt
            )
            responses = _responses(model, plant.output_matrix, means)
            times = grid[-responses.shape[2] - 1 : -1]
            table = np.array([[np.interp(ts[part], times, row) for row in one] for one in responses]).mT
            simulated = plant.y_op + _fitted(table[0], table[1:], ys[part] - plant.y_op)
            inputs = us[part, : run.us.shape[1]]
            pairs.append(
                (
                    Trajectory(ts[part], ys[part], inputs, hold, **names),
                    Trajectory(ts[part], simulated, inputs, hold, **names),
                )
            )
    return pairs


def _responses(model: Held, C: np.ndarray, inputs: np.ndarray) -> Float[np.ndarray, "1+d p samples"]:
    """To the inputs, whose first samples are their past, and then from each unit state."""
    (d, entries), past = model.G.shape, model.ages.max(initial=0)
    samples = inputs.shape[1] - past
    z = inputs[model.channels[:, None], past - model.ages[:, None] + np.arange(samples)]
    G, z = np.pad(model.G, ((0, 0), (0, 1))), np.pad(z, ((0, 1), (0, 0)))  # A plant may have no inputs.
    system = Filter(
        model.F[None], G[None], (C @ np.eye(C.shape[1], d))[None], np.zeros((1, len(C), entries + 1))
    )
    return np.concatenate(
        [system(in_blocks(z, system.length), 0.0)[..., :samples], system.free_response(samples)]
    )


def _fitted(forced: np.ndarray, free: np.ndarray, logged: np.ndarray) -> Float[np.ndarray, "samples p"]:
    """The forced response, plus the free one that brings it nearest to the log."""
    unit = logged.std(0) + 1e-300
    basis = (free / unit).reshape(len(free), -1)
    sizes = np.linalg.norm(basis, axis=1) + 1e-300
    weights = np.linalg.lstsq(basis.T / sizes, ((logged - forced) / unit).ravel(), rcond=1e-6)[0]
    return forced + np.tensordot(weights / sizes, free, 1)
