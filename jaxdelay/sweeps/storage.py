"""The file of a sweep: a NumPy archive of plain arrays, described by a JSON header."""

import json
import os
import zipfile
from typing import Any, BinaryIO, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..files.atomic import replacing
from ..results import JaxdelayError

FORMAT, VERSION = "jaxdelay sweep", 1


class Stored(NamedTuple):
    """What a file holds. Each array of the output has its path: the steps that lead to it in the pytree."""

    axes: dict[str, np.ndarray]
    paths: list[list[Any]]
    leaves: list[np.ndarray]
    status: np.ndarray
    message: np.ndarray
    fingerprint: str | None = None


def save(path: str | os.PathLike, result: Any, fingerprint: str | None = None) -> None:
    found = [(keys, leaf) for keys, leaf in jax.tree.leaves_with_path(result.values) if eqx.is_array(leaf)]
    paths, leaves = [list(map(_step, keys)) for keys, _ in found], [leaf for _, leaf in found]
    with replacing(path) as file:
        write(file, Stored(result.axes, paths, leaves, result.status, result.message, fingerprint))


def write(file: BinaryIO, stored: Stored) -> None:
    table: dict[tuple[str, str], int] = {}
    pairs = zip(stored.status.flat, stored.message.flat, strict=True)
    codes = np.array([table.setdefault(pair, len(table)) for pair in pairs], np.int32)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "axes": list(stored.axes),
        "values": stored.paths,
        "statuses": list(table),
        "fingerprint": stored.fingerprint,
    }
    arrays: Any = {"header": json.dumps(header), "status": codes.reshape(stored.status.shape)}
    arrays |= {f"axis_{k}": _plain(points) for k, points in enumerate(stored.axes.values())}
    arrays |= {f"value_{k}": leaf for k, leaf in enumerate(stored.leaves)}
    np.savez(file, **arrays)


def read(file: Any) -> Stored:
    """From a path or an open file."""
    try:
        with np.lib.npyio.NpzFile(file) as arrays:
            header = json.loads(arrays["header"].item())
            version = header["version"] if header["format"] == FORMAT else None
            if version == VERSION:
                axes = {name: arrays[f"axis_{k}"] for k, name in enumerate(header["axes"])}
                leaves = [arrays[f"value_{k}"] for k in range(len(header["values"]))]
                status, message = np.array(header["statuses"], object).reshape(-1, 2).T[:, arrays["status"]]
                return Stored(axes, header["values"], leaves, status, message, header["fingerprint"])
    except (OSError, LookupError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise JaxdelayError(f"{file} is not a saved sweep ({error}). Check the path.") from error
    raise JaxdelayError(f"{file} has format version {version}, not {VERSION}. Upgrade jaxdelay.")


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


def nest(leaves: list[tuple[list[Any], np.ndarray]]) -> Any:
    """Arrays with their paths, as nested dicts and tuples."""
    if not leaves or not leaves[0][0]:
        return leaves[0][1] if leaves else None
    branches: dict[Any, list] = {}
    for (step, *rest), leaf in leaves:
        branches.setdefault(step[0] if isinstance(step, list) else step, []).append((rest, leaf))
    if isinstance(leaves[0][0][0], int):
        return tuple(nest(branches.get(k, [])) for k in range(max(branches) + 1))
    return {name: nest(branch) for name, branch in branches.items()}
