"""Distributed delays as sums over point delays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced

_gauss = functools.cache(np.polynomial.legendre.leggauss)


def distributed_delay(
    longest: Any, kernel: Callable[[Array], Any] | None = None, *, shortest: Any = 0.0, nodes: int = 12
) -> tuple[Float[Array, " nodes"], Float[Array, "nodes *shape"]]:
    """Delays and weights with which ∫ kernel(s) x(t - s) ds, from `shortest` to `longest`, is a sum.

    Pass the delays to `solve` as `tau`. For a scalar kernel (by default 1) the integral is then
    `weights @ lagged`; for a matrix kernel it is `jnp.einsum("kij,kj->i", weights, lagged)`. The kernel is
    called once, on the vector of delays.

    The rule is Gauss-Legendre. Its error falls exponentially with `nodes` where the kernel and the solution
    are smooth, but only as nodes⁻² while a kink, such as the one at the start, lies within the window.
    """
    shortest, longest = checks.shaped("shortest", shortest, ()), checks.shaped("longest", longest, ())
    if not is_traced(shortest, longest) and not 0 <= shortest <= longest:
        raise JaxdelayError(
            f"The delays need 0 <= shortest <= longest, but run from {shortest} to {longest}."
        )
    points, weights = _gauss(checks.count("nodes", nodes, 1_000))
    half = (longest - shortest) / 2
    delays, weights = shortest + half * (points + 1), half * weights
    if kernel is None:
        return delays, weights
    values = checks.real_array("The kernel's values", kernel(delays))
    if values.shape[:1] not in ((), delays.shape):
        raise JaxdelayError(
            f"kernel must give one value for each of {nodes} delays, but gives {values.shape}."
        )
    return delays, (values.T * weights).T
