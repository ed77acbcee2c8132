"""Logs saved as text: CSV, TSV and columns between spaces."""

import csv
import itertools
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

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


def read_text(path: Path, separator: str | None, encoding: str | None) -> Table:
    with path.open("rb") as raw:
        encoding = encoding or chardet.detect(raw.read(2**18), include_encodings=ENCODINGS)["encoding"]
    with path.open(encoding=encoding or "utf-8", errors="replace") as file:
        return _table(path, file, separator)


def _table(path: Path, file: TextIO, separator: str | None) -> Table:
    """The first lines give the layout, and pandas then reads the data in one call."""
    lines = list(itertools.islice(file, SAMPLE_ROWS))
    separator = separator or _separator(lines)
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
    decimal = decimal_mark(itertools.chain(*data))
    if decimal is None and separator == ";" and any("," in cell for cell in data[0]):
        decimal = ","

    # pandas reads a path on all cores, but miscounts lines that end in a bare carriage return.
    source = path if file.newlines in ("\n", "\r\n") else file
    file.seek(0)
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            source,
            sep=r"\s+" if separator == " " else separator,
            decimal="," if decimal == "," != separator else ".",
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
    file.seek(0)
    frame = _mended(path, frame.iloc[:, :width], data, itertools.islice(_split(file, separator), start, None))
    return Table(path.name, header, frame, "line", decimal)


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


def _mended(
    path: Path, frame: pd.DataFrame, data: list[list[str]], rows: Iterator[list[str]]
) -> pd.DataFrame:
    """Drop empty lines, and blank those that lack a cell, since their values may be in the wrong columns.

    pandas pads a short line, so the cells are counted in those `rows` whose last number is missing.
    """
    usual = statistics.mode(map(len, data))
    numeric = layout.numeric_columns([row[:usual] for row in data]) or [0]
    first, last = numeric[0], numeric[-1]
    open_ended = frame[pd.to_numeric(frame[last], errors="coerce").isna()]
    if open_ended.empty:
        return frame
    empty = open_ended.index[open_ended.isna().all(axis=1)]
    suspect = frame.index.isin(open_ended.index.drop(empty))
    short = [
        line
        for line, row in zip(frame.index[suspect], itertools.compress(rows, suspect), strict=False)
        # A note does not start with a value, and a line that has its last value lacks only text.
        if first < len(row) < usual
        and layout.is_value(row[first])
        and not any(map(layout.is_value, row[last:]))
    ]
    if len(short) > max(3, len(frame) // 10):
        raise JaxdelayError(
            f"{path.name} has {len(short):,} lines with fewer than {usual} values, such as line {short[0]}. "
            "Save it with the separators of its empty cells, which show what is missing."
        )
    return frame.drop(index=short).reindex(frame.index.drop(empty))
