"""What lets one piece of code serve a plain call and a traced one.

A plain call makes its decisions on the host, and so compiles and runs only what its log needs.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np

from ..results import is_traced


def eagerly(*inputs: Any) -> contextlib.AbstractContextManager:
    """A context in which work on these inputs is done at once if they are concrete, even inside a trace."""
    return contextlib.nullcontext() if is_traced(*inputs) else jax.core.eval_context()


def visible(array: Any) -> np.ndarray | None:
    """An array's numbers, if the host can see them: under a derivative it can, under jit or vmap not."""
    array = jax.lax.stop_gradient(array) if is_traced(array) else array
    return None if is_traced(array) else np.asarray(array)


def either[T](rare: Any, special: Callable[[], T], usual: Callable[[], T]) -> T:
    """`special()` where `rare` holds, else `usual()`. A batch runs `special` only if a member needs it."""
    if not is_traced(rare):
        return special() if rare else usual()
    result = jax.tree.map(jnp.asarray, usual())

    # Without the checkpoint, a gradient fills this branch's intermediate arrays even where it is not taken.
    @jax.checkpoint
    def chosen() -> T:
        return jax.tree.map(lambda new, old: jnp.where(rare, new, old), special(), result)

    return jax.lax.cond(eqxi.unvmap_any(rare), chosen, lambda: result)


def pieces(length: int, traced: bool, overlap: int = 0, size: int = 2**15) -> list[slice]:
    """Slices that keep NumPy's temporary arrays in the cache, each running `overlap` rows into the next."""
    size = length if traced else size
    return [slice(k, min(k + size + overlap, length)) for k in range(0, max(length - overlap, 1), size)]
