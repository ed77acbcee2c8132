"""From logs as they were recorded to stretches on one even clock.

The time stamps alone decide the weights, so the samples may be traced.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..compiled.staging import pieces
from ..refusals import LearnStatus
from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory

_FEWEST_SAMPLES = 16
_MOST_SAMPLES = 100_000_000


class Stretch(NamedTuple):
    """Evenly spaced samples. `held` is the input's mean up to the next sample, had it been held."""

    xs: Float[Array, "samples n"]
    us: Float[Array, "samples m"]
    held: Float[Array, "samples m"]


class _Uneven(NamedTuple):
    """Samples between two gaps. `tick` is the logger's interval, or inf if it kept to no clock."""

    ts: np.ndarray
    xs: Float[Array, "samples n"]
    us: Float[Array, "samples m"]
    tick: float

    def ticks(self, rows: slice) -> np.ndarray:
        """How many of the logger's intervals each step spans: several where rows were dropped."""
        return np.maximum(np.rint(np.diff(self.ts[rows]) / self.tick), 1)

    def interval(self) -> float:
        count = sum(self.ticks(rows).sum() for rows in pieces(len(self.ts), False, overlap=1))
        return (self.ts[-1] - self.ts[0]) / count


def as_runs(data: Any) -> list[Trajectory]:
    """`data` as a list of runs with the same channels."""
    runs = [data] if isinstance(data, Trajectory) else data
    if not isinstance(runs, list | tuple) or not runs or not all(isinstance(r, Trajectory) for r in runs):
        raise JaxdelayError(
            "data must be a Trajectory or a list of them. Make one with Trajectory(ts, xs, us) or read_log."
        )
    shapes = {(run.xs.shape[1:], run.us.shape[1:], np.shape(run.loads)[1:]) for run in runs}
    names = {
        (run.state_names, (run.input_names or ()) + (run.load_names or ())) for run in runs if run.state_names
    }
    if len(shapes) > 1 or len({tuple(map(str.casefold, x + u)) for x, u in names}) > 1:
        raise JaxdelayError(
            f"Every run must have the same states, inputs and loads in the same order, but they have "
            f"{sorted(shapes) if len(shapes) > 1 else names}."
        )
    if runs[0].xs.ndim != 2:
        raise JaxdelayError("data is a batch of trajectories. Use vmap over it, or pass a list of runs.")
    # Slicing a concrete JAX array would compile a program for each length.
    return jax.tree.map(lambda array: checks.namespace(array).asarray(array), list(runs))


def stated_hold(runs: list[Trajectory]) -> bool | None:
    """Whether the inputs were held, if the runs that say so agree."""
    said = {run.hold for run in runs} - {None}
    return said.pop() if len(said) == 1 else None


def loads_as_inputs(run: Trajectory) -> Trajectory:
    """To a model, a measured disturbance is one more input."""
    if run.loads is None:
        return run
    return Trajectory(run.ts, run.xs, checks.namespace(run).hstack([run.us, run.loads]), run.hold)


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
        dt, uneven = min((part.interval() for part in parts), default=1.0), np.False_
        if sum(part.ts[-1] - part.ts[0] for part in parts) > _MOST_SAMPLES * dt:
            raise JaxdelayError(
                f"At the finest run's interval of {dt:g}, the log has over {_MOST_SAMPLES:,} samples. Check "
                "that every run uses the same unit of time."
            )
        stretches = [_resample(part, dt) for part in parts]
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


def _between_gaps(run: Trajectory, span: float) -> list[_Uneven]:
    """Each stretch without a gap, with repeated stamps averaged."""
    ts, xs, us = np.asarray(run.ts), run.xs, run.us
    steps = np.diff(ts)
    if not steps.any():
        return []
    some = _some(steps) if _some(steps).any() else steps
    usual, long = np.quantile(some[some > 0], [0.5, 0.9])
    # Stamps that all but coincide would make the interpolation amplify noise.
    if not (apart := steps > 0.15 * long).all():
        edges = np.flatnonzero(np.r_[True, apart, True])
        sizes = np.diff(edges)
        ts = np.add.reduceat(ts - ts[0], edges[:-1]) / sizes
        sums = (_running_sum(ys - ys[0])[edges] for ys in (xs, us))
        xs, us = (ys[0] + (s[1:] - s[:-1]) / sizes[:, None] for ys, s in zip((xs, us), sums, strict=True))
        steps = np.diff(ts)
    cuts = np.flatnonzero(np.r_[True, steps > max(4.5 * usual, 3 * long, span / 20), True])
    kept = [(a, b) for a, b in itertools.pairwise(cuts) if b - a >= _FEWEST_SAMPLES]
    return [_Uneven(ts[a:b], xs[a:b], us[a:b], _tick(_some(steps[a : b - 1]))) for a, b in kept]


def _some(values: np.ndarray) -> np.ndarray:
    """Enough values for a quantile, at places that follow no pattern which a logger could have."""
    return values if len(values) <= 2**16 else np.random.default_rng(0).choice(values, 2**16)


def _tick(steps: np.ndarray) -> float:
    usual = float(np.median(steps))
    return usual if np.mean(abs(steps / usual - np.rint(steps / usual)) < 0.25) > 0.9 else np.inf


def _resample(part: _Uneven, dt: float) -> Stretch:
    """Cubic interpolation on the even clock, and the held input's mean over each interval."""

    def piece(cells: slice) -> Stretch:
        grid = dt * np.arange(cells.start, cells.stop + 1)
        first, last = np.searchsorted(part.ts, part.ts[0] + grid[[0, -1]])
        rows = slice(max(first - 4, 0), last + 4)
        ts, xs, us = part.ts[rows] - part.ts[0], part.xs[rows], part.us[rows]
        before = np.clip(np.searchsorted(ts, grid, side="right") - 1, 0, len(ts) - 2)
        near = np.clip(before[:-1] - 1, 0, len(ts) - 4) + np.arange(4)[:, None]
        weights = _lagrange(ts[near], grid[:-1])
        cubic: Any = (
            sum(w[:, None] * ys.take(k, 0) for w, k in zip(weights, near, strict=True)) for ys in (xs, us)
        )
        # The input went on changing during dropped rows, so those are filled in before it is held.
        levels = us[:-1] - us[0] + (us[1:] - us[:-1]) * (0.5 - 0.5 / part.ticks(rows)[:, None])
        area = _running_sum(levels * np.diff(ts)[:, None]).take(before, 0)
        area += levels.take(before, 0) * (grid - ts[before])[:, None]
        return Stretch(next(cubic), next(cubic), us[0] + (area[1:] - area[:-1]) / dt)

    parts = map(piece, pieces(int((part.ts[-1] - part.ts[0]) / dt + 1e-3) + 1, is_traced(part)))
    return Stretch(*map(checks.namespace(part).concatenate, zip(*parts, strict=True)))


def _lagrange(nodes: Float[np.ndarray, "4 times"], times: np.ndarray) -> list[Any]:
    """The weight of each node in the cubic through all four."""
    return [
        math.prod((times - nodes[j]) / (nodes[i] - nodes[j]) for j in range(4) if j != i) for i in range(4)
    ]


def _running_sum(rows: Float[Array, "rows channels"]) -> Float[Array, "rows+1 channels"]:
    return checks.namespace(rows).pad(rows.cumsum(0), ((1, 0), (0, 0)))
