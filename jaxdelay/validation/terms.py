"""What both routes need of the errors in a plant's own terms."""

import numpy as np
from jaxtyping import Float

MOST_CHANGES = 48
# An excess cost is a quadratic form in those errors. At worst one direction decides it, and it is then χ²
# with one degree of freedom, whose 97.5% point is this many times its mean.
UPPER_BOUND = 5.0


def few_changes(count: int, spare: int = 0) -> Float[np.ndarray, "changes count"]:
    """From independent errors to at most `MOST_CHANGES` - `spare`, of about the same spread.

    A large plant has too many terms to keep one change for each, so it gets a seeded random projection.
    """
    if count <= (most := MOST_CHANGES - spare):
        return np.eye(count)
    return np.linalg.qr(np.random.default_rng(0).normal(size=(count, most)))[0].T * (count / most) ** 0.5
