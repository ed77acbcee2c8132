"""The Dormand-Prince 5(4) pair with Shampine's interpolant. It knows nothing about delays.

Another stepper needs the same two names: `NODES`, and a `step` that returns a `Step`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

NODES = (0.0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0)
DEGREE = 4

_STAGES = (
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


class Step(NamedTuple):
    x: Float[Array, "*state"]
    slope: Float[Array, "*state"]
    error: Float[Array, "*state"]
    # x(t + θh) = polynomial[0] + θh (polynomial[1] + θ polynomial[2] + θ² polynomial[3] + ...)
    polynomial: Float[Array, "degree+1 *state"]


def step(slope_at: Callable[[int, Array], Array], x: Float[Array, "*state"], h: Float[Array, ""]) -> Step:
    """Advance by `h`, where `slope_at(i, x)` is the derivative at the node `NODES[i]`."""
    slopes = [slope_at(0, x)]
    for weights in _STAGES:
        mean = _combine(weights, slopes)
        end = x + h * mean
        slopes.append(slope_at(len(slopes), end))
    first, last, bulge = slopes[0], slopes[-1], _combine(_BULGE, slopes)
    square, cube = 3 * mean - 2 * first - last + bulge, first + last - 2 * (mean + bulge)
    return Step(end, last, h * _combine(_ERROR, slopes), jnp.stack([x, first, square, cube, bulge]))


def _combine(weights: Sequence[float], slopes: Sequence[Array]) -> Array:
    first, *rest = (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)
    return sum(rest, first)
