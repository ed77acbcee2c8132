"""How accurate a step must be, and how long the next one is."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .past import clip

# The probe of the gradients is held this much more loosely than the solution, so that it shortens the steps
# only where the solution is blind, as at an equilibrium.
PROBE_SLACK = 100.0
_ONE = np.float32(1).view(np.uint32)


class Control(NamedTuple):
    """The tolerances and the fixed step, as the user gave them."""

    rtol: Float[Array, ""] | None
    atol: Float[Array, "#n"] | None
    dt: Float[Array, ""] | None

    def relative(self, dtype: np.dtype) -> Array:
        """The relative tolerance. With a fixed step it governs only iterations and finding breakpoints."""
        single = dtype == np.float32
        default = (1e-5 if single else 1e-8) if self.dt is None else (2e-6 if single else 1e-12)
        return jnp.maximum(default if self.rtol is None else self.rtol, 4 * float(np.finfo(dtype).eps))

    def scale(
        self, size: Float[Array, "copies n"], peak: Float[Array, "copies n"]
    ) -> Float[Array, "copies n"]:
        """The error allowed in states of this size, whose largest size so far is `peak`."""
        rtol, info = self.relative(size.dtype).astype(size.dtype), jnp.finfo(size.dtype)
        # A state that starts from rest, or holds only the rounding errors of the others, has no scale yet.
        floor = info.eps * (peak.max(-1, keepdims=True) + info.eps)
        atol = 1e-3 * rtol * peak[:1] + floor[:1] if self.atol is None else self.atol + info.tiny
        solution = (rtol * size[:1] + atol).astype(size.dtype)
        return jnp.concatenate([solution, PROBE_SLACK * rtol * peak[1:] + floor[1:]])

    def valid(self) -> Array:
        signs = [jnp.all(tolerance >= 0) for tolerance in (self.rtol, self.atol) if tolerance is not None]
        return jnp.array([*signs, True if self.dt is None else self.dt > 0]).all()


def allowed_step(planned: Array, taken: Array, error: Array) -> Array:
    """The step that is allowed after one whose error was `error` times the tolerance."""
    # The bits of a float are nearly its logarithm, which gives error^(-1/5) to 4% in a tenth of the time.
    bits = lax.bitcast_convert_type(error.astype(jnp.float32), jnp.uint32) & 0x7FFFFFFF
    root = lax.bitcast_convert_type(_ONE + _ONE // 5 - bits // 5, jnp.float32)
    factor = clip(0.77 * root, 0.2, 8.0)
    # A step that was cut short at a breakpoint is no reason for shorter ones.
    return jnp.where(factor >= 1, clip(taken * factor, planned, jnp.inf), taken * factor)
