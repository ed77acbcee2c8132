"""From a file to its tables, by its extension."""

import bz2
import contextlib
import gzip
import json
import lzma
import math
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from ..results import JaxdelayError
from .delimited import Dialect, read_text
from .table import Table
from .variables import tables_of
from .workbook import read_workbook

MAX_BYTES = 8 * 2**30
# A stream is judged by its rate of expansion once this much has come out. No log of that size shrinks more.
TRIAL_BYTES, MAX_RATIO = 2**27, 500
WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
NOT_READ = {
    ".rda .rdata .rds": "R data",
    ".pkl .pickle": "a Python pickle, which could run code",
    ".tdms .tdm": "LabVIEW's TDMS",
    ".mf4 .mdf": "ASAM MDF",
    ".db .sqlite .sqlite3 .mdb .accdb": "a database",
    ".bag .mcap .db3": "a ROS bag",
    ".tar .tgz .7z .rar": "an archive other than zip",
    ".xml .html .htm": "XML or HTML",
    ".mldatx .slx .fig": "a Simulink or MATLAB document",
}


def read_tables(source: str | os.PathLike | pd.DataFrame, sheet: str | None, dialect: Dialect) -> list[Table]:
    if isinstance(source, pd.DataFrame):
        return [Table.of(source, "The DataFrame")]
    if not isinstance(source, str | os.PathLike):
        raise JaxdelayError(f"path must be a file's path or a DataFrame, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise JaxdelayError(f"There is no file at {path}. Check the path.")
    _require_small(path, path.stat().st_size)
    try:
        with _unpacked(path, sheet) as plain:
            return _read(plain, sheet, dialect)
    except JaxdelayError, MemoryError:
        raise
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        raise JaxdelayError(f"Reading {path.name} needs another library: pip install {library}") from error
    except pd.errors.ParserError as error:
        raise JaxdelayError(
            f"{path.name} has a line with too many values or an unclosed quote. Correct or delete it. {error}"
        ) from None
    except Exception as error:
        # Each reader has errors of its own for a damaged file.
        raise JaxdelayError(
            f"{path.name} cannot be read: {error}. Check that it is whole and that its extension is right."
        ) from error


def _require_small(path: Path, size: float) -> None:
    if size > MAX_BYTES:
        raise JaxdelayError(f"{path.name} holds more than the limit of {MAX_BYTES >> 30} GiB. Split it.")


def _read(path: Path, sheet: str | None, dialect: Dialect) -> list[Table]:
    suffix = path.suffix.lower()
    for suffixes, kind in NOT_READ.items():
        if suffix in suffixes.split():
            raise JaxdelayError(f"{path.name} is {kind}. That format is not read: export the log as CSV.")
    if suffix in (*WORKBOOKS, ".npz") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _require_small(path, sum(member.file_size for member in archive.infolist()))
    if suffix in WORKBOOKS:
        return read_workbook(path, sheet)
    return READERS[suffix](path) if suffix in READERS else [read_text(path, dialect)]


@contextlib.contextmanager
def _unpacked(path: Path, member: str | None) -> Iterator[Path]:
    """A plain file that can be read more than once, in place of a pipe or a compressed file."""
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in (*DECOMPRESSORS, ".zip"):
        yield path
        return
    with path.open("rb") as raw, tempfile.TemporaryDirectory() as folder:
        stream: IO[bytes]
        if suffix == ".zip":
            name, stream = _member(path, zipfile.ZipFile(raw), member)
        else:
            name, stream = (
                (path.stem, DECOMPRESSORS[suffix](raw)) if suffix in DECOMPRESSORS else (path.name, raw)
            )
        with stream, (plain := Path(folder, name)).open("wb") as file:
            while file.write(stream.read(2**20)):
                _require_small(path, size := file.tell())
                if size > TRIAL_BYTES and suffix in DECOMPRESSORS and raw.seekable():
                    _require_modest(path, size / raw.tell())
        yield plain


def _require_modest(path: Path, ratio: float) -> None:
    _require_small(path, ratio * path.stat().st_size)
    if ratio > MAX_RATIO:
        raise JaxdelayError(
            f"{path.name} expands more than the limit of {MAX_RATIO:,} times. Unpack it, if it is a log."
        )


def _member(path: Path, archive: zipfile.ZipFile, chosen: str | None) -> tuple[str, IO[bytes]]:
    # macOS adds a hidden twin of each file.
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.\w", name)]
    if len(names) != 1 and chosen not in names:
        raise JaxdelayError(f"{path.name} holds the files {names}. Name the log with sheet=.")
    member = archive.getinfo(chosen if chosen in names else names[0])
    _require_small(path, member.file_size)
    return Path(member.filename).name, archive.open(member)


def _zstandard(raw: IO[bytes]) -> IO[bytes]:
    from compression import zstd  # Python may be built without it.

    return zstd.open(raw)  # type: ignore[return-value]


def _matlab(path: Path) -> list[Table]:
    import pymatreader

    _require_small(path, sum(8 * math.prod(shape) for _, shape, _ in pymatreader.whosmat(path)))
    # It warns of each object that it leaves out. The refusal says so if the log was among them.
    with warnings.catch_warnings(action="ignore"):
        return tables_of(path.name, pymatreader.read_mat(path))


def _numpy(path: Path) -> list[Table]:
    with path.open("rb") as file:
        stored = np.load(file)
        return tables_of(path.name, {"data": stored} if isinstance(stored, np.ndarray) else dict(stored))


def _hdf5(path: Path) -> list[Table]:
    import h5py

    with h5py.File(path, "r") as file:
        file.visit((names := list[str]()).append)
        sets = {name.replace("/", "."): file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        if any("pandas_type" in one.parent.attrs for one in sets.values()):
            raise JaxdelayError(
                f"{path.name} is in pandas' own layout. Pass pandas.read_hdf(path) for the path."
            )
        _require_small(path, sum(one.nbytes for one in sets.values() if one.shape))
        return tables_of(path.name, {name: one[()] for name, one in sets.items() if one.shape})


def _arrow(path: Path) -> list[Table]:
    import pyarrow.dataset

    data = pyarrow.dataset.dataset(path, format="parquet" if path.suffix.lower().startswith(".p") else "ipc")
    _require_small(path, 8 * data.count_rows() * len(data.schema))
    return [Table.of(data.to_table().to_pandas(), path.name)]


def _json(path: Path) -> list[Table]:
    match document := json.loads(path.read_bytes()):
        case {"columns": list(names), "data": list(rows)}:
            frame = pd.DataFrame(rows, document.get("index"), names)
        case dict() if document and all(map(_is_record, document.values())):
            frame = pd.DataFrame(document)
            frame = frame.T if frame.shape[0] < frame.shape[1] else frame
        case _:
            return tables_of(path.name, document)
    # The index of a table from pandas is its time, unless it counts the rows.
    counts = all(re.fullmatch(r"\d{1,9}", str(label)) for label in frame.index[:1])
    return [Table.of(frame if counts else frame.rename_axis("time"), path.name)]


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and not any(isinstance(cell, list | dict) for cell in value.values())


def _json_lines(path: Path) -> list[Table]:
    with path.open("rb") as file:
        return tables_of(path.name, [json.loads(line) for line in file if line.strip()])


DECOMPRESSORS: dict[str, Callable[..., IO[bytes]]] = {
    ".gz": gzip.open,  # type: ignore[dict-item]
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}
READERS: dict[str, Callable[[Path], list[Table]]] = {
    ".mat": _matlab,
    ".json": _json,
    **dict.fromkeys([".jsonl", ".ndjson"], _json_lines),
    **dict.fromkeys([".npz", ".npy"], _numpy),
    **dict.fromkeys([".h5", ".hdf5", ".hdf"], _hdf5),
    **dict.fromkeys([".parquet", ".pq", ".feather", ".arrow"], _arrow),
}
