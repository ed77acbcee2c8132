"""A user's function as a pytree, so that new values in what it closes over need no new program."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr_consts

from ..results import JaxdelayError
from .closures import Static
from .fusion import operations
from .records import STATIC, record

# Under jit, so that the calls of a function share one trace and one derivative.
_evaluate = jax.jit(jax.core.eval_jaxpr, static_argnums=0)


@dataclass(frozen=True)
class _Program:
    key: Hashable
    outputs: Any
    jaxpr: Any = field(compare=False)


@record
class Traced:
    """A function of arrays, whose leaves are the arrays that it closed over. Make one with `trace`."""

    constants: list[jax.Array]
    program: _Program = field(metadata=STATIC)

    def __call__(self, *arguments: Any) -> Any:
        outputs = _evaluate(self.program.jaxpr, self.constants, *jax.tree.leaves(arguments))
        return self.program.outputs.unflatten(outputs)


def trace(origin: Static, function: Callable[..., Any], *example: Any) -> Traced:
    """`function` without its dead code. `origin` holds the user's functions that it calls."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    kept = [False] * len(closed.consts) + [True] * len(closed.in_avals)
    jaxpr, used, _ = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals), kept)
    constants = [jnp.asarray(constant) for constant in itertools.compress(closed.consts, used)]
    shown = _no_arrays(jaxpr.outvars) and all(map(_shows_all, operations(jaxpr)))
    key = str(jaxpr), None if shown else origin.key
    return Traced(constants, _Program(key, jax.tree.structure(shapes), jaxpr))


def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A user's function on traced arguments."""
    try:
        return function(*arguments)
    except jax.errors.JAXTypeError as error:
        raise JaxdelayError(
            f"{name} could not be traced by JAX. Write it with jax.numpy in place of NumPy or math, and with "
            "jnp.where in place of `if`. Samples can be given as a Signal."
        ) from error


def _shows_all(operation: Any) -> bool:
    """Whether its text tells all that it does, unlike that of a callback, a custom rule or a constant."""
    name, inner = operation.primitive.name, jaxprs_in_params(operation.params)
    plain = name == "jit" or hasattr(lax, f"{name}_p")
    return (
        plain
        and _no_arrays(operation.invars)
        and all(not j.constvars and _no_arrays(j.outvars) for j in inner)
    )


def _no_arrays(atoms: list[Any]) -> bool:
    return not any(isinstance(atom, Literal) and np.ndim(atom.val) for atom in atoms)
