"""Derivatives, from a second pass over the steps that the march chose. It runs only under differentiation."""

from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .loop import Drive, Loop
from .march import Schedule, resolution
from .past import Past
from .step import Step, advance

# Reverse mode keeps the buffers once for each stretch, and skips the stretches beyond the last step.
_STRETCHES = 16


def _replay(loop: Loop, drive: Drive, schedule: Schedule, mesh: Array, count: Array, terms: int) -> Array:
    fixed = jax.lax.stop_gradient(loop)
    tiny = resolution(fixed, schedule, mesh[:-1])
    reached = jnp.searchsorted(mesh, (mesh[:-1] + tiny)[:, None] - fixed.lags, side="right") - 1

    def take(buffers: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        # Spare steps repeat the last one and store nothing.
        j = jnp.minimum(i, count - 1)
        step = Step(j, jnp.clip(reached[j], 0, j), tiny[j])
        past, series, _ = advance(loop, drive, Past(mesh, *buffers), step, replay=True)
        past = past.store(j, series, i < count, past.depth)
        return (past.series, past.tree), None

    @jax.checkpoint
    def stretch(buffers: tuple[Array, Array], steps: Array) -> tuple[tuple[Array, Array], None]:
        needed = eqxi.unvmap_any(steps[0] < count)
        return jax.lax.cond(needed, lambda: jax.lax.scan(take, buffers, steps), lambda: (buffers, None))

    past = Past.empty(mesh, terms, loop.K.shape[1], len(loop.offset))
    steps = jnp.arange(len(past.series)).reshape(_STRETCHES, -1)
    return jax.lax.scan(stretch, (past.series, past.tree), steps)[0][0]


@eqx.filter_custom_jvp
def _stand_in(value: Array, recompute: Any) -> Array:
    return value


@_stand_in.def_jvp
def _stand_in_jvp(primals: Any, tangents: Any) -> Any:
    return eqx.filter_jvp(lambda recompute: recompute(), primals[1:], tangents[1:])


def differentiable(
    loop: Loop, drive: Drive, schedule: Schedule, mesh: Array, series: Array, count: Array
) -> Float[Array, "capacity terms d"]:
    """`series`, with its derivatives with respect to the loop and the drive."""
    recompute = eqx.filter_closure_convert(
        lambda: _replay(loop, drive, schedule, mesh, count, series.shape[1])
    )
    return _stand_in(series, recompute)
