"""Channels that were not all written at once, brought to one clock.

An input that is written when it changes is held. The rows are then the samples of the slowest channel, so
that nothing is made up between them, and a faster channel is read off at those times.
"""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..results import JaxdelayError
from .columns import Channel
from .rows import TIME

# A channel has a rate of its own if it has this many entries, evenly spaced.
FEWEST_SAMPLES = 20
# An interval of more than this many of a channel's usual ones is a gap, which is not bridged.
GAP = 5

Values = Float[np.ndarray, " entries"]


def merged(
    parts: Sequence[pd.DataFrame], origins: Sequence[list[Decimal]], channels: list[Channel]
) -> pd.DataFrame:
    """One row for each time of any clock. Where dates are in doubt, the clocks start as close as they can."""
    origins = [choices or [Decimal(0)] for choices in origins]
    nearest = ([min(one, key=lambda start: abs(start - anchor)) for one in origins] for anchor in origins[0])
    starts = min(nearest, key=lambda starts: max(starts) - min(starts))
    keyed = []
    for part, start in zip(parts, starts, strict=True):
        channel, known = channels[part.columns[0]], np.isfinite(part)
        sound = known[TIME] & known.drop(columns=TIME).any(axis=1)
        channel.table.note_skipped(part.index[known.any(axis=1) & ~sound], "no time or no value")
        part = part[sound]
        # Rounded so that 3 × 0.1 meets 0.3. Repeated stamps pair off in their order.
        ts = (part[TIME] + float(start - starts[0])).round(9)
        keyed.append(part.drop(columns=TIME).set_index([ts, ts.groupby(ts).cumcount()]))
        first, last = keyed[0].index[[0, -1]].get_level_values(0)
        if len(ts) > 1 and (ts.iloc[-1] < first or ts.iloc[0] > last):
            raise JaxdelayError(
                f"The times of {channel.name!r} and {channels[0].name!r} in {channel.table.source} do not "
                "overlap. Export both over the same period, with one unit and one spelling of the time."
            )
    samples = pd.concat(keyed, axis=1, sort=True)
    samples[TIME] = samples.index.get_level_values(0)
    return samples.reset_index(drop=True)


def complete_rows(
    samples: pd.DataFrame, channels: list[Channel], states: int, blanks: str | None, own_clocks: bool
) -> pd.DataFrame:
    """The rows that have a time and every value. The first `states` channels are states."""
    if (finite := np.isfinite(samples)).all(axis=None):
        return samples
    table, names, samples = channels[0].table, [channel.name for channel in channels], samples.where(finite)
    # The rows that there would be if nothing were missing.
    fullest = finite[list(range(len(names) if blanks == "hold" else states))].sum().idxmax()
    wanted = finite[fullest] | (not own_clocks)
    sparse = own_clocks or finite.all(axis=1).mean() < 0.5
    for k in (k for k in range(len(names)) if samples[k].hasnans):
        may_hold = k >= states and (blanks is None or own_clocks)
        if blanks == "hold" or (may_hold and _on_change(samples[k], wanted, sparse, own_clocks)):
            table.notes.append(
                f"Held each of the {finite[k].sum():,} entries of {names[k]!r} until the next."
            )
            samples[k] = samples[k].ffill()
    kept, half = samples[wanted].dropna(), wanted.sum() / 2
    enough = blanks is not None or len(kept) >= half
    if blanks != "hold" and (own_clocks or not enough):
        timed = samples[finite[TIME]]
        kept, slowest = _on_the_slowest_clock(timed, names, states, table.notes)
        has_a_rate = _has_a_rate(timed.dropna(subset=slowest)[TIME], kept[TIME], samples[TIME][wanted])
        enough = enough or has_a_rate or (own_clocks and len(kept) >= half)
    else:
        table.note_skipped(samples.index[wanted].difference(kept.index), "a blank cell, which leaves a gap")
    if kept.empty or not enough:
        blank = samples[wanted].drop(columns=TIME).isna().sum()
        raise JaxdelayError(
            f"Only {len(kept):,} of the {wanted.sum():,} rows of {table.source} are complete: "
            f"{names[blank.idxmax()]!r} is blank in {blank.max():,}. Pass blanks='hold' if a value stands "
            "until the next one is written, or blanks='drop' to keep only the complete rows."
        )
    return kept


