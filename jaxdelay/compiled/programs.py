"""A trace as a program that equals any other trace of the same operations, whatever its numbers.

This is the only reader of jaxprs' insides, which JAX does not promise to keep.
"""

import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, get_opaque_trace_state

# Calls that stay whole, so that they can be told by their names.
_WHOLE = "searchsorted", "signbit"
SIGNAL = "signal_"
# A custom derivative is a new Python object at each trace. What it computes is compared in its place.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_descriptions: dict[bool, weakref.WeakKeyDictionary] = {
    rules: weakref.WeakKeyDictionary() for rules in (False, True)
}
with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()

type Slots = tuple[int, ...]
type Types = tuple[tuple[tuple[int, ...], np.dtype], ...]


class Primitive:
    """What JAX needs to repeat an operation. It takes no part in comparisons."""

    def __init__(self, equation: JaxprEqn):
        self.primitive, self.params, self.context = equation.primitive, equation.params, equation.ctx

    def __call__(self, *values: Any) -> list[Any]:
        with self.context.manager:
            results = self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))
        return list(results) if self.primitive.multiple_results else [results]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Primitive)

    def __hash__(self) -> int:
        return 0


class Operation(NamedTuple):
    """Values lie in numbered slots. The `bodies` of a branch, a loop or a call see the slots around them."""

    name: str
    inputs: Slots
    outputs: Slots
    takes: Types
    gives: Types
    settings: Hashable
    bodies: tuple[Block, ...]
    primitive: Primitive

    @property
    def acts(self) -> bool:
        """Whether it is there for its side effect."""
        return not self.outputs or self.name == "io_callback"

    @property
    def scanned(self) -> tuple[int, int]:
        """How many of a scan's inputs are fixed, and how many are carried."""
        (body,) = self.bodies
        carried = sum(outer == inner for outer, inner in zip(self.gives, body.gives, strict=True))
        whole = sum(outer == inner for outer, inner in zip(self.takes, body.takes, strict=True))
        return whole - carried, carried


class Block(NamedTuple):
    inputs: Slots
    operations: tuple[Operation, ...]
    outputs: Slots
    takes: Types = ()
    gives: Types = ()

    def walk(self) -> Iterator[Operation]:
        """The operations at any depth."""
        for operation in self.operations:
            yield operation
            for body in operation.bodies:
                yield from body.walk()

    def pruned(self) -> tuple[Block, set[int]]:
        """The block without what its outputs do not need, and the slots that it reads."""
        needed, kept = set(self.outputs), []
        for operation in reversed(self.operations):
            if operation.acts or not needed.isdisjoint(operation.outputs):
                kept.append(operation)
                needed.update(operation.inputs, *(body.pruned()[1] for body in operation.bodies))
        return self._replace(operations=tuple(reversed(kept))), needed


class Reader:
    """Turns a jaxpr into a block, and sets aside what it closes over.

    Attributes:
        arrays: The constants, by slot.
        numbers: The literals that a user may have written, by slot, each with its type.
        indices: The other literals, which stay part of the program.
    """

    def __init__(self, inline: bool):
        self.inline, self.slots = inline, itertools.count()
        self.rules = get_opaque_trace_state() != _UNTRANSFORMED
        self.arrays: dict[int, Any] = {}
        self.numbers: dict[int, tuple[float, np.dtype]] = {}
        self.indices: dict[int, tuple[Any, np.dtype]] = {}

    def block(self, jaxpr: Jaxpr) -> Block:
        inputs, operations = self._fresh(jaxpr.invars), list[Operation]()
        outputs = self._read(jaxpr, inputs, operations)
        return Block(inputs, tuple(operations), outputs, _types(jaxpr.invars), _types(jaxpr.outvars))

    def _fresh(self, variables: Sequence[Any]) -> Slots:
        return tuple(itertools.islice(self.slots, len(variables)))

    def _read(self, jaxpr: Jaxpr, inputs: Slots, operations: list[Operation]) -> Slots:
        held = self._fresh(jaxpr.consts)
        self.arrays.update(zip(held, jaxpr.consts, strict=True))
        places = dict(zip([*jaxpr.constvars, *jaxpr.invars], held + inputs, strict=True))

        def find(atoms: Sequence[Any]) -> Slots:
            return tuple(self._literal(atom) if isinstance(atom, Literal) else places[atom] for atom in atoms)

        for equation in jaxpr.eqns:
            name, reads = equation.primitive.name, find(equation.invars)
            if name == "jit" and self.inline:
                name = equation.params["name"]
                if name not in _WHOLE and not name.startswith(SIGNAL):
                    outputs = self._read(equation.params["jaxpr"], reads, operations)
                    places.update(zip(equation.outvars, outputs, strict=True))
                    continue
            inner = _bodies(name, equation) if self.inline else ()
            settings = _settings(equation, self.rules, ("jaxpr", "branches") if inner else ())
            outputs, bodies = self._fresh(equation.outvars), tuple(map(self.block, inner))
            types = _types(equation.invars), _types(equation.outvars)
            operations.append(Operation(name, reads, outputs, *types, settings, bodies, Primitive(equation)))
            places.update(zip(equation.outvars, outputs, strict=True))
        return find(jaxpr.outvars)

    def _literal(self, literal: Any) -> int:
        slot, aval, value = next(self.slots), literal.aval, literal.val
        if aval.shape or aval.dtype.kind not in "fiub":
            self.arrays[slot] = value
        elif aval.dtype.kind == "f" or (aval.weak_type and abs(int(value)) < 2**24):
            self.numbers[slot] = float(value), aval.dtype
        else:
            self.indices[slot] = np.asarray(value).item(), aval.dtype
        return slot


