"""Linear algebra on Gram matrices whose shapes are padded and masked."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ..linear.matrix_equations import one_at_a_time

Gram = Float[Array, "p p"]

_eigh = one_at_a_time(lambda gram: jnp.linalg.eigh(gram))


def masked(gram: Gram, mask: Array, ridge: ArrayLike = 0.0) -> Gram:
    """`gram` with a ridge, and with the identity in the rows and columns that are masked out."""
    return gram * jnp.outer(mask, mask) + jnp.diag(jnp.where(mask, ridge, 1.0))


def quadratic(
    left: Float[Array, "rows p"], gram: Gram, right: Float[Array, "rows p"]
) -> Float[Array, " rows"]:
    """The diagonal of left gram right'."""
    return ((left @ gram) * right).sum(1)


def principal_directions(gram: Gram, floor: Gram) -> tuple[Gram, Gram, Bool[Array, " p"]]:
    """(T, its pseudo-inverse, kept): T whitens the principal directions that rise above `floor`.

    Its other rows are zero. The derivative follows the kept subspace as a whole, so the repeated eigenvalues
    of padding do no harm.
    """
    fixed = jax.lax.stop_gradient(gram)
    variances, V = _eigh(fixed)
    kept = variances > quadratic(V.T, floor, V.T) + 1e-14 * variances[-1]
    mixed = kept[:, None] & ~kept
    turn = mixed * (V.T @ (gram - fixed) @ V) / jnp.where(mixed, variances[:, None] - variances, 1)
    rows, sizes = kept[:, None] * V.T + turn @ V.T, jnp.sqrt(jnp.where(kept, variances, 1))
    return rows / sizes[:, None], rows.T * sizes, kept
