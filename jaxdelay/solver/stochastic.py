"""Delay equations with noise, by the Euler-Maruyama method.

A path has no derivative, so there is no error to control and no breakpoint to meet. The steps lie on an even
grid, where a delay is an offset and the solve is one scan, which JAX differentiates and batches as it is.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..compiled.buffers import gather
from ..compiled.staging import visible
from ..compiled.traced import bounded_jit
from ..results import JaxdelayError, Result, is_traced
from ..signals import as_key
from .functions import Functions, as_given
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
        solution = _solve(
            functions, ts, dt, as_key(key), blocks=steps // BLOCK + 1, ring=ring, on_grid=on_grid
        )
        if is_traced(code := solution.result.code) or int(code) != SolveStatus.WINDOW_OVERFLOW:
            return solution
        ring *= 4


@bounded_jit
def _solve(
    functions: Functions, ts: Array, dt: Array, key: PRNGKeyArray, *, blocks: int, ring: int, on_grid: bool
) -> Solution:
    f, history, tau, sources, diffusion = (
        functions.f, functions.history, functions.tau, functions.sources, functions.diffusion,
    )  # fmt: skip
    assert diffusion is not None
    t0, x0, noise = ts[0], functions.start(ts[0]), diffusion.shapes
    places = (ts - t0) / dt
    before = jnp.floor(lax.stop_gradient(places)).astype(jnp.int32)
    total = jnp.ceil(lax.stop_gradient(places[-1]) - _ROUNDING).astype(jnp.int32)
    # Only the steps on either side of an output are kept. Each goes to the first row that is not before it.
    wanted = jnp.sort(jnp.concatenate([before, before + 1]))

    def lagged(past: Array, k: Array, delays: Array) -> Array:
        def read(back: Array) -> Array:
            rows = (k - back.astype(jnp.int32)) & (ring - 1)
            return (
                gather(past, rows)
                if sources is None
                else gather(past.ravel(), rows * len(x0) + sources)[:, None]
            )

        if on_grid:
            return read(jnp.round(delays / dt))
        back = jnp.floor(lax.stop_gradient(delays / dt))
        return (near := read(back)) + (delays / dt - back).astype(x0.dtype)[:, None] * (read(back + 1) - near)

    def step(carry: tuple[Array, ...], item: tuple[Array, Array, Array]) -> tuple[tuple[Array, ...], None]:
        (x, past, kept, reach), (k, row, increment) = carry, item
        t = t0 + jnp.minimum(k, total) * dt
        past = lax.dynamic_update_index_in_dim(past, x, k & (ring - 1), 0)
        kept = lax.dynamic_update_index_in_dim(kept, x, row, 0)
        delays = tau(t, x) if callable(tau) else tau
        point = t, x, as_given(f, lagged(past, k, delays), False)
        g = diffusion(*point)
        change = dt.astype(x.dtype) * f(*point)[0] + (g * increment if g.ndim == 1 else g @ increment)
        reach = _extremes(reach, delays) if callable(tau) else reach
        return (jnp.where(k < total, x + change, x), past, kept, reach), None

    @jax.checkpoint
    def block(carry: tuple[Array, ...], number: Array) -> tuple[tuple[Array, ...], None]:
        ks = number * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        normal = jax.random.normal(jax.random.fold_in(key, number), (BLOCK, noise.shape[-1]), x0.dtype)
        return lax.scan(
            step, carry, (ks, jnp.searchsorted(wanted, ks), jnp.sqrt(dt).astype(x0.dtype) * normal)
        )[0], None

    delays = tau(t0, x0) if callable(tau) else tau
    # The history need not be defined before the longest delay.
    times = t0 - jnp.minimum(dt * jnp.arange(ring, 0, -1), jnp.inf if callable(tau) else delays.max())
    past = jax.vmap(history)(times) if callable(history) else jnp.tile(history, (ring, 1))
    start = (
        x0,
        past,
        jnp.zeros((len(wanted) + 1, len(x0)), x0.dtype),
        _extremes(jnp.zeros(2, t0.dtype), delays),
    )
    (last, _, kept, reach), _ = lax.scan(block, start, jnp.arange(blocks, dtype=jnp.int32))

    early, late = (
        jnp.where((k >= total)[:, None], last, kept[jnp.searchsorted(wanted, k)])
        for k in (before, before + 1)
    )
    xs = early + (places - before).astype(x0.dtype)[:, None] * (late - early)
    invalid = ~((dt > 0) & (ts[1:] >= ts[:-1]).all())
    result = Result.first(
        (
            invalid if sources is None else invalid | ((sources < 0) | (sources >= len(x0))).any(),
            SolveStatus.INVALID_INPUT,
        ),
        (reach[0] < 0, SolveStatus.NEGATIVE_DELAY),
        (reach[1] > (ring - 2) * dt, SolveStatus.WINDOW_OVERFLOW),
        (total > blocks * BLOCK, SolveStatus.MAX_STEPS),
        (~(jnp.isfinite(xs).all() & jnp.isfinite(reach).all()), SolveStatus.NON_FINITE),
    )
    xs = jnp.where((result.ok | (result.code == SolveStatus.NON_FINITE)) & jnp.isfinite(xs), xs, jnp.nan)
    zero = jnp.zeros_like(total)
    stats = Counts(total, total, zero, zero)._asdict() | {"num_events": zero, "stiff": zero}
    return Solution(ts, xs, ts[:0], xs[:0], before[:0], stats, result, None, None, None)


def _extremes(reach: Float[Array, " 2"], delays: Float[Array, " delays"]) -> Float[Array, " 2"]:
    """The shortest and the longest delay so far."""
    return lax.stop_gradient(
        jnp.stack([jnp.minimum(reach[0], delays.min()), jnp.maximum(reach[1], delays.max())])
    )
