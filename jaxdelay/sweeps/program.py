"""The function of a sweep, traced once and compiled for a block of cells on each device."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..results import JaxdelayError
from .blocks import capacity, default_block, power_of_two

MAX_WORKING_BYTES = 2**36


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
        digest = hashlib.sha256(lowered.as_text().encode())
        # The text holds only the shapes of large constants.
        for constant in _constants(self.jaxpr):
            digest.update(np.asarray(_numbers(constant)).tobytes())
        return digest.digest()

    def plan(self, cells: int, block_size: int | None) -> tuple[int, int, Callable[..., Any]]:
        """The cells per block, how many calls may run together, and the compiled call."""
        budget, calls = capacity()
        block = min(block_size or default_block(self.jaxpr.jaxpr, cells), cells)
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
        if block in self._compiled:
            return self._compiled[block]

        def run(shared: list[Any], arguments: list[Any]) -> list[Any]:
            cell = functools.partial(jaxpr_as_fun(self.jaxpr), *shared)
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
        compiled = placed.lower(self.shared, blocks).compile()
        memory: Any = compiled.memory_analysis()
        self._compiled[block] = compiled, max(memory.temp_size_in_bytes + memory.output_size_in_bytes, 1)
        return self._compiled[block]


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


_cached: Callable[..., Program] = functools.lru_cache(maxsize=128)(Program)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")


def _shape(shape: tuple[int, ...], array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True))


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _numbers(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for step in jaxpr.eqns:
        yield from (var.val for var in step.invars if isinstance(var, Literal))
        for inner in jax.tree.leaves(step.params):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("cells",))


def _sharding(*axes: str) -> NamedSharding | None:
    return NamedSharding(_mesh(), PartitionSpec(*axes)) if jax.local_device_count() > 1 else None
