"""The regression of paired windows, which solves the identity of `algorithm` between all pairs of windows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..linear.matrix_equations import Square, solve
from .algebra import masked
from .features import Features
from .products import Subspace

Dynamics = Float[Array, "d d+m"]


def paired_fit(
    features: Features, active: Bool[Array, " d"], prior: Dynamics, floor: Any
) -> tuple[Dynamics, Array]:
    """[F G] with Ż ≈ F Z + G U, which solves the identity between all pairs of windows.

    Directions that do not rise `floor` times above the noise keep the dynamics of `prior`. Also returns how
    many directions the data decided.
    """
    d, size = prior.shape
    used, gram = jnp.pad(active, (0, size - d), constant_values=True), features.gram[:size, :size]
    shrunk = masked(gram, used, 1e-14) + floor**2 * jnp.pad(
        features.noise * jnp.outer(active, active), (0, size - d)
    )
    error = features.gram[:size, size:] - gram @ prior.T
    solved = solve(shrunk, used[:, None] * jnp.hstack([error * active, gram]))
    return prior + solved[:, :d].T, jnp.trace(solved[:, d:])


def reduced_fit(features: Features, subspace: Subspace) -> Dynamics:
    """The same on the excited directions alone, in their coordinates. The others decay by themselves."""
    T, (r, d) = subspace.T, subspace.T.shape
    m = len(features.gram) - 2 * d
    change = jax.scipy.linalg.block_diag(T, np.eye(m), T)
    # The ridge covers rounding errors, so it comes before the whitening that magnifies them.
    gram = change @ (features.gram + 1e-14 * np.eye(2 * d + m)) @ change.T
    used = jnp.pad(subspace.kept, (0, m), constant_values=True)
    fitted = solve(masked(gram[: r + m, : r + m], used), gram[: r + m, r + m :]).T
    return fitted - np.eye(r, r + m) * ~subspace.kept[:, None]


def paired_residual(features: Features, dynamics: Dynamics, P: Square, cost: Square) -> Float[Array, ""]:
    """The identity's error over all pairs of windows, relative to its cost term z' `cost` z."""
    d = len(P)
    error = P @ jnp.hstack([-dynamics, np.eye(d)])
    Z, cross = features.gram[:d, :d], error @ features.gram[:, :d]
    squares = 2 * jnp.vdot(error @ features.gram @ error.T, Z) + 2 * jnp.vdot(cross, cross.T)
    return jnp.sqrt(jnp.abs(squares) / jnp.vdot(cost @ Z, Z @ cost))
