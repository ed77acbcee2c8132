"""From logs as they were recorded to stretches on one even clock.

The time stamps alone decide the weights, so the samples may be traced.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from ... import checks
from ...results import JaxdelayError, is_traced
from ...trajectory import Trajectory
from ..staging import pieces
from ..status import LearnStatus

_FEWEST_SAMPLES = 16
_MOST_SAMPLES = 100_000_000


class Stretch(NamedTuple):
    """Evenly spaced samples. `held` is the input's mean up to the next sample, had it been held."""

    xs: Float[Array, "samples n"]
    us: Float[Array, "samples m"]
    held: Float[Array, "samples m"]


def as_runs(data: Any) -> list[Trajectory]:
    """`data` as a list of runs with the same channels."""
    runs = [data] if isinstance(data, Trajectory) else data
    if not isinstance(runs, list | tuple) or not runs or not all(isinstance(r, Trajectory) for r in runs):
        raise JaxdelayError(
            "data must be a Trajectory or a list of them. Make one with Trajectory(ts, xs, us) or read_log."
        )
    shapes = {(run.xs.shape[1:], run.us.shape[1:]) for run in runs}
    names = {(run.state_names, run.input_names) for run in runs if run.state_names}
    if len(shapes) > 1 or len({tuple(map(str.casefold, x + (u or ()))) for x, u in names}) > 1:
        raise JaxdelayError(
            f"Every run must have the same states and inputs in the same order, but they have "
            f"{sorted(shapes) if len(shapes) > 1 else names}."
        )
    if runs[0].xs.ndim != 2:
        raise JaxdelayError("data is a batch of trajectories. Use vmap over it, or pass a list of runs.")
    # Slicing a concrete JAX array would compile a program for each length.
    return jax.tree.map(lambda array: checks.namespace(array).asarray(array), list(runs))


def even_stretches(runs: list[Trajectory], span: Any) -> tuple[list[Stretch], Any, Any]:
    """The runs' stretches between gaps, their common interval, and whether traced stamps were uneven."""
    dt: Any = (runs[0].ts[-1] - runs[0].ts[0]) / max(len(runs[0].ts) - 1, 1)
    uneven = np.False_
    for run in runs:
        uneven = uneven | ~_on_clock(run.ts, dt)
    if is_traced(uneven) or not uneven:
        stretches = [Stretch(run.xs, run.us, run.us) for run in runs if len(run.ts) >= _FEWEST_SAMPLES]
    else:
        parts = [part for run in runs for part in _between_gaps(run, 0.0 if is_traced(span) else span)]
        ticks = [_ticks(ts) for ts, _ in parts]
        intervals = (ts[-1] / spans.sum() for (ts, _), spans in zip(parts, ticks, strict=True))
        dt, uneven = min(intervals, default=1.0), np.False_
        if sum(ts[-1] for ts, _ in parts) > _MOST_SAMPLES * dt:
            raise JaxdelayError(
                f"At the finest run's interval of {dt:g}, the log has over {_MOST_SAMPLES:,} samples. Check "
                "that every run uses the same unit of time."
            )
        n = runs[0].xs.shape[1]
        stretches = [_resample(*part, spans, n, dt) for part, spans in zip(parts, ticks, strict=True)]
    if not stretches:
        raise JaxdelayError(LearnStatus.TOO_SHORT.message)
    return stretches, dt, uneven


def _on_clock(ts: Float[Array, " samples"], dt: Any) -> Any:
    xp = checks.namespace(ts, dt)
    error = 0.0
    for rows in pieces(len(ts), xp is not np):
        clock = dt * xp.arange(rows.start, rows.stop, dtype=float)
        error = xp.maximum(error, xp.abs(ts[rows] - ts[0] - clock).max())
    return (dt > 0) & (error <= 1e-4 * dt + 4e-16 * xp.abs(ts[-1]))


def _between_gaps(run: Trajectory, span: float) -> list[tuple[np.ndarray, Float[Array, "samples channels"]]]:
    """Times from zero and samples of [x, u], repeated stamps averaged, for each stretch without a gap."""
    xp = checks.namespace(run)
    ts, ys = np.asarray(run.ts) - float(run.ts[0]), xp.hstack([run.xs, run.us])
    steps = np.diff(ts)
    if not steps.any():
        return []
    usual, long = np.quantile(_some(steps[steps > 0]), [0.5, 0.9])
    # Stamps that all but coincide would make the interpolation amplify noise.
    edges = np.flatnonzero(np.r_[True, steps > 0.15 * long, True])
    if len(edges) <= len(ts):
        sizes = np.diff(edges)
        ts = np.add.reduceat(ts, edges[:-1]) / sizes
        ys = ys[0] + xp.diff(_running_sum(ys - ys[0])[edges], axis=0) / sizes[:, None]
        steps = np.diff(ts)
    cuts = np.flatnonzero(np.r_[True, steps > max(4.5 * usual, 3 * long, span / 20), True])
    kept = np.diff(cuts) >= _FEWEST_SAMPLES
    return [(ts[a:b] - ts[a], ys[a:b]) for a, b in zip(cuts[:-1][kept], cuts[1:][kept], strict=True)]


def _some(values: np.ndarray) -> np.ndarray:
    """Enough values for a quantile, at places that follow no pattern which a logger could have."""
    return values if len(values) <= 2**16 else np.random.default_rng(0).choice(values, 2**16)


def _ticks(ts: np.ndarray) -> np.ndarray:
    """How many of the logger's intervals each step spans: several where rows were dropped."""
    ticks = np.diff(ts)
    some = _some(ticks)
    usual = np.median(some)
    clocked = np.mean(abs(some / usual - (some / usual).round()) < 0.25) > 0.9
    return np.maximum(np.rint(ticks / usual), 1) if clocked else np.ones_like(ticks)


def _resample(
    ts: np.ndarray, ys: Float[Array, "samples channels"], ticks: np.ndarray, n: int, dt: float
) -> Stretch:
    # The input went on changing during dropped rows, so those are filled in before it is held.
    us = ys[:, n:] - ys[0, n:]
    levels = us[:-1] + (us[1:] - us[:-1]) * (0.5 - 0.5 / ticks[:, None])
    areas = _running_sum(levels * np.diff(ts)[:, None])

    def piece(rows: slice) -> Stretch:
        grid = dt * np.arange(rows.start, rows.stop + 1)
        before = np.clip(np.searchsorted(ts, grid, side="right") - 1, 0, len(ts) - 2)
        near = np.clip(before[:-1] - 1, 0, len(ts) - 4) + np.arange(4)[:, None]
        nodes = ts[near]
        cubic: Any = 0.0
        for i in range(4):
            a, b, c = ((grid[:-1] - nodes[j]) / (nodes[i] - nodes[j]) for j in range(4) if j != i)
            cubic = cubic + (a * b * c)[:, None] * ys.take(near[i], axis=0)
        area = areas.take(before, 0) + levels.take(before, 0) * (grid - ts[before])[:, None]
        return Stretch(cubic[:, :n], cubic[:, n:], ys[0, n:] + (area[1:] - area[:-1]) / dt)

    parts = map(piece, pieces(int(ts[-1] / dt + 1e-3) + 1, is_traced(ys)))
    return Stretch(*map(checks.namespace(ys).concatenate, zip(*parts, strict=True)))


def _running_sum(rows: Float[Array, "rows channels"]) -> Float[Array, "rows+1 channels"]:
    return checks.namespace(rows).pad(rows.cumsum(0), ((1, 0), (0, 0)))
