"""What every format of log is read into, and how its columns are looked up."""

import dataclasses
import re
from collections.abc import Sequence

import pandas as pd

from ..results import JaxdelayError
from .cells import Column, numbers, text, written

# The rows by which the layout and the time column are judged.
SAMPLE_ROWS = 1000
UNIT_SUFFIX = re.compile(r"\s*(\(.*\)|\[.*\]|\{.*\}|\s/\s?\S+|/\S+|\sin\s\S+)$")
# What a channel's values are called where its name stands elsewhere.
VALUE_NAME = re.compile(r"\w*values?|val|data|samples|readings?|(mess)?wert|valeur|valor", re.I)

Key = str | int


@dataclasses.dataclass(eq=False)
class Table:
    """Rows of cells under a header. The frame numbers its columns from 0, its rows as the user would."""

    source: str
    # The row of names first, then any rows of units or other names. Empty without a header.
    header: list[list[str]]
    frame: pd.DataFrame
    row_word: str = "row"
    sheet: str = ""
    # The decimal mark that the file shows, and the one that is usual with its separator.
    decimal: str | None = None
    usual_decimal: str = "."
    # Keys that are not in the header: the matrices of a MATLAB or NumPy file, a DataFrame's integer labels.
    aliases: dict[Key, list[int]] = dataclasses.field(default_factory=dict)
    # Rows of empty cells, which may be spacing or lost samples. They are not in the frame.
    empty: Sequence[int] = ()
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, frame: pd.DataFrame, source: str) -> Table:
        """An index that could hold the times becomes the last column."""
        levels = map(frame.columns.get_level_values, range(frame.columns.nlevels))
        header = [[written(name) for name in level] for level in levels]
        labels: dict[Key, list[int]] = {name: [k] for k, name in enumerate(frame) if isinstance(name, int)}
        indices = [frame.index.get_level_values(k) for k in range(frame.index.nlevels)]
        frame = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(drop=True)
        for index in indices:
            if index.name is not None or index.dtype.kind in "fmM":
                frame[frame.shape[1]] = index
                header = [[*row, "time" if index.name is None else written(index.name)] for row in header]
        if frame.empty:
            raise JaxdelayError(f"{source} is empty.")
        return cls(source, header, frame, aliases=labels)

    @property
    def width(self) -> int:
        return self.frame.shape[1]

    def labels(self, column: int) -> list[str]:
        """Everything that the header says about a column, its name first."""
        return [row[column] for row in self.header if row[column]]

    def name(self, column: int) -> str:
        return next(iter(self.labels(column)), f"column {column}")

    def numbers(self, column: int, rows: int | None = None) -> Column:
        return numbers(self.frame[column].iloc[:rows], self.decimal, self.usual_decimal)

    def where(self, row: int) -> str:
        return f"{self.source}, {self.row_word} {row}"

    def note_skipped(self, rows: Sequence[int], reason: str) -> None:
        if len(rows):
            places = f"{self.row_word}{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:3]))}"
            more = f" and {len(rows) - 3:,} more" if len(rows) > 3 else ""
            self.notes.append(
                f"Skipped {places}{more}{self.sheet and f' of sheet {self.sheet!r}'}: {reason}."
            )

    def listing(self) -> str:
        if not self.header:
            return f"It has no header that fits its {self.width} columns: give positions, counted from 0."
        return "Its columns are " + ", ".join(f"{k}: {self.name(k)!r}" for k in range(self.width)) + "."

    def find(self, key: Key) -> list[int]:
        """The columns of this name, or else the one at this position. Empty if there is none."""
        if named := self.named(key):
            return named
        fits = re.fullmatch(r"-?\d+", str(key).strip()) and -self.width <= int(key) < self.width
        return [int(key) % self.width] if fits else []

    def named(self, key: Key) -> list[int]:
        if key in self.aliases or not isinstance(key, str):
            return self.aliases.get(key, [])
        found = matching(key, self.header)
        if not found and self.sheet and folded(key).startswith(prefix := folded(self.sheet) + "."):
            found = matching(folded(key).removeprefix(prefix), self.header)
        if len(found) > 1:
            raise JaxdelayError(
                f"{key!r} fits the columns {found} of {self.source}. Give the full name or the position. "
                f"{self.listing()}"
            )
        return found


def matching(key: str, rows: Sequence[Sequence[str]]) -> list[int]:
    """The places of this name, under the strictest spelling that any row has."""
    spellings = [(text, text), (text, bare), (folded, folded), (folded, lambda name: folded(bare(name)))]
    for spell_key, spell_name in spellings:
        for row in rows:
            if found := [k for k, name in enumerate(row) if name and spell_name(name) == spell_key(key)]:
                return found
    return []


def bare(name: str) -> str:
    """A column's name without its unit."""
    return UNIT_SUFFIX.sub("", text(name))


def folded(name: str) -> str:
    """A name without case and spacing, and with a point between the parts of a path."""
    return re.sub(r"[/!]", ".", re.sub(r"[\s_]+", "", text(name).casefold()).lstrip("/"))
