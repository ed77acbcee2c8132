"""The operations at which a function can jump, and how to hold each in one mode.

While its switches are held, a function is smooth. Each has a *slack*, which is positive as long as its mode
is right, and whose zero is where it changes. This is the zero-crossing detection of Simulink and Modelica.
"""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .programs import Block, Operation
from .records import STATIC, record
from .traced import Traced, Watch


def _within(low: Array, value: Array, high: Array) -> Array:
    return jnp.where(value - low < high - value, value - low, high - value)


def _truncated(mode: Array, value: Array) -> Array:
    return _within(mode - (mode <= 0), value, mode + (mode >= 0))


def _bracketed(mode: Array, table: Array, value: Array) -> Array:
    low, high = (table[jnp.clip(mode.astype(int) + k, 0, len(table) - 1)] for k in (-1, 0))
    return _within(jnp.where(mode > 0, low, -jnp.inf), value, jnp.where(mode < len(table), high, jnp.inf))


def _lead(mode: Array, values: Array, axis: int) -> Array:
    values = jnp.moveaxis(values, axis, -1)
    chosen = mode[..., None] == np.arange(values.shape[-1])
    return jnp.where(chosen, values, 0).sum(-1) - jnp.where(chosen, -jnp.inf, values).max(-1)


# The slack of each kind of switch, from its mode and its operands.
_SLACKS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("gt", "ge"), lambda mode, a, b: (2 * mode - 1) * (a - b)),
    **dict.fromkeys(("lt", "le"), lambda mode, a, b: (2 * mode - 1) * (b - a)),
    "signbit": lambda mode, a: (1 - 2 * mode) * a,
    "sign": lambda mode, a: mode * a,
    "floor": lambda mode, a: _within(mode, a, mode + 1),
    "ceil": lambda mode, a: _within(mode - 1, a, mode),
    "round": lambda mode, a: _within(mode - 0.5, a, mode + 0.5),
    "convert_element_type": _truncated,
    "rem": lambda mode, a, b: _truncated(mode, a / b),
    "searchsorted": _bracketed,
    "argmax": _lead,
    "argmin": lambda mode, values, axis: _lead(mode, -values, axis),
}


def is_switch(operation: Operation) -> bool:
    """Whether it jumps as its real operands move."""
    name, takes = operation.name, operation.takes
    if name not in _SLACKS or not all(jnp.issubdtype(dtype, jnp.floating) for _, dtype in takes[-1:]):
        return False
    shape, dtype = operation.gives[0]
    if name == "searchsorted":
        return len(takes) == 2 and len(takes[0][0]) == 1 and takes[0][0] > (0,) and takes[1][0] == shape
    return name != "convert_element_type" or jnp.issubdtype(dtype, jnp.integer)


def _hold(operation: Operation, values: list[Any], mode: Array) -> tuple[Array, Watch]:
    """A mode of NaN leaves the switch free."""
    (result,) = operation.primitive(*values)
    reading = jnp.round((values[0] - result) / values[1]) if operation.name == "rem" else result
    reading = lax.stop_gradient(reading).astype(mode.dtype)
    mode = jnp.where(jnp.isnan(mode), reading, mode)
    slack = _SLACKS[operation.name](mode, *values, *operation.primitive.params.get("axes", ()))
    held = result + (reading - mode) * values[1] if operation.name == "rem" else mode
    return held.astype(result.dtype), (reading, slack.astype(mode.dtype))


@record
class Switched:
    """A traced function with the slot and the shape of each switch that its arguments can move."""

    function: Traced
    layout: tuple[tuple[int, tuple[int, ...]], ...] = field(metadata=STATIC)

    @classmethod
    def of(cls, function: Traced, moving: int | None = None) -> Switched:
        """Only the first `moving` arguments move, or by default all."""
        block = function.program.block
        return cls(function, tuple(_find(block, set(block.inputs[:moving]), ()).items()))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.layout)

    @property
    def knots(self) -> int:
        """The length of the tables that it searches."""
        steps = self.function.program.block.walk()
        return sum(step.takes[0][0][-1] for step in steps if step.name == "searchsorted")

    def __call__(self, *arguments: Any, modes: Float[Array, " size"] | None = None) -> Any:
        return (
            self.function(*arguments) if modes is None or not self.size else self.watch(modes, *arguments)[0]
        )

    @jax.jit
    def watch(
        self, modes: Float[Array, " size"], *arguments: Any
    ) -> tuple[Any, Float[Array, " size"], Float[Array, " size"]]:
        """The outputs in these modes, the modes that the arguments call for, and the slacks."""
        ends = np.cumsum([math.prod(shape) for _, shape in self.layout], dtype=int)
        parts = zip(self.layout, jnp.split(modes, ends), strict=False)
        held = {slot: part.reshape(shape) for (slot, shape), part in parts}
        outputs, watches = self.function.held(arguments, held, _hold)
        flat = (jnp.concatenate([modes[:0], *(watches[slot][k].ravel() for slot in held)]) for k in (0, 1))
        return outputs, next(flat), next(flat)


def _find(block: Block, moving: set[int], turns: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
    """The switches of a block that lies within scans of so many `turns`. It adds to the `moving` slots."""
    found: dict[int, tuple[int, ...]] = {}
    for operation in block.operations:
        if moving.isdisjoint(operation.inputs):
            continue
        if is_switch(operation):
            found[operation.outputs[0]] = turns + operation.gives[0][0]
            if operation.name != "rem":
                continue
        for body in operation.bodies:
            outer = operation.inputs[-len(body.inputs) :]
            moving.update(slot for slot, source in zip(body.inputs, outer, strict=False) if source in moving)
            inner = turns
            if operation.name == "scan":
                fixed, carried = operation.scanned
                moving.update(body.inputs[fixed : fixed + carried])
                inner += (operation.primitive.params["length"],)
            found |= _find(body, moving, inner)
        outputs = zip(operation.outputs, operation.gives, strict=True)
        moving.update(
            slot for slot, (_, dtype) in outputs if dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
        )
    return found