def _bodies(name: str, equation: JaxprEqn) -> Sequence[Jaxpr]:
    if name == "cond" and "branches_platforms" not in equation.params:
        return equation.params["branches"]
    if name == "scan" or name.startswith(SIGNAL):
        body = equation.params["jaxpr"]
        if (len(body.invars), len(body.outvars)) == (len(equation.invars), len(equation.outvars)):
            return [body]
    return ()


def _types(atoms: Sequence[Any]) -> Types:
    return tuple((getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None)) for atom in atoms)


def _settings(equation: JaxprEqn, rules: bool, without: Sequence[str] = ()) -> Hashable:
    """Custom derivatives count only under a transformation, where they can reach a result."""
    params = equation.params
    custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    skipped = (*without, *_RULES) if custom else without
    settings = tuple(
        (name, _described(value, rules)) for name, value in params.items() if name not in skipped
    )
    return (settings, _derivative(equation)) if custom and rules else settings


def _derivative(equation: JaxprEqn) -> Hashable:
    def pulled_back(*values: Any) -> Any:
        outputs, pull = eqx.filter_vjp(lambda values: Primitive(equation)(*values), values)
        return pull(eqx.filter(outputs, eqx.is_inexact_array))

    try:
        return _described(jax.make_jaxpr(pulled_back)(*(atom.aval for atom in equation.invars)), False)
    except Exception:  # A rule that JAX cannot reverse equals no other.
        return object()


def _described(value: Any, rules: bool) -> Hashable:
    """All that a setting says, its numbers included."""
    if isinstance(value, Jaxpr):
        if value not in _descriptions[rules]:
            _descriptions[rules][value] = _whole(value, rules)
        return _descriptions[rules][value]
    if isinstance(value, tuple | list):
        return tuple(_described(part, rules) for part in value)
    return value if isinstance(value, Hashable) else object()


def _whole(jaxpr: Jaxpr, rules: bool) -> Hashable:
    places = {variable: k for k, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def find(atoms: Sequence[Any]) -> Hashable:
        return tuple(_bytes(atom.val) if isinstance(atom, Literal) else places[atom] for atom in atoms)

    steps = []
    for equation in jaxpr.eqns:
        steps.append((equation.primitive, find(equation.invars), _settings(equation, rules)))
        places.update(zip(equation.outvars, itertools.count(len(places))))
    return _types(jaxpr.invars), tuple(map(_bytes, jaxpr.consts)), tuple(steps), find(jaxpr.outvars)


def _bytes(constant: Any) -> Hashable:
    if isinstance(constant, jax.core.Tracer):
        return object()
    array = np.asarray(numbers_of(constant))
    return array.shape, array.dtype, array.tobytes()


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def numbers_of(array: Any) -> Any:
    """The array itself, or the bits of a random key."""
    return jax.random.key_data(array) if is_key(array) else array


def operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All equations of a jaxpr, at any depth."""
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from operations(inner)


def constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """All constants and literals of a jaxpr, at any depth."""
    yield from jaxpr.consts
    for equation in jaxpr.eqns:
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, Jaxpr):
                yield from constants(inner)
