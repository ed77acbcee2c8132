"""Logs saved as text: CSV, TSV and columns between spaces."""

import csv
import itertools
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import chardet
import clevercsv
import pandas as pd

from ..results import JaxdelayError
from . import layout
from .cells import decimal_mark, is_number
from .stamps import is_stamp
from .table import SAMPLE_ROWS, Table

# A file of numbers has too few letters to tell other code pages apart.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
# An epoch stamp that a double would round. Its column is kept as text.
LONG_NUMBER = re.compile(r"\d{10,}[.,]\d|\d{16}|.*e\+?(09|1\d)$", re.I)
# With this for a decimal mark, pandas leaves every number that has a mark as text.
NO_MARK = "\x01"
MAX_LINE = 10**6


class Dialect(NamedTuple):
    """What the user says about a text file."""

    separator: str | None
    encoding: str | None
    decimal: str | None


def read_text(path: Path, dialect: Dialect) -> Table:
    with path.open("rb") as raw:
        # A logger that loses power leaves zeros at the end.
        found = chardet.detect(raw.read(2**18).replace(bytes(4), b""), include_encodings=ENCODINGS)
    if not (encoding := dialect.encoding or found["encoding"]) and found["mime_type"] != "text/plain":
        raise JaxdelayError(
            f"{path.name} is not text, but {found['mime_type']}. Give it the extension of its format or, if "
            "that format is not read, export the log as CSV."
        )
    with path.open(encoding=encoding or "utf-8", errors="replace") as file:
        return _table(path, file, dialect)


def _table(path: Path, file: TextIO, dialect: Dialect) -> Table:
    """The first lines give the layout, and pandas then reads the data in one call."""
    lines = list(itertools.islice(_bounded_lines(path, file), SAMPLE_ROWS))
    separator = dialect.separator or _separator(lines)
    rows = list(_split(lines, separator))
    start = layout.data_start(rows)
    if start is None:
        raise JaxdelayError(
            f"{path.name} has no rows of numbers in its first {SAMPLE_ROWS:,} lines. Check the export, or "
            "name the separator with separator=."
        )
    above, data = rows[:start], [row for row in rows[start:] if any(row)][: layout.TYPICAL_ROWS]
    if separator == " ":
        above = [_spaced_names(line, data[0]) for line in lines[:start]]
    header, width = layout.header_rows(above, data)
    if not header and separator == ",":
        _refuse_split_decimals(path, above, data[0], start + 1)
    decimal = dialect.decimal or decimal_mark(itertools.chain(*rows[start:]))
    mark = NO_MARK if decimal == separator else decimal or ("." if separator == "," else NO_MARK)

    # pandas reads a path on all cores, but miscounts lines that end in a bare carriage return.
    source = path if file.newlines in ("\n", "\r\n") else file
    file.seek(0)
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            source,
            sep=r"\s+" if separator == " " else separator,
            decimal=mark,
            encoding=file.encoding,
            encoding_errors="replace",
            skiprows=start,
            # One spare column, where a line that has too many values shows.
            names=range(max(width, *map(len, rows[start:])) + 1),
            dtype={k: object for row in data for k, cell in enumerate(row) if LONG_NUMBER.match(cell)},
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    frame.index += start + 1
    _refuse_long_lines(path, frame.iloc[:, width:], width)
    words = (frame[k] for k in frame if frame[k].dtype.kind == "O")
    table = Table(path.name, header, frame.iloc[:, :width], "line")
    table.decimal = decimal or decimal_mark(itertools.chain(*words))
    table.usual_decimal = "," if separator == ";" else "."
    table.note_skipped(layout.titles(rows[:start], header), "titles and headers")
    file.seek(0)
    _mend(table, data, itertools.islice(_split(file, separator), start, None))
    return table


def _bounded_lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise JaxdelayError(
                f"{path.name} has a line of over {MAX_LINE:,} characters. Save a row for each sample."
            )
        yield line


def _separator(lines: list[str]) -> str:
    body = [line for line in lines[-100:] if re.search(r"\d", line) and not line.startswith("#")][-30:]
    dialect = clevercsv.Detector().detect("".join(body), delimiters=list(",;\t|"))
    return (dialect and dialect.delimiter) or " "


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    lines = (" ".join(line.split()) for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _spaced_names(line: str, data: list[str]) -> list[str]:
    """The names in a line above columns between spaces, where a name may hold spaces itself."""
    line = layout.COMMENT.sub("", line.strip())
    words = [name.strip('"') for name in re.findall(r'"[^"]*"|[^\s(\[]+(?:\s*[(\[].*?[)\]])?|\S+', line)]
    splits = (re.split(r"\s*[,;]\s*", line), words, re.split(r"\s{2,}|\t", line))
    # One name may stand over a date and its clock time.
    padded = (["date", *names] for names in splits if is_stamp(" ".join(data[:2])))
    return next((names for names in (*splits, *padded) if len(names) == len(data)), [])


def _refuse_split_decimals(path: Path, above: list[list[str]], row: list[str], line: int) -> None:
    """Unquoted decimal commas between commas would pass for a table of whole numbers under a title."""
    names = len(above[-1]) if above else 0
    if names > 1 and all(cell.strip().lstrip("-").isdigit() for cell in row):
        raise JaxdelayError(
            f"{path.name}, line {line}, has {len(row)} values ({','.join(row)}) under {names} names. If the "
            "commas are also decimal marks, save the file with semicolons. Else name every column."
        )


def _refuse_long_lines(path: Path, spare: pd.DataFrame, width: int) -> None:
    """A number past the last column means that the line's cells have shifted, or two lines have merged."""
    for line, cell in (item for _, cells in spare.items() for item in cells.dropna().items()):
        if is_number(cell):
            raise JaxdelayError(
                f"{path.name}, line {line}, has more than the {width} values of the other lines. Correct or "
                "delete that line."
            )


def _mend(table: Table, data: list[list[str]], rows: Iterator[list[str]]) -> None:
    """Drop empty lines, and blank those that lack a cell, since their values may be in the wrong columns.

    pandas pads a short line and reads NaN like an empty cell, so those `rows` whose last number is missing
    are looked at again.
    """
    frame, usual = table.frame, statistics.mode(map(len, data))
    numeric = layout.numeric_columns([row[:usual] for row in data]) or [0]
    first, last = numeric[0], numeric[-1]
    suspect = pd.to_numeric(frame[last], errors="coerce").isna()
    if not suspect.any():
        return
    spacing, empty, short = list[int](), list[int](), list[int]()
    for line, row in zip(frame.index[suspect], itertools.compress(rows, suspect), strict=False):
        if not any(map(str.strip, row)):
            (empty if len(row) > 1 else spacing).append(line)
        # A note does not start with a value, and a line that has its last value lacks only text.
        elif (
            first < len(row) < usual
            and layout.is_value(row[first])
            and not any(map(layout.is_value, row[last:]))
        ):
            short.append(line)
    if len(short) > max(3, len(frame) // 10):
        raise JaxdelayError(
            f"{table.source} has {len(short):,} lines with fewer than {usual} values, such as line "
            f"{short[0]}. Save it with the separators of its empty cells, which show what is missing."
        )
    table.note_skipped(short, f"fewer than {usual} values")
    table.frame, table.empty = frame.drop(index=short).reindex(frame.index.drop(spacing + empty)), empty
