"""The Dormand-Prince 5(4) pair with an interpolant of order five. It knows nothing about delays."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .stepper import Field, Step, Stepper

# The last two stages serve the interpolant. They repeat earlier nodes, which saves looking back again.
NODES = np.array([0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1, 1 / 5, 4 / 5])
DEGREE = 5
_END = 6


def _row(*weights: float) -> np.ndarray:
    return np.pad(weights, (0, len(NODES) - len(weights)))


_SLOPES = np.eye(len(NODES))
_MEAN = _row(35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
_ERROR = _row(71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_BULGE = _row(
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)


def _quartic(theta: float) -> np.ndarray:
    """Shampine's interpolant: Hermite's cubic, and a bulge that raises its order to four."""
    rest = 1 - theta
    cubic = theta * (3 - 2 * theta) * _MEAN + rest**2 * _SLOPES[0] - theta * rest * _SLOPES[_END]
    return theta * (cubic + theta * rest**2 * _BULGE)


def _quintic() -> np.ndarray:
    """The polynomial with the step's mean slope, its slopes at both ends, and two taken on the quartic."""
    powers, stages = np.arange(1, DEGREE + 1), [0, _END, _END + 1, _END + 2]
    conditions = [np.ones(DEGREE), *(powers * NODES[stage] ** (powers - 1) for stage in stages)]
    return np.linalg.solve(conditions, [_MEAN, *_SLOPES[stages]])


_WEIGHTS = np.array(
    [
        _row(0.0),
        _row(1 / 5),
        _row(3 / 40, 9 / 40),
        _row(44 / 45, -56 / 15, 32 / 9),
        _row(19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        _row(9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        _MEAN,
        *map(_quartic, NODES[_END + 1 :]),
    ]
)
_POLYNOMIAL = _quintic()


def _step(field: Field, x: Array, h: Array) -> tuple[Step, Any]:
    """Unrolled stages run faster. A loop compiles faster, and returns what all the stages read."""

    def stage(slopes: Array, item: Any) -> tuple[Array, Any]:
        number, weights = item
        slope, side = field.at(number, x + h * sum(weights[k] * slopes[k] for k in range(len(NODES) - 1)))
        return lax.dynamic_update_index_in_dim(slopes, slope, number, 0), side

    slopes: Any = []
    if field.unroll:
        for number, weights in enumerate(_WEIGHTS):
            slope, sides = field.at(number, x + h * _combine(weights, slopes) if number else x)
            slopes.append(slope)
    else:
        blank = jnp.zeros((len(NODES), *x.shape), x.dtype)
        slopes, sides = lax.scan(stage, blank, (np.arange(len(NODES)), _WEIGHTS.astype(x.dtype)))
    polynomial = jnp.stack([x, slopes[0], *(_combine(weights, slopes) for weights in _POLYNOMIAL[1:])])
    # Two stages lie at the end of the step, so their difference shows the Jacobian (Hairer and Wanner).
    response = h * _combine(_MEAN - _WEIGHTS[_END - 1], slopes), h * (slopes[_END] - slopes[_END - 1])
    error = h * _combine(_ERROR, slopes)
    return Step(x + h * _combine(_MEAN, slopes), slopes[_END], error, polynomial, response=response), sides


def _combine(weights: np.ndarray, slopes: Sequence[Array]) -> Array:
    first, *rest = (weight * slopes[k] for k, weight in enumerate(weights.tolist()) if weight)
    return sum(rest, first)


DORMAND_PRINCE = Stepper(NODES, DEGREE, 5, _step)
