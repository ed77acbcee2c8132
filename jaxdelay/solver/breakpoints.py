"""Where the equation stops being smooth.

The right-hand side looks things up at several times: at t itself, wherever it reads a signal, and at each
t - tau. Each such *lookup* moves along a sorted list of *marks*, the times at which what it reads is rough.
A step ends when a lookup meets a mark. The solution is then rough too, by one derivative less, and that
time becomes a mark for the delays.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.buffers import put, take
from ..signals import Signal

# A jump in a higher derivative than this harms neither a method of order five nor its gradients.
HIGHEST_ORDER = 5


class Rough(NamedTuple):
    """Sorted times, each with the lowest derivative that jumps there."""

    times: Float[Array, " marks"]
    orders: Int[Array, " marks"]

    @classmethod
    def of(cls, signal: Signal) -> Rough:
        """A signal that is not held jumps only where it has two samples at one time."""
        jumps = signal.hold | (jnp.diff(signal.ts, append=jnp.inf) == 0)
        return cls(signal.ts, (~jumps).astype(jnp.int32))


class Crossing(NamedTuple):
    """Which way each lookup goes over a mark, if at all; and the one that meets the roughest mark."""

    moves: Int[Array, " lookups"]
    lookup: Int[Array, ""]
    mark: Int[Array, ""]
    order: Int[Array, ""]

    @property
    def happened(self) -> Bool[Array, ""]:
        return self.order <= HIGHEST_ORDER


class Marks(eqx.Module):
    """All lists of marks, end to end and fenced by infinities. The delays share the last, which grows."""

    times: Float[Array, " marks"]
    orders: Int[Array, " marks"]
    # As in `Past`, the newest mark enters the lists only in `flush`.
    newest: tuple[Float[Array, ""], Int[Array, ""]]
    last: Int[Array, ""]
    # For each lookup, the index of the latest mark that it has passed, and of the first on its list.
    passed: Int[Array, " lookups"]
    firsts: tuple[int, ...] = eqx.field(static=True)
    # The index of the initial time, before which the delays read the history.
    origin: int = eqx.field(static=True)
    highest_order: int = eqx.field(static=True)
    # The size of a ring for the marks after the initial time, where there may be any number of them.
    ring: int | None = eqx.field(static=True)

    @classmethod
    def start(
        cls,
        lists: Sequence[Rough],
        lookups: Sequence[Float[Array, " count"]],
        highest_order: int,
        ring: int | None,
    ) -> Marks:
        """The marks at the initial time, which ends the last list, given the lookups on each list."""
        sources = sum(len(rough.times) for rough in lists) - 1
        # A delay that varies can sweep over a mark more than once.
        room = 256 + 2 * _stops(sources, len(lookups[-1]), highest_order - 1) if highest_order else 0
        room = ring or room
        times, orders, passed, firsts, size = [], [], [], [], 0
        for rough, at in zip(lists, lookups, strict=True):
            fences = 1, 1 + room * (rough is lists[-1])
            times.append(jnp.pad(rough.times, fences, constant_values=(-jnp.inf, jnp.inf)))
            orders.append(jnp.pad(rough.orders, fences))
            passed.append(size + (rough.times <= at[:, None]).sum(-1, dtype=jnp.int32))
            firsts += [size + 1] * len(at)
            size += len(rough.times) + 2
        return cls(
            times=jnp.concatenate(times),
            orders=jnp.concatenate(orders),
            newest=(lists[-1].times[-1], jnp.int32(0)),
            last=jnp.int32(size - 2),
            passed=jnp.concatenate(passed),
            firsts=tuple(firsts),
            origin=size - 2,
            highest_order=highest_order,
            ring=ring,
        )

    @property
    def first_delay(self) -> int:
        """The number of lookups that come before those of the delays."""
        return self.firsts.index(self.firsts[-1])

    def slot(self, index: Int[Array, "*index"]) -> Int[Array, "*index"]:
        """Where a mark is kept. Beyond the last there is the fence."""
        if self.ring is None:
            return index
        wrapped = self.origin + 1 + ((index - self.origin - 1) & (self.ring - 1))
        return jnp.where(
            index <= self.origin, index, jnp.where(index > self.last, len(self.times) - 1, wrapped)
        )

    def flush(self) -> Marks:
        (time, order), slot = self.newest, self.slot(self.last)
        return replace(self, times=put(self.times, slot, time), orders=put(self.orders, slot, order))

    def around(self) -> tuple[Float[Array, " lookups"], Float[Array, " lookups"]]:
        """The marks behind and ahead of each lookup."""
        times = lax.stop_gradient(self.times)
        return take(times, self.slot(self.passed)), take(times, self.slot(self.passed + 1))

    def crossing(
        self, meets: Bool[Array, " lookups"], forward: Bool[Array, " lookups"], singly: bool
    ) -> Crossing:
        """What happens where these lookups meet their marks."""
        ahead = self.slot(self.passed + forward)
        orders = jnp.where(meets, take(self.orders, ahead), HIGHEST_ORDER + 1)
        order = orders.min()
        numbers = jnp.arange(len(orders), dtype=jnp.int32)
        lookup = jnp.where(orders == order, numbers, len(orders)).min()
        # For a derivative, jumps that coincide are crossed singly, by steps of no length: a change in a
        # parameter may part them, and the gradient needs the slope between.
        crosses = meets & ((orders > 0) | (numbers == lookup)) if singly else meets
        moves = jnp.where(crosses, jnp.where(forward, 1, -1), 0).astype(jnp.int8)
        return Crossing(moves, lookup, take(ahead, lookup), order)

    def cross(self, crossing: Crossing, t: Float[Array, ""], order: Array, apart: Array) -> Marks:
        """Move the lookups past their marks, and mark `t` with this order.

        Unless it lies `apart` from the newest mark, only a rougher one is added: it may move on its own.
        """
        time, before = self.newest
        adds = (order <= self.highest_order) & (apart | (order < before))
        if self.ring is None:  # Once the list is full, the control of the error deals with further roughness.
            adds &= self.last < len(self.times) - 2
        newest = jnp.where(adds, t, time), jnp.where(adds, order, before)
        return replace(self, newest=newest, last=self.last + adds, passed=self.passed + crossing.moves)


def highest_order(sources: int, delays: int) -> int:
    """Marks multiply with the number of delays, until stopping at each costs more than the steps it saves."""
    worthwhile = (k for k in range(HIGHEST_ORDER + 1) if _stops(sources, delays, k) <= 256 + 16 * sources)
    return max(worthwhile, default=0)


def _stops(sources: int, delays: int, order: int) -> int:
    """The most steps that end at the start, at so many other marks, or at their echoes up to `order`."""
    return math.comb(delays + order + 1, delays) + sources * math.comb(delays + order, delays)
