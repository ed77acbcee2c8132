"""The jumps of a function of time alone, found before a simulation starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..compiled.switches import Switched
from ..compiled.traced import bounded_jit
from .location import Sample, first_change
from .stretch import with_derivative_of

# Each search covers this share of the run, and the first stride a thousandth of that.
_SEARCHED = 1 / 64


class Changes(NamedTuple):
    """For each change of a switch: its time, the modes before it, the switch, and its new mode.

    Rows that are not in use have an infinite time.
    """

    times: Float[Array, " rows"]
    modes: Float[Array, "rows switches"]
    switches: Int[Array, " rows"]
    readings: Float[Array, " rows"]
    complete: Bool[Array, ""]


@bounded_jit
def find_changes(function: Switched, start: Array, end: Array, *, room: int) -> Changes:
    """The first `room` changes between two times. Those that coincide are listed one by one."""
    start, end = jnp.asarray(start, float), jnp.asarray(end, float)

    def search(carry: tuple) -> tuple:
        t, modes, stride, count, rows = carry

        def sample(t: Array) -> Sample:
            (readings, slack), (_, rate) = jax.jvp(
                lambda t: function.watch(modes, t)[1:], (t,), (jnp.ones_like(t),)
            )
            return Sample(t, (readings != modes) & ~jnp.isnan(readings), slack, rate, readings)

        resolution = 2 * np.finfo(float).eps * (jnp.abs(t) + _SEARCHED * (end - start))
        limit = jnp.minimum(t + _SEARCHED * (end - start) + resolution, end)
        last, stride = first_change(sample, sample(t), limit, stride, resolution)
        found, switch = last.changed.any(), last.changed.argmax()
        row = jnp.where(found, last.t, jnp.inf), modes, switch, last.extra[switch]
        rows = jax.tree.map(lambda column, y: column.at[count].set(y), rows, row)
        return (
            last.t,
            jnp.where(found, modes.at[switch].set(last.extra[switch]), modes),
            stride,
            count + found,
            rows,
        )

    modes = function.watch(jnp.full(function.size, jnp.nan), start)[1]
    rows = jnp.full(room, jnp.inf), jnp.tile(modes, (room, 1)), jnp.zeros(room, int), jnp.full(room, modes[0])
    first = start, modes, 1e-3 * _SEARCHED * (end - start), 0, rows
    t, *_, rows = lax.while_loop(lambda carry: (carry[0] < end) & (carry[3] < room), search, first)
    return Changes(*rows, t >= end)


@bounded_jit
def moving_jumps(function: Switched, changes: Changes, start: Array, instant: Array) -> tuple[Array, Array]:
    """The times of the changes with their derivatives, and by how much the function jumps at each.

    A switch that is further than an `instant` from its zero was carried over it by the change before.
    """

    def one(t: Array, modes: Array, switch: Array, reading: Array) -> tuple[Array, Array, Array]:
        used, t = t < jnp.inf, jnp.where(t < jnp.inf, t, lax.stop_gradient(start))
        slack, rate = jax.jvp(lambda t: function.watch(modes, t)[2][switch], (t,), (jnp.ones_like(t),))
        own = used & (jnp.abs(slack) < instant * jnp.abs(rate))
        moved = jnp.where(own, -slack, 0) / lax.stop_gradient(jnp.where(own, rate, 1))
        size = function(t, modes=modes.at[switch].set(reading)) - function(t, modes=modes)
        return (
            with_derivative_of(moved, t),
            own,
            lax.stop_gradient(jnp.where(used & jnp.isfinite(size), size, 0)),
        )

    times, own, sizes = jax.vmap(one)(*changes[:4])
    return times[lax.cummax(jnp.where(own, jnp.arange(len(own)), 0))], sizes
