"""Delay equations with noise, by the Euler-Maruyama method.

A path has no derivative, so there is no error to control and no breakpoint to meet. The steps lie on an even
grid, where a delay is an offset and the solve is one scan, which JAX differentiates as it is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..compiled.buffers import gather
from ..compiled.primitive import split
from ..compiled.staging import visible
from ..compiled.traced import bounded_jit
from ..results import JaxdelayError, Result, is_traced
from ..signals import as_key
from .functions import Functions
from .limits import WINDOW, power_of_two, require_room
from .solution import Solution, SolveStatus
from .state import Counts

MOST_STEPS = 2**30
# The steps whose noise is drawn together. A gradient keeps the past at the start of each such block.
BLOCK = 128
# Times that lie this close to the grid, in steps, are on it.
_ROUNDING = 1e-9


def solve_with_noise(
    functions: Functions, ts: Any, dt: Any, key: Any, max_steps: int | None, window: int | None
) -> Solution:
    if key is None:
        raise JaxdelayError("Noise needs a key, which makes it reproducible. Pass key=jax.random.key(0).")
    if dt is None:
        raise JaxdelayError("Noise needs a fixed step. Pass dt, well below the equation's fastest time.")
    if (key := as_key(key)).ndim:
        raise JaxdelayError(f"key must be one key, but has shape {key.shape}. For an ensemble use jax.vmap.")
    span, step = visible(ts[-1] - ts[0]), visible(dt)
    tau = None if callable(functions.tau) else visible(functions.tau)
    if span is None or step is None:
        if max_steps is None:
            raise JaxdelayError(
                "With noise, ts and dt set the number of steps. Make them with NumPy or outside jit, or pass "
                "max_steps."
            )
        steps = max_steps
    elif (steps := min(math.ceil(span / step - _ROUNDING), max_steps or 2**62)) > MOST_STEPS:
        raise JaxdelayError(f"That would be {steps:.1e} steps, and the limit is {MOST_STEPS:,}. Raise dt.")
    offsets = None if tau is None or step is None else np.nan_to_num(tau / step, posinf=0).clip(0)
    ring = window or (WINDOW if offsets is None else int(offsets.max()))
    on_grid = offsets is not None and not is_traced(functions.tau, dt)
    on_grid = on_grid and bool(np.abs(offsets - np.round(offsets)).max() < _ROUNDING)
    while True:
        ring = power_of_two(ring + 3)
        require_room(ring, functions.state.size, "steps", "Raise dt or shorten the delays")
        solution = _solve(functions, ts, dt, key, grid=Grid(steps // BLOCK + 1, ring, on_grid))
        if is_traced(code := solution.result.code) or int(code) != SolveStatus.WINDOW_OVERFLOW:
            return solution
        ring *= 4


class Grid(NamedTuple):
    """The blocks of steps, the steps of the past that are kept, and whether the delays are whole steps."""

    blocks: int
    ring: int
    whole: bool


@bounded_jit
def _solve(functions: Functions, ts: Array, dt: Array, key: PRNGKeyArray, *, grid: Grid) -> Solution:
    xs, reach = _path(grid)(functions, ts, dt, key)
    total, sources = _steps(ts, dt), functions.sources
    invalid = ~((dt > 0) & (ts[1:] >= ts[:-1]).all())
    if sources is not None:
        invalid |= ((sources < 0) | (sources >= xs.shape[1])).any()
    result = Result.first(
        (invalid, SolveStatus.INVALID_INPUT),
        (reach[0] < 0, SolveStatus.NEGATIVE_DELAY),
        (reach[1] > (grid.ring - 2) * dt, SolveStatus.WINDOW_OVERFLOW),
        (total >= grid.blocks * BLOCK, SolveStatus.MAX_STEPS),
        (~(jnp.isfinite(xs).all() & jnp.isfinite(reach).all()), SolveStatus.NON_FINITE),
    )
    xs = jnp.where((result.ok | (result.code == SolveStatus.NON_FINITE)) & jnp.isfinite(xs), xs, jnp.nan)
    zero = jnp.zeros_like(total)
    stats = Counts(total, total, zero, zero)._asdict() | {"num_events": zero, "stiff": zero}
    return Solution(ts, xs, ts[:0], xs[:0], jnp.zeros(0, jnp.int32), stats, result, None, None, None)


def _path(grid: Grid) -> Callable[..., tuple[Array, Array]]:
    """One path. A batch of keys runs with its members innermost, where a delay reads them all in one go."""
    march = functools.partial(_march, grid)
    single = custom_vmap(lambda *arguments: march(*arguments))

    @single.def_vmap
    def together(size: int, batched: list, functions: Functions, ts: Array, dt: Array, key: Array) -> Any:
        if callable(functions.tau) or any(jax.tree.leaves(batched[:3])):
            axes = jax.tree.map(lambda moves: 0 if moves else None, tuple(batched))
            return jax.vmap(march, axes)(functions, ts, dt, key), (True, True)
        xs, reach = march(functions, ts, dt, key)
        return (jnp.moveaxis(xs, -1, 0), reach), (True, False)

    # JAX cannot reverse a custom batch, so a derivative takes the plain way.
    path = jax.custom_jvp(lambda *arguments: single(*arguments))
    path.defjvp(functools.partial(_derivative, march), symbolic_zeros=True)
    return path


def _derivative(function: Callable[..., Any], primals: tuple, tangents: tuple) -> Any:
    """Only what moves is differentiated, so that a fixed delay or step costs nothing."""
    tangents = jax.tree.map(lambda d: None if isinstance(d, SymbolicZero) else d, tangents)
    varied, fixed = split(primals, tangents)
    return jax.jvp(lambda varied: function(*eqx.combine(varied, fixed)), [varied], [tangents])


def _steps(ts: Array, dt: Array) -> Int[Array, ""]:
    return jnp.ceil(lax.stop_gradient((ts[-1] - ts[0]) / dt) - _ROUNDING).astype(jnp.int32)


def _march(
    grid: Grid, functions: Functions, ts: Array, dt: Array, key: PRNGKeyArray
) -> tuple[Float[Array, "outputs n *members"], Float[Array, " 2"]]:
    """The outputs, and the shortest and the longest delay. A vector of keys gives states a last axis."""
    f, history, tau, diffusion = functions.f, functions.history, functions.tau, functions.diffusion
    assert diffusion is not None
    t0, x0, total, ring = ts[0], functions.start(ts[0]), _steps(ts, dt), grid.ring
    places = (ts - t0) / dt
    before = jnp.floor(lax.stop_gradient(places)).astype(jnp.int32)
    # Only the steps on either side of an output are kept. Each goes to the first row that is not before it.
    wanted = jnp.sort(jnp.concatenate([before, before + 1]))

    def each(function: Callable[..., Array]) -> Callable[..., Array]:
        return jax.vmap(function, -1, -1) if key.ndim else function

    def for_all(array: Array) -> Array:
        return each(lambda _: array)(np.zeros(key.shape))

    def between(early: Array, late: Array, share: Array) -> Array:
        return early + share.astype(x0.dtype).reshape(-1, *[1] * (early.ndim - 1)) * (late - early)

    def lagged(past: Array, k: Array, offsets: Array) -> Array:
        def read(back: Array) -> Array:
            rows = (k - back.astype(jnp.int32)) & (ring - 1)
            if functions.sources is None:
                return gather(past, rows)
            return gather(past.reshape(-1, *key.shape), rows * len(x0) + functions.sources)[:, None]

        if grid.whole:
            return read(jnp.round(offsets))
        back = jnp.floor(lax.stop_gradient(offsets))
        return between(read(back), read(back + 1), offsets - back)

    def change(t: Array, x: Array, lagged: Array, increment: Array) -> Array:
        g = diffusion(t, x, lagged)
        return dt.astype(x.dtype) * f(t, x, lagged)[0] + (g * increment if g.ndim == 1 else g @ increment)

    def step(carry: tuple[Array, ...], item: tuple[Array, Array, Array]) -> tuple[tuple[Array, ...], None]:
        (x, past, kept, reach), (k, row, increment) = carry, item
        t = t0 + jnp.minimum(k, total) * dt
        past = lax.dynamic_update_index_in_dim(past, x, k & (ring - 1), 0)
        kept = lax.dynamic_update_index_in_dim(kept, x, row, 0)
        delays = tau(t, x) if callable(tau) else tau
        read, shape = lagged(past, k, delays / dt), f.program.block.takes[2][0]
        later = x + each(functools.partial(change, t))(x, read.reshape(shape + key.shape), increment)
        reach = _extremes(reach, delays) if callable(tau) else reach
        return (jnp.where(k < total, later, x), past, kept, reach), None

    @jax.checkpoint
    def block(carry: tuple[Array, ...], number: Array) -> tuple[tuple[Array, ...], None]:
        def normal(key: Array) -> Array:
            return jax.random.normal(
                jax.random.fold_in(key, number), (BLOCK, diffusion.shapes.shape[-1]), x0.dtype
            )

        ks = number * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        increments = jnp.sqrt(dt).astype(x0.dtype) * each(normal)(key)
        return lax.scan(step, carry, (ks, jnp.searchsorted(wanted, ks), increments))[0], None

    delays = tau(t0, x0) if callable(tau) else tau
    # The history need not be defined before the longest delay.
    times = t0 - jnp.minimum(dt * jnp.arange(ring, 0, -1), jnp.inf if callable(tau) else delays.max())
    past = jax.vmap(history)(times) if callable(history) else jnp.tile(history, (ring, 1))
    states = x0, past, jnp.zeros((len(wanted) + 1, len(x0)), x0.dtype)
    start = *map(for_all, states), _extremes(jnp.zeros(2, t0.dtype), delays)
    (_, _, kept, reach), _ = lax.scan(block, start, jnp.arange(grid.blocks, dtype=jnp.int32))
    early, late = (kept[jnp.searchsorted(wanted, k)] for k in (before, before + 1))
    return between(early, late, places - before), reach


def _extremes(reach: Float[Array, " 2"], delays: Float[Array, " delays"]) -> Float[Array, " 2"]:
    """The shortest and the longest delay so far. A NaN shows in the first, and does not hide the second."""
    delays = lax.stop_gradient(delays)
    return jnp.stack([jnp.minimum(reach[0], delays.min()), jnp.fmax(reach[1], delays.max())])