def _has_a_rate(own: pd.Series, kept: pd.Series, wanted: pd.Series) -> bool:
    """Whether a channel's own times are even, and most of them were kept, over most of the log."""
    lasts = kept.max() - kept.min() >= (wanted.max() - wanted.min()) / 2
    return lasts and len(kept) >= max(FEWEST_SAMPLES, len(own) / 2) and _is_even(own.to_numpy())


def _on_the_slowest_clock(
    samples: pd.DataFrame, names: list[str], states: int, notes: list[str]
) -> tuple[pd.DataFrame, int]:
    entries = [samples[[TIME, k]].dropna().to_numpy().T for k in range(len(names))]
    intervals = [np.ptp(ts) and np.median(steps[steps > 0]) for ts, _ in entries for steps in [np.diff(ts)]]
    # A state's own readings are worth more than those of an input that is a little slower.
    slowest = max(range(len(names)), key=lambda k: intervals[k] * (1.5 if k < states else 1))
    kept = samples.dropna(subset=slowest)
    times = kept[TIME].to_numpy()
    for k, (ts, values) in enumerate(entries):
        # On the same clock, a blank is a lost reading.
        if kept[k].notna().mean() >= 0.9:
            continue
        before = np.maximum(np.searchsorted(ts, times, "right") - 1, 0)
        bridged = (times >= ts[0]) & (np.diff(ts, append=np.inf)[before] <= GAP * intervals[k])
        steps = k >= states and (np.mean(np.diff(values) == 0) > 0.5 or not _is_predictable(values))
        between = values[before] if steps else np.interp(times, ts, values)
        kept[k] = kept[k].where(kept[k].notna() | ~bridged, between)
        how = "its last value" if steps else "a straight line between its samples"
        notes.append(f"Read {names[k]!r} at the times of {names[slowest]!r}, by {how}.")
    complete = kept.dropna()
    counts = {name: len(ts) for name, (ts, _) in zip(names, entries, strict=True) if len(ts) > len(complete)}
    if counts:
        notes.append(
            f"Kept the {len(complete):,} times of {names[slowest]!r} at which every channel is known. The "
            f"log has {' and '.join(f'{count:,} samples of {name!r}' for name, count in counts.items())}."
        )
    return complete, slowest


def _on_change(cells: pd.Series, wanted: pd.Series, sparse: bool, own_clock: bool) -> bool:
    """Whether an input was written when it changed, unlike one that died, has dropouts or is sampled slowly.

    Blanks follow many of its entries, and none repeats the one before, except as a historian's sign of life.
    """
    rows, values = wanted.cumsum()[cells.notna()].to_numpy(), cells.dropna().to_numpy()
    even, changes, levels = _is_even(rows), np.diff(values), len(np.unique(values))
    followed_by_blanks = np.diff(rows, append=wanted.sum() + 2) > 1
    if followed_by_blanks.mean() < 0.3 or (not changes.all() and (even or not own_clock)):
        return False
    # Uneven samples of a smooth signal keep their direction, which steps do half of the time.
    turns = np.diff(np.sign(changes[changes != 0])) != 0
    smooth = _is_predictable(values) if even else len(turns) >= 8 and turns.mean() < 0.25
    return (levels <= 3 or not smooth) and (sparse or 4 * levels <= len(values))


def _is_even(ts: Values) -> bool:
    steps = np.diff(ts)
    return len(steps) > 0 and bool(np.mean(np.abs(steps - np.median(steps)) <= 0.4 * np.median(steps)) >= 0.9)


def _is_predictable(values: Values) -> bool:
    """Whether the two entries before each explain most of it, by an F test at the level 0.001.

    They explain a sinusoid at any rate of sampling, and nothing of random steps.
    """
    if len(values) < 7 or not np.ptp(values[2:]):
        return False
    lagged = np.lib.stride_tricks.sliding_window_view(values, 3)
    lagged = lagged - lagged.mean(axis=0)
    errors = lagged[:, 2] - lagged[:, :2] @ np.linalg.lstsq(lagged[:, :2], lagged[:, 2])[0]
    unexplained = errors.var() / lagged[:, 2].var()
    return bool(unexplained < min(0.5, 0.001 ** (2 / (len(lagged) - 3))))
