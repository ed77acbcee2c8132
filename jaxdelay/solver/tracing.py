"""From the arguments of `solve` to an `Equation`, with their shapes checked.

This is compiled apart from the loop, which takes far longer to compile and is shared by all equations that
trace the same way, whatever the lengths of their signals.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Float

from ..compiled.closures import Static
from ..compiled.traced import call, trace
from ..results import JaxdelayError
from ..signals import FindSegment, Segment, Signal, intercept, listening
from .breakpoints import Rough, highest_order
from .problem import Equation


@partial(jax.jit, static_argnums=1)
def pose(numbers: Any, static: Static) -> Equation:
    """`numbers` and `static` are the two halves of (f, history, t0, tau, args, x0, jumps)."""
    f, history, t0, tau, args, x0, jumps = eqx.combine(numbers, static.tree)
    # The signals within a jitted function would be out of sight.
    f = getattr(f, "__wrapped__", f) if isinstance(f, jax.stages.Wrapped) else f

    def slope(t: Array, x: Array, lagged: Array) -> Array:
        return _vector("f", call("f", f, t, x[0], lagged[:, 0], args), x.size).astype(x.dtype)[None]

    with listening() as heard:
        past, start = _history(static, history, t0, x0)
        delays = _delays(static, tau, t0, start[0], args)
        count = len(jax.eval_shape(lambda: delays(t0, start[0])) if callable(delays) else delays)
        example = t0, start, jnp.zeros((count, *start.shape), start.dtype)
        reader = _Reader(slope, example)
    signals = trace(static, lambda t: [signal for signal, _ in reader.calls(t)], t0)(t0)
    reads = trace(static, lambda t: [at for _, at in reader.calls(t)], t0)
    rhs = trace(static, reader, *example, list(map(Signal.segment, signals, reads(t0), strict=True)))
    static.traced()

    # Any signal that is read in another way is taken to be read at t, by `f` or in the history.
    given = [leaf for leaf in jax.tree.leaves((tau, args), is_leaf=_is_signal) if _is_signal(leaf)]
    others = {id(signal): signal.ts for signal in given + [each for each in heard if each is not history]}
    unread = [ts for key, ts in others.items() if key not in map(id, reader.called)]
    jumps = jnp.sort(jnp.concatenate([jumps, *unread]))
    beginnings = _beginnings(t0, jumps, history)
    sources = sum(map(len, [jumps, beginnings.times[1:], *(signal.ts for signal in signals)]))
    order = highest_order(sources, count)
    return Equation(rhs, past, delays, t0, start, signals, reads, reader.counts, jumps, beginnings, order)


def _history(static: Static, history: Any, t0: Array, x0: Any) -> tuple[Any, Float[Array, "1 n"]]:
    """The history as a function or a constant, and the first state."""
    first = _vector("history", call("history", history, t0) if callable(history) else history)
    dtype = jnp.promote_types(first.dtype, jnp.float32) if eqx.is_inexact_array(first) else float
    start = (first if x0 is None else _vector("x0", x0, first.size)).astype(dtype)[None]
    if _is_signal(history):
        return Signal(history.ts, history.values.reshape(-1, *start.shape), history.hold), start
    if callable(history):
        return trace(static, lambda t: _vector("history", history(t)).astype(dtype)[None], t0), start
    return first.astype(dtype)[None], start


def _delays(static: Static, tau: Any, t0: Array, x0: Array, args: Any) -> Any:
    if not callable(tau):
        return tau

    def delays(t: Array, x: Array) -> Array:
        return _vector("tau", tau(t) if _is_signal(tau) else call("tau", tau, t, x, args)).astype(t.dtype)

    return trace(static, delays, t0, x0)


def _beginnings(t0: Array, jumps: Array, history: Any) -> Rough:
    """The marks in the history, and the initial time, where the state itself may jump."""
    sampled = Rough.of(history) if _is_signal(history) else Rough(jumps[:0], jnp.zeros(0, jnp.int32))
    times, orders = jnp.append(sampled.times, jumps), jnp.pad(sampled.orders, (0, len(jumps)))
    times = jnp.where(times < t0, times, -jnp.inf)
    order = jnp.argsort(lax.stop_gradient(times))
    return Rough(jnp.append(times[order], t0), jnp.pad(orders[order], (0, 1)))


class _Reader:
    """`f(t, x, lagged)`, with those calls of signals brought to light whose times depend on t alone.

    They are found by tracing it, so it does not matter whether a signal comes from `args`, is closed over, or
    is made inside. Calls within a loop, a branch or a vmap cannot be brought out.
    """

    def __init__(self, f: Callable[..., Array], example: Sequence[Array]):
        self.f, self.example = f, example
        self.called: list[Signal] = []
        traced, shapes = jax.make_jaxpr(self._calls, return_shape=True)(*example)
        outputs = range(len(traced.jaxpr.outvars))
        # For each output, whether it uses t, x and lagged.
        uses = iter([dce_jaxpr(traced.jaxpr, [k == j for j in outputs])[1] for k in outputs])
        self.timed = [not any(ts + values + at[1:]) for ts, values, at in zip(uses, uses, uses, strict=True)]
        self.counts = tuple(at.size for (_, at), timed in zip(shapes, self.timed, strict=True) if timed)

    def calls(self, t: Float[Array, ""]) -> list[tuple[Signal, Array]]:
        """The signals, each with the times at which it is read."""
        calls = self._calls(t, *self.example[1:]) if self.counts else []
        return [(signal, at.ravel()) for (signal, at), timed in zip(calls, self.timed, strict=False) if timed]

    def __call__(self, t: Array, x: Array, lagged: Array, segments: Sequence[Segment]) -> Array:
        """`f`, with each of those signals kept to a given segment."""
        timed, remaining = iter(self.timed), iter(segments)

        def hand_out(signal: Signal, at: Array) -> Segment:
            if not next(timed):
                return signal.segment(at)
            return Segment(*(y.reshape(2, *at.shape, *y.shape[2:]) for y in next(remaining)))

        return self._run(hand_out, t, x, lagged)

    def _calls(self, *arguments: Array) -> list[tuple[Signal, Array]]:
        calls = []

        def note(signal: Signal, at: Array) -> Segment:
            calls.append((signal, at))
            return signal.segment(at)

        self._run(note, *arguments)
        self.called = [signal for signal, _ in calls]
        return jax.tree.map(jnp.asarray, calls)

    def _run(self, find: FindSegment, *arguments: Any) -> Array:
        outer = get_opaque_trace_state()
        with intercept(find, lambda: get_opaque_trace_state() == outer):
            return self.f(*arguments)


def _is_signal(leaf: Any) -> bool:
    return isinstance(leaf, Signal)


def _vector(name: str, value: Any, size: int | None = None) -> Array:
    if value is None or jnp.iscomplexobj(array := jnp.asarray(value)):
        raise JaxdelayError(f"{name} must give real numbers. Split a complex state into its two parts.")
    if array.size == 0 or array.size != max(array.shape, default=1) or size not in (None, array.size):
        wanted = "a number or a vector" if size is None else f"shape ({size},), like the history"
        raise JaxdelayError(f"{name} must give {wanted}, but gives shape {array.shape}.")
    return array.ravel()
