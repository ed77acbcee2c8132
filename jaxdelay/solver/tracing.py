"""From the arguments of `solve` to an `Equation`, with their shapes checked."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..results import JaxdelayError, is_traced
from ..signals import Segment, Signal, intercept
from .breakpoints import Rough
from .equation import Equation, Traced
from .reading import Reader


def build(f: Any, history: Any, t0: Array, tau: Any, args: Any, x0: Any, jumps: Array) -> Equation:
    # The signals within a jitted function would be out of sight.
    f = getattr(f, "__wrapped__", f) if isinstance(f, jax.stages.Wrapped) else f
    others = [leaf for leaf in jax.tree.leaves((tau, args), is_leaf=_is_signal) if _is_signal(leaf)]

    def notice(signal: Signal, t: Array) -> Segment:
        if signal is not history and not is_traced(signal.ts):
            others.append(signal)
        return signal.segment(t)

    def slope(t: Array, x: Array, lagged: Array) -> Array:
        return _vector("f", _call("f", f, t, x[0], lagged[:, 0], args), x.size).astype(x.dtype)[None]

    with intercept(notice):
        past, start = _history(history, t0, x0)
        delays = _delays(tau, t0, start[0], args)
    count = len(jax.eval_shape(lambda: delays(t0, start[0])) if callable(delays) else delays)
    example = t0, start, jnp.zeros((count, *start.shape), start.dtype)
    reader = Reader(slope, example, notice)
    # Any signal that is read in another way is taken to be read at t, by `f` or in the history.
    unread = {id(signal): signal.ts for signal in others if not any(signal is each for each in reader.called)}
    jumps = jnp.sort(jnp.concatenate([jumps, *unread.values()]))

    signals = Traced(lambda t: [signal for signal, _ in reader.calls(t)], t0)(t0)
    reads = Traced(lambda t: [at for _, at in reader.calls(t)], t0)
    rhs = Traced(
        reader, *example, [signal.segment(at) for signal, at in zip(signals, reads(t0), strict=True)]
    )
    sampled = Rough.of(history) if _is_signal(history) else Rough(jumps[:0], jnp.zeros(0, jnp.int32))
    return Equation(
        rhs, past, delays, t0, start, signals, reads, reader.counts, jumps, _beginnings(t0, jumps, sampled)
    )


def _history(history: Any, t0: Array, x0: Any) -> tuple[Any, Float[Array, "1 n"]]:
    """The history as a function or a constant, and the first state."""
    first = _vector("history", _call("history", history, t0) if callable(history) else history)
    dtype = jnp.promote_types(first.dtype, jnp.float32) if eqx.is_inexact_array(first) else float
    start = (first if x0 is None else _vector("x0", x0, first.size)).astype(dtype)[None]
    if callable(history):
        return Traced(lambda t: _vector("history", history(t)).astype(dtype)[None], t0), start
    return first.astype(dtype)[None], start


def _delays(tau: Any, t0: Array, x0: Array, args: Any) -> Any:
    if not callable(tau):
        return tau

    def delays(t: Array, x: Array) -> Array:
        return _vector("tau", tau(t) if _is_signal(tau) else _call("tau", tau, t, x, args)).astype(t.dtype)

    return Traced(delays, t0, x0)


def _beginnings(t0: Array, jumps: Array, sampled: Rough) -> Rough:
    """The marks in the history, and the initial time, where the state itself may jump."""
    times, orders = jnp.append(sampled.times, jumps), jnp.pad(sampled.orders, (0, len(jumps)))
    times = jnp.where(times < t0, times, -jnp.inf)
    order = jnp.argsort(lax.stop_gradient(times))
    return Rough(jnp.append(times[order], t0), jnp.pad(orders[order], (0, 1)))


def _is_signal(leaf: Any) -> bool:
    return isinstance(leaf, Signal)


def _call(name: str, function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise JaxdelayError(
            f"{name} could not be traced by JAX. Write it with jax.numpy in place of NumPy or math, and with "
            "jnp.where in place of `if`."
        ) from error


def _vector(name: str, value: Any, size: int | None = None) -> Array:
    if value is None or jnp.iscomplexobj(array := jnp.asarray(value)):
        raise JaxdelayError(f"{name} must give real numbers. Split a complex state into its two parts.")
    if array.size == 0 or array.size != max(array.shape, default=1) or size not in (None, array.size):
        wanted = "a number or a vector" if size is None else f"shape ({size},), like the history"
        raise JaxdelayError(f"{name} must give {wanted}, but gives shape {array.shape}.")
    return array.ravel()
