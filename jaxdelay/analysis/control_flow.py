"""Loops and selection that are JAX's under a transformation, and otherwise have nothing to compile."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from ..results import is_traced


def scan[Carry](
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, items: np.ndarray
) -> tuple[Carry, Any]:
    if is_traced(carry):
        return jax.lax.scan(step, carry, items)
    outputs = []
    for item in items:
        carry, output = step(carry, item)
        outputs.append(output)
    return carry, np.array(outputs)


def while_loop[Carry](going: Callable[[Carry], Any], step: Callable[[Carry], Carry], carry: Carry) -> Carry:
    if is_traced(carry):
        return jax.lax.while_loop(going, step, carry)
    while going(carry):
        carry = step(carry)
    return carry


def largest(values: Float[Any, "*rows points"], count: int) -> Int[Any, "*rows count"]:
    """The places of the `count` largest values in each row, in any order."""
    if not is_traced(values):
        return np.argpartition(-values, count)[..., :count]
    # XLA's fast selection is for single precision, which is enough to rank them.
    return jax.lax.top_k(values.astype(np.float32), count)[1]
