"""The sheets of a workbook, with the values that they show."""

import contextlib
import datetime
import re
import warnings
import zipfile
from pathlib import Path

import pandas as pd
from python_calamine import CalamineWorkbook

from ..results import JaxdelayError
from . import layout
from .table import SAMPLE_ROWS, Table

# The built-in formats 9 and 10 are percentages too.
PERCENT_STYLE = re.compile(rb'%|numFmtId="(9|10)"')
# A percent sign scales the number, unless it is quoted or escaped.
PERCENT_FORMAT = re.compile(r'(?:"[^"]*"|\\.|[^"\\])*%')


def read_workbook(path: Path, sheet: str | None) -> list[Table]:
    """Each sheet that holds numbers, or the one named."""
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    if sheet is not None and sheet not in book.sheet_names:
        raise JaxdelayError(f"{path.name} has no sheet {sheet!r}. Its sheets are {book.sheet_names}.")
    tables = []
    for name in book.sheet_names if sheet is None else [sheet]:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        if (start := layout.data_start(rows[:SAMPLE_ROWS])) is None:
            continue
        header, width = layout.header_rows(rows[:start], rows[start : start + layout.TYPICAL_ROWS])
        frame = pd.DataFrame(rows[start:], index=range(start + 1, len(rows) + 1)).iloc[:, :width]
        filled = frame.ne("").any(axis=1)
        frame = frame.apply(lambda cells: cells.map(_elapsed) if cells.dtype.kind in "OM" else cells)
        table = Table(
            f"{path.name}, sheet {name!r}", header, frame[filled], sheet=name, empty=frame.index[~filled]
        )
        table.note_skipped(layout.titles(rows[:start], header), "titles and headers")
        tables.append(table)
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        for table in tables:
            table.notes.append(
                "In this format, a cell that shows 40% is read as 0.4. In xlsx and CSV it is 40."
            )
    elif (styles := zipfile.Path(path, "xl/styles.xml")).exists() and PERCENT_STYLE.search(
        styles.read_bytes()
    ):
        _show_percentages(path, tables)
    return tables


def _elapsed(cell: object) -> object:
    """A clock that passes 24 h shows as a date in the first year of the spreadsheet's calendar."""
    if not isinstance(cell, datetime.date) or cell.year > 1904:
        return cell
    stamp = pd.Timestamp(cell)
    # That calendar has a 29 February 1900.
    zero = (
        "1904-01-01"
        if cell.year == 1904
        else "1899-12-31"
        if stamp < pd.Timestamp("1900-03")
        else "1899-12-30"
    )
    return str(stamp - pd.Timestamp(zero))


def _show_percentages(path: Path, tables: list[Table]) -> None:
    """A cell that shows 40% holds 0.4, and is saved to CSV as 40%. Only openpyxl reads the cells' formats."""
    import openpyxl

    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),
        contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        for table in tables:
            (sheet := book[table.sheet]).reset_dimensions()
            shown: dict[int, dict[int, float]] = {}
            for row, cells in enumerate(sheet.iter_rows(max_col=table.width), 1):
                if row > SAMPLE_ROWS and not shown:
                    break
                for column, cell in enumerate(cells):
                    if type(cell.value) in (int, float) and PERCENT_FORMAT.match(cell.number_format):
                        shown.setdefault(column, {})[row] = float(f"{100 * cell.value:.15g}")
            for column, values in shown.items():
                cells, percent = table.frame[column], pd.Series(values).reindex(table.frame.index)
                table.frame[column] = cells.where(percent.isna(), percent)
                table.notes.append(f"Read the percentages in {table.name(column)!r} as shown, so 40% is 40.")
