"""The cost's weight on the lifted state, integrators included."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .plant import DelaySystem


def state_weight(Q: Any, plant: DelaySystem, on_outputs: bool = False) -> Float[Array, "n n"]:
    """A user's Q as a weight on the state. `on_outputs` decides where its size would fit either."""
    array = checks.real_array("Q", Q)
    if array.ndim and plant.p != plant.n and len(array) in (plant.p, plant.n):
        on_outputs = len(array) == plant.p
    if plant.C is None or not on_outputs:
        return checks.weight("Q", array, plant.n, definite=False)
    return plant.C.T @ checks.weight("Q", array, plant.p, definite=False) @ plant.C


def integral_action(
    integral: Any, weight: Any, Q: Float[Array, "n n"], inputs: int
) -> tuple[tuple[int, ...], Any]:
    """A user's `integral` and `integral_weight`, checked: the states' indices, and a matrix or None."""
    listed = () if integral is None else np.atleast_1d(integral).tolist()
    states = tuple(checks.count("Each entry of integral", i, len(Q) - 1, least=0) for i in listed)
    if len(set(states)) < len(states) or len(states) > inputs:
        raise JaxdelayError(
            f"integral lists the states {list(states)}, but {inputs} inputs can hold at most {inputs} states "
            "at their setpoints. List no more than that, each once."
        )
    if weight is not None:
        return states, checks.weight("integral_weight", weight, len(states), definite=True)
    if states and not is_traced(Q) and not np.diag(Q)[list(states)].all():
        raise JaxdelayError(
            "integral lists a state that Q does not weigh, so its integrator has no default weight. Weigh "
            "the state in Q, or pass integral_weight."
        )
    return states, None


def default_integral_weight(
    Q: Float[Array, "n n"], P: Float[Array, "d d"], integral: tuple[int, ...]
) -> Float[Array, "integrators integrators"]:
    """Q_ii / (4 T)² for the integral of state i, where P is the optimal value without integrators.

    T = P_ii / Q_ii is how long an error in that state lasts, so integrators act a few times more slowly.
    """
    i = np.array(integral)
    return jnp.diag(Q[i, i] * (Q[i, i] / (4 * P[i, i])) ** 2)
