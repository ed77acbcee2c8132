"""The user's functions, traced as they are now, with their shapes checked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import checks
from ..compiled.records import STATIC, record
from ..compiled.traced import Traced, call, trace
from ..results import JaxdelayError, is_traced
from ..signals import Signal
from .events import Event, RightHandSide

MOST_EDGES = 2**24


@record
class Functions:
    """`f` gives the slope and the events' conditions. It, `resets` and `diffusion` take (t, x, lagged).

    With `sources`, each delay reads one component.
    """

    f: Traced
    history: Traced | Signal | Float[Array, " n"]
    x0: Float[Array, " n"] | None
    tau: Traced | Float[Array, " delays"]
    sources: Int[Array, " delays"] | None
    resets: list[Traced | None]
    diffusion: Traced | None
    directions: tuple[int, ...] = field(metadata=STATIC)
    neutral: bool = field(metadata=STATIC)

    @property
    def state(self) -> jax.ShapeDtypeStruct:
        return self.f.shapes[0]

    @property
    def delay_count(self) -> int:
        return len(self.tau.shapes if isinstance(self.tau, Traced) else self.tau)

    def start(self, t0: Float[Array, ""]) -> Float[Array, " n"]:
        first = (self.history(t0) if callable(self.history) else self.history) if self.x0 is None else self.x0
        return jnp.asarray(first, self.state.dtype)


def traced_functions(
    f: RightHandSide,
    history: Any,
    tau: Any,
    args: Any,
    x0: Any = None,
    sources: Any = None,
    neutral: bool = False,
    events: Sequence[Event] = (),
    diffusion: RightHandSide | None = None,
    projection: Float[np.ndarray, "given delays"] | None = None,
) -> Functions:
    """With a `projection`, the functions are given those combinations of the lagged states."""
    for name, function in ("f", f), ("diffusion", f if diffusion is None else diffusion):
        if not callable(function):
            raise JaxdelayError(
                f"{name} must be a function of (t, x, lagged, args), but is {type(function).__name__}."
            )
    t = jax.ShapeDtypeStruct((), jnp.result_type(float))
    history, x = _history(history, t)
    x0 = None if x0 is None else _vector("x0", checks.real_array("x0", x0, finite=False), x.size)
    tau, shape = _delays(tau, t, x, args)
    sources, shape = _sources(sources, shape, x.size)
    lagged = jax.ShapeDtypeStruct(shape, x.dtype)

    def on_state(body: Callable[[tuple], Any]) -> Traced:
        def staged(t: Array, x: Array, lagged: Any) -> Any:
            if projection is not None:
                lagged = jax.tree.map(lambda y: projection.astype(y.dtype) @ y, lagged)
            return body((t, x, lagged, _staged(args)))

        return trace(staged, t, x, (lagged, lagged) if neutral else lagged)

    def state_from(name: str, function: RightHandSide, point: tuple) -> Array:
        return _vector(name, _array(name, call(name, function, *point)), x.size).astype(x.dtype)

    def slope_and_conditions(point: tuple) -> tuple[Array, list[Array]]:
        return state_from("f", f, point), [_condition(event, point) for event in events]

    def reset(function: RightHandSide) -> Traced:
        return on_state(lambda point: state_from("reset", function, point))

    resets = [event.reset and reset(event.reset) for event in events]
    noise = diffusion and on_state(lambda point: _noise(call("diffusion", diffusion, *point), x))
    directions = tuple(int(event.direction) for event in events)
    joint = on_state(slope_and_conditions)
    return Functions(joint, history, x0, tau, sources, resets, noise, directions, bool(neutral))


def as_given(function: Traced, lagged: Float[Array, "delays width"], neutral: bool) -> Any:
    """The lagged states in the shape that the user's function takes. Derivatives follow values."""
    shape = function.program.block.takes[2][0]
    return [part.reshape(shape) for part in jnp.split(lagged, 1 + neutral, -1)]


def _staged(args: Any) -> Any:
    """`args` with JAX's arrays for NumPy's and for floats, so that a traced index can read them."""
    return jax.tree.map(lambda y: jnp.asarray(y) if isinstance(y, float) or eqx.is_array(y) else y, args)


