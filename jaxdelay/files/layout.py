"""Where the data start in a file or a sheet, and which of the rows above them name the columns."""

import itertools
import re
import statistics
from collections.abc import Sequence

from .cells import is_blank, is_number, text, written
from .stamps import is_stamp

# Rows from the end of the sample that show what a row of data looks like.
TYPICAL_ROWS = 30
HEADER_ROWS = 5
UNIT = re.compile(
    r"[(\[].*[)\]]|[-=:_ ]*|%|(°|deg).?|[mnuμ]?s(ec)?|seconds|min|h+:m.*|[mk]?(V|A|N|W|m|Pa)(/.*)?"
)
COMMENT = re.compile(r"^(#+|%+(?=.)|//)\s*")


def data_start(rows: Sequence[Sequence[object]]) -> int | None:
    """The index of the first row of data among the first rows of a table, if there is one."""
    filled = [k for k, row in enumerate(rows) if any(map(text, row))]
    numeric = numeric_columns([rows[k] for k in filled[-TYPICAL_ROWS:]])

    def tally(index: int) -> tuple[int, int]:
        cells = [rows[index][k] for k in numeric if k < len(rows[index])]
        return sum(map(is_value, cells)), sum(map(is_word, cells))

    def clean(index: int) -> bool:
        values, words = tally(index)
        return values >= min(2, len(numeric)) and words == 0

    if not numeric:
        return None
    # Two clean rows together, since one alone may be a date or a list of gains among the titles.
    pairs = (k for k in range(len(filled) - 1) if clean(filled[k]) and clean(filled[k + 1]))
    first = next(pairs, next((k for k, index in enumerate(filled) if clean(index)), None))
    if first is None:
        return None
    # Rows just above that hold mostly numbers are data too, so that their bad cells get reported.
    # At the very top, such a row is a header of numbered channels.
    while first and (
        ((above := tally(filled[first - 1]))[0] > above[1] and (first > 1 or not above[1]))
        or _is_lost_sample(rows[filled[first - 1]])
    ):
        first -= 1
    numbered = first + 1 < len(filled) and _numbers_the_columns(rows[filled[first]], rows[filled[first + 1]])
    return filled[first + numbered]


def numeric_columns(rows: Sequence[Sequence[object]]) -> list[int]:
    """The columns that hold more values than words, in the rows that are richest in values."""
    kinds = [[1 if is_value(cell) else 0 if is_blank(cell) else -1 for cell in row] for row in rows]
    most = max((row.count(1) for row in kinds), default=0)
    columns = itertools.zip_longest(*(row for row in kinds if 2 * row.count(1) > most), fillvalue=0)
    return [k for k, column in enumerate(columns) if sum(column) > 0]


def header_rows(
    above: Sequence[Sequence[object]], data: Sequence[Sequence[object]]
) -> tuple[list[list[str]], int]:
    """The header (the names, the units below them, then any groups above) and the table's width."""
    length = statistics.mode(map(len, data))
    used = numeric_columns([row[:length] for row in data]) or [0]
    rows = [[written(cell) for cell in row] for row in above if _extent(row)][-HEADER_ROWS:]
    width = max(used[-1] + 1, statistics.mode(map(_extent, data)), *map(_extent, rows[-1:]))

    def score(index: int) -> tuple[int, int]:
        return len({rows[index][k] for k in used if not UNIT.fullmatch(text(rows[index][k]))}), index

    # A row with fewer cells than the data leaves open which name belongs to which column.
    wide = [k for k, row in enumerate(rows) if len(row) > used[-1]]
    named = [k for k in wide if 2 * sum(bool(rows[k][column]) for column in used) > len(used)]
    if not named:
        return [], width
    best = max(named, key=score)
    groups = [row for row in rows[:best][-1:] if sum(map(bool, row)) > 1 and not any(map(is_value, row))]
    width = max(width, _extent(rows[best]))
    header = [[COMMENT.sub("", row[0]), *row[1:], *[""] * width][:width] for row in rows[best:] + groups]
    return header, width


def titles(above: Sequence[Sequence[object]], header: list[list[str]]) -> list[int]:
    """The numbers of the rows above the data, unless there is just a row of names."""
    filled = [number for number, row in enumerate(above, 1) if _extent(row)]
    return filled if len(filled) > bool(header) else []


def _is_lost_sample(row: Sequence[object]) -> bool:
    """Whether a row holds only marks such as NaN. Dashes are a rule under the names."""
    return all(map(is_blank, row)) and any(text(cell).strip("-") for cell in row)


def _extent(row: Sequence[object]) -> int:
    """The length of a row without the empty cells at its end."""
    return max((k + 1 for k, cell in enumerate(row) if text(cell)), default=0)


def is_value(cell: object) -> bool:
    return is_number(cell) or is_stamp(cell)


def is_word(cell: object) -> bool:
    return not is_blank(cell) and not is_value(cell)


def _numbers_the_columns(row: Sequence[object], following: Sequence[object]) -> bool:
    """Whether a row is the header 0, 1, 2 ... that pandas gives to columns without names."""
    cells = [text(cell) for cell in row if text(cell)]
    counts = len(cells) > 2 and cells == [str(k) for k in range(len(cells))]
    return counts and not all(text(cell).lstrip("-").isdigit() for cell in following)
