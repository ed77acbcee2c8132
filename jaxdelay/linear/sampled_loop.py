"""A sampled controller around a continuous plant: whether the loop is stable, and what it costs."""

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
from .controller import require_fit
from .lifting import lift
from .plant import DelaySystem, on_host, require_plant
from .resolution import LARGEST_DIMENSION, given_lifting
from .sampled import MOST_TAPS, SampledController, SampledState
from .simulate import pose
from .stepping.response import SimulationStatus, run

_LONG_MEMORY = 4000


def _plant_for(law: SampledController, plant: DelaySystem | None) -> DelaySystem:
    if plant is None and law.plant is None:
        raise JaxdelayError("This controller came without a plant. Pass the plant to check it on.")
    plant = on_host(require_plant(law.plant if plant is None else plant))
    require_fit(law.feedforward.shape, plant)
    return plant


def _hold(plant: DelaySystem, dt: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(F, ages, G) with z[k+1] = F z[k] + Σ_j G[j] u[k - ages[j]], where z is x and its lifted history.

    The input's delays are exact: each splits a tick between two held values.
    """
    free = DelaySystem(plant.A, plant.B, tau=plant.tau, Ad=plant.Ad)
    # A mode that the delayed term can unsettle turns no faster than this.
    turning = (
        np.abs(np.linalg.eigvals(plant.A).imag).max()
        + np.abs(np.linalg.eigvals(np.abs(plant.Ad).sum(0))).max()
    )
    size = int(min(24 + turning * plant.tau.max(), 256, (LARGEST_DIMENSION / plant.n - 1) / len(plant.tau)))
    F = np.asarray(jax.jit(lift)(free, given_lifting(free, None, (), size))[0])
    d, n = len(F), plant.n

    def flow(time: float) -> np.ndarray:
        return scipy.linalg.expm(time * np.block([[F, np.eye(d, n)], [np.zeros((n, d + n))]]))[:d]

    whole = flow(dt)
    ages, G = [0], [whole[:, d:] @ plant.B]
    for tau, Bd in zip(plant.tau, plant.Bd, strict=True):
        if Bd.any():
            age, rest = divmod(tau, dt)
            late = flow(dt - rest)[:, d:] @ Bd
            ages, G = [*ages, int(age), int(age) + 1], [*G, late, whole[:, d:] @ Bd - late]
    return whole[:, :d], np.array(ages), np.array(G)


@jax.jit
def _advance(law: SampledController, F: Array, ages: Array, G: Array, state: Any, ticks: Array) -> Any:
    def tick(_: Array, state: Any) -> Any:
        z, inputs, xs, us, integrals = state
        x = z[: len(law.x_op)]
        u, memory = law.step(SampledState(xs, us, law.Ki @ integrals), x)
        inputs = jnp.concatenate([u[None], inputs[:-1]])
        z = F @ z + jnp.einsum("jdm,jm->d", G, inputs[ages])
        return z, inputs, memory.xs, memory.us, integrals + law.dt * x[np.array(law.integral, dtype=int)]

    return jax.lax.fori_loop(0, ticks, tick, state)


def decay_rate(law: SampledController, plant: DelaySystem | None) -> float:
    """The work grows with the square of the memory, so a long one is approached from slower samplings."""
    checks.require_doubles("decay_rate")
    law, plant = on_host(law), _plant_for(law, plant)
    if plant.tau.max() / law.dt > MOST_TAPS:
        raise JaxdelayError(f"The plant's delay is over {MOST_TAPS:,} ticks long. Sample more slowly.")
    memory, before = _memory(law, plant), np.nan
    factor = memory // 500 if memory > _LONG_MEMORY else 1
    while factor > 1:
        rate = _decay_rate(_slower(law, factor), plant)
        if abs(rate - before) <= 1e-3 * abs(rate) < np.inf:
            return rate
        before, factor = rate, factor // 2
    return _decay_rate(law, plant)


def _memory(law: SampledController, plant: DelaySystem) -> int:
    return max(len(law.x_taps), len(law.u_taps), int(plant.tau.max() / law.dt) + 1)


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
    F, ages, G = _hold(plant, law.dt)
    m, free = plant.m, law.u_op + np.inf
    linear = replace(law, x_op=0 * law.x_op, u_op=0 * law.u_op, low=-free, high=free)
    memory = linear.init()
    shapes = (len(F),), (ages.max() + 1, m), memory.xs.shape, memory.us.shape, (len(law.integral),)
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    # Over the length of its memory the loop forgets all but a few modes, so the iteration converges quickly.
    ticks = _memory(law, plant)

    def apply(vector: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        state = tuple(
            part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), shapes, strict=True)
        )
        moved = np.concatenate([np.ravel(part) for part in _advance(linear, F, ages, G, state, ticks)])
        if not np.abs(moved).max() < 1e150:
            raise OverflowError
        return moved

    try:
        growth = _spectral_radius(apply, ends[-1]) if np.isfinite(F).all() else np.inf
    except OverflowError:
        growth = np.inf
    # A mode that neither grows nor decays must not pass as stable through rounding.
    return 0.0 if abs(growth - 1) < 1e-12 else float(-np.log(max(growth, 1e-300)) / (ticks * law.dt))


def _spectral_radius(apply: Any, size: int) -> float:
    if size <= 200:
        return np.abs(np.linalg.eigvals([apply(row) for row in np.eye(size)])).max()
    operator = scipy.sparse.linalg.LinearOperator((size, size), apply, dtype=float)
    start = np.random.default_rng(0).normal(size=size)
    return np.abs(
        scipy.sparse.linalg.eigs(operator, 2, v0=start, ncv=40, tol=1e-13, return_eigenvectors=False)
    ).max()


def sampled_cost(
    law: SampledController, plant: DelaySystem | None, Q: Any, R: Any, history: Any, x0: Any
) -> float:
    """Simulate until the cost has stopped growing. Each step's share is exact, by Parseval's identity."""
    plant = _plant_for(law, plant)
    weight = scipy.linalg.block_diag(*checks.weights(Q, R, plant.n, plant.m))
    rate = decay_rate(law, plant)
    if rate <= 0:
        return np.inf
    memory = plant.tau.max() + law.dt * (len(law.x_taps) + len(law.u_taps))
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
