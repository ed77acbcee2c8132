"""The rows of a table as samples, without its notes, its footer and its rows with blank cells."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ..results import JaxdelayError
from .cells import is_number, numbers, text
from .clock import Clock
from .table import Table

FOOTER_ROWS = 50
BLANKS = ("drop", "hold")


def read_rows(
    table: Table, columns: list[int], clock: Clock | None
) -> tuple[Int[np.ndarray, " rows"], Float[np.ndarray, "rows values"]]:
    """The number of each row of data, and its values in `columns` followed by the readings of its time."""
    checked = [*columns, *([clock.column] if clock else [])]
    # A blank or a word such as "Total" in a first column of numbers marks a footer, even if it is not chosen.
    guarded = 0 not in checked and all(map(is_number, table.sample[0].iloc[:3]))
    places, blocks, last, fault, notes = [], [], -1, None, 0
    for frame in table.chunks(clock.text_columns if clock else []):
        read = [numbers(frame[column], table.decimal) for column in columns]
        read += [clock.read(frame)] if clock else []
        # Column by column in memory, which makes the tests along each row faster.
        values, words = (np.vstack([array.T for array in part]).T for part in zip(*read, strict=True))
        worded, filled = words.any(axis=1), np.isfinite(values).any(axis=1)
        sound, note = filled & ~worded, worded & ~filled
        if guarded:
            lead, labelled = numbers(frame[0], table.decimal)
            sound, note = sound & np.isfinite(lead), (note & np.isnan(lead)) | (labelled & ~filled)
        rows = frame.index.to_numpy()
        last = rows[sound][-1] if sound.any() else last
        # Words beside numbers are a fault, unless no sound row follows. Alone they are a note or a header.
        if fault is None and (faulty := worded & ~note).any():
            fault = _fault(table, frame, checked, words, int(faulty.argmax()))
        if fault is not None and fault[0] < last:
            raise fault[1]
        notes += note.sum()
        places.append(rows[~note])
        blocks.append(values[~note] if note.any() else values)
    rows = np.concatenate(places)
    end = int(np.searchsorted(rows, last, "right"))
    if len(rows) - end > min(FOOTER_ROWS, (end + 1) // 2):
        if fault is not None:
            raise fault[1]
        end = len(rows)
    if end == 0 or notes > end + FOOTER_ROWS:
        raise JaxdelayError(
            f"Most rows of {table.source} have no numbers in the chosen columns. {table.listing()}"
        )
    return rows[:end], np.concatenate(blocks)[:end]


def _fault(
    table: Table, frame: pd.DataFrame, columns: list[int], words: Bool[np.ndarray, "rows columns"], row: int
) -> tuple[int, JaxdelayError]:
    column = columns[words[row].argmax()]
    cell = text(frame[column].iloc[row])
    cause = "is not a number or a time like the others. Correct the cell or leave it empty"
    if is_number(cell):
        cause = "leaves the decimal mark in doubt. Save the file with decimal points and no thousands marks"
    return frame.index[row], JaxdelayError(
        f"{table.where(frame.index[row])}: {cell!r} in {table.name(column)!r} {cause}."
    )


def complete_rows(
    table: Table,
    columns: list[int],
    values: Float[np.ndarray, "rows columns"],
    states: int,
    blanks: str | None,
) -> Bool[np.ndarray, " rows"]:
    """Which rows to keep. Columns that are written only when they change are filled in place."""
    written = np.isfinite(values)
    counts = written.sum(axis=0)
    if not counts.all():
        name = table.name(columns[counts.argmin()])
        raise JaxdelayError(f"The column {name!r} of {table.source} is empty. {table.listing()}")
    mostly_lost = 2 * written.all(axis=1).sum() < len(values)
    for k in range(len(columns)):
        on_change = blanks is None and k >= states and _written_on_change(values[:, k], mostly_lost)
        if blanks == "hold" or on_change:
            values[:, k] = pd.Series(values[:, k]).ffill()
    complete = np.isfinite(values).all(axis=1)
    if not complete.any() or (blanks is None and 2 * complete.sum() < len(values)):
        k = int(np.isfinite(values).sum(axis=0).argmin())
        raise JaxdelayError(
            f"Only {complete.sum():,} of the {len(values):,} rows of {table.source} are complete: "
            f"{table.name(columns[k])!r} is blank in {len(values) - counts[k]:,}. Pass blanks='hold' if a "
            "value stands until the next one is written, or blanks='drop' to keep only the complete rows."
        )
    return complete


def _written_on_change(column: Float[np.ndarray, " rows"], mostly_lost: bool) -> bool:
    """Whether no entry repeats the one before, and blanks follow many, unlike a channel that died.

    A smooth signal with dropouts looks the same, unless most rows are blank or it has only a few levels.
    """
    rows = np.flatnonzero(np.isfinite(column))
    if (np.diff(rows, append=len(column) + 1) > 1).mean() < 0.3 or not np.diff(column[rows]).all():
        return False
    return mostly_lost or 4 * len(np.unique(column[rows])) <= len(rows)
