"""The rank condition of Algorithm 1: whether a log's windows determine P and K⁺."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from ..linear.iteration import Gain
from ..linear.matrix_equations import Square
from . import algorithm


class RankCondition(NamedTuple):
    """The singular values of M, largest first, how many of them are above rounding, and how many must be."""

    singular_values: Float[np.ndarray, " unknowns"]
    rank: int
    unknowns: int

    @property
    def holds(self) -> bool:
        return self.rank == self.unknowns

    def __str__(self) -> str:
        extremes = " to ".join(f"{value:.2g}" for value in self.singular_values[[0, -1]])
        return f"M has rank {self.rank} of {self.unknowns}, and singular values from {extremes}"


def rank_condition(
    rows: algorithm.Rows, kept: Bool[Array, " r"], W: Square, R: Square, K: Gain
) -> RankCondition:
    """For the gain K. The rank is that of M with columns of unit length, so that no unit decides it."""
    M, unknowns = np.asarray(_regression(rows, W, R, K)[0]), int(algorithm.used_columns(kept, len(R)).sum())
    values = np.pad(np.linalg.svd(M, compute_uv=False), (0, unknowns))[:unknowns]
    return RankCondition(
        values, int(np.linalg.matrix_rank(M / (np.linalg.norm(M, axis=0) + 1e-300))), unknowns
    )


def square_root(gram: Square, count: Array) -> algorithm.Rows:
    """At most `count` rows with this Gram matrix, which give the same least squares as its windows."""
    values, vectors = np.linalg.eigh(np.asarray(gram))
    rows = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * np.any(gram, 0)
    return jax.numpy.asarray(rows * (np.arange(len(rows)) >= len(rows) - int(count))[:, None])


_regression = jax.jit(algorithm.regression)
