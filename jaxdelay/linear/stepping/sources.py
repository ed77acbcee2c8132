"""Constants, samples and functions of time, in the one form that the integrator reads."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ... import checks
from ...compiled.closures import Static
from ...compiled.records import record
from ...compiled.traced import Traced, call, trace
from ...results import JaxdelayError, is_traced
from ...signals import Multisine, Signal, listening

_MOST_SPIKES = 1024


@record
class Source:
    """An array, a `Signal` or a function, read at `start + t`, as a deviation from `origin`."""

    function: Any
    start: Any
    origin: Any

    @property
    def opaque(self) -> bool:
        """Whether it is a user's function, which may hide jumps and pulses."""
        return isinstance(self.function, Traced)

    def padded(self) -> Source:
        return replace(self, function=self.function.padded()) if isinstance(self.function, Signal) else self

    def values(self, times: Float[Array, " times"], first: Any = 0.0) -> Float[Array, "times channels"]:
        """At `times` on a clock that reads `first` at the start. The user's own times arrive unrounded."""
        function = self.function if callable(self.function) else lambda _: self.function
        values = jax.vmap(lambda t: jnp.reshape(function(t), -1))(times + (self.start - first))
        return jnp.broadcast_to(values, (len(times), len(self.origin)))

    def __call__(self, times: Float[Array, " times"]) -> Float[Array, "times channels"]:
        return self.values(times) - self.origin

    def spikes(self, ts: Float[Array, " times"]) -> Float[Array, " spikes"]:
        """The outputs' times at which an opaque function stands out, padded with infinity.

        Steps end there, since a long step could pass over a short pulse without touching it.
        """
        bends = jnp.abs(jnp.diff(self.values(ts, ts[0]), 2, axis=0))
        sharp = (bends > 30 * bends.mean(0)).any(1)
        (found,) = jnp.nonzero(sharp, size=min(len(sharp), _MOST_SPIKES), fill_value=len(sharp))
        return (ts[1:-1] - ts[0]).at[found].get(mode="fill", fill_value=np.inf)


def source(name: str, value: Any, ts: Any, origin: Any) -> tuple[Source, Any]:
    """The user's `value` as a source, and the times since `ts[0]` at which it is known to be rough."""
    channels = len(origin)
    if not callable(value):
        value = checks.real_array(name, value)
        if name == "history" or value.size in (1, channels):
            _check_size(name, value.shape, channels)
            return Source(value.reshape(-1), np.zeros(()), origin), np.zeros(0)
        value = Signal(ts, checks.shaped(name, value, (len(ts), channels)))
    if isinstance(value, Signal):
        _check_size(name, value.values.shape[1:], channels)
        # Shifting the samples, and not the times at which they are read, keeps a late start exact.
        shifted = Signal(value.ts - ts[0], checks.real_array(name, value.values).astype(float), value.hold)
        return Source(shifted, np.zeros(()), origin), changes(shifted)
    if isinstance(value, Multisine):
        _check_size(name, value.amplitudes.shape, channels)
        return Source(value, ts[0], origin), np.zeros(0)
    # It is traced afresh, so that a change in what it closes over is never missed.
    code = Static(eqx.filter(value, eqx.is_array, inverse=True))
    with listening() as heard:
        function = trace(code, lambda t: _checked(name, call(name, value, t), channels), np.zeros(()))
    return Source(function, ts[0], origin), np.concatenate([np.zeros(0), *(each.ts for each in heard)]) - ts[
        0
    ]


def changes(signal: Signal) -> Any:
    """The signal's sample times, with infinity for those at which a held value is only repeated."""
    if is_traced(signal) or not signal.hold:
        return signal.ts
    values = np.reshape(signal.values, (len(signal.ts), -1))
    return np.where(np.append(False, (values[1:] != values[:-1]).any(1)), signal.ts, np.inf)


def _checked(name: str, value: Any, channels: int) -> Array:
    _check_size(name, (value := checks.real_array(name, value)).shape, channels)
    return value


def _check_size(name: str, shape: tuple[int, ...], channels: int) -> None:
    if [k for k in shape if k != 1] not in ([], [channels]):
        raise JaxdelayError(
            f"{name} must give {channels} values at each time, or one for all, but gives shape {shape}."
        )
