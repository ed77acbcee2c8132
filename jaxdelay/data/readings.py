"""Readings that are not the plant's: spikes, sentinels such as -999, and a sensor that sticks or clips.

A short fault is bridged by a straight line. A longer one loses its rows, which leaves a gap in the run.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory

Column = Float[np.ndarray, " samples"]
Rows = Int[np.ndarray, " rows"]

# What loggers write for a missing value, but for its sign.
_SENTINELS = 999, 999.9, 9999, 99999, 32767, 32768, 65535
# Hampel's filter looks this far to each side, and so finds spikes of up to this many samples.
_REACH = 3
# A spike is this many times larger than nine in ten of a column's steps. For white noise that is 8 standard
# deviations.
_FAR = 3.5
# Noise of twice its resolution lets a sensor repeat itself this often about once in 1e8 samples.
_REPEATS = 10


class BadReadings(NamedTuple):
    """How many of each kind were left out of a log. A clipped sensor counts as stuck.

    `coarse` counts the sensors whose rounding exceeds their noise. Their readings are kept.
    """

    spikes: int = 0
    sentinels: int = 0
    stuck: int = 0
    coarse: int = 0

    def rows(self) -> list[tuple[str, str]]:
        """A line for a report, if there were any."""
        kinds = "in spikes", "with a value such as -999", "from a stuck or clipped sensor"
        parts = [f"{count:,} {kind}" for count, kind in zip(self[:3], kinds, strict=True) if count]
        rounded = f"{self.coarse} of the sensors round by more than their noise, which counts as noise too"
        return [("bad readings", f"left out: {', '.join(parts)}")] * bool(parts) + [
            ("quantisation", rounded)
        ] * bool(self.coarse)


def screened(runs: list[Trajectory]) -> tuple[list[Trajectory], BadReadings]:
    """The runs without their bad readings. Traced runs pass as they are."""
    if is_traced(runs):
        return runs, BadReadings()
    kept, counts = zip(*map(_screened, runs), strict=True)
    return list(kept), BadReadings(*np.sum(counts, 0).tolist())._replace(
        coarse=int(np.count_nonzero(resolutions(runs)))
    )


def resolutions(runs: list[Trajectory]) -> Float[np.ndarray, " columns"]:
    """The step of each sensor whose grid is so coarse that most changes are of one step or none."""
    found = np.zeros(runs[0].xs.shape[1])
    for j, column in enumerate([] if is_traced(runs) else max((run.xs for run in runs), key=len)[:20_000].T):
        steps = np.abs(np.diff(column))
        if (
            np.count_nonzero(steps) < min(0.7 * len(steps), len(steps) - _REPEATS)
            and len(levels := np.unique(column)) > 3
        ):
            step = np.median(gaps := np.diff(levels))
            found[j] = step * (
                np.mean(np.abs(gaps / step - 1) < 0.2) > 0.6 and np.median(steps[steps > 0]) < 1.5 * step
            )
    return found


def _screened(run: Trajectory) -> tuple[Trajectory, BadReadings]:
    counts, lost, mended = np.zeros(3, int), [], dict[str, np.ndarray]()
    for name in "xs", "us", "loads":
        table = getattr(run, name)
        for j, column in enumerate(() if table is None or len(table) <= 4 * _REPEATS else table.T):
            # An input may truly stand still, or pulse.
            faults = _faults(np.ascontiguousarray(column), sensor=name == "xs")
            if any(map(len, faults)):
                rows = np.unique(np.concatenate(faults))
                counts += list(map(len, faults))
                mended.setdefault(name, table.copy())[:, j] = _bridged(column, rows)
                lost += [part for part in _consecutive(rows) if len(part) > _REACH]
    if mended:
        kept = np.delete(np.arange(len(run.ts)), np.concatenate([*lost, np.zeros(0, int)]))
        if len(kept) < len(run.ts) / 4:
            raise JaxdelayError(
                f"Only {len(kept):,} of a run's {len(run.ts):,} rows are usable: in the others a sensor is "
                "stuck or clipped, or has a value such as -999. Check the sensor, or probe within its range."
            )
        tables = {name: getattr(run, name) for name in ("ts", "xs", "us", "loads", "outputs")} | mended
        run = run.filled(**{name: table[kept] for name, table in tables.items() if table is not None})
    return run, BadReadings(*counts)


def _faults(column: Column, sensor: bool) -> tuple[Rows, Rows, Rows]:
    """The rows of each kind in `BadReadings`."""
    sentinels, none = _sentinels(column), np.zeros(0, int)
    if not sensor:
        return none, sentinels, none
    column = _bridged(column, sentinels)
    steps = np.abs(np.diff(column))
    repeats = len(steps) - np.count_nonzero(steps)
    changes = steps[steps > 0] if repeats else steps
    if len(changes) < 4 * _REPEATS:
        return none, sentinels, none
    some = changes[:: 2 * (len(changes) // 2000) + 1]
    far = _FAR * np.partition(some, k := 9 * len(some) // 10)[k]
    stuck = np.setdiff1d(_stuck(column, steps, far), sentinels) if repeats >= _REPEATS else none
    spikes = _spikes(column, np.flatnonzero(steps > far), far) if steps.max() > far else none
    return spikes, sentinels, stuck


def _bridged(column: Column, rows: Rows) -> Column:
    if not 0 < len(rows) < len(column):
        return column
    good = np.delete(np.arange(len(column)), rows)
    return np.interp(np.arange(len(column)), good, column[good])


def _consecutive(rows: Rows) -> list[Rows]:
    return np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)


def _sentinels(column: Column) -> Rows:
    """Where it has such a value, or an enormous one, far outside the range of the others."""
    if max(-column.min(), column.max()) < _SENTINELS[0]:
        return np.zeros(0, int)
    marked = np.isin(np.abs(column), _SENTINELS) | (np.abs(column) > 1e30)
    rest = column[~marked]
    # An input that switches between two levels has no range to judge by.
    if not marked.any() or not len(rest) or not (width := np.ptp(rest)):
        return np.zeros(0, int)
    return np.flatnonzero(marked & (np.abs(column - np.median(rest)) > 3 * width))


def _around(column: Column, rows: Rows, reach: int) -> Float[np.ndarray, "*rows window"]:
    places = np.abs(rows[..., None] + np.arange(-reach, reach + 1))
    return column[np.minimum(places, 2 * (len(column) - 1) - places)]


def _spikes(column: Column, sharp: Rows, far: float) -> Rows:
    """By Hampel's filter, around the `sharp` steps: far from the running median."""
    rows = np.unique(np.clip(sharp[:, None] + np.arange(-1, _REACH), 0, len(column) - 1))
    excursions = np.abs(column[rows] - np.median(_around(column, rows, _REACH), 1))
    rows, excursions = (one[excursions > far] for one in (rows, excursions))
    # A jump or a burst of oscillation shows in the medians or in the neighbours' own excursions.
    near = _around(np.arange(len(column)), rows, 3 * _REACH)
    medians = np.median(_around(column, near, _REACH), 2)
    moving = np.abs(np.diff(medians[:, 2 * _REACH : -2 * _REACH])).max(1)
    restless = np.quantile(np.abs(column[near] - medians), 0.7, axis=1)
    return rows[excursions > np.maximum(2 * moving, 5 * restless)]


def _stuck(column: Column, steps: Column, far: float) -> Rows:
    """Where it repeats itself for longer than its noise allows, or stands and then jumps to catch up."""
    fresh = np.flatnonzero(np.r_[True, steps > 0, True])
    starts, lengths, readings = fresh[:-1], np.diff(fresh), column[fresh[:-1]]
    # The median sixth difference of white noise is 20 of its standard deviations.
    noise = np.median(np.abs(np.diff(readings[:10_000], 6))) / 20
    noisy = noise > max(2 * steps[steps > 0].min(), 1e-4 * readings.std())
    jumps = np.append(np.abs(np.diff(readings)) > 2 * far, False)
    # A slow sensor repeats every reading, and a run may start at rest. Neither is a fault.
    usual = np.quantile(np.repeat(lengths, lengths), 0.25)
    faulty = (lengths > _REPEATS * usual) & (starts > 0) & (noisy | jumps)
    return np.flatnonzero(np.repeat(faulty, lengths) & np.r_[False, steps == 0])
