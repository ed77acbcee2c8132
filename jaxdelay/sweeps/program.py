"""The function of a sweep, traced once and compiled for a block of cells on each device."""

import functools
import hashlib
import math
import os
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun, subjaxprs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..results import JaxdelayError

# A CPU gains from a block of cells while its largest array fits a core's cache. An accelerator wants many.
CPU_BLOCK, CPU_ARRAY_BYTES = 256, 2**20
DEVICE_BLOCK, DEVICE_ARRAY_BYTES = 2**14, 2**30
# The working memory of all running blocks together: on the host, and as a share of an accelerator's.
HOST_BYTES, DEVICE_SHARE = 2**30, 0.5
# A small grid is still cut into this many blocks, so that every core gets some.
CPU_BLOCKS = 16


class Program:
    """A function of some shared arrays and one cell's arguments, as a jaxpr from arrays to arrays."""

    def __init__(self, frozen: Any, shared: tuple[Any, ...], arguments: tuple[tuple[str, Any], ...]):
        structure, typed = frozen

        def cell(shared: list[Any], arguments: dict[str, Any]) -> list[Any]:
            arrays = iter(shared)
            leaves = [next(arrays) if kind is None else leaf for kind, leaf in typed]
            function, keywords = jax.tree.unflatten(structure, leaves)
            output, self.fixed = eqx.partition(function(**keywords, **arguments), eqx.is_array_like)
            leaves, self.structure = jax.tree.flatten(output)
            return [_numbers(jnp.asarray(leaf)) for leaf in leaves]

        self.shared, self.arguments = list(shared), [shape for _, shape in sorted(arguments)]
        self.jaxpr = jax.make_jaxpr(cell)(self.shared, dict(arguments))
        if any(isinstance(constant, jax.core.Tracer) for constant in self.jaxpr.consts):
            raise JaxdelayError("sweep runs on the host, outside jit, vmap and grad. Put those inside it.")
        self.outputs = self.jaxpr.out_avals
        self._compiled: dict[int, Any] = {}

    def unflatten(self, leaves: list[np.ndarray]) -> Any:
        return eqx.combine(jax.tree.unflatten(self.structure, leaves), self.fixed)

    def digest(self) -> bytes:
        """A hash of the computation and its constants, whatever the blocks and the devices."""
        lowered = jax.jit(jaxpr_as_fun(self.jaxpr)).lower(*self.shared, *self.arguments)
        return hashlib.sha256(lowered.as_text().encode()).digest()

    def plan(self, cells: int, block_size: int | None) -> tuple[int, int, Callable[..., Any]]:
        """The cells per block, how many calls may run together, and the compiled call.

        XLA orders a sum by the shapes around it. So that a cell's bits are the same everywhere, the block
        depends on the function and the grid, but not on the number of cores, devices or hosts.
        """
        device, devices = jax.local_devices()[0], jax.local_device_count()
        largest = _largest_array(self.jaxpr.jaxpr)
        if device.platform == "cpu":
            block = _power_of_two(min(CPU_BLOCK, CPU_ARRAY_BYTES // largest, cells // CPU_BLOCKS))
            budget, calls = HOST_BYTES, max(_cores() // devices, 1)
        else:
            block = min(cells, _power_of_two(min(DEVICE_BLOCK, DEVICE_ARRAY_BYTES // largest)))
            # A second call is queued while the first one's output travels to the host.
            budget, calls = int(DEVICE_SHARE * device.memory_stats()["bytes_limit"]), 2
        block = min(block_size or block, cells)
        while True:
            compiled = self._compile(block)
            memory = compiled.memory_analysis()
            needed = max(memory.temp_size_in_bytes + memory.output_size_in_bytes, 1)
            if block_size or block == 1 or needed <= budget:
                return block, max(min(calls, budget // needed), 1), compiled
            block = _power_of_two(block * budget // needed)

    def _compile(self, block: int) -> Any:
        if block in self._compiled:
            return self._compiled[block]

        def run(shared: list[Any], arguments: list[Any]) -> list[Any]:
            cell = functools.partial(jaxpr_as_fun(self.jaxpr), *shared)
            if block > 1 and arguments:
                return jax.vmap(cell)(*arguments)
            # Without vmap a `cond` runs one branch, and a `while_loop` writes its buffers in place.
            return [leaf[None] for leaf in cell(*(argument[0] for argument in arguments))]

        devices = jax.local_device_count()
        if devices > 1:
            # jit of vmap on sharded input would make the devices agree at each turn of a `while_loop`.
            cells = PartitionSpec("cells")
            run = jax.shard_map(
                run, mesh=_mesh(), in_specs=(PartitionSpec(), cells), out_specs=cells, check_vma=False
            )
        blocks = [jax.ShapeDtypeStruct((block * devices, *a.shape), a.dtype) for a in self.arguments]
        placed = jax.jit(run, in_shardings=(_sharding(), _sharding("cells")))
        return self._compiled.setdefault(block, placed.lower(self.shared, blocks).compile())


def trace(
    function: Callable[..., Any], keywords: dict[str, Any], arguments: dict[str, Any]
) -> tuple[Program, list[Any]]:
    """The program for these keywords and axes, and the arrays among the keywords, which it takes as input."""
    leaves, structure = jax.tree.flatten((function, keywords))
    arrays = [leaf for leaf in leaves if _is_input(leaf)]
    # With their types, since 1, 1.0 and True are equal as keys.
    typed = tuple((None, None) if _is_input(leaf) else (type(leaf), leaf) for leaf in leaves)
    shapes = tuple((name, _shape(points.shape[1:], points)) for name, points in arguments.items())
    return _cached((structure, typed), tuple(_shape(a.shape, a) for a in arrays), shapes), arrays


def on_devices(arrays: list[Any]) -> list[Any]:
    """A copy of each array on every device, made once for the whole sweep."""
    return jax.device_put(arrays, _sharding())


_cached = functools.lru_cache(maxsize=128)(Program)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")


def _shape(shape: tuple[int, ...], array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True))


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _numbers(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("cells",))


def _sharding(*axes: str) -> jax.sharding.Sharding:
    if jax.local_device_count() == 1:
        return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return NamedSharding(_mesh(), PartitionSpec(*axes))


def _largest_array(jaxpr: Any) -> int:
    """The bytes of the largest array that one cell computes, taking each entry as a double."""
    sizes = [8 * math.prod(getattr(var.aval, "shape", ())) for step in jaxpr.eqns for var in step.outvars]
    return max([8, *sizes, *map(_largest_array, subjaxprs(jaxpr))])


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
