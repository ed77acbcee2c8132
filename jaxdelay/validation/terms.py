"""The standard errors of a plant's own terms, in the form that its evidence keeps them."""

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..linear.evidence import Terms

MOST_CHANGES = 48
# An excess cost is a quadratic form in those errors. At worst one direction decides it, and it is then χ² with
# one degree of freedom, whose 97.5% point is this many times its mean.
UPPER_BOUND = 5.0


def few_changes(count: int, spare: int = 0) -> Float[np.ndarray, "changes count"]:
    """From independent errors to `MOST_CHANGES` less `spare` at most, with about the same spread in any direction.

    A large plant has too many terms to keep one change for each, so it gets a seeded random projection.
    """
    if count <= (most := MOST_CHANGES - spare):
        return np.eye(count)
    return np.linalg.qr(np.random.default_rng(0).normal(size=(count, most)))[0].T * (count / most) ** 0.5


def as_terms(tau: Array, A: Array, Ad: Array, C: Array, B: Array, Bd: Array) -> Terms:
    """From stacks of a `DelaySystem`'s matrices."""
    xp = checks.namespace(tau, A, B)
    A, B = (xp.concatenate([now[:, None], late], 1) for now, late in ((A, Ad), (B, Bd)))
    return Terms(xp.pad(tau, ((0, 0), (1, 0))), A, B, C)
