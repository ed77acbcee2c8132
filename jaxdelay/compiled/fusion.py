"""Compiling a whole loop into one function.

XLA's CPU runtime dispatches each operation around a loop separately, which a small equation feels. The hint
that prevents this is experimental, so it is kept to this file and to the versions that it was tested on.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from .programs import operations

# XLA refuses to compile the hinted loop if it needs the runtime: LAPACK, callbacks, sorting and the like.
_WRAPPERS = {
    "jit",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_linear_solve",
}
_TRIVIAL = {"add_any", "empty2", "platform_index", "unvmap_any", "unvmap_max"}
_RUNTIME = ("sort", "top_k", "approx", "fft", "conv_", "rng", "select_and", "ragged", "all_", "axis_")
_LIBRARY_IF_LARGE = ("dot_general", "reduce", "cum", "arg")
_LARGE = 4096
_SMALL_MATRIX = 256


def fused(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. It must not be differentiated or batched afterwards."""
    if jax.__version_info__ >= (0, 13) or jax.default_backend() != "cpu":
        return function(*arguments)
    full, empty = eqx.partition(arguments, lambda array: array.size > 0)
    empty = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), empty)

    # XLA aborts if it optimises away every use of an argument. So a little of each is returned, and barriers
    # keep both the arguments and the results from being simplified.
    @jax.jit
    def loop(full: Any) -> Any:
        return function(*eqx.combine(full, empty)), jax.tree.map(lambda array: array.ravel()[:1], full)

    if not all(map(_plain, operations(loop.trace(full).lojax.jaxpr))):
        return loop(full)[0]
    outputs = loop(lax.optimization_barrier(full))
    outputs = set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(outputs)[0]


def product(a: Array | np.ndarray, b: Array) -> Array:
    """`a @ b`. A small one is written out, so that it does not keep a loop from being fused."""
    left, right = a[..., None], b[..., None, :, :]
    *rows, _, columns = shape = np.broadcast_shapes(left.shape, right.shape)
    if math.prod(b.shape[-2:]) > _SMALL_MATRIX or math.prod(shape) > 8 * _LARGE:
        return a @ b
    if math.prod(shape) < _LARGE:
        return (left * right).sum(-2)

    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + pair[0] * pair[1], None

    return lax.scan(
        add, jnp.zeros((*rows, columns)), (jnp.moveaxis(left, -2, 0), jnp.moveaxis(right, -2, 0))
    )[0]


def _plain(equation: Any) -> bool:
    name = equation.primitive.name
    if name.startswith("scatter"):  # With a single index it becomes an update of a slice.
        return all(size == 1 for size in equation.invars[1].aval.shape[:-1])
    if name == "dot_general" and not _small_product(equation):
        return False
    if name.startswith(_LIBRARY_IF_LARGE):
        reals = [v.aval for v in equation.invars if jnp.issubdtype(v.aval.dtype, jnp.inexact)]
        return all(aval.size < _LARGE for aval in reals)
    return name in _WRAPPERS | _TRIVIAL or (hasattr(lax, f"{name}_p") and not name.startswith(_RUNTIME))


def _small_product(equation: Any) -> bool:
    """Whether XLA writes out this matrix product itself."""
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    left, right = (variable.aval for variable in equation.invars)
    inner, count = (math.prod(left.shape[axis] for axis in axes) for axes in (contracted, batch))
    sides = inner, *(operand.size // max(inner * count, 1) for operand in (left, right))
    return min(sides) <= 1 or max(sides) < 8
