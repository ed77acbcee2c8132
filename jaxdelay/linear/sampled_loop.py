"""A sampled controller around a continuous plant: whether the loop is stable, and what it costs."""

import contextlib
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse.linalg
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError
from .controller import reads_outputs, sensors
from .held import Held, held
from .plant import DelaySystem, on_host, require_plant
from .sampled import MOST_TAPS, SampledController, SampledState
from .simulate import pose
from .stepping.response import SimulationStatus, run
from .weights import state_weight

_LONG_MEMORY = 4000


def _plant_for(law: SampledController, plant: DelaySystem | None) -> DelaySystem:
    if plant is None and law.plant is None:
        raise JaxdelayError("This controller came without a plant. Pass the plant to check it on.")
    plant = on_host(require_plant(law.plant if plant is None else plant))
    reads_outputs(law, plant)
    return plant


@jax.jit
def _advance(law: SampledController, plant: Held, C: Array, state: Any, ticks: Array) -> Any:
    def tick(_: Array, state: Any) -> Any:
        z, inputs, xs, us, integrals, estimate = state
        x = C @ z[: C.shape[1]]
        u, memory = law.step(SampledState(xs, us, law.Ki @ integrals, estimate), x)
        inputs = jnp.concatenate([u[None], inputs[:-1]])
        z = plant.F @ z + plant.G @ inputs[plant.ages, plant.channels]
        integrals += law.dt * x[np.array(law.integral, dtype=int)]
        return z, inputs, memory.xs, memory.us, integrals, memory.estimate

    return jax.lax.fori_loop(0, ticks, tick, state)


def decay_rate(law: SampledController, plant: DelaySystem | None) -> float:
    """The work grows with the square of the memory, so a long one is approached from slower samplings."""
    checks.require_doubles("decay_rate")
    law, plant = on_host(law), _plant_for(law, plant)
    if plant.memory / law.dt > MOST_TAPS:
        raise JaxdelayError(f"The plant's delay is over {MOST_TAPS:,} ticks long. Sample more slowly.")
    memory, before = _memory(law, plant), np.nan
    factor = memory // 500 if memory > _LONG_MEMORY and law.observer is None else 1
    while factor > 1:
        rate = _decay_rate(_slower(law, factor), plant)
        if abs(rate - before) <= 1e-3 * abs(rate) < np.inf:
            return rate
        before, factor = rate, factor // 2
    return _decay_rate(law, plant)


def _memory(law: SampledController, plant: DelaySystem) -> int:
    return max(len(law.x_taps), len(law.u_taps), int(plant.memory / law.dt) + 1)


def _slower(law: SampledController, factor: int) -> SampledController:
    """The same law sampled `factor` times more slowly."""
    x_taps: Any = np.zeros((len(law.x_taps) // factor + 2, *law.x_taps.shape[1:]))
    tap, rest = np.divmod(np.arange(len(law.x_taps)), factor)
    share = rest[:, None, None] / factor
    np.add.at(x_taps, tap, (1 - share) * law.x_taps)
    np.add.at(x_taps, tap + 1, share * law.x_taps)
    u_taps: Any = np.add.reduceat(law.u_taps, np.arange(0, len(law.u_taps), factor))
    return replace(law, x_taps=x_taps, u_taps=u_taps, dt=factor * law.dt)


def _decay_rate(law: SampledController, plant: DelaySystem) -> float:
    """By Arnoldi iteration on the loop's own step, so that no matrix of the size of its memory is formed."""
    model, C, free = held(plant, law.dt, 24), sensors(law, plant), law.u_op + np.inf
    zeros = jax.tree.map(np.zeros_like, {"x_op": law.x_op, "u_op": law.u_op, "load_op": law.load_op})
    linear = replace(law, **zeros, low=-free, high=free, plant=None)
    xs, us, _, estimate = linear.init()
    inputs = model.ages.max(initial=0) + 1, plant.m
    shapes = (len(model.F),), inputs, xs.shape, us.shape, (len(law.integral),), estimate.shape
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    # Over the length of its memory the loop forgets all but a few modes, so the iteration converges quickly.
    ticks = _memory(law, plant)

    def apply(vector: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        state = tuple(
            part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), shapes, strict=True)
        )
        moved = np.concatenate([np.ravel(part) for part in _advance(linear, model, C, state, ticks)])
        if not np.abs(moved).max() < 1e150:
            raise OverflowError
        return moved

    try:
        growth = _spectral_radius(apply, ends[-1]) if np.isfinite(model.F).all() else np.inf
    except OverflowError:
        growth = np.inf
    # A mode that neither grows nor decays must not pass as stable through rounding.
    return 0.0 if abs(growth - 1) < 1e-12 else float(-np.log(max(growth, 1e-300)) / (ticks * law.dt))


def _spectral_radius(apply: Any, size: int) -> float:
    if size > 200:
        operator = scipy.sparse.linalg.LinearOperator((size, size), apply, dtype=float)
        options: Any = {"v0": np.random.default_rng(0).normal(size=size), "ncv": 40, "tol": 1e-13}
        # The second eigenvalue may lie among those at rounding level, where the iteration never ends.
        with contextlib.suppress(scipy.sparse.linalg.ArpackNoConvergence):
            found = scipy.sparse.linalg.eigs(
                operator, 2, maxiter=size // 40, return_eigenvectors=False, **options
            )
            return np.abs(found).max()
    return np.abs(np.linalg.eigvals([apply(np.eye(1, size, k)[0]) for k in range(size)])).max()


def sampled_cost(
    law: SampledController, plant: DelaySystem | None, Q: Any, R: Any, history: Any, x0: Any
) -> float:
    """Simulate until the cost has stopped growing. Each step's share is exact, by Parseval's identity."""
    plant = _plant_for(law, plant)
    Q, R = state_weight(Q, plant, reads_outputs(law, plant)), checks.weight("R", R, plant.m, definite=True)
    weight = scipy.linalg.block_diag(Q, np.zeros((plant.loads, plant.loads)), R)
    rate = decay_rate(law, plant)
    if rate <= 0:
        return np.inf
    memory = plant.memory + law.dt * (len(law.x_taps) + len(law.u_taps))
    # Limits can prolong the transient, or keep the loop from ever coming to rest.
    for horizon in (2 * memory + 12 / rate) * 4.0 ** np.arange(4):
        problem = pose(plant, np.array([0.0, horizon]), history, x0, law)
        past, (result, steps, _) = on_host(run(problem.padded()))
        if result.code == SimulationStatus.NOT_FINITE:
            break
        mesh, y = past.mesh[: steps + 1], past.series[:steps, :, : len(weight)]
        with np.errstate(over="ignore", invalid="ignore"):
            total = np.cumsum(np.diff(np.maximum(mesh, 0)) * np.einsum("kai,ij,kaj->k", y, weight, y))
            if total[-1] - np.interp(0.75 * horizon, mesh[1:], total) <= 1e-6 * total[-1] < np.inf:
                return float(total[-1])
    return np.inf
