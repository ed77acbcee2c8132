"""The nested variables of a MATLAB, NumPy, HDF5 or JSON file as tables."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from .table import VALUE_NAME, Key, Table

# The fields that name a signal, as in Simulink's structure with time.
LABELS = "label", "name", "tag"
Scalar = str | float | int | np.generic | None


def tables_of(source: str, variables: object) -> list[Table]:
    """One table for each length of variable, the longest first. Samples run along the longer side."""
    by_length: dict[int, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for path, array in _arrays(variables, ""):
        by_length[max(array.shape)][path or "data"] = array.T if array.shape[0] < array.shape[-1] else array
    return [_table(source, by_length[length]) for length in sorted(by_length, reverse=True)]


def _table(source: str, arrays: dict[str, np.ndarray]) -> Table:
    """A field also goes by its own name, and a field such as `values` by its structure's."""
    names: list[list[str]] = []
    columns: list[np.ndarray] = []
    # For each name of a matrix, the columns of each variable that has it.
    matrices: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
    for path, array in arrays.items():
        *parents, field = path.split(".")
        labels = [path, field, parents[-1] if parents and VALUE_NAME.fullmatch(field) else ""]
        suffixes = [""] if array.ndim == 1 else [f"[{k}]" for k in range(array.shape[1])]
        for label in filter(None, labels):
            matrices[label][path] = list(range(len(names), len(names) + len(suffixes)))
        names += [[label and label + suffix for label in labels] for suffix in suffixes]
        columns += list(array.reshape(len(array), -1).T)
    aliases: dict[Key, list[int]] = {}
    for label, owners in matrices.items():
        if label in owners or len(owners) == 1:
            aliases[label] = owners.get(label) or next(iter(owners.values()))
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    return Table(source, [list(row) for row in zip(*names, strict=True)], frame, aliases=aliases)


def _arrays(value: object, path: str) -> Iterator[tuple[str, np.ndarray]]:
    """The vectors and matrices in a value, with their paths."""
    match value:
        case np.ndarray() if value.dtype.names:
            yield from _arrays({field: value[field] for field in value.dtype.names}, path)
        case np.ndarray() if (
            value.size and value.squeeze().ndim in (1, 2) and value.dtype.kind in "biufmMUSO"
        ):
            coded = isinstance(value.flat[0], bytes)
            yield path, (np.strings.decode(value.astype("S"), errors="replace") if coded else value).squeeze()
        case Mapping() if _is_struct_array(value):
            elements = zip(*value.values(), strict=True)
            yield from _arrays([dict(zip(value, fields, strict=True)) for fields in elements], path)
        case Mapping():
            path = _labelled(path, value)
            for field, one in value.items():
                yield from _arrays(one, f"{path}.{field}".removeprefix("."))
        case list() if _are_records(value):
            columns = pd.json_normalize(value).items()
            yield from _arrays({name: cells.tolist() for name, cells in columns}, path)
        case list() if _has_a_header(value):
            yield from _arrays({name: cells for name, *cells in zip(*value, strict=True)}, path)
        case list() if (cells := _cells(value)) is not None:
            yield from _arrays(cells, path)
        case list():
            for k, one in enumerate(value):
                yield from _arrays(one, f"{path}[{k}]")


def _holds_signals(entries: Iterable[object], count: int) -> bool:
    """Whether the `count` elements of an array are signals, and not samples, going by some of their fields."""
    return any(
        isinstance(one, list | np.ndarray) and np.iterable(one) and len(one) > count for one in entries
    )


def _is_struct_array(fields: Mapping[str, object]) -> bool:
    """pymatreader gives a struct array as one structure, whose fields list the elements' values."""
    lists = [one for one in fields.values() if isinstance(one, list)]
    alike = len(lists) == len(fields) and len(set(map(len, lists))) == 1
    return alike and any(_holds_signals(entries, len(entries)) for entries in lists)


def _are_records(items: list[object]) -> bool:
    first = items[0] if items else None
    return isinstance(first, dict) and not _holds_signals(first.values(), len(items))


def _has_a_header(rows: list[object]) -> bool:
    worded = [isinstance(row, list) and all(isinstance(cell, str) for cell in row) for row in rows[:2]]
    return worded == [True, False] and isinstance(rows[1], list | np.ndarray)


def _labelled(path: str, fields: Mapping[str, object]) -> str:
    for field in LABELS:
        if isinstance(label := fields.get(field), str) and label and any(map(VALUE_NAME.fullmatch, fields)):
            return re.sub(r"\[\d+\]$", "", path) + f".{label.strip('<>')}"
    return path


def _cells(items: list[object]) -> np.ndarray | None:
    """A list of single values as a vector, and one of equally long vectors as a matrix."""
    # MATLAB's empty cell is an empty matrix.
    items = [None if isinstance(item, np.ndarray) and not item.size else item for item in items]
    if all(issubclass(kind, Scalar) for kind in set(map(type, items))):
        return np.asarray(pd.Series(items))
    vectors = [_cells(item) if isinstance(item, list) else item for item in items]
    if all(
        isinstance(one, np.ndarray) and one.ndim == 1 and len(one) == np.size(vectors[0]) for one in vectors
    ):
        return np.array(vectors)
    return None
