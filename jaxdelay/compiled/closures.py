"""When two calls may share a trace.

`jax.jit` goes by a function's identity. It would compile anew for a lambda written in a loop, and would
silently keep the old value of a global that has changed. So functions are compared here by their code and by
the values that they read from outside.
"""

import dis
import functools
import sys
import sysconfig
from collections.abc import Hashable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from ..signals import Signal

_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
# A function that changes its surroundings when it is traced, as by counting calls, stays the same function.
_same_as: dict[Hashable, Hashable] = {}


class Static:
    """A pytree without arrays, as a static argument of `jax.jit`."""

    def __init__(self, tree: Any):
        self.tree = tree
        key = self._describe()
        self.key = _same_as.get(key, key)

    def traced(self) -> None:
        if (key := self._describe()) != self.key:
            _same_as[key] = self.key

    def _describe(self) -> Hashable:
        leaves, structure = jax.tree.flatten(self.tree)
        return structure, _describe(leaves, (), ())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


class _Identity:
    """Equal only for one object, which it keeps alive so that its id is not used again."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _describe(value: Any, attributes: tuple[str, ...], within: tuple[Any, ...]) -> Hashable:
    """What code that names these attributes can see of `value`. `within` are the values that hold it."""

    def parts(*values: Any) -> Hashable:
        return tuple(_describe(part, attributes, (*within, value)) for part in values)

    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype, hash(value.tobytes())
    if any(value is holder for holder in within):
        return "itself"
    if isinstance(value, list | tuple | dict):
        return type(value), parts(*(value.items() if isinstance(value, dict) else value))
    if isinstance(value, MethodType):
        return parts(value.__func__, value.__self__)
    if isinstance(value, functools.partial):
        return parts(value.func, value.args, value.keywords)
    if isinstance(value, Signal | SimpleNamespace):
        return parts(vars(value))
    if isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES):
        names, attributes = _names(value.__code__)
        cells = [cell.cell_contents for cell in value.__closure__ or () if _filled(cell)]
        outside = [value.__globals__.get(name) for name in names]
        return value.__code__, parts(value.__defaults__, value.__kwdefaults__, cells, outside)
    if isinstance(value, ModuleType | type) and not _from_library(value):
        return _Identity(value), parts(*(vars(value).get(name) for name in ("__call__", *attributes)))
    if hasattr(value, "__dict__") and not _from_library(value):
        return _Identity(value), parts(type(value), vars(value))
    if callable(value) or isinstance(value, ModuleType | jax.Array):
        return _Identity(value)
    # It may have changed unseen, so the functions that read it count by their identity, as for `jax.jit`.
    return _Identity(value), *(_Identity(each) for each in within if isinstance(each, FunctionType))


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that `code` reads, with the functions defined in it."""
    names = tuple(op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return sum((pair[0] for pair in inner), names), sum((pair[1] for pair in inner), code.co_names)


def _filled(cell: CellType) -> bool:
    return not repr(cell).endswith(": empty>")


def _from_library(value: Any) -> bool:
    """Whether `value` or its class comes from an installed package, whose state is taken to be fixed."""
    owner = value if isinstance(value, type) else type(value)
    module = value if isinstance(value, ModuleType) else sys.modules.get(owner.__module__)
    path = getattr(module, "__file__", None)
    return path.startswith(_LIBRARIES) if path else getattr(module, "__name__", "__main__") != "__main__"
