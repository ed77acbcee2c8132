"""A log file as a trajectory."""

import collections
import os
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd

from .. import checks
from ..results import JaxdelayError
from ..trajectory import Trajectory
from .alignment import complete_rows, merged
from .clock import chosen_twice, find_clocks
from .columns import Channel, as_keys, choose
from .delimited import Dialect
from .formats import read_tables
from .rows import TIME, counted, data_rows, oldest_first
from .table import Key, Table
from .times import read_times, unit_of

Columns = Key | Sequence[Key]


class _Clock(NamedTuple):
    """A table's time column, or the interval between its rows."""

    table: Table
    column: int | None
    dt: float = 0.0


def read_log(
    path: str | os.PathLike | pd.DataFrame,
    *,
    states: Columns,
    inputs: Columns | None,
    loads: Columns | None = None,
    time: Columns | None = None,
    dt: float | Sequence[float] | None = None,
    time_unit: str | None = None,
    timezone: str | None = None,
    blanks: str | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Trajectory:
    """Read one experiment from a file or a DataFrame. Its `notes` say what was skipped, held or assumed.

    Times come back in seconds where the log gives their unit. Dates, clock times and epoch stamps count from
    the first row. Uneven sampling, repeated stamps and gaps are left as they are. Channels with clocks of
    their own are read at the times of the slowest.

    Args:
        path: A DataFrame, or a file of up to 8 GiB: text, a workbook, MATLAB, NumPy, HDF5, Parquet or JSON.
        states: The measured columns or tags, by name or by position from 0. A name may leave out its unit.
        inputs: Those of the inputs, likewise.
        loads: Those of measured disturbances, which a controller may read but cannot move.
        time: The column of the times, or several. By default they are found from the header and the values.
        dt: The interval between rows, in place of a time column, or one for each chosen column.
        time_unit: "ns", "us", "ms", "s", "min", "h" or "d", where the header does not say.
        timezone: The zone of local dates and times, such as "Europe/Berlin", if the clocks change in the log.
        blanks: "drop" drops rows with a blank cell, and "hold" repeats the cell above. By default rows are
            dropped, an input written only when it changes is held, and losing most of the rows is an error.
        sheet: The sheet of a workbook, or the file in a zip archive. By default, wherever the columns are.
        separator: The character between the values of a text file, where " " stands for any white space.
        decimal: The decimal mark, "." or ",", where no number shows it.
        encoding: The code page of a text file that is neither Unicode nor Western European.
    """
    for name, value, choices in ("blanks", blanks, ("drop", "hold")), ("decimal", decimal, (".", ",")):
        if value not in (None, *choices):
            raise JaxdelayError(f"`{name}` must be {choices[0]!r} or {choices[1]!r}, but is {value!r}.")
    if dt is not None and (time is not None or (checks.real_array("dt", dt) <= 0).any()):
        raise JaxdelayError("Give either `time` or a positive `dt`.")
    if time_unit is not None and not unit_of(time_unit):
        raise JaxdelayError(f"time_unit must be 'ns', 'us', 'ms', 's', 'min', 'h' or 'd', not {time_unit!r}.")
    roles, time = [as_keys(role) for role in (states, inputs, loads)], as_keys(time)
    if not roles[0]:
        raise JaxdelayError("`states` must name a column or more.")

    tables = read_tables(path, sheet, Dialect(separator, encoding, decimal))
    for table in tables:
        table.decimal = decimal or table.decimal
    found = choose(tables, [key for role in roles for key in role], time)
    x, u, w = ([channel for key in role for channel in found[key]] for role in roles)
    channels = x + u + w
    clocks = _clocks(channels, time, dt)
    parts, origins = zip(
        *(_samples(clock, columns, time_unit, timezone, blanks) for clock, columns in clocks.items()),
        strict=True,
    )
    samples = parts[0] if len(parts) == 1 else merged(parts, origins, channels)
    samples = complete_rows(samples, channels, len(x), blanks, own_clocks=len(parts) > 1)

    notes = [note for table, _ in channels for note in table.notes]
    ts = samples[TIME].to_numpy()
    if any(origins):
        ts = ts - ts[0]
        notes.append("The times count from the first row that was kept.")
    xs, us, ws = (
        np.column_stack([samples[channels.index(one)] for one in role]) if role else None
        for role in (x, u, w)
    )
    names = [[channel.name for channel in role] for role in (x, u, w)]
    log = Trajectory(
        ts, xs, us, loads=ws, state_names=names[0], input_names=names[1], load_names=names[2] or None
    )
    return log.noted(list(dict.fromkeys(notes)))


def _clocks(
    channels: list[Channel], time: list[Key], dt: float | Sequence[float] | None
) -> dict[_Clock, dict[int, int]]:
    """For each clock, the columns that it times, under their places among the channels."""
    if twice := [channel for channel in channels if channels.count(channel) > 1]:
        raise chosen_twice(twice[0].name)
    tables = dict.fromkeys(table for table, _ in channels)
    if dt is None:
        found = {
            table: find_clocks(table, [k for owner, k in channels if owner is table], time)
            for table in tables
        }
        clocks = [_Clock(table, found[table][column]) for table, column in channels]
    elif np.ndim(dt) == 0 and len({len(table.frame) for table in tables}) > 1:
        lengths = {channel.name: len(channel.table.frame) for channel in channels}
        raise JaxdelayError(f"The channels have different lengths, {lengths}. Give `dt` for each.")
    else:
        intervals = checks.shaped("dt", dt if np.ndim(dt) else [dt] * len(channels), (len(channels),))
        clocks = [
            _Clock(table, None, float(one)) for (table, _), one in zip(channels, intervals, strict=True)
        ]
    timed: dict[_Clock, dict[int, int]] = collections.defaultdict(dict)
    for place, clock in enumerate(clocks):
        timed[clock][place] = channels[place].column
    return timed


def _samples(
    clock: _Clock, columns: dict[int, int], time_unit: str | None, timezone: str | None, blanks: str | None
) -> tuple[pd.DataFrame, list[Decimal]]:
    """The channels of one clock, oldest first, and the instants from which their times may count."""
    table, origins = clock.table, list[Decimal]()
    read, labels = {k: table.numbers(k) for k in columns.values()}, list(columns)
    if clock.column is not None:
        read[clock.column], origins = read_times(table, clock.column, time_unit, timezone)
        labels.append(TIME)
    samples = data_rows(table, read).set_axis(labels, axis=1)
    for place, column in columns.items():
        if not np.isfinite(samples[place]).any():
            raise JaxdelayError(
                f"The column {table.name(column)!r} of {table.source} is empty. {table.listing()}"
            )
    if clock.column is None:
        return counted(table, samples, clock.dt, blanks), origins
    if 2 * samples[TIME].count() < samples[list(columns)].count().max():
        raise JaxdelayError(
            f"The time column {table.name(clock.column)!r} of {table.source} is blank in most rows. "
            "Name another with time=, or give the sampling interval with dt=."
        )
    return oldest_first(table, samples), origins
