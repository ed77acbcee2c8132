"""Constants, samples and functions of time, in the one form that the integrator reads."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ... import checks
from ...compiled.buffers import standard_length
from ...compiled.records import record
from ...compiled.staging import eagerly
from ...compiled.switches import Switched
from ...compiled.traced import Traced, call, trace
from ...results import JaxdelayError, is_traced
from ...signals import Multisine, Signal
from ...solver.timed_jumps import Changes, find_changes, moving_jumps

_MOST_SPIKES = 1024
# Room for the jumps of a function: at first, and at most.
_JUMPS, _MOST_JUMPS = 2**7, 2**22


class Impulses(NamedTuple):
    """Zero in value. Its derivative is what the jumps of an input give by moving: an impulse at each.

    Each impulse is spread over a step of its own, of this `width`. `totals` sums them up to each of `times`.
    """

    times: Float[Array, " jumps"]
    totals: Float[Array, "jumps+1 channels"]
    width: Float[Array, ""]

    @classmethod
    def of(cls, times: Array, moving: Array, sizes: Array, ts: Any) -> Impulses:
        areas = (lax.stop_gradient(moving) - moving)[:, None] * lax.stop_gradient(sizes).reshape(
            len(times), -1
        )
        width = 1e-8 * (ts[-1] - ts[0]) + 1e-12 * abs(ts[0]) + 1e-200
        return cls(
            lax.stop_gradient(times), jnp.pad(areas.cumsum(0), ((1, 0), (0, 0))), lax.stop_gradient(width)
        )

    @property
    def edges(self) -> Float[Array, " 2*jumps"]:
        return jnp.concatenate([self.times, self.times + self.width])

    def __call__(self, t: Float[Array, " times"]) -> Float[Array, "times channels"]:
        begun, over = (jnp.searchsorted(self.times + lag, t, side="right") for lag in (0, self.width))
        return (self.totals[begun] - self.totals[over]) / self.width


@record
class Source:
    """An array, a `Signal` or a function, read at `start + t`, as a deviation from `origin`."""

    function: Any
    start: Any
    origin: Any
    impulses: Impulses | None = None
    # Whether there was room for all its jumps.
    complete: Any = None

    @property
    def opaque(self) -> bool:
        """Whether it is a user's function, which may hide narrow pulses."""
        return isinstance(self.function, Traced)

    def padded(self) -> Source:
        return replace(self, function=self.function.padded()) if isinstance(self.function, Signal) else self

    def values(self, times: Float[Array, " times"], first: Any = 0.0) -> Float[Array, "times channels"]:
        """At `times` on a clock that reads `first` at the start. The user's own times arrive unrounded."""
        function = self.function if callable(self.function) else lambda _: self.function
        values = jax.vmap(lambda t: jnp.reshape(function(t), -1))(times + (self.start - first))
        return jnp.broadcast_to(values, (len(times), len(self.origin)))

    def __call__(self, times: Float[Array, " times"]) -> Float[Array, "times channels"]:
        values = self.values(times) - self.origin
        return values if self.impulses is None else values + self.impulses(times)

    def spikes(self, ts: Float[Array, " times"]) -> Float[Array, " spikes"]:
        """The outputs' times at which an opaque function stands out, padded with infinity.

        Steps end there, since a long step could pass over a short pulse without touching it.
        """
        bends = jnp.abs(jnp.diff(self.values(ts, ts[0]), 2, axis=0))
        sharp = (bends > 30 * bends.mean(0)).any(1)
        (found,) = jnp.nonzero(sharp, size=min(len(sharp), _MOST_SPIKES), fill_value=len(sharp))
        return (ts[1:-1] - ts[0]).at[found].get(mode="fill", fill_value=np.inf)


def source(name: str, value: Any, ts: Any, origin: Any, reach: Any, room: int | None) -> tuple[Source, Any]:
    """The user's `value` as a source, and the times since `ts[0]` at which it is rough.

    The history matters as far back as `reach`. `room` is for the jumps of a function that is traced.
    """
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
        if value.hold and is_traced(value.ts) and value.ts is not ts and len(value.ts) > 1:
            impulses = Impulses.of(shifted.ts[1:], shifted.ts[1:], jnp.diff(shifted.values, axis=0), ts)
            return Source(shifted, np.zeros(()), origin, impulses), impulses.edges
        return Source(shifted, np.zeros(()), origin), changes(shifted)
    if isinstance(value, Multisine):
        _check_size(name, value.amplitudes.shape, channels)
        return Source(value, ts[0], origin), np.zeros(0)
    function = trace(lambda t: _checked(name, call(name, value, t), channels), np.zeros(()))
    if not (switched := Switched.of(function)).size:
        return Source(function, ts[0], origin), np.zeros(0)
    interval = (ts[0] - reach, ts[0]) if name == "history" else (ts[0], ts[-1])
    found = _changes_of(switched, interval, max(room or 0, _JUMPS, 2 * switched.knots))
    times = _onto_outputs(found.times, ts) - ts[0]
    if not is_traced(function, ts[0]):
        return Source(function, ts[0], origin, None, found.complete), times
    moving, sizes = moving_jumps(switched, found, interval[0], 1e-6 * (interval[1] - interval[0]))
    impulses = Impulses.of(times, moving - ts[0], sizes, ts)
    return Source(function, ts[0], origin, impulses, found.complete), impulses.edges


def _changes_of(function: Switched, interval: tuple[Any, Any], room: int) -> Changes:
    """Where the host can see them, the room grows until all are found."""
    arguments = jax.tree.map(lambda y: lax.stop_gradient(y) if is_traced(y) else y, (function, *interval))
    with eagerly(arguments):
        while True:
            found = find_changes(*arguments, room=(room := standard_length(room)))
            if is_traced(found):
                return found
            if found.complete:
                return jax.device_get(found)
            if (room := 16 * room) * function.size > 16 * _MOST_JUMPS or room > _MOST_JUMPS:
                raise JaxdelayError(
                    f"An input jumps more than {room // 16:,} times. Shorten ts, or give it as a held Signal."
                )


def _onto_outputs(times: Any, ts: Any) -> Any:
    """A jump that lies within rounding after an output time is at that time."""
    xp = checks.namespace(times, ts)
    before = xp.asarray(ts)[xp.maximum(xp.searchsorted(ts, times, side="right") - 1, 0)]
    rounding = 4 * np.finfo(float).eps * (abs(before) + (ts[-1] - ts[0]) / 64)
    return xp.where(abs(times - before) <= rounding, before, times)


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
