"""The file of a sweep: a NumPy archive of plain arrays, described by a JSON header."""

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..results import JaxdelayError

FORMAT, VERSION = "jaxdelay sweep", 1


def write(
    path: str | os.PathLike,
    axes: dict[str, np.ndarray],
    values: Any,
    status: np.ndarray,
    message: np.ndarray,
    fingerprint: str | None = None,
) -> None:
    leaves = [(keys, leaf) for keys, leaf in jax.tree.leaves_with_path(values) if eqx.is_array(leaf)]
    statuses, codes = encode_statuses(status, message)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "axes": list(axes),
        "values": [[_step(key) for key in keys] for keys, _ in leaves],
        "statuses": statuses,
        "fingerprint": fingerprint,
    }
    arrays = {"header": np.array(json.dumps(header)), "status": codes}
    arrays |= {f"axis_{k}": _plain(points) for k, points in enumerate(axes.values())}
    arrays |= {f"value_{k}": leaf for k, (_, leaf) in enumerate(leaves)}
    path = Path(path)
    try:
        # Written beside its place and then renamed, so that an interruption leaves the old file whole.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sweep") as folder:
            draft = Path(folder, "draft.npz")
            np.savez(draft, **arrays)  # type: ignore[arg-type]
            draft.replace(path)
    except OSError as error:
        raise JaxdelayError(f"{path} cannot be written: {error.strerror}. Check the folder.") from error


def read(path: str | os.PathLike) -> tuple[dict[str, np.ndarray], Any, np.ndarray, np.ndarray, str | None]:
    """The arguments of `write`, with the values as nested dicts and tuples."""
    header, arrays = read_arrays(path)
    axes = {name: arrays[f"axis_{k}"] for k, name in enumerate(header["axes"])}
    values = _nest([(steps, arrays[f"value_{k}"]) for k, steps in enumerate(header["values"])])
    return axes, values, *decode_statuses(header["statuses"], arrays["status"]), header["fingerprint"]


def read_arrays(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with open(path, "rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        header = json.loads(arrays["header"].item())
        version = header["version"] if header["format"] == FORMAT else None
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise JaxdelayError(f"{path} is not a saved sweep ({error}). Check the path.") from error
    if version != VERSION:
        raise JaxdelayError(f"{path} has format version {version}, not {VERSION}. Upgrade jaxdelay.")
    return header, arrays


def encode_statuses(status: np.ndarray, message: np.ndarray) -> tuple[list[tuple[str, str]], np.ndarray]:
    """The distinct pairs of a status and a message, and the number of each cell's pair."""
    table: dict[tuple[str, str], int] = {}
    codes = [table.setdefault(pair, len(table)) for pair in zip(status.flat, message.flat, strict=True)]
    return list(table), np.array(codes, np.int32).reshape(status.shape)


def decode_statuses(table: list[tuple[str, str]], codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    names, messages = np.array(table, object).reshape(-1, 2).T
    return names[codes], messages[codes]


def _plain(points: np.ndarray) -> np.ndarray:
    """An axis of objects is stored as their text, since an archive holds objects only by pickling them."""
    return np.array([str(point) for point in points]) if points.dtype == object else points


def _step(key: Any) -> int | str | list[int]:
    """One step into a pytree: a position in a sequence, a name, or a dict's whole-number key in a list."""
    if isinstance(key, jax.tree_util.SequenceKey):
        return key.idx
    if isinstance(key, jax.tree_util.DictKey) and isinstance(key.key, int):
        return [key.key]
    return jax.tree_util.keystr((key,), simple=True)


def _nest(leaves: list[tuple[list[Any], np.ndarray]]) -> Any:
    if not leaves or not leaves[0][0]:
        return leaves[0][1] if leaves else None
    branches: dict[Any, list] = {}
    for (step, *rest), leaf in leaves:
        branches.setdefault(step[0] if isinstance(step, list) else step, []).append((rest, leaf))
    if isinstance(leaves[0][0][0], int):
        return tuple(_nest(branches.get(k, [])) for k in range(max(branches) + 1))
    return {name: _nest(branch) for name, branch in branches.items()}
