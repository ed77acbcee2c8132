"""`solve` beside tsdynamics, jitcdde and ddeint.

    python -m benchmarks.solver             # Mackey-Glass through each interface, at an error of 1e-7
    python -m benchmarks.solver precision   # time against error on four problems, with a plot

Peers that are not installed are left out. An error is the largest over all outputs, against a run of `solve`
at a tolerance of 1e-14; that the peers converge to it is the check on that run.
"""

import functools
import importlib.util
import sys
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from . import solver_peers as peers
from .measure import once, show, warm
from .solver_peers import PROBLEMS, TOLERANCES, solution

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "work_precision.png"
TARGET = 1e-7


def jaxdelay(problem):
    solve = jax.jit(lambda p, tolerance: solution(problem, p, tolerance).xs)
    return [(tolerance, functools.partial(solve, problem.p, tolerance)) for tolerance in TOLERANCES]


def solvers(*others):
    return [jaxdelay, *(peer for peer in others if importlib.util.find_spec(peer.__name__))]


def measure(solver, problem):
    """The error and the time at each setting, and the time until the first result."""
    start = time.perf_counter()
    runs = solver(problem)
    first = time.perf_counter() - start + once(runs[0][1]) if runs else None
    reference = np.asarray(solution(problem, problem.p, 1e-14).xs)
    rows = []
    for setting, run in runs:
        start = time.perf_counter()
        error = float(np.abs(np.asarray(run()) - reference).max())
        seconds = time.perf_counter() - start
        ms = 1e3 * (warm(run, 0.02) if seconds < 0.05 else seconds)
        rows.append((solver.__name__, setting, error, ms, first, run))
    return pd.DataFrame(rows, columns=["solver", "setting", "error", "ms", "first call, s", "run"])


def fastest(table):
    """Each solver's fastest setting that meets the target, or else its most accurate."""
    ranked = table.assign(miss=table.error.clip(lower=TARGET)).sort_values(["miss", "ms"])
    return ranked.groupby("solver", sort=False).head(1).drop(columns="miss")


def interfaces():
    problem = PROBLEMS["Mackey-Glass"]
    best = fastest(pd.concat(measure(solver, problem) for solver in solvers(peers.tsdynamics, peers.jitcdde)))
    show(best.drop(columns="run").to_dict("records"))
    best, betas = best.set_index("solver"), np.linspace(0.18, 0.22, 200)

    def xs(beta):
        return solution(problem, beta, best.setting["jaxdelay"]).xs

    def loss(beta):
        return xs(beta).sum()

    calls = {
        "plain call": (xs, 0.2),
        "jit": (jax.jit(xs), 0.2),
        "vmap over 200": (jax.vmap(xs), betas),
        "jit of vmap over 200": (jax.jit(jax.vmap(xs)), betas),
        "jit of grad": (jax.jit(jax.grad(loss)), 0.2),
        "jit of jacfwd": (jax.jit(jax.jacfwd(loss)), 0.2),
        "plain grad": (jax.grad(loss), 0.2),
    }
    for name in best.index.drop("jaxdelay"):
        calls[name] = (lambda _, name=name: best.run[name](), None)
    if "tsdynamics" in best.index:
        calls["tsdynamics over 200"] = (lambda betas: [best.run["tsdynamics"](beta) for beta in betas], betas)
    rows = []
    for name, (function, argument) in calls.items():
        jax.clear_caches()
        call = functools.partial(function, argument)
        rows.append({"call": name, "first, s": once(call), "warm, ms": 1e3 * warm(call, 0.3)})
    show(rows)


def precision():
    figure, axes = plt.subplots(1, len(PROBLEMS), figsize=(12, 3.2), layout="constrained")
    for ax, (name, problem) in zip(axes, PROBLEMS.items(), strict=True):
        tables = [
            measure(solver, problem) for solver in solvers(peers.tsdynamics, peers.jitcdde, peers.ddeint)
        ]
        print(f"\n{name}")
        show(fastest(pd.concat(filter(len, tables))).drop(columns="run").to_dict("records"))
        for color, table in enumerate(tables):
            if len(table):
                table = table.sort_values("ms")
                front = table[table.error == table.error.cummin()]
                ax.loglog(front.error, front.ms, ".-", color=f"C{color}", label=table.solver.iloc[0])
        ax.set(title=name, xlabel="largest error")
        ax.grid(alpha=0.3)
    axes[0].set_ylabel("time of a warm call, ms")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(FIGURE, dpi=80)


if __name__ == "__main__":
    precision() if "precision" in sys.argv else interfaces()
