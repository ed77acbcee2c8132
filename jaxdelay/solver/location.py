"""The first time at which one of some smooth guards changes sign.

The search walks forward. No stride passes the nearest zero that the guards' tangents predict, or is so long
that the tangents at its two ends disagree, so a narrow pulse or a fast oscillation is not stepped over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

# How far a tangent may miss the other end of a stride, as a share of the two slacks together.
_CURVATURE = 0.6
# Guards that are only rounding agree on no stride, so none need be shorter than this share of the search.
_FINEST = 2**-10
# After this many steps of Newton's method in a bracket, bisection takes over.
_NEWTON_STEPS = 12


class Sample(NamedTuple):
    """The guards at one time. A slack is positive until its guard has changed, and NaN if there is none."""

    t: Float[Array, ""]
    changed: Bool[Array, " guards"]
    slack: Float[Array, " guards"]
    rate: Float[Array, " guards"]
    # Whatever else the caller wants to know at the time that is found.
    extra: Any
    # How far ahead the guards are known to be smooth on the scale of their tangents.
    horizon: Float[Array, ""] | float = jnp.inf


class _Search(NamedTuple):
    low: Sample
    # The earliest sample that has changed. Until there is one its time is infinite.
    high: Sample
    from_high: Bool[Array, ""]
    stride: Float[Array, ""]
    # How far a step goes beyond Newton's, so as to land on the other side.
    beyond: Float[Array, ""]
    refinements: Int[Array, ""]


def choose[T](condition: Bool[Array, ""], chosen: T, otherwise: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def first_change(
    sample: Callable[[Array], Sample], first: Sample, end: Array, stride: Array, resolution: Array
) -> tuple[Sample, Float[Array, ""]]:
    """The sample just after the first change, or else at `end`; and the stride to go on with."""
    finest = _FINEST * (end - first.t) + resolution

    def going(search: _Search) -> Array:
        return (search.low.t < end) & (search.high.t - search.low.t > 2 * resolution)

    def probe(search: _Search) -> _Search:
        low, high, from_high, stride, beyond, refinements = search
        ahead = jnp.where(low.rate < 0, jnp.maximum(low.slack / -low.rate, 0), jnp.inf)
        ahead = jnp.where(jnp.isnan(ahead), jnp.inf, ahead).min()
        behind = jnp.where(high.changed, jnp.where(high.slack == 0, 0, high.slack / high.rate), 0).max()
        t = jnp.where(from_high, high.t - behind - beyond, low.t + ahead + beyond)
        bracketed, inside = high.t < jnp.inf, (low.t < t) & (t < high.t) & (refinements < _NEWTON_STEPS)
        t = jnp.where(bracketed & ~inside, (low.t + high.t) / 2, t)
        # Whatever the horizon, the search must get on.
        longest = jnp.minimum(jnp.maximum(stride, finest), jnp.fmax(low.horizon, finest / 64 + resolution))
        new = sample(jnp.minimum(t, jnp.minimum(low.t + longest, end)))

        length, changed = new.t - low.t, new.changed.any()
        rise, room = new.slack - low.slack, _CURVATURE * (jnp.abs(low.slack) + jnp.abs(new.slack))
        missed = jnp.maximum(jnp.abs(rise - length * low.rate), jnp.abs(rise - length * new.rate))
        bent = (missed > room).any() & (length > 2 * finest)
        # Where rounding keeps a slack from moving, the steps lengthen until it does.
        creeps = (jnp.where(from_high, behind, ahead) <= beyond) & (changed == from_high)
        return _Search(
            choose(changed | bent, low, new),
            choose(changed, new, high),
            changed,
            jnp.where(bent, length / 2, jnp.maximum(stride, 2 * length)),
            jnp.where(creeps, 4 * beyond, resolution / 2),
            refinements + bracketed,
        )

    high = first._replace(t=jnp.where(first.changed.any(), first.t, jnp.inf))
    last = lax.while_loop(
        going, probe, _Search(first, high, jnp.bool(False), stride, resolution / 2, jnp.int32(0))
    )
    return choose(last.high.t < jnp.inf, last.high, last.low), last.stride
