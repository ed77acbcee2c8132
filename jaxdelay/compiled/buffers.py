"""The long arrays that a loop carries: reading and writing their rows, and choosing their lengths."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

_LONG = 2**14


def take(array: Array, index: Int[Array, "..."]) -> Array:
    """Rows of `array`, with no check of the index."""
    shape = index.shape + array.shape[1:]
    return _apart(array, index, lambda: gather(array, index), lambda: jnp.zeros(shape, array.dtype))


def gather(array: Array, *index: Any) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: Array, index: Int[Array, ""], rows: Array) -> Array:
    """`array` with a row or a block of rows replaced, in place if nothing reads the old ones."""

    def write() -> Array:
        return lax.dynamic_update_index_in_dim(array, rows, index, 0, allow_negative_indices=False)

    return _apart(array, index, write, lambda: array)


def _apart(array: Array, index: Array, access: Callable[[], Array], never: Callable[[], Array]) -> Array:
    """On a CPU, `access()` in a branch of its own, which is always taken.

    XLA may otherwise fuse a write into a later read, which costs a copy of the array at every step. And it
    takes two accesses to long arrays in one loop for work worth two threads, and then runs the
    loop one operation at a time, thirty times more slowly.
    """
    if array.nbytes < _LONG or jax.default_backend() != "cpu":
        return access()
    return lax.cond(index.ravel()[0] != -1, access, never)


def standard_length(least: int) -> int:
    """One of few lengths, so that inputs of similar size share a compiled program.

    They are 128, 512, 2,048 and so on while padding costs far less than compiling, then four to an octave.
    """
    bits = max((least - 1).bit_length(), 7)
    return 1 << (bits | 1) if bits <= 19 else least + -least % (1 << (bits - 3))


def padded(array: Any, fill: Any) -> Any:
    """A concrete array with rows of `fill` added up to a standard length. An empty one stays empty."""
    result = np.empty((len(array) and standard_length(len(array)), *array.shape[1:]), array.dtype)
    result[: len(array)], result[len(array) :] = array, fill
    return result
