"""Reading and writing rows of the long arrays that a loop carries."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

_LONG = 2**14


def take(array: Array, index: Int[Array, "..."]) -> Array:
    """Rows of `array`, with no check of the index."""

    def read() -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    if jax.__version_info__ < (0, 12):
        return read()
    return _apart(array, index, read, lambda: jnp.zeros(index.shape + array.shape[1:], array.dtype))


def put(array: Array, index: Int[Array, ""], row: Array) -> Array:
    """`array` with one row replaced, in place if nothing reads the old one."""

    def write() -> Array:
        return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)

    return _apart(array, index, write, lambda: array)


def _apart(array: Array, index: Array, access: Callable[[], Array], never: Callable[[], Array]) -> Array:
    """`access()` in a branch of its own, which is always taken.

    XLA may otherwise fuse a write into a later read, which costs a copy of the array at every step. And from
    JAX 0.12 it takes two accesses to long arrays in one loop for work worth two threads, and then runs the
    loop one operation at a time, thirty times more slowly.
    """
    if array.nbytes < _LONG:
        return access()
    return lax.cond(index.ravel()[0] != -1, access, never)
