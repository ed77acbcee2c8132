"""The axes of a sweep, and the numbering of its cells."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from ..compiled.programs import is_key, numbers_of
from ..results import JaxdelayError

MAX_CELLS = 10_000_000
Cells = Int[np.ndarray, " cells"]


class Grid:
    """Cells are numbered with the last axis running fastest. A case is one choice on each static axis."""

    def __init__(self, axes: Mapping[str, Any], static: str | Sequence[str]):
        static = [static] if isinstance(static, str) else list(static)
        if not isinstance(axes, Mapping) or not axes or not all(isinstance(name, str) for name in axes):
            raise JaxdelayError("axes must be a dict from each argument's name to its values.")
        if unknown := [name for name in static if name not in axes]:
            raise JaxdelayError(f"static names {unknown[0]!r}, but the axes are {list(axes)}.")
        for name, points in axes.items():
            if isinstance(points, str | Mapping | Set) or not _length(points):
                raise JaxdelayError(f"The axis {name!r} must be a list of one value or more, not {points!r}.")
        self.shape = tuple(len(points) for points in axes.values())
        self.cells = math.prod(self.shape)
        if self.cells > MAX_CELLS:
            raise JaxdelayError(
                f"The grid has {self.cells:,} cells, and the limit is {MAX_CELLS:,}. Use fewer values, or "
                "several sweeps."
            )
        self.axes = {name: _array(points) for name, points in axes.items()}
        # What is not numbers cannot be batched.
        self.static = {
            name: [_python(point) for point in points]
            for name, points in axes.items()
            if name in static or self.axes[name].dtype.kind not in "biufc"
        }
        self.batched = {name: self.axes[name] for name in sorted(axes) if name not in self.static}
        self.keys = {
            name: jax.random.key_impl(next(iter(axes[name])))
            for name in self.batched
            if is_key(next(iter(axes[name])))
        }

    def cases(self) -> Iterator[tuple[dict[str, Any], Cells]]:
        """The static arguments of each case, and the numbers of its cells."""
        numbers = np.arange(self.cells).reshape(self.shape)
        for choice in itertools.product(*(range(len(points)) for points in self.static.values())):
            index = dict(zip(self.static, choice, strict=True))
            cells = numbers[*(index.get(name, slice(None)) for name in self.axes)]
            yield {name: self.static[name][k] for name, k in index.items()}, np.ravel(cells)

    def arguments(self, cells: Cells) -> dict[str, Any]:
        """The values of these cells on the batched axes, in the order of their names."""
        index = dict(zip(self.axes, np.unravel_index(cells, self.shape), strict=True))
        values: dict[str, Any] = {name: points[index[name]] for name, points in self.batched.items()}
        return values | {
            name: jax.random.wrap_key_data(values[name], impl=impl) for name, impl in self.keys.items()
        }

    def digest(self, arrays: list[Any]) -> bytes:
        """A hash of the axes and of further arrays."""
        digest = hashlib.sha256(repr((list(self.axes), self.shape)).encode())
        for array in (*self.batched.values(), *arrays):
            digest.update(np.asarray(numbers_of(array)).tobytes())
        digest.update(re.sub(r" at 0x\w+", "", repr(self.static)).encode())
        return digest.digest()


def _length(points: Any) -> int:
    return len(points) if hasattr(points, "__len__") and getattr(points, "shape", None) != () else 0


def _python(point: Any) -> Any:
    """A number from an array as a Python number, which can set a shape or choose a branch."""
    is_number = isinstance(point, np.generic | jax.Array) and point.ndim == 0 and not is_key(point)
    return point.item() if is_number else point


def _array(points: Any) -> np.ndarray:
    """An axis as numbers or text where it is one of those, and else as objects."""
    if is_key(points):
        return np.asarray(jax.random.key_data(points))
    if is_key(next(iter(points))):
        return np.stack([jax.random.key_data(key) for key in points])
    try:
        array = np.array(points)
        if array.dtype.kind in "biufc" or all(isinstance(point, str) for point in points):
            return array
    except ValueError:
        pass
    return np.fromiter(points, object, len(points))
