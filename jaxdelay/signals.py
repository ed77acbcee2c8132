"""Functions of time that serve as histories and inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from . import checks
from .compiled.buffers import padded
from .compiled.programs import SIGNAL, is_key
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

    def padded(self) -> Signal:
        """The same concrete signal, with samples at infinity up to a standard length."""
        ts, values = np.asarray(self.ts), np.asarray(self.values)
        return jax.tree.unflatten(jax.tree.structure(self), [padded(ts, np.inf), padded(values, values[-1])])

    def __call__(self, t: Float[ArrayLike, "*times"]) -> Float[Array, "*times_and_shape"]:
        t = checks.real_array("t", t, finite=False)
        find = _traced_segment(self.hold, 1, self.values.ndim, t.ndim) if is_traced(self, t) else _segment
        return self._between(t, *find(self.ts, self.values, t))

    def component(self, index: Int[Array, ""], t: Float[Array, "*times"]) -> Float[Array, "*times"]:
        """One channel of a traced signal, at no cost in the number of the others."""
        rows = rows_around(jnp.searchsorted(self.ts, t, side="right"), len(self.ts))
        return self._between(t, *self.ts[rows], *self.values[rows, index])

    def _between(self, t: Array, *segment: Array) -> Array:
        start, end, first, last = segment
        if self.hold:
            return first
        xp = checks.namespace(t, start)
        share = xp.where(end > start, t - start, 0) / xp.where(end > start, end - start, 1)
        share = share.reshape(t.shape + (1,) * (first.ndim - t.ndim)).astype(first.dtype)
        return first + (last - first) * share


class Segment(NamedTuple):
    """Two neighbouring samples of a signal. Outside its samples they are the same one."""

    ts: Float[Array, "2 *times"]
    values: Float[Array, "2 *times_and_shape"]


def rows_around(passed: Int[Array, "*times"], samples: int) -> Int[Array, "2 *times"]:
    """The numbers of the samples on either side of a time that has so many at or before it."""
    return checks.namespace(passed).stack([passed - 1, passed]).clip(0, samples - 1)


def _segment(ts: Array, values: Array, t: Array) -> tuple[Array, ...]:
    """The times and then the values of the samples on either side of `t`."""
    xp = checks.namespace(ts, values, t)
    rows = rows_around(xp.searchsorted(ts, t, side="right"), len(ts))
    return *xp.asarray(ts)[rows], *xp.asarray(values)[rows]


def segment_name(hold: bool, *ranks: int) -> str:
    """The name by which an integrator knows a signal in a trace, and so keeps it to one segment in a step."""
    return SIGNAL + "_".join(map(str, ("held" if hold else "straight", *ranks)))


@functools.cache
def _traced_segment(hold: bool, *ranks: int) -> Callable[..., tuple[Array, ...]]:
    def named(*arguments: Array) -> tuple[Array, ...]:
        return _segment(*arguments)

    named.__name__ = segment_name(hold, *ranks)
    return jax.jit(named)


class Multisine(eqx.Module):
    """A sum of sinusoids for each input."""

    amplitudes: Float[Array, " inputs"]
    frequencies: Float[Array, "inputs count"]

    def __call__(self, t: Float[ArrayLike, "*times"]) -> Float[Array, "*times inputs"]:
        return _sines(self.amplitudes, self.frequencies, checks.real_array("t", t, finite=False))


@jax.jit
def _sines(amplitudes: Array, frequencies: Array, t: Array) -> Array:
    turns = t[..., None, None] * (frequencies / (2 * np.pi))
    angle = 2 * np.pi * (turns - jnp.round(turns))
    # Taylor's series is as accurate as XLA's sine and, since it vectorises, several times faster.
    series: Any = 0.0
    for power in range(27, 0, -2):
        series = 1 / math.factorial(power) - angle**2 * series
    return amplitudes * (angle * series).sum(-1)


def as_key(key: PRNGKeyArray | int) -> PRNGKeyArray:
    """A JAX random key from one, from its bits or from a seed."""
    if is_key(key):
        return jnp.asarray(key)
    return jax.random.wrap_key_data(jnp.asarray(key)) if np.ndim(key) else jax.random.key(key)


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
    frequencies = jax.random.uniform(as_key(key), shape, minval=-max_frequency, maxval=max_frequency)
    return Multisine(amplitude * np.ones(inputs), frequencies)
