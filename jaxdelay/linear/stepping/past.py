"""The stored solution: one Legendre series for each step, and a tree of moments over runs of steps.

A controller's integral may span thousands of steps. Updating it by its differential equation drifts, and
summing it afresh costs a term for each step. The tree gives it exactly from two blocks on each level.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..basis import gauss, legendre


def read(buffer: Array, index: Int[Array, "..."]) -> tuple[Array, Array]:
    """`buffer` and `buffer[index]`. Use the returned buffer from then on.

    The transpose of a plain gather makes a whole buffer of zeros at each step, so that gradients take
    quadratic time. Written as a linear solve, the gather gets a transpose that adds in place.
    """
    return jax.lax.custom_linear_solve(
        lambda pair: (pair[0], pair[1] - pair[0][index]),
        (buffer, jnp.zeros(index.shape + buffer.shape[1:])),
        solve=lambda _, pair: (pair[0], pair[1] + pair[0][index]),
        transpose_solve=lambda _, pair: (pair[0].at[index].add(pair[1]), pair[1]),
    )


class Past(eqx.Module):
    """Step i runs from `mesh[i]` to `mesh[i + 1]`, and `series[i]` is y on it.

    Block `(capacity + i) >> level` of `tree` covers the 2**level steps around step i. It holds masses at
    its Gauss nodes, which integrate y against any polynomial of the kernels' degree.
    """

    mesh: Float[Array, " capacity+1"]
    series: Float[Array, "capacity terms d"]
    tree: Float[Array, "2*capacity size d"]

    @classmethod
    def empty(cls, mesh: Array, terms: int, size: int, d: int) -> "Past":
        capacity = len(mesh) - 1
        return cls(mesh, jnp.zeros((capacity, terms, d)), jnp.zeros((2 * capacity, size, d)))

    @property
    def depth(self) -> int:
        return len(self.series).bit_length() - 1

    def _extent(self, block: Array, level: Any) -> tuple[Array, Array]:
        first = (block << level) - len(self.series)
        return self.mesh[first], self.mesh[first + (1 << level)]

    def store(self, i: Array, series: Float[Array, "terms d"], keep: Array, levels: Any = None) -> "Past":
        """Add step i, if `keep`, and the blocks that it completes, searching `levels` levels for them."""
        capacity, size = len(self.series), self.tree.shape[1]
        series = jnp.where(keep, series, 0.0)
        stored = self.series.at[i].add(series)
        if not size:
            return Past(self.mesh, stored, self.tree)
        nodes, weights = gauss(size)
        masses = weights[:, None] * legendre(nodes, size)
        terms = min(size, len(series))
        leaf = (self.mesh[i + 1] - self.mesh[i]) * masses[:, :terms] @ series[:terms]

        def merge(level: Any, tree: Array) -> Array:
            block = (capacity + i) >> (level + 1)
            children = 2 * block + np.arange(2)
            complete = keep & ((i + 1) % (2 << level) == 0)
            lo, hi = self._extent(children, level)
            split = jnp.where(complete, (hi[0] - lo[0]) / (hi[1] - lo[0]), 0.5)
            points = jnp.stack([split * nodes, split + (1 - split) * nodes])
            tree, halves = read(tree, children)
            moments = jnp.einsum("hga,hgd->ad", legendre(points, size), halves)
            return tree.at[block].add(complete * masses @ moments)

        completed = keep * jax.lax.population_count(i & ~(i + 1))
        tree = self.tree.at[capacity + i].add(leaf)
        return Past(self.mesh, stored, jax.lax.fori_loop(0, levels or completed, merge, tree))

    def moments(
        self, first: Array, stop: Array, since: Array, t: Array, widths: Array, levels: Any = None
    ) -> tuple["Past", Float[Array, "*windows size d"]]:
        """The integrals of y over the steps `first` to `stop - 1` against each window's Legendre functions.

        A window starts at `t + since` and is `widths` long.
        """
        capacity, size = len(self.series), self.tree.shape[1]
        nodes, _ = gauss(size)

        def add_level(level: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            tree, total = carry
            left, right = -(-(capacity + first) >> level), (capacity + stop) >> level
            blocks = jnp.stack([left, right - 1])
            used = (left < right) & (jnp.stack([left, right]) % 2 == 1)
            lo, hi = (jnp.where(used, (end - t - since) / widths, 0.5) for end in self._extent(blocks, level))
            phi = legendre(lo[..., None] + (hi - lo)[..., None] * nodes, size)
            # Block 0 is never written, so it holds zeros.
            tree, masses = read(tree, jnp.where(used, blocks, 0))
            return tree, total + jnp.einsum("h...ga,h...gd->...ad", phi, masses)

        needed = 32 - jax.lax.clz(jnp.maximum(stop - first, 0).max().astype(jnp.int32))
        start = self.tree, jnp.zeros(first.shape + self.tree.shape[1:])
        tree, total = jax.lax.fori_loop(0, levels or needed, add_level, start)
        return Past(self.mesh, self.series, tree), total


def evaluate(
    mesh: Array, series: Array, times: Float[Array, " times"], count: Array
) -> Float[Array, "times d"]:
    """The first `count` steps' series at `times`, by Clenshaw's recurrence, which compiles to one pass."""
    i = jnp.minimum(jnp.searchsorted(mesh, times, side="right"), count) - 1
    y = (2 * (times - mesh[i]) / (mesh[i + 1] - mesh[i]) - 1)[:, None]
    total = later = jnp.zeros(())
    for a in reversed(range(series.shape[1])):
        term = np.sqrt(2 * a + 1) * series[i, a]
        total, later = term + (2 * a + 1) / (a + 1) * y * total - (a + 1) / (a + 2) * later, total
    return total
