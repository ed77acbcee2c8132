"""Functions of time that serve as histories and inputs."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from . import checks
from .results import JaxdelayError, is_traced


class Signal(eqx.Module):
    """Samples as a function of time: joined by straight lines or, with `hold`, constant until the next.

    Outside its samples a signal keeps its first or last value.
    """

    ts: Float[Array, " samples"]
    values: Float[Array, "samples *shape"]
    hold: bool = eqx.field(static=True)

    def __init__(self, ts: Any, values: Any, hold: bool = False):
        self.ts = checks.times(ts)
        self.values = checks.real_array("values", values)
        if getattr(values, "dtype", None) == np.float32:  # A history sets the precision of `solve`.
            self.values = self.values.astype(np.float32)
        self.hold = bool(hold)
        if self.values.shape[:1] != self.ts.shape:
            raise JaxdelayError(
                f"values needs one row for each of the {len(self.ts)} times, but has shape "
                f"{self.values.shape}."
            )

    @property
    def jumps(self) -> Float[Array, " jumps"]:
        """The times at which the signal (if held) or its slope may jump."""
        return self.ts

    def piece(self, t: Float[ArrayLike, "*times"]) -> Int[Array, "*times"]:
        """The index of the last sample at or before `t`, which is -1 before the first."""
        return jnp.searchsorted(jnp.asarray(self.ts), jnp.asarray(t), side="right") - 1

    def __call__(self, t: Float[ArrayLike, "*times"]) -> Float[Array, "*times_and_shape"]:
        ts, values, t = jnp.asarray(self.ts), jnp.asarray(self.values), jnp.asarray(t, dtype=float)
        piece = _find_piece.get()(self, t)
        left, right = jnp.maximum(piece, 0), jnp.minimum(piece + 1, len(ts) - 1)
        if self.hold:
            return values[left]
        width = ts[right] - ts[left]
        share = jnp.where(width > 0, t - ts[left], 0) / jnp.where(width > 0, width, 1)
        share = share.reshape(share.shape + (1,) * (values.ndim - 1)).astype(values.dtype)
        return values[left] + share * (values[right] - values[left])


FindPiece = Callable[[Signal, Array], Array]
_find_piece: contextvars.ContextVar[FindPiece] = contextvars.ContextVar("find_piece", default=Signal.piece)


@contextlib.contextmanager
def intercept(find_piece: FindPiece) -> Iterator[None]:
    """Have every signal that is called meanwhile ask `find_piece` in place of `Signal.piece`.

    This is how the integrator learns which signals an equation reads, and at what times, and how it keeps
    each on one piece for the whole of a step.
    """
    token = _find_piece.set(find_piece)
    try:
        yield
    finally:
        _find_piece.reset(token)


class Multisine(eqx.Module):
    """A sum of sinusoids for each input."""

    amplitudes: Float[Array, " inputs"]
    frequencies: Float[Array, "inputs count"]

    def __call__(self, t: Float[ArrayLike, "*times"]) -> Float[Array, "*times inputs"]:
        return self.amplitudes * jnp.sin(jnp.asarray(t)[..., None, None] * self.frequencies).sum(-1)


def multisine(
    key: PRNGKeyArray | int,
    inputs: int = 1,
    *,
    amplitude: Any = 20.0,
    max_frequency: Any = 10.0,
    count: int = 50,
) -> Multisine:
    """The paper's probing signal, amplitude * Σ sin(ω_i t), with ω_i uniform on ±max_frequency.

    `key` is a JAX random key or a seed, and frequencies are in radians per unit of time. Each input gets
    frequencies of its own. `amplitude` is that of one sinusoid: a number, or one for each input.
    """
    shape = checks.count("inputs", inputs, 1_000), checks.count("count", count, 100_000)
    amplitude = checks.real_array("amplitude", amplitude)
    if amplitude.ndim:
        amplitude = checks.shaped("amplitude", amplitude, (inputs,))
    if not is_traced(max_frequency) and not 0 < max_frequency < np.inf:
        raise JaxdelayError(f"max_frequency must be positive and finite, but is {max_frequency}.")
    if np.ndim(key) == 0 and not jax.dtypes.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key):
        key = jax.random.key(key)
    frequencies = jax.random.uniform(jnp.asarray(key), shape, minval=-max_frequency, maxval=max_frequency)
    return Multisine(amplitude * np.ones(inputs), frequencies)
