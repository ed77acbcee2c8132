"""Which signals a right-hand side reads, and at what times.

They are found by tracing it, so it does not matter whether a signal comes from `args`, is closed over, or is
made inside, nor whether it is read at t or at some function of t.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Float

from ..signals import FindSegment, Segment, Signal, intercept


class Reader:
    """`f(t, x, lagged)`, with those calls of signals brought to light whose times depend on t alone.

    Calls within a loop, a branch or a vmap cannot be, and go to `otherwise`.
    """

    def __init__(self, f: Callable[..., Array], example: Sequence[Array], otherwise: FindSegment):
        self.f, self.example, self.otherwise = f, example, otherwise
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

        def record(signal: Signal, at: Array) -> Segment:
            calls.append((signal, at))
            return signal.segment(at)

        self._run(record, *arguments)
        self.called = [signal for signal, _ in calls]
        return jax.tree.map(jnp.asarray, calls)

    def _run(self, find: FindSegment, *arguments: Any) -> Array:
        outer = get_opaque_trace_state()
        with intercept(lambda *call: (find if get_opaque_trace_state() == outer else self.otherwise)(*call)):
            return self.f(*arguments)
