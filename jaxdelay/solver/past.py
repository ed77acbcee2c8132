"""The solution so far: one polynomial per step, in a ring that forgets the oldest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import gather, put, take

# How many pieces a search looks at without a branch.
STRIDE = 3


class Pieces(NamedTuple):
    """Polynomials in the form of `Step.polynomial`, each with the start and the end of its step."""

    span: Float[Array, "*pieces 2"]
    polynomial: Float[Array, "*pieces degree+1 copies n"]

    def __call__(self, t: Float[Array, "*pieces"]) -> Float[Array, "*pieces copies n"]:
        start, end = self.span[..., 0], self.span[..., 1]
        # Far outside a short step the higher powers hold only rounding, so the piece goes on straight.
        theta = clip((t - start) / jnp.where(end > start, end - start, jnp.inf), -1, 3)
        theta, elapsed = (y.astype(self.polynomial.dtype)[..., None, None] for y in (theta, t - start))
        x, *lower, mean = jnp.unstack(self.polynomial, axis=-3)
        for coefficient in reversed(lower):
            mean = coefficient + theta * mean
        return x + elapsed * mean

    def slope(self, t: Float[Array, "*pieces"]) -> Float[Array, "*pieces copies n"]:
        return jax.jvp(self.__call__, (t,), (jnp.ones_like(t),))[1]

    def copies(self, count: int) -> Pieces:
        """The pieces for the first `count` copies of the state."""
        return Pieces(self.span, self.polynomial[..., :count, :])

    def take(self, index: Int[Array, "*index"], sources: Int[Array, " last"] | None = None) -> Pieces:
        """The pieces with these numbers, from a ring whose size is a power of two.

        With `sources`, each has only one component.
        """
        slot = index & (len(self.span) - 1)
        if sources is None:
            return Pieces(take(self.span, slot), take(self.polynomial, slot))
        every = slice(None)
        return Pieces(take(self.span, slot), gather(self.polynomial, slot, every, every, sources)[..., None])


class Past(NamedTuple):
    """The latest of `total` pieces. Where two start at the same time, the later one holds.

    The latest piece enters the ring only in `flush`. XLA updates a buffer in place if all reads follow the
    write, and would otherwise copy it at every step.
    """

    ring: Pieces
    latest: Pieces
    total: Int[Array, ""]

    @classmethod
    def start(cls, t: Float[Array, ""], x: Float[Array, "copies n"], size: int, degree: int) -> Past:
        """A past whose only piece is the point (t, x)."""
        point = Pieces(jnp.stack([t, t]), jnp.stack([x] + [jnp.zeros_like(x)] * degree))
        return cls(Pieces(*(jnp.zeros((size, *y.shape), y.dtype) for y in point)), point, jnp.int32(1))

    def append(self, piece: Pieces, keep: Bool[Array, ""]) -> Past:
        latest = jax.tree.map(lambda new, old: jnp.where(keep, new, old), piece, self.latest)
        return Past(self.ring, latest, self.total + keep)

    def flush(self) -> Past:
        slot = (self.total - 1) & (len(self.ring.span) - 1)
        return self._replace(ring=jax.tree.map(lambda ring, y: put(ring, slot, y), self.ring, self.latest))

    def forgot(self, t: Float[Array, "*times"]) -> Bool[Array, "*times"]:
        """Whether the pieces at these times have left the ring."""
        return (self.total > len(self.ring.span)) & (t < self.ring.take(self.total).span[0])

    def start_of(self, index: Int[Array, "*index"]) -> Float[Array, "*index"]:
        """The times at which these pieces start, or infinity for those to come."""
        return jnp.where(index < self.total, self.ring.take(index).span[..., 0], jnp.inf)

    def find(
        self, t: Float[Array, "times delays"], near: Int[Array, " delays"]
    ) -> Int[Array, "times delays"]:
        """The number of the piece that holds each time, or of the nearest one, by a walk from `near`.

        Each delay's times increase, and are seldom more than a few pieces ahead.
        """
        oldest = jnp.maximum(self.total - len(self.ring.span), 0)

        def too_late(index: Array) -> Array:
            return (index > oldest) & (self.start_of(index) >= t[0])

        def stride(walk: tuple[Array, Array]) -> tuple[Array, Array]:
            found, reached = walk
            starts = self.start_of(reached + jnp.arange(1, STRIDE + 1, dtype=reached.dtype)[:, None])
            return found + sum((each < t).astype(found.dtype) for each in starts), reached + STRIDE

        first = lax.while_loop(
            lambda i: too_late(i).any(), lambda i: i - too_late(i), jnp.maximum(near, oldest)
        )
        walk = stride((first, first))
        return lax.while_loop(lambda walk: (walk[0][-1] == walk[1]).any(), stride, walk)[0]


def clip(value: Array, low: Array | float, high: Array | float) -> Array:
    """`jnp.clip` in half the instructions, by not heeding a NaN in the bounds."""
    value = jnp.where(value < low, low, value)
    return jnp.where(value > high, high, value)
