"""How accurate a step must be, and how long the next one is."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# The probe of the gradients is held this much more loosely than the solution, so that it shortens the steps
# only where the solution is blind, as at an equilibrium.
PROBE_SLACK = 100.0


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


def next_step(planned: Array, taken: Array, error: Array) -> Array:
    """The step to try after one whose error was `error` times the tolerance."""
    # error^(-3/16) is as good as error^(-1/5), and square roots cost a fraction of a power.
    eighth = lax.rsqrt(jnp.sqrt(jnp.sqrt(error.astype(jnp.float32))))
    factor = jnp.where(error < jnp.inf, jnp.clip(0.8 * eighth * jnp.sqrt(eighth), 0.2, 8.0), 0.2)
    # A step that was cut short at a breakpoint is no reason for shorter ones.
    return jnp.where(factor >= 1, jnp.maximum(planned, taken * factor), taken * factor)
