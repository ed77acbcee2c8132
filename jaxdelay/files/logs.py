"""A log file as a trajectory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .. import checks
from ..results import JaxdelayError
from ..trajectory import Trajectory
from . import binary
from .cells import numbers
from .clock import find_time, read_times, unit_of
from .rows import complete_rows, data_rows, oldest_first
from .table import Table

MAX_BYTES = 8 * 2**30
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Columns = str | int | Sequence[str | int]


def read_log(
    path: str | os.PathLike | pd.DataFrame,
    *,
    states: Columns,
    inputs: Columns | None,
    loads: Columns | None = None,
    time: str | int | None = None,
    dt: float | None = None,
    time_unit: str | None = None,
    blanks: str | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> Trajectory:
    """Read one experiment from a text file, a workbook, a MATLAB or NumPy file, or a DataFrame.

    Times come back in seconds where the log gives their unit. Dates, clock times and epoch stamps count from
    the first row. Uneven sampling, repeated stamps and gaps are left as they are.

    Args:
        path: The file, of at most 8 GiB, or a pandas DataFrame.
        states: The measured columns, by name or by position from 0. A name may leave out its unit.
        inputs: The columns of the inputs, likewise.
        loads: The columns of measured disturbances, which a controller may read but cannot move.
        time: The column of the times. By default it is found from the header and the values.
        dt: The interval between rows, in place of a time column.
        time_unit: "ns", "us", "ms", "s", "min", "h" or "d", where the header does not say.
        blanks: "drop" drops rows with a blank cell, and "hold" repeats the cell above. By default rows are
            dropped, an input written only when it changes is held, and losing most of the rows is an error.
        sheet: The sheet of a workbook. By default it is the first that has the columns.
        separator: The character between the values of a text file, where " " stands for any white space.
        encoding: The code page of a text file that is neither Unicode nor Western European.
    """
    if blanks not in (None, "drop", "hold"):
        raise JaxdelayError(f"blanks must be 'drop' or 'hold', but is {blanks!r}.")
    if dt is not None and (time is not None or checks.shaped("dt", dt, ()) <= 0):
        raise JaxdelayError(f"Give either time or a positive dt, not time={time!r} with dt={dt!r}.")
    if time_unit is not None and not unit_of(time_unit):
        raise JaxdelayError(f"time_unit must be 'ns', 'us', 'ms', 's', 'min', 'h' or 'd', not {time_unit!r}.")
    table, x, u, w, t = _choose(_tables(path, sheet, separator, encoding), states, inputs, loads, time)
    columns = {k: numbers(table.frame[k], table.decimal) for k in x + u + w}
    if dt is None:
        clock = t[0] if t else find_time(table, x + u + w)
        columns[clock], calendar = read_times(table, clock, time_unit)
    samples = data_rows(table, columns)
    if dt is not None:
        clock, calendar = table.width, False
        samples[clock] = np.arange(len(samples)) * np.asarray(dt, float)
    samples = oldest_first(table, complete_rows(table, samples, x, u + w, clock, blanks), clock)
    ts = samples[clock].to_numpy()
    return Trajectory(
        ts - (ts[0] if calendar else 0),
        np.column_stack([samples[k] for k in x]),
        np.column_stack([samples[k] for k in u]) if u else None,
        loads=np.column_stack([samples[k] for k in w]) if w else None,
        load_names=[table.name(k) for k in w] if w else None,
        state_names=[table.name(k) for k in x],
        input_names=[table.name(k) for k in u],
    )


def _tables(
    source: str | os.PathLike | pd.DataFrame, sheet: str | None, separator: str | None, encoding: str | None
) -> Iterator[Table]:
    if isinstance(source, pd.DataFrame):
        yield from binary.read_frame(source)
        return
    if not isinstance(source, str | os.PathLike):
        raise JaxdelayError(f"path must be a file's path or a DataFrame, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise JaxdelayError(f"There is no file at {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise JaxdelayError(f"{path.name} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it.")
    suffix = path.suffix.lower()
    try:
        if suffix in WORKBOOKS:
            yield from binary.read_workbook(path, sheet)
        elif suffix == ".mat":
            yield from binary.read_matlab(path)
        elif suffix in (".npz", ".npy"):
            yield from binary.read_numpy(path)
        else:
            from .delimited import read_text

            yield read_text(path, separator, encoding)
    except JaxdelayError, ImportError:
        raise
    except pd.errors.ParserError as error:
        raise JaxdelayError(
            f"{path.name} has a line with too many values or an unclosed quote. Correct or delete it. {error}"
        ) from None
    except Exception as error:
        # Each reader has errors of its own for a damaged file.
        raise JaxdelayError(
            f"{path.name} cannot be read: {error}. Check that it is whole and that its extension is right."
        ) from error


def _choose(
    tables: Iterator[Table],
    states: Columns,
    inputs: Columns | None,
    loads: Columns | None,
    time: str | int | None,
) -> tuple[Table, list[int], list[int], list[int], list[int]]:
    """The first sheet or set of variables that has the columns, and their positions in it."""
    errors = []
    for table in tables:
        try:
            x, u, w, t = map(table.find, (states, inputs, loads, time))
        except JaxdelayError as error:
            errors.append(str(error))
            continue
        if not x or len(t) > 1:
            raise JaxdelayError(f"states must name a column or more, and time at most one. {table.listing()}")
        chosen = x + u + w + t
        if twice := [column for column in chosen if chosen.count(column) > 1]:
            raise JaxdelayError(
                f"The column {table.name(twice[0])!r} is chosen twice. Name each once among states, "
                "inputs, loads and time."
            )
        return table, x, u, w, t
    raise JaxdelayError(
        "\n".join(errors)
        or "The file holds no columns of numbers. Save MATLAB tables and timeseries as arrays, or as CSV."
    )
