"""What every format of log is read into, and how its columns are looked up."""

import dataclasses
import difflib
import re
from typing import Any

import numpy as np
import pandas as pd

from ..results import JaxdelayError
from .cells import text

# The rows by which the layout and the time column are judged.
SAMPLE_ROWS = 1000
UNIT_SUFFIX = re.compile(r"\s*(\(.*\)|\[.*\]|\{.*\}|\s/\s?\S+|/\S+|\sin\s\S+)$")


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of cells under a header. The frame numbers its columns from 0, its rows as the user would."""

    source: str
    # The row of names first, then any rows of units or group names. Empty without a header.
    header: list[list[str]]
    frame: pd.DataFrame
    row_word: str = "row"
    decimal: str | None = None
    # Keys that are not in the header: the matrices of a MATLAB or NumPy file, a DataFrame's integer labels.
    aliases: dict[Any, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.frame.shape[1]

    def labels(self, column: int) -> list[str]:
        """Everything that the header says about a column, its name first."""
        return [row[column] for row in self.header if row[column]]

    def name(self, column: int) -> str:
        return next(iter(self.labels(column)), f"column {column}")

    def where(self, row: int) -> str:
        return f"{self.source}, {self.row_word} {row}"

    def listing(self) -> str:
        if not self.header:
            return f"It has no header that fits its {self.width} columns: give positions, counted from 0."
        return "Its columns are " + ", ".join(f"{k}: {self.name(k)!r}" for k in range(self.width)) + "."

    def find(self, keys: Any) -> list[int]:
        """The positions of one column or a list of them, each given by name or position."""
        if keys is None:
            return []
        keys = keys if np.iterable(keys) and not isinstance(keys, str) else [keys]
        return [column for key in keys for column in self._find(key)]

    def _find(self, key: Any) -> list[int]:
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise JaxdelayError(f"A column is given by its name or its position, not by {key!r}.")
        if named := self.aliases.get(key) or (isinstance(key, str) and self._named(key)):
            return named
        if re.fullmatch(r"-?\d+", str(key).strip()) and -self.width <= int(key) < self.width:
            return [int(key) % self.width]
        close = difflib.get_close_matches(str(key), [self.name(k) for k in range(self.width)], n=1)
        hint = f" Did you mean {close[0]!r}?" if close and self.header else ""
        raise JaxdelayError(f"{self.source} has no column {key!r}.{hint} {self.listing()}")

    def _named(self, key: str) -> list[int]:
        """The one column of this name, under the strictest spelling that any column has."""
        spellings = [(text, text), (text, bare), (_folded, _folded), (_folded, lambda s: _folded(bare(s)))]
        for spell_key, spell_name in spellings:
            for row in self.header:
                found = [k for k, name in enumerate(row) if name and spell_name(name) == spell_key(key)]
                if len(found) > 1:
                    raise JaxdelayError(
                        f"{key!r} fits the columns {found} of {self.source}. Give the full name or the "
                        f"position. {self.listing()}"
                    )
                if found:
                    return found
        return []


def bare(name: str) -> str:
    """A column's name without its unit."""
    return UNIT_SUFFIX.sub("", text(name))


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", "", text(name).casefold())
