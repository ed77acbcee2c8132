"""Which rows of a table are samples, and not its notes or its footer, and their order in time."""

import numpy as np
import pandas as pd

from ..results import JaxdelayError
from .cells import Column, is_number, text
from .table import Table

FOOTER_ROWS = 50
# The label of the times among the channels, which are numbered from 0.
TIME = -1


def data_rows(table: Table, columns: dict[int, Column]) -> pd.DataFrame:
    """The values of the columns, without notes, repeated headers and the footer.

    Words beside numbers are a fault, unless no sound row follows. Alone in a row they are a note.
    """
    for k, column in columns.items():
        if column.doubtful is not None:
            raise _fault(
                table, column.doubtful, k, "leaves the decimal mark in doubt. Pass decimal='.' or decimal=','"
            )
    filled = np.any([np.isfinite(column.values) for column in columns.values()], axis=0)
    worded = np.any([column.words for column in columns.values()], axis=0)
    sound, note, totals = filled & ~worded, worded & ~filled, worded
    # A word such as "Total" in a first column of numbers marks a footer, even if that is not chosen.
    if 0 not in columns and all(map(is_number, table.frame[0].iloc[:3])):
        lead = table.numbers(0)
        note = (note & np.isnan(lead.values)) | (lead.words & ~filled)
        # A word that repeats is the column's value.
        totals = worded | (lead.words & table.frame[0][lead.words & filled].is_unique)
    # The same word in every column, such as ERR, stands for readings.
    cells = table.frame.loc[note & worded, list(columns)].to_numpy(object)
    note[note & worded] = [
        not (len(row) > 1 and len(set(map(text, row))) == 1 and text(row[0]).isalpha()) for row in cells
    ]
    end = len(sound) - (sound & ~totals)[::-1].argmax()
    if totals[end:].any() and np.count_nonzero(~note[end:]) <= min(FOOTER_ROWS, (end + 1) // 2):
        note[end:] = True
    if (faulty := worded & ~note).any():
        row = int(faulty.argmax())
        k = next(k for k, column in columns.items() if column.words[row])
        raise _fault(
            table, row, k, "is not a number or a time like the others. Correct the cell or leave it empty"
        )
    if note.all() or np.count_nonzero(note) > np.count_nonzero(~note) + FOOTER_ROWS:
        raise JaxdelayError(
            f"Most rows of {table.source} have no numbers in the chosen columns. {table.listing()}"
        )
    table.note_skipped(table.frame.index[note], "notes, repeated headers or a footer")
    for k, column in columns.items():
        if column.assumed:
            table.notes.append(
                f"Took the mark in {column.assumed!r}, in {table.name(k)!r}, for a decimal mark. If "
                "it is not, give decimal=."
            )
    samples = pd.DataFrame({k: column.values for k, column in columns.items()}, table.frame.index, copy=False)
    return samples[~note] if note.any() else samples


def _fault(table: Table, row: int, column: int, cause: str) -> JaxdelayError:
    cell = text(table.frame[column].iloc[row])
    return JaxdelayError(
        f"{table.where(table.frame.index[row])}: {cell!r} in {table.name(column)!r} {cause}."
    )


def counted(table: Table, samples: pd.DataFrame, dt: float, blanks: str | None) -> pd.DataFrame:
    """The samples with the times 0, dt, 2 dt and so on. A lost one keeps its place."""
    empty = pd.Index(table.empty, int)
    if len(empty := empty[empty < samples.index[-1]]):
        if blanks is None:
            raise JaxdelayError(
                f"{table.where(empty[0])} has only empty cells, and no time says whether a sample was lost "
                "there. If so, pass blanks='drop' to leave a gap. If not, delete such rows."
            )
        samples = samples.reindex(samples.index.union(empty))
    samples[TIME] = np.arange(len(samples)) * dt
    return samples


def oldest_first(table: Table, samples: pd.DataFrame) -> pd.DataFrame:
    ts = samples[TIME][np.isfinite(samples[TIME]) & samples.drop(columns=TIME).notna().any(axis=1)]
    rises, falls = (steps := np.diff(ts)) > 0, steps < 0
    newest_first = np.count_nonzero(falls) > np.count_nonzero(rises)
    if (back := rises if newest_first else falls).any():
        k = int(back.argmax())
        an_hour = 1800 <= abs(steps[k]) <= 3600
        summer = " If summer time ends there, name the zone with timezone=." if an_hour else ""
        raise JaxdelayError(
            f"{table.where(ts.index[k + 1])}: the time turns back, from {ts.iloc[k]:.12g} to "
            f"{ts.iloc[k + 1]:.12g}.{summer} If a new run starts there, split the log into one for each run. "
            "Else sort the rows."
        )
    if newest_first:
        table.notes.append("Turned the log round, since its newest row is first.")
    return samples.iloc[::-1] if newest_first else samples
