"""The Dormand-Prince 5(4) pair with an interpolant of order five. It knows nothing about delays.

Another stepper needs the same names: `NODES`, `STAGES`, `DEGREE`, and a `step` that returns a `Step`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# In increasing order. Some are used twice, which saves looking back twice.
NODES = (0.0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0)
STAGES = 9
DEGREE = 5

_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# The weights of θ²(1 - θ)², which raises Hermite's cubic to order four.
_BULGE = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
# Two more slopes, taken on that quartic, fix a quintic: it has the step's mean slope and four of its slopes.
_EXTRA = 1, 3
_POWERS = np.arange(1, DEGREE + 1)
_QUINTIC = np.linalg.inv([np.ones(DEGREE), *(_POWERS * NODES[k] ** (_POWERS - 1) for k in (0, -1, *_EXTRA))])


class Step(NamedTuple):
    x: Float[Array, "*state"]
    slope: Float[Array, "*state"]
    error: Float[Array, "*state"]
    # x(t + θh) = polynomial[0] + θh (polynomial[1] + θ polynomial[2] + θ² polynomial[3] + ...)
    polynomial: Float[Array, "degree+1 *state"]


def step(slope_at: Callable[[int, Array], Array], x: Float[Array, "*state"], h: Float[Array, ""]) -> Step:
    """Advance by `h`, where `slope_at(i, x)` is the derivative at the node `NODES[i]`."""
    slopes = [slope_at(0, x)]
    for weights in _WEIGHTS:
        mean = _combine(weights, slopes)
        end = x + h * mean
        slopes.append(slope_at(min(len(slopes), len(NODES) - 1), end))
    first, last, bulge = slopes[0], slopes[-1], _combine(_BULGE, slopes)

    def quartic(theta: float) -> Array:
        rest = 1 - theta
        weights = theta * (3 - 2 * theta), rest**2, -theta * rest, theta * rest**2
        return x + theta * h * _combine(weights, [mean, first, last, bulge])

    known = [mean, first, last, *(slope_at(k, quartic(NODES[k])) for k in _EXTRA)]
    higher = [_combine(row, known) for row in _QUINTIC[1:].tolist()]
    return Step(end, last, h * _combine(_ERROR, slopes), jnp.stack([x, first, *higher]))


def _combine(weights: Sequence[float], slopes: Sequence[Array]) -> Array:
    first, *rest = (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)
    return sum(rest, first)
