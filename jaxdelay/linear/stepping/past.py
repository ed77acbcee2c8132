"""The stored solution: one Legendre series for each step, and a tree of moments over runs of steps.

A controller's integral may span thousands of steps. Updating it by its differential equation drifts, and
summing it afresh costs a term for each step. The tree gives it exactly from two blocks on each level.
"""

from dataclasses import field, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...compiled.buffers import gather
from ...compiled.fusion import product
from ...compiled.records import STATIC, record
from ..basis import gauss, legendre


class Row(NamedTuple):
    """What to add to one row of a sampled controller's log."""

    number: Int[Array, ""]
    values: Float[Array, " n+2*m"]


@record
class Past:
    """Step i runs from `mesh[i]` to `mesh[i + 1]`, and `series[i]` is y on it, followed by the feedback.

    Block `(capacity + i) >> level` of `tree` covers the 2**level steps around step i. It holds masses at
    its Gauss nodes, which integrate y against any polynomial of the kernels' degree. Each row of a buffer is
    written once, so the final buffers hold all that any step read.
    """

    mesh: Float[Array, " capacity+1"]
    series: Float[Array, "capacity terms d+m"]
    tree: Float[Array, "2*capacity size d"] | None
    log: Float[Array, "rows n+2*m"] | None
    # Reverse mode needs loops of fixed length, and reads whose transposes add in place.
    reversible: bool = field(metadata=STATIC, default=False)

    def read(self, name: str, index: Int[Array, "..."]) -> tuple[Past, Array]:
        """The past to use from now on, and rows of one of its buffers."""
        if not self.reversible:
            return self, getattr(self, name)[index]
        buffer, rows = _read_rows(getattr(self, name), index)
        return eqx.tree_at(lambda past: getattr(past, name), self, buffer), rows

    def store(self, i: Array, series: Float[Array, "terms d+m"], row: Row | None, keep: Any = True) -> Past:
        """Add step i if `keep`."""
        series = jnp.where(keep, series, 0.0)
        past = replace(self, series=self._add(self.series, i, series))
        if self.log is not None and row is not None:
            past = replace(past, log=self._add(self.log, row.number, jnp.where(keep, row.values, 0.0)))
        return past if self.tree is None else past._grow_tree(i, series, keep)

    def _add(self, buffer: Array, index: Int[Array, ""], row: Array) -> Array:
        return _add_row(buffer, index, row) if self.reversible else buffer.at[index].add(row)

    def _levels(self, needed: Array) -> Any:
        return len(self.series).bit_length() - 1 if self.reversible else needed

    def _extent(self, block: Array, level: Any) -> tuple[Array, Array]:
        first = (block << level) - len(self.series)
        return self.mesh[first], self.mesh[first + (1 << level)]

    def _grow_tree(self: Any, i: Array, series: Array, keep: Any) -> Past:
        """Add the leaf of step i, and the blocks that it completes."""
        (_, size, d), leaf = self.tree.shape, len(self.series) + i
        nodes, weights = gauss(size)
        masses = weights[:, None] * legendre(nodes, size)
        completed = keep * jax.lax.population_count(i & ~(i + 1))

        def merge(level: Any, past: Any) -> Past:
            block = leaf >> (level + 1)
            children = 2 * block + np.arange(2)
            lo, hi = self._extent(children, level)
            split = jnp.where(level < completed, (hi[0] - lo[0]) / (hi[1] - lo[0]), 0.5)
            points = jnp.stack([split * nodes, split + (1 - split) * nodes])
            past, halves = past.read("tree", children)
            moments = product(legendre(points, size).mT, halves).sum(0)
            return replace(
                past, tree=self._add(past.tree, block, (level < completed) * product(masses, moments))
            )

        own = (self.mesh[i + 1] - self.mesh[i]) * product(masses[:, : len(series)], series[:size, :d])
        return jax.lax.fori_loop(
            0, self._levels(completed), merge, replace(self, tree=self._add(self.tree, leaf, own))
        )

    def moments(
        self: Any, first: Array, stop: Array, t: Array, since: Array, widths: Array
    ) -> tuple[Past, Float[Array, "*windows size d"]]:
        """The integrals of y over the steps `first` to `stop - 1` against each window's Legendre functions.

        A window starts at `t + since` and is `widths` long.
        """
        capacity, size = len(self.series), self.tree.shape[1]
        nodes, _ = gauss(size)

        def add_level(level: Any, carry: tuple[Past, Array]) -> tuple[Past, Array]:
            left, right = -(-(capacity + first) >> level), (capacity + stop) >> level
            blocks = jnp.stack([left, right - 1])
            used = (left < right) & (jnp.stack([left, right]) % 2 == 1)
            lo, hi = (
                (jnp.where(used, end - t, since) - since) / widths for end in self._extent(blocks, level)
            )
            phi = legendre(lo[..., None] + (hi - lo)[..., None] * nodes, size)
            # Block 0 is never written, so it holds zeros.
            past, masses = carry[0].read("tree", jnp.where(used, blocks, 0))
            return past, carry[1] + product(phi.mT, masses).sum(0)

        needed = _bit_length(jnp.maximum(stop - first, 0).max())
        start = self, jnp.zeros(first.shape + self.tree.shape[1:])
        return jax.lax.fori_loop(0, self._levels(needed), add_level, start)


@jax.custom_vjp
def _read_rows(buffer: Array, index: Array) -> tuple[Array, Array]:
    """The transpose of a plain gather makes a whole buffer of zeros at each step, in quadratic time."""
    return buffer, buffer[index]


_read_rows.defvjp(
    lambda buffer, index: ((buffer, buffer[index]), index), lambda index, d: (d[0].at[index].add(d[1]), None)
)


@jax.custom_vjp
def _add_row(buffer: Array, index: Array, row: Array) -> Array:
    return buffer.at[index].add(row)


def _add_row_transposed(index: Array, d: Array) -> tuple[Array, None, Array]:
    """A loop of one pass reads the row, or XLA would put off the read and copy the whole buffer."""
    once = jnp.minimum(index + 1, 1)
    return d, None, jax.lax.fori_loop(0, once, lambda k, _: d[index + k], jnp.zeros(d.shape[1:]))


_add_row.defvjp(lambda buffer, index, row: (buffer.at[index].add(row), index), _add_row_transposed)


def step_at(mesh: Array, times: Float[Array, "*times"], count: Array) -> Int[Array, "*times"]:
    """The step, of the first `count`, that holds each time. Unlike searchsorted it skips the unused room."""
    bits = _bit_length(count)

    def refine(k: Array, i: Array) -> Array:
        later = jnp.minimum(i + (1 << (bits - 1 - k)), count - 1)
        return jnp.where(gather(mesh, later) <= times, later, i)

    return jax.lax.fori_loop(0, bits, refine, jnp.zeros(times.shape, int))


def evaluate(
    mesh: Array, series: Array, times: Float[Array, " times"], count: Array
) -> Float[Array, "times d"]:
    """The first `count` steps' series at `times`, by Clenshaw's recurrence, which compiles to one pass."""
    i = step_at(mesh, times, count)
    y = (2 * (times - gather(mesh, i)) / (gather(mesh, i + 1) - gather(mesh, i)) - 1)[:, None]
    total = later = jnp.zeros(())
    for a in reversed(range(series.shape[1])):
        term = np.sqrt(2 * a + 1) * gather(series, i, a)
        total, later = term + (2 * a + 1) / (a + 1) * y * total - (a + 1) / (a + 2) * later, total
    return total


def _bit_length(count: Array) -> Array:
    return 64 - jax.lax.clz(count)
