"""Which rows of a table are samples: not its notes, its footer or its rows with blank cells."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..results import JaxdelayError
from .cells import Column, is_number, numbers, text
from .table import Table

FOOTER_ROWS = 50


def data_rows(table: Table, columns: dict[int, Column]) -> pd.DataFrame:
    """The values of the columns, without notes, repeated headers and the footer.

    Words beside numbers are a fault, unless no sound row follows. Alone in a row they are a note.
    """
    filled = np.any([np.isfinite(column.values) for column in columns.values()], axis=0)
    worded = np.any([column.words for column in columns.values()], axis=0)
    sound, note = filled & ~worded, worded & ~filled
    # A blank or a word such as "Total" in a first column of numbers marks a footer, even if it is not chosen.
    if 0 not in columns and all(map(is_number, table.frame[0].iloc[:3])):
        lead = numbers(table.frame[0], table.decimal)
        sound &= np.isfinite(lead.values)
        note = (note & np.isnan(lead.values)) | (lead.words & ~filled)
    data = ~note
    end = len(sound) - sound[::-1].argmax()
    if data[end:].sum() <= min(FOOTER_ROWS, (end + 1) // 2):
        data[end:] = False
    if (faulty := worded & data).any():
        row = int(faulty.argmax())
        raise _fault(table, row, next(k for k, column in columns.items() if column.words[row]))
    if not data.any() or np.count_nonzero(note) > np.count_nonzero(data) + FOOTER_ROWS:
        raise JaxdelayError(
            f"Most rows of {table.source} have no numbers in the chosen columns. {table.listing()}"
        )
    return pd.DataFrame({k: column.values for k, column in columns.items()}, table.frame.index, copy=False)[
        data
    ]


def _fault(table: Table, row: int, column: int) -> JaxdelayError:
    cell = text(table.frame[column].iloc[row])
    cause = "is not a number or a time like the others. Correct the cell or leave it empty"
    if is_number(cell):
        cause = "leaves the decimal mark in doubt. Save the file with decimal points and no thousands marks"
    return JaxdelayError(
        f"{table.where(table.frame.index[row])}: {cell!r} in {table.name(column)!r} {cause}."
    )


def complete_rows(
    table: Table, samples: pd.DataFrame, states: list[int], inputs: list[int], clock: int, blanks: str | None
) -> pd.DataFrame:
    """The rows that have a time and every value, once the columns that are held have been filled."""
    written, chosen = np.isfinite(samples), states + inputs
    if written.all(axis=None):
        return samples
    mostly_lost = written[chosen].all(axis=1).mean() < 0.5
    for k in chosen:
        if not written[k].any():
            raise JaxdelayError(f"The column {table.name(k)!r} of {table.source} is empty. {table.listing()}")
        on_change = blanks is None and k in inputs and _written_on_change(samples[k].to_numpy(), mostly_lost)
        if blanks == "hold" or on_change:
            samples[k], written[k] = samples[k].where(written[k]).ffill(), written[k].cummax()
    complete = written[chosen].all(axis=1)
    if not complete.any() or (blanks is None and complete.mean() < 0.5):
        k = written[chosen].sum().idxmin()
        raise JaxdelayError(
            f"Only {complete.sum():,} of the {len(complete):,} rows of {table.source} are complete: "
            f"{table.name(k)!r} is blank in {(~written[k]).sum():,}. Pass blanks='hold' if a value stands "
            "until the next one is written, or blanks='drop' to keep only the complete rows."
        )
    if written[clock].mean() < 0.5 or not written[clock][complete].any():
        raise JaxdelayError(
            f"The time column {table.name(clock)!r} of {table.source} is blank in most rows. Name another "
            "with time=, or give the sampling interval with dt=."
        )
    return samples[complete & written[clock]]


def _written_on_change(values: Float[np.ndarray, " rows"], mostly_lost: bool) -> bool:
    """Whether no entry repeats the one before, and blanks follow many, unlike a channel that died.

    A smooth signal with dropouts looks the same, unless most rows are blank or it has only a few levels.
    """
    rows = np.flatnonzero(np.isfinite(values))
    if (np.diff(rows, append=len(values) + 1) > 1).mean() < 0.3 or not np.diff(values[rows]).all():
        return False
    return mostly_lost or 4 * len(np.unique(values[rows])) <= len(rows)


def oldest_first(table: Table, samples: pd.DataFrame, clock: int) -> pd.DataFrame:
    ts = samples[clock].to_numpy()
    rises, falls = ts[1:] > ts[:-1], ts[1:] < ts[:-1]
    direction, back = (-1, rises) if np.count_nonzero(falls) > np.count_nonzero(rises) else (1, falls)
    if back.any():
        k = int(back.argmax())
        raise JaxdelayError(
            f"{table.where(samples.index[k + 1])}: the time turns back, from {ts[k]:.12g} to {ts[k + 1]:.12g}"
            ". If a new run starts there, split the log and pass the runs as a list. Else sort the rows."
        )
    return samples.iloc[::direction]
