"""A user's function as a pytree: its operations are static, and all its numbers are leaves.

`jax.jit` goes by a function's identity. It would compile anew for a lambda written in a loop, and would keep
the old value of a global that has changed. So a user's function is traced at each call, and equal traces
share what was compiled.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float

from ..results import JaxdelayError
from .programs import Block, Operation, Reader, Slots
from .records import STATIC, record

# How many compiled programs each entry point keeps.
KEPT = 32

# What a held switch would now read, and how far it is from changing.
type Watch = tuple[Array, Array]
type Hold = Callable[[Operation, list[Any], Array], tuple[Array, Watch]]


class Program(NamedTuple):
    block: Block
    arrays: Slots
    numbers: tuple[tuple[int, np.dtype], ...]
    indices: tuple[tuple[int, tuple[Any, np.dtype]], ...]
    outputs: PyTreeDef


@record
class Traced:
    """A function of arrays. Make one with `trace`."""

    arrays: list[Array]
    numbers: Float[Array, " numbers"]
    program: Program = field(metadata=STATIC)

    def __call__(self, *arguments: Any) -> Any:
        return _evaluate(self, arguments)

    def held(self, arguments: Any, modes: Mapping[int, Array], hold: Hold | None) -> tuple[Any, dict]:
        """The outputs, if `hold` keeps the operations in the slots of `modes` to those, and their watches."""
        block, arrays, numbers, indices, outputs = self.program
        known = dict(zip(arrays, self.arrays, strict=True))
        known |= {slot: self.numbers[k].astype(dtype) for k, (slot, dtype) in enumerate(numbers)}
        known |= {slot: np.array(*index) for slot, index in indices}
        values, watches = _run(block, known, jax.tree.leaves(arguments), modes, hold)
        return outputs.unflatten(values), watches

    def cut(self, block: Block, outputs: PyTreeDef) -> Traced:
        """Another block over the same slots, without the operations and the arrays that it does not need."""
        (block, needed), program = block.pruned(), self.program
        arrays = {slot: y for slot, y in zip(program.arrays, self.arrays, strict=True) if slot in needed}
        indices = tuple(index for index in program.indices if index[0] in needed)
        program = program._replace(block=block, arrays=tuple(arrays), indices=indices, outputs=outputs)
        return Traced([*arrays.values()], self.numbers, program)

    @property
    def shapes(self) -> Any:
        """The shapes and the types of the outputs."""
        return self.program.outputs.unflatten(jax.ShapeDtypeStruct(*y) for y in self.program.block.gives)

    def uses(self, *names: str) -> bool:
        return any(operation.name in names for operation in self.program.block.walk())


# Under jit, so that the calls of a function share one trace and one derivative.
@jax.jit
def _evaluate(function: Traced, arguments: Any) -> Any:
    return function.held(arguments, {}, None)[0]


def trace(function: Callable[..., Any], *example: Any) -> Traced:
    """`function` as it is now, on arguments like `example`."""
    # JAX would remember the trace of a function that it has seen.
    jaxpr, shapes = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*example)
    return lifted(jaxpr, jax.tree.structure(shapes), inline=True)


def lifted(jaxpr: Any, outputs: PyTreeDef, inline: bool) -> Traced:
    """A jaxpr as a function. With `inline`, the insides of the calls, branches and scans in it show."""
    reader = Reader(inline)
    block = reader.block(jaxpr)
    numbers = tuple((slot, dtype) for slot, (_, dtype) in reader.numbers.items())
    program = Program(block, tuple(reader.arrays), numbers, tuple(reader.indices.items()), outputs)
    values = np.array([value for value, _ in reader.numbers.values()])
    arrays = [y if isinstance(y, jax.Array) else np.asarray(y) for y in reader.arrays.values()]
    return Traced(arrays, values, program).cut(block, outputs)


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A user's function on traced arguments. A jitted one is read afresh too."""
    if isinstance(function, jax.stages.Wrapped):
        function = getattr(function, "__wrapped__", function)
    try:
        return function(*arguments)
    except jax.errors.JAXTypeError as error:
        raise JaxdelayError(
            f"{name} could not be traced by JAX. Write it with jax.numpy in place of NumPy or math, and with "
            "jnp.where in place of `if`. Samples can be given as a Signal."
        ) from error


def bounded_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit` with static keywords, which keeps programs for only the latest few structures of pytree."""

    @functools.lru_cache(KEPT)
    def compiled(structure: PyTreeDef, static: Hashable) -> Any:
        @functools.wraps(function)
        def on_leaves(*leaves: Any) -> T:
            return function(*structure.unflatten(leaves), **dict(static))  # type: ignore

        del on_leaves.__wrapped__
        return jax.jit(on_leaves)

    @functools.wraps(function)
    def cached(*arguments: P.args, **static: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        return compiled(structure, tuple(static.items()))(*leaves)

    return cached


def _run(
    block: Block, known: dict[int, Any], arguments: Sequence, modes: Mapping[int, Array], hold: Hold | None
) -> tuple[list[Any], dict[int, Watch]]:
    known, watches = known | dict(zip(block.inputs, arguments, strict=True)), dict[int, Watch]()
    for operation in block.operations:
        values = [known[slot] for slot in operation.inputs]
        if operation.bodies:
            results, inner = _enter(operation, known, values, modes, hold)
            watches |= inner
        elif hold and operation.outputs and (slot := operation.outputs[0]) in modes:
            result, watches[slot] = hold(operation, values, modes[slot])
            results = [result]
        else:
            results = operation.primitive(*values)
        known.update(zip(operation.outputs, results, strict=True))
    return [known[slot] for slot in block.outputs], watches


def _enter(
    operation: Operation, known: dict[int, Any], values: list, modes: Mapping[int, Array], hold: Hold | None
) -> tuple[list[Any], dict[int, Watch]]:
    """A branch, a scan or a call. What lies in a branch that is not taken reads NaN."""
    slots = [slot for body in operation.bodies for inner in body.walk() for slot in inner.outputs]
    modes = {slot: modes[slot] for slot in slots if slot in modes}
    if operation.name == "cond":
        idle = {slot: (jnp.full_like(mode, jnp.nan),) * 2 for slot, mode in modes.items()}

        def branch(body: Block) -> Any:
            outputs, watches = _run(body, known, values[1:], modes, hold)
            return outputs, idle | watches

        return lax.switch(values[0], [functools.partial(branch, body) for body in operation.bodies])
    if operation.name != "scan":
        return _run(operation.bodies[0], known, values, modes, hold)
    (fixed, carried), options = operation.scanned, operation.primitive.params

    def turn(carry: list, item: tuple[list, dict]) -> Any:
        outputs, watches = _run(operation.bodies[0], known, values[:fixed] + carry + item[0], item[1], hold)
        return outputs[:carried], (outputs[carried:], watches)

    items = values[fixed + carried :], modes
    carry, (stacked, watches) = lax.scan(
        turn, values[fixed : fixed + carried], items, options["length"], options["reverse"], options["unroll"]
    )
    return carry + stacked, watches