def _history(history: Any, t: jax.ShapeDtypeStruct) -> tuple[Any, jax.ShapeDtypeStruct]:
    """The history, and the shape and the precision of the state."""

    def precision(value: Any) -> Any:
        single = eqx.is_inexact_array(value) and value.dtype.itemsize <= 4
        return np.dtype(np.float32) if single else t.dtype

    def function(t: Array) -> Array:
        value = _array("history", call("history", history, t))
        return _vector("history", value).astype(precision(value))

    if isinstance(history, Signal):
        values = history.values.reshape(len(history.ts), -1)
        first = _vector("history", history.values[0])
        return Signal(history.ts, values, history.hold), jax.ShapeDtypeStruct(first.shape, precision(values))
    if callable(history):
        return (traced := trace(function, t)), traced.shapes
    constant = _vector("history", checks.real_array("history", history, finite=False))
    return constant.astype(precision(history)), jax.ShapeDtypeStruct(constant.shape, precision(history))


def _delays(tau: Any, t: Any, x: Any, args: Any) -> tuple[Any, tuple[int, ...]]:
    """The delays as a vector, and the shape in which they came. The solver checks their values."""
    if not callable(tau):
        delays = checks.real_array("tau", tau, finite=False)
        return delays.reshape(-1), delays.shape
    shapes = []

    def function(t: Array, x: Array) -> Array:
        delays = _array("tau", tau(t) if isinstance(tau, Signal) else call("tau", tau, t, x, _staged(args)))
        shapes.append(delays.shape)
        return delays.ravel().astype(t.dtype)

    return trace(function, t, x), shapes[0]


def _sources(sources: Any, shape: tuple[int, ...], n: int) -> tuple[Any, tuple[int, ...]]:
    """The component that each delay reads, if it reads only one, and the shape of `lagged`."""
    count = math.prod(shape)
    if sources is None and (len(shape) != 2 or shape[1] != n or n == 1):
        if count != max(shape, default=1):
            raise JaxdelayError(
                f"A matrix tau needs a column for each of the {n} states, but has shape {shape}. To read "
                "other components, pass sources, shaped like tau."
            )
        checks.delays(np.zeros(count))
        return None, (count, n)
    if not 0 < count <= MOST_EDGES:
        raise JaxdelayError(f"A network takes 1 to {MOST_EDGES:,} delays, but tau has {count:,}.")
    sources = (
        np.broadcast_to(np.arange(n), shape)
        if sources is None
        else checks.namespace(sources).asarray(sources)
    )
    if sources.shape != shape or sources.dtype.kind not in "iu":
        raise JaxdelayError(
            f"sources must be integers shaped like tau, {shape}, but is {sources.dtype} of shape "
            f"{sources.shape}."
        )
    if not is_traced(sources) and not 0 <= sources.min() <= sources.max() < n:
        raise JaxdelayError(
            f"sources must name states from 0 to {n - 1}, but runs from {sources.min()} to {sources.max()}."
        )
    return sources.ravel().astype(np.int32), shape


def _condition(event: Event, point: tuple) -> Array:
    value = _array("condition", call("condition", event.condition, *point))
    if value.size != 1:
        raise JaxdelayError(
            f"An event's condition must give one number, but gives shape {value.shape}. Use several events."
        )
    return (jnp.where(value, 1.0, -1.0) if value.dtype == bool else value).astype(point[0].dtype).reshape(())


def _noise(value: Any, x: jax.ShapeDtypeStruct) -> Array:
    value = _array("diffusion", value).astype(x.dtype)
    if value.ndim > 2 or value.shape[:1] not in ((), x.shape) or not value.size:
        raise JaxdelayError(
            f"diffusion must give shape ({x.size},) for a noise of each state's own, or ({x.size}, k) for k "
            f"shared noises, but gives shape {value.shape}."
        )
    return value if value.ndim else jnp.broadcast_to(value, x.shape)


def _array(name: str, value: Any) -> Array:
    if value is None or jnp.iscomplexobj(array := jnp.asarray(value)):
        raise JaxdelayError(f"{name} must give real numbers. Split a complex state into its two parts.")
    return array


def _vector(name: str, array: Any, size: int | None = None) -> Any:
    if array.size == 0 or array.size != max(array.shape, default=1) or size not in (None, array.size):
        wanted = "a number or a vector" if size is None else f"shape ({size},), like the history"
        raise JaxdelayError(f"{name} must give {wanted}, but gives shape {array.shape}.")
    return array if array.ndim == 1 else array.ravel()
