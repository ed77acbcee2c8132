"""Learning over a grid of basis sizes, noise levels and noise seeds."""

import inspect
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import checks
from ..data.resampling import as_runs
from ..design.lqr import lqr
from ..learning.integrals import integrals
from ..learning.iteration import policy_iteration
from ..learning.layout import MOST_SIZE
from ..learning.literal import BoxIntegrals
from ..learning.safeguarded import Integrals
from ..linear.controller import Controller, require_fit
from ..linear.cost import excess
from ..linear.design import Design
from ..linear.plant import DelaySystem, require_plant
from ..results import JaxdelayError, Result, is_traced
from ..trajectory import Trajectory
from .axes import MAX_CELLS
from .grid import sweep
from .result import SweepResult


def sweep_learning(
    data: Any,
    tau: Any,
    Q: Any,
    R: Any,
    *,
    basis_sizes: Sequence[int],
    noise: Any,
    seeds: int,
    plant: DelaySystem | None = None,
    **options: Any,
) -> SweepResult:
    """`learn` for every basis size, noise level and noise seed, with one compilation.

    Args:
        noise: Standard deviations of the white noise added to the states, each a number or a row with one for
            each state. For the seed s, run k of `data` gets that times
            `jax.random.normal(jax.random.fold_in(jax.random.key(s), k), xs.shape)`.
        seeds: How many seeds, counted from zero.
        plant: The true plant, on which each controller is judged.
        options: Those of `integrals`, `policy_iteration` and `sweep`. `delayed_input` is decided once, on the
            log without added noise.

    Returns:
        `values` holds "K0", the Legendre weights "K1" and "Ku" (padded with zeros to the largest size) and
        "result". With a plant it also holds J/J* - 1 as "kick" and "constant", and their larger as "excess".
    """
    if is_traced(data, tau, Q, R, noise, plant):
        raise JaxdelayError(
            "sweep_learning runs on the host, outside jit, vmap and grad. Use learn in those."
        )
    runs = as_runs(data)
    n, m = runs[0].xs.shape[1], runs[0].us.shape[1]
    axes = _axes(basis_sizes, noise, seeds, n)
    sizes, weights = axes["basis_size"], checks.weights(Q, R, n, m)
    planning, solving, sweeping = _sorted_options(options)
    planning["basis_size"] = int(sizes.max())
    if planning.get("delayed_input") is None:
        planning["delayed_input"] = bool(integrals(runs, tau, **planning).layout.past_inputs)
    # Clocks and delays fix shapes, so they go as bytes and tuples, which `sweep` holds static.
    shared = {
        "runs": [(np.asarray(run.ts, float).tobytes(), run.xs, run.us, run.hold) for run in runs],
        "tau": tuple(checks.delays(tau).tolist()),
        "sizes": sizes,
        "weights": weights,
        "truth": None if plant is None else _truth(plant, weights, planning["basis_size"]),
        "options": (planning, solving),
    }
    swept = sweep(_cells, {name: axes[name] for name in ("noise", "seed")}, shared=shared, **sweeping)
    return SweepResult.of(axes, jax.tree.map(lambda leaf: np.moveaxis(leaf, 2, 0), swept.values))


def _axes(basis_sizes: Any, noise: Any, seeds: Any, n: int) -> dict[str, np.ndarray]:
    sizes = [checks.count("Each basis size", size, MOST_SIZE) for size in np.atleast_1d(basis_sizes).tolist()]
    noise = np.atleast_1d(checks.real_array("noise", noise))
    if not sizes or not noise.size:
        raise JaxdelayError(
            "sweep_learning needs at least one basis size and one noise level, which may be 0."
        )
    if noise.shape[1:] not in ((), (n,)) or (noise < 0).any():
        raise JaxdelayError(
            f"noise must list levels of zero or more, each a number or a row of {n}, but is {noise}."
        )
    seeds = checks.count("seeds", seeds, MAX_CELLS // (len(sizes) * len(noise)))
    return {"basis_size": np.array(sizes), "noise": noise, "seed": np.arange(seeds)}


def _sorted_options(options: dict[str, Any]) -> list[dict[str, Any]]:
    """The keywords of `integrals`, of `policy_iteration` and of `sweep`. A failed cell never raises."""
    known = [
        {p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}
        - {"basis", "basis_size", "static", "shared", "throw"}
        for function in (integrals, policy_iteration, sweep)
    ]
    if unknown := options.keys() - {"throw"}.union(*known):
        choices = ", ".join(sorted(set().union(*known)))
        raise JaxdelayError(f"sweep_learning has no option {min(unknown)!r}. It takes {choices}.")
    return [{name: options[name] for name in names & options.keys()} for names in known]


def _truth(plant: DelaySystem, weights: Any, largest: int) -> tuple[DelaySystem, int]:
    """The plant with static delays, and a basis size that resolves both it and the learned kernels."""
    require_fit((len(weights[1]), len(weights[0])), require_plant(plant))
    size = max(lqr(plant.replaced(evidence=None), *weights).value.lifting.size, largest + 4)
    return eqx.tree_at(lambda plant: plant.tau, plant, tuple(plant.tau.tolist())), size


@eqx.filter_jit
def _cells(
    noise: Float[Array, "..."],
    seed: Int[Array, ""],
    runs: Any,
    tau: Any,
    sizes: Int[Array, " sizes"],
    weights: Any,
    truth: Any,
    options: Any,
) -> dict[str, Any]:
    """Every basis size at one noise level and seed. `vmap` does once whatever the size does not enter."""
    noisy = []
    for k, (ts, xs, us, hold) in enumerate(runs):
        added = noise * jax.random.normal(jax.random.fold_in(jax.random.key(seed), k), xs.shape)
        # Without the barrier XLA draws the noise again for each reader.
        noisy.append(Trajectory(np.frombuffer(ts), jax.lax.optimization_barrier(xs + added), us, hold))
    built = integrals(noisy, tau, **options[0])

    def solve(size: Array) -> Design:
        return policy_iteration(built.resized(size), *weights, throw=False, **options[1])

    designs = jax.vmap(solve)(sizes)
    laws, result = designs.controller, Result(designs.result.code, designs.result.statuses)
    values = {"K0": laws.K0, "K1": laws.K1.weights, "Ku": laws.Ku.weights, "result": result}
    return (
        values if truth is None else values | jax.vmap(lambda law: _judged(law, built, weights, *truth))(laws)
    )


def _judged(
    law: Controller, built: Integrals | BoxIntegrals, weights: Any, plant: DelaySystem, size: int
) -> dict[str, Array]:
    # With concrete delays, plant and controller share their pieces of history, which halves the model.
    ends = built.layout.lifting.x_basis.ends * (
        built.summary.record.units.span if isinstance(built, Integrals) else 1
    )
    law = eqx.tree_at(lambda law: (law.K1.basis.ends, law.Ku.basis.ends), law, (ends, ends))
    plant = eqx.tree_at(lambda plant: plant.tau, plant, np.array(plant.tau))
    kick, constant = excess(plant, law, *weights, basis_size=size)
    return {"kick": kick, "constant": constant, "excess": jnp.maximum(kick, constant)}
