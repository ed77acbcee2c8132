"""The user's functions as one pytree whose leaves are all the numbers that they depend on."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Float

from ..results import JaxdelayError, is_traced
from ..signals import Signal, intercept
from .breakpoints import Rough

# Under jit, so that the stages share one trace and one derivative.
_evaluate = jax.jit(jax.core.eval_jaxpr, static_argnums=0)


class Traced(eqx.Module):
    """A function of arrays, with whatever it closed over as leaves, and without its dead code."""

    jaxpr: Any = eqx.field(static=True)
    constants: list[Any]

    def __init__(self, function: Callable[..., Array], *example: Any):
        closed = jax.make_jaxpr(function)(*example)
        self.jaxpr, _ = dce_jaxpr(closed.jaxpr, [True], instantiate=True)
        self.constants = [jnp.asarray(constant) for constant in closed.consts]

    def __call__(self, *arrays: Array) -> Array:
        return _evaluate(self.jaxpr, self.constants, *arrays)[0]


class Equation(eqx.Module):
    """x' = rhs(t, x, lagged, pieces) from (t0, x0), where `pieces` are those of the signals that it reads.

    States have the shape (copies, n). The first copy is the solution, and a second may probe its gradients.
    """

    rhs: Callable[..., Array]
    history: Callable[[Array], Array] | Float[Array, "copies n"]
    tau: Callable[[Array, Array], Array] | Float[Array, " delays"]
    # The times at which `rhs` reads its signals, as a function of t, and how many it reads from each.
    reads: Callable[[Array], Array]
    read_counts: tuple[int, ...] = eqx.field(static=True)
    t0: Float[Array, ""]
    x0: Float[Array, "copies n"]
    jumps: Rough | None
    signals: list[Rough]
    beginnings: Rough

    @property
    def stops(self) -> int:
        """About how many steps the samples of signals and the declared jumps will force."""
        return 8 * sum(len(rough.times) for rough in self.lists())

    def delays(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> Float[Array, " delays"]:
        return self.tau(t, x[0]) if callable(self.tau) else self.tau

    def lists(self) -> list[Rough]:
        """The lists of marks, in the order of the lookups."""
        return [*([self.jumps] if self.jumps else []), *self.signals, self.beginnings]

    def lookups(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> list[Float[Array, " count"]]:
        """The times looked up on each list of marks."""
        reads, ends = self.reads(t), [sum(self.read_counts[:k]) for k in range(len(self.signals) + 1)]
        on_signals = [reads[start:end] for start, end in zip(ends, ends[1:], strict=False)]
        return [*([t[None]] if self.jumps else []), *on_signals, t - self.delays(t, x)]


def build(f: Any, history: Any, t0: Array, tau: Any, args: Any, x0: Any, jumps: Array) -> Equation:
    """Trace the arguments of `solve`, check their shapes, and find the signals among them."""
    seen = [leaf for leaf in jax.tree.leaves((history, tau, args), is_leaf=_is_signal) if _is_signal(leaf)]

    def notice(signal: Signal, t: Array) -> Array:
        if not is_traced(signal.ts):
            seen.append(signal)
        return signal.piece(t)

    with intercept(notice):
        past, start = _history(history, t0, x0)
        delays = _delays(tau, t0, start[0], args)
        lagged = jnp.zeros(jax.eval_shape(delays, t0, start[0]).shape if callable(delays) else delays.shape)
        example = t0, start[0], jnp.zeros(lagged.shape + start.shape[1:], start.dtype)
        rhs = _Reader(f, args, example, notice)

    # A signal that is read in some other way is taken to be read at t, or in the history.
    others = {id(signal): signal.ts for signal in seen if not any(signal is s for s in rhs.signals)}
    sampled = _rough(history.ts, history.hold) if _is_signal(history) else Rough(jumps[:0], jumps[:0])
    if _is_signal(history) and not any(history is leaf for leaf in jax.tree.leaves(args, _is_signal)):
        others.pop(id(history), None)
    jumps = jnp.concatenate([jumps, *others.values()])
    declared = Rough(jnp.sort(jumps), jnp.zeros(jumps.shape, int)) if len(jumps) else None
    return Equation(
        _Single(Traced(rhs.on_pieces, *example, jnp.zeros(sum(rhs.counts), jnp.int32))),
        past,
        delays,
        Traced(rhs.times, t0),
        rhs.counts,
        t0,
        start,
        declared,
        rhs.marks(t0),
        _beginnings(t0, sampled, declared),
    )


class _Single(eqx.Module):
    """A right-hand side for states that have one copy."""

    rhs: Traced

    def __call__(self, t: Array, x: Array, lagged: Array, pieces: Array) -> Array:
        return self.rhs(t, x[0], lagged[:, 0], pieces)[None]


class _Reader:
    """The right-hand side, with the calls of signals whose times depend on t alone brought to light."""

    def __init__(self, f: Any, args: Any, example: Sequence[Array], otherwise: Callable[..., Array]):
        self.f = f.__wrapped__ if isinstance(f, jax.stages.Wrapped) else f  # type: ignore[attr-defined]
        self.args, self.example, self.otherwise = args, example, otherwise
        self.signals: list[Signal] = []
        jaxpr = jax.make_jaxpr(self._calls)(*example).jaxpr
        outputs = range(len(jaxpr.outvars))
        uses = [dce_jaxpr(jaxpr, [k == j for j in outputs])[1] for k in outputs]
        self.timed = [not any(ts) and not any(t[1:]) for ts, t in zip(uses[::2], uses[1::2], strict=True)]
        sizes = [variable.aval.size for variable in jaxpr.outvars[1::2]]
        self.counts = tuple(size for size, timed in zip(sizes, self.timed, strict=True) if timed)

    def _run(self, find_piece: Callable[..., Array], t: Array, x: Array, lagged: Array) -> Array:
        outer = get_opaque_trace_state()

        def find(signal: Signal, at: Array) -> Array:
            # Values cannot be carried out of a loop or a vmap within f.
            return (find_piece if get_opaque_trace_state() == outer else self.otherwise)(signal, at)

        with intercept(find):
            return _vector("f", _call("f", self.f, t, x, lagged, self.args), x.size).astype(x.dtype)

    def _calls(self, *arguments: Array) -> list[tuple[Array, Array]]:
        calls = []

        def record(signal: Signal, at: Array) -> Array:
            calls.append((signal, at))
            return signal.piece(at)

        self._run(record, *arguments)
        self.signals = [signal for signal, _ in calls]
        return [(jnp.asarray(signal.ts), at) for signal, at in calls]

    def _timed_calls(self, t: Array) -> list[tuple[Array, Array]]:
        calls = self._calls(t, *self.example[1:]) if self.counts else []
        return [call for call, timed in zip(calls, self.timed, strict=False) if timed]

    def times(self, t: Array) -> Array:
        return jnp.concatenate([t[None][:0], *(at.ravel() for _, at in self._timed_calls(t))])

    def marks(self, t0: Array) -> list[Rough]:
        holds = [signal.hold for signal, timed in zip(self.signals, self.timed, strict=True) if timed]
        return [
            _rough(Traced(lambda t, k=k: self._timed_calls(t)[k][0], t0)(t0), hold)  # type: ignore[misc]
            for k, hold in enumerate(holds)
        ]

    def on_pieces(self, t: Array, x: Array, lagged: Array, pieces: Array) -> Array:
        timed = iter(self.timed)

        def hand_out(signal: Signal, at: Array) -> Array:
            nonlocal pieces
            if not next(timed):
                return signal.piece(at)
            these, pieces = pieces[: at.size], pieces[at.size :]
            return these.reshape(at.shape)

        return self._run(hand_out, t, x, lagged)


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


def _beginnings(t0: Array, *lists: Rough | None) -> Rough:
    """The marks in the history, and the initial time, where the state itself may jump."""
    times, orders = (jnp.concatenate(parts) for parts in zip(*filter(None, lists), strict=True))
    times = jnp.where(times < t0, times, -jnp.inf)
    order = jnp.argsort(lax.stop_gradient(times)) if len(times) else slice(None)
    return Rough(jnp.append(times[order], t0), jnp.append(orders[order], 0))


def _rough(ts: Array, hold: bool) -> Rough:
    """A signal's marks. A straight one jumps only where it has two samples at one time."""
    return Rough(ts, jnp.where(hold | (jnp.diff(ts, append=jnp.inf) == 0), 0, 1))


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
