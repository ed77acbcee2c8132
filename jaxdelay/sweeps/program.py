"""The function of a sweep, traced as it is now and compiled for a block of cells on each device."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..compiled.programs import constants, numbers_of, operations
from ..compiled.traced import KEPT, lifted
from ..results import JaxdelayError, is_traced
from .blocks import Survey, capacity, default_block, power_of_two

MAX_WORKING_BYTES = 2**36


@dataclass
class _Compiled:
    """What equal traces share. A large program is slow even to survey."""

    survey: Survey | None = None
    calls: dict[int, tuple[Any, int]] = field(default_factory=dict)


@functools.lru_cache(KEPT)
def _compiled_for(program: Hashable) -> _Compiled:
    return _Compiled()


class Program:
    """A function of one cell's arguments. The arrays among its keywords, and its numbers, are `inputs`."""

    def __init__(self, function: Callable[..., Any], keywords: dict[str, Any], arguments: dict[str, Any]):
        given, structure = jax.tree.flatten((function, keywords))

        def cell(shared: list[Any], arguments: dict[str, Any]) -> list[Any]:
            arrays = iter(shared)
            function, keywords = jax.tree.unflatten(
                structure, (next(arrays) if _is_input(y) else y for y in given)
            )
            output, self.fixed = eqx.partition(function(**keywords, **arguments), eqx.is_array_like)
            leaves, self.structure = jax.tree.flatten(output)
            return [numbers_of(jnp.asarray(leaf)) for leaf in leaves]

        self.arrays = list(filter(_is_input, given))
        shapes = {name: _shape(points.shape[1:], points) for name, points in arguments.items()}
        self.shared = [_shape(array.shape, array) for array in self.arrays]
        self.arguments = [shape for _, shape in sorted(shapes.items())]
        self.jaxpr = jax.make_jaxpr(cell)(self.shared, shapes)
        if is_traced(self.jaxpr.consts):
            raise JaxdelayError("sweep runs on the host, outside jit, vmap and grad. Put those inside it.")
        self.outputs = self.jaxpr.out_avals
        traced = lifted(self.jaxpr, jax.tree.structure([0] * len(self.outputs)), inline=False)
        self.inputs = traced, self.arrays
        self._compiled = _compiled_for(traced.program)
        self.survey = self._compiled.survey = self._compiled.survey or Survey.of(self.jaxpr)

    @property
    def calls_back(self) -> bool:
        """Whether Python code, which no digest can see into, has a part in the values."""
        return any("callback" in step.primitive.name and step.outvars for step in operations(self.jaxpr))

    def unflatten(self, leaves: list[np.ndarray]) -> Any:
        return eqx.combine(jax.tree.unflatten(self.structure, leaves), self.fixed)

    def digest(self) -> bytes:
        """A hash of the computation and its constants, whatever the blocks and the devices."""
        lowered = jax.jit(jaxpr_as_fun(self.jaxpr)).lower(*self.shared, *self.arguments)
        digest = hashlib.sha256(lowered.as_text().encode())
        # The text holds only the shapes of large constants.
        for constant in constants(self.jaxpr):
            digest.update(np.asarray(numbers_of(constant)).tobytes())
        return digest.digest()

    def plan(self, cells: int, block_size: int | None) -> tuple[int, int, Callable[..., Any]]:
        """The cells per block, how many calls may run together, and the compiled call."""
        budget, calls = capacity()
        block = min(block_size or default_block(self.survey, cells), cells)
        while True:
            compiled, needed = self._compile(block)
            if block_size or block == 1 or needed <= budget:
                break
            block = power_of_two(block * budget // needed)
        if needed > (limit := max(MAX_WORKING_BYTES, budget)):
            raise JaxdelayError(
                f"A block of {block:,} would take {needed / 2**30:,.0f} GiB of working memory, and the "
                f"limit is {limit >> 30}. Compute less in each cell, or use a smaller block_size."
            )
        return block, max(min(calls, budget // needed), 1), compiled

    def _compile(self, block: int) -> tuple[Any, int]:
        """The call for a block of this many cells, and the bytes that it needs."""
        if block in self._compiled.calls:
            return self._compiled.calls[block]

        def run(inputs: Any, arguments: list[Any]) -> list[Any]:
            cell = functools.partial(inputs[0], *inputs[1])
            if block == 1:
                # Without vmap a `cond` runs one branch, and a `while_loop` writes its buffers in place.
                return [leaf[None] for leaf in cell(*(argument[0] for argument in arguments))]
            return jax.vmap(cell)(*arguments)

        devices = jax.local_device_count()
        if devices > 1:
            # jit of vmap on sharded input would make the devices agree at each turn of a `while_loop`.
            cells = PartitionSpec("cells")
            run = jax.shard_map(
                run, mesh=_mesh(), in_specs=(PartitionSpec(), cells), out_specs=cells, check_vma=False
            )
        blocks = [jax.ShapeDtypeStruct((block * devices, *a.shape), a.dtype) for a in self.arguments]
        placed = jax.jit(run, in_shardings=(_sharding(), _sharding("cells")))
        compiled = placed.lower(self.inputs, blocks).compile()
        memory: Any = compiled.memory_analysis()
        self._compiled.calls[block] = (
            compiled,
            max(memory.temp_size_in_bytes + memory.output_size_in_bytes, 1),
        )
        return self._compiled.calls[block]


def on_devices(arrays: Any) -> Any:
    """A copy of each array on every device, made once for the whole sweep."""
    return jax.device_put(arrays, _sharding())


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")


def _shape(shape: tuple[int, ...], array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True))


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("cells",))


def _sharding(*axes: str) -> NamedSharding | None:
    return NamedSharding(_mesh(), PartitionSpec(*axes)) if jax.local_device_count() > 1 else None
