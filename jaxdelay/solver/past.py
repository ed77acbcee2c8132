"""The solution so far: one polynomial per step, in a ring that forgets the oldest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .runge_kutta import DEGREE


class Pieces(NamedTuple):
    """Polynomials in the form of `Step.polynomial`, each with the start and the end of its step."""

    span: Float[Array, "*pieces 2"]
    polynomial: Float[Array, "*pieces degree+1 copies n"]

    def __call__(self, t: Float[Array, "*pieces"]) -> Float[Array, "*pieces copies n"]:
        start, end = self.span[..., 0], self.span[..., 1]
        # Far outside a short step the higher powers hold only rounding, so the piece goes on straight.
        theta = jnp.clip((t - start) / jnp.where(end > start, end - start, jnp.inf), -1, 3)
        theta, elapsed = (y.astype(self.polynomial.dtype)[..., None, None] for y in (theta, t - start))
        x, *lower, mean = jnp.unstack(self.polynomial, axis=-3)
        for coefficient in reversed(lower):
            mean = coefficient + theta * mean
        return x + elapsed * mean

    def take(self, index: Int[Array, "*index"]) -> "Pieces":
        """The pieces with these numbers, from a ring whose size is a power of two."""
        slot = index & (len(self.span) - 1)
        return Pieces(take(self.span, slot), take(self.polynomial, slot))


class Past(NamedTuple):
    """The last of `count` pieces. Where two start at the same time, the later one holds.

    The latest piece enters the ring only in `flush`. XLA updates a buffer in place if all reads follow the
    write, and would otherwise copy it at every step.
    """

    ring: Pieces
    latest: Pieces
    count: Int[Array, ""]

    @classmethod
    def start(cls, t: Float[Array, ""], x: Float[Array, "copies n"], size: int) -> "Past":
        """A past whose only piece is the point (t, x)."""
        point = Pieces(jnp.stack([t, t]), jnp.stack([x] + [jnp.zeros_like(x)] * DEGREE))
        return cls(Pieces(*(jnp.zeros((size, *y.shape), y.dtype) for y in point)), point, jnp.int32(1))

    def append(self, piece: Pieces, keep: Bool[Array, ""]) -> "Past":
        latest = jax.tree.map(lambda new, old: jnp.where(keep, new, old), piece, self.latest)
        return Past(self.ring, latest, self.count + keep)

    def flush(self) -> "Past":
        slot = (self.count - 1) & (len(self.ring.span) - 1)
        return self._replace(ring=jax.tree.map(lambda ring, y: put(ring, slot, y), self.ring, self.latest))

    def forgot(self, index: Int[Array, "*times"], t: Float[Array, "*times"]) -> Bool[Array, ""]:
        """Whether `find` gave these pieces for want of older ones."""
        return (self.count > len(self.ring.span)) & (
            (self.ring.take(index).span[..., 0] > t) & (t > -jnp.inf)
        ).any()

    def find(self, t: Float[Array, "*times"], near: Int[Array, "..."]) -> Int[Array, "*times"]:
        """The number of the piece that holds each time, or of the nearest one, by a walk from `near`."""
        oldest = jnp.maximum(self.count - len(self.ring.span), 0)

        def direction(index: Array) -> Array:
            later = (index < self.count - 1) & (self.ring.take(index + 1).span[..., 0] <= t)
            earlier = (index > oldest) & (self.ring.take(index).span[..., 0] > t)
            return later.astype(index.dtype) - earlier

        index = jnp.broadcast_to(jnp.clip(near, oldest, self.count - 1), t.shape)
        return lax.while_loop(lambda i: (direction(i) != 0).any(), lambda i: i + direction(i), index)


def take(array: Array, index: Int[Array, "..."]) -> Array:
    """Rows of `array`, with no check of the index."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: Array, index: Int[Array, ""], row: Array) -> Array:
    """`array` with one row replaced, in place where XLA can."""
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)
