"""One step of policy iteration from data, by each method.

Both rest on the identity that holds along any trajectory, under any input u:

    d(z'P z)/dt = -z'(W + K'R K) z + 2 (u + K z)' R K⁺ z

where P is the value of the gain K, and K⁺ its improvement.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..linear.iteration import Gain
from ..linear.matrix_equations import Square, solve
from .algebra import masked
from .features import Features
from .products import Products, Subspace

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


def bellman_least_squares(products: Products, W: Square, R: Array, K: Gain) -> tuple[Square, Gain, Array]:
    """Algorithm 1: P and K⁺ by least squares on one equation per window, and the relative residual."""
    (m, r), kept = K.shape, products.subspace.kept
    i, j = np.triu_indices(r)

    def upper(matrix: Array) -> Array:
        """The weights of ξ_i ξ_j in ξ' matrix ξ."""
        return (matrix + matrix.T)[i, j] * np.where(i == j, 0.5, 1)

    def right_side(better: Gain) -> Array:
        """The weights of a window's integrals in 2 (u + K ξ)' R K⁺ ξ."""
        return 2 * jnp.append(upper(K.T @ R @ better), R @ better)

    cost = jnp.pad(upper(W + K.T @ R @ K), (0, m * r))
    columns = jax.vmap(right_side)(jnp.eye(m * r).reshape(-1, m, r))
    projected = columns @ products.leftover
    better = solve(masked(projected @ columns.T, jnp.tile(kept, m)), projected @ cost)
    weights = better @ columns - cost
    half = jnp.zeros((r, r)).at[i, j].set(products.values @ weights / 2)
    residual = jnp.abs(weights @ products.leftover @ weights) / (cost @ products.total @ cost)
    return half + half.T, better.reshape(m, r), jnp.sqrt(residual)


@jax.custom_jvp
def fixed_point(products: Products, W: Square, R: Array, K: Gain, P: Square) -> tuple[Gain, Square]:
    """(K, P), where Algorithm 1 has converged already, with the derivatives that its equations imply."""
    return K, P


@fixed_point.defjvp
def _fixed_point_jvp(primals: Any, tangents: Any) -> Any:
    problem, (K, P) = primals[:3], primals[3:]

    def better(problem: tuple[Products, Square, Array], K: Gain) -> Gain:
        return bellman_least_squares(*problem, K)[1]

    feedback = jax.jacfwd(better, 1)(problem, K).reshape(K.size, K.size)
    _, direct = jax.jvp(lambda problem: better(problem, K), (problem,), (tangents[:3],))
    dK = jnp.linalg.solve(np.eye(K.size) - feedback, direct.reshape(-1)).reshape(K.shape)
    _, (dP, _, _) = jax.jvp(bellman_least_squares, (*problem, K), (*tangents[:3], dK))
    return (K, P), (dK, dP)
