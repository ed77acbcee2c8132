"""Learning over a grid of basis sizes, noise levels and noise seeds."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from .. import checks
from ..learning.integrals import build
from ..learning.iteration import policy_iteration
from ..learning.plan import make_plan
from ..learning.resampling import as_runs
from ..linear.cost import excess
from ..linear.plant import DelaySystem
from ..results import JaxdelayError
from ..trajectory import Trajectory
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
        noise: Standard deviations of the white noise added to the states. Run k of `data` gets, for the seed
            s, `jax.random.normal(jax.random.fold_in(jax.random.key(s), k), xs.shape)` times that.
        seeds: How many seeds, counted from zero.
        plant: The true plant, on which each controller is judged.
        options: Those of `integrals`, `policy_iteration` and `sweep`. `delayed_input` is decided once, on the
            log without added noise.

    Returns:
        `values` holds "K0", the Legendre weights "K1" and "Ku" (padded with zeros to the largest size) and
        "result". With a plant it also holds J/J* - 1 as "kick" and "constant", and their larger as "excess".
    """
    sizes = np.array(
        [checks.count("Each basis size", size, 48) for size in np.atleast_1d(basis_sizes).tolist()]
    )
    noise = np.atleast_1d(checks.real_array("noise", noise))
    if not len(sizes) or (noise < 0).any():
        raise JaxdelayError("sweep_learning needs at least one basis size, and no negative noise.")
    axes = {"noise": noise, "seed": np.arange(checks.count("seeds", seeds, 10**7))}
    options.pop("throw", None)
    planning, solving, sweeping = (
        _take(options, function) for function in (make_plan, policy_iteration, sweep)
    )
    if options or {"basis_size", "basis"} & set(planning):
        raise JaxdelayError(f"sweep_learning has no option {', '.join(options) or 'basis or basis_size'}.")
    runs, planning["basis_size"] = as_runs(data), int(sizes.max())
    if planning.get("delayed_input") is None:
        planning["delayed_input"] = bool(make_plan(runs, tau, **planning).layout.u_size)
    # The clock and the delays fix shapes, so they are static and only the samples are arguments.
    clocks = tuple(_Clock(np.asarray(run.ts).tobytes(), run.hold) for run in runs)
    shared = {
        "samples": [(run.xs, run.us) for run in runs],
        "clocks": clocks,
        "tau": tuple(checks.delays(tau).tolist()),
        "sizes": sizes,
        "weights": checks.weights(Q, R, runs[0].xs.shape[1], runs[0].us.shape[1]),
        "plant": plant,
        "options": (planning, solving),
    }
    swept = sweep(_cell, axes, shared=shared, **sweeping)
    if swept.values is None:
        raise JaxdelayError(str(swept.message.flat[0]))
    return SweepResult.of(
        {"basis_size": sizes, **axes}, jax.tree.map(lambda leaf: np.moveaxis(leaf, 2, 0), swept.values)
    )


@dataclasses.dataclass(frozen=True)
class _Clock:
    stamps: bytes
    hold: bool | None


def _take(options: dict[str, Any], function: Any) -> dict[str, Any]:
    """Remove from `options` those that `function` has as keywords."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: options.pop(p.name) for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in options}


def _cell(
    noise: Array,
    seed: Array,
    samples: Any,
    clocks: Any,
    tau: Any,
    sizes: Array,
    weights: Any,
    plant: Any,
    options: Any,
) -> dict[str, Any]:
    """Every basis size at one noise level and seed. They share the pass over the samples and the survey."""
    runs = []
    for k, ((xs, us), clock) in enumerate(zip(samples, clocks, strict=True)):
        added = noise * jax.random.normal(jax.random.fold_in(jax.random.key(seed), k), xs.shape)
        runs.append(Trajectory(np.frombuffer(clock.stamps), xs + added, us, clock.hold))
    plan = make_plan(runs, tau, **options[0])
    # Legendre bases nest, so the moments of the largest serve all. Algorithm 1's products do not.
    largest = build(plan) if plan.settings.method == "paired" else None

    def one(size: Array) -> dict[str, Any]:
        layout = plan.layout.resized(size)
        built = (
            build(plan._replace(layout=layout))
            if largest is None
            else eqx.tree_at(lambda tree: tree.layout, largest, layout)
        )
        design = policy_iteration(built, *weights, throw=False, **options[1])
        law = design.controller
        values = {"K0": law.K0, "K1": law.K1.weights, "Ku": law.Ku.weights, "result": design.result}
        if plant is not None:
            kick, constant = excess(plant, law, *weights, basis_size=law.K1.basis.size + 6)
            values |= {"kick": kick, "constant": constant, "excess": jax.numpy.maximum(kick, constant)}
        return values

    return jax.lax.map(one, sizes, batch_size=None if jax.default_backend() == "cpu" else len(sizes))
