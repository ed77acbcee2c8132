"""Compiling a whole loop into one function, on the versions of JAX that do not do so by themselves.

Before 0.12, XLA's CPU runtime dispatches each operation in a loop separately, which costs a small equation
fifty times its arithmetic. The hint that prevents this is experimental, so it is kept to this file.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import subjaxprs

# XLA refuses to compile the hinted loop if it needs the runtime: LAPACK, callbacks, sorting and the like.
_WRAPPERS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "add_any"}
_RUNTIME = (
    "sort",
    "top_k",
    "approx",
    "fft",
    "conv_",
    "rng",
    "scatter",
    "select_and",
    "ragged",
    "all_",
    "axis_",
)


def fused(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. It must not be differentiated or batched afterwards."""
    if jax.__version_info__ >= (0, 12) or jax.default_backend() != "cpu":
        return function(*arguments)
    full, empty = eqx.partition(arguments, lambda array: array.size > 0)
    empty = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), empty)

    # XLA aborts if it optimises away every use of an argument, so a little of each is returned.
    @jax.jit
    def loop(full: Any) -> Any:
        return function(*eqx.combine(full, empty)), jax.tree.map(lambda array: array.ravel()[:1], full)

    if not _self_contained(loop.trace(full).jaxpr.jaxpr):
        return loop(full)[0]
    return lax.optimization_barrier(
        set_xla_metadata(loop(full), xla_cpu_small_call="true", inlineable="false")
    )[0]


def _self_contained(jaxpr: Any) -> bool:
    return all(map(_plain, jaxpr.eqns)) and all(map(_self_contained, subjaxprs(jaxpr)))


def _plain(equation: Any) -> bool:
    name = equation.primitive.name
    if name.startswith("scatter"):  # With a single index it becomes an update of a slice.
        return all(size == 1 for size in equation.invars[1].aval.shape[:-1])
    return name in _WRAPPERS or (hasattr(lax, f"{name}_p") and not name.startswith(_RUNTIME))
