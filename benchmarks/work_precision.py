"""Time against error for `solve`, tsdynamics, jitcdde and ddeint on four problems, with a plot.

    python -m benchmarks.work_precision

It also prints each solver's fastest setting for an error of 1e-7, which is the one that the suite times.
"""

import functools
import itertools
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from .measure import once, repeated, show
from .solver_peers import PROBLEMS, ddeint, error, installed, jitcdde, solution, tsdynamics

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "work_precision.png"
TARGET = 1e-7
TOLERANCES = 10 ** -np.arange(4, 12.1, 0.25)


def jaxdelay(problem):
    return functools.partial(jax.jit(functools.partial(solution, problem)), problem.p)


SETTINGS = {
    jaxdelay: [TOLERANCES],
    tsdynamics: [TOLERANCES[8::8], [1, 2, 3, 4, 6, 10, 20]],
    jitcdde: [TOLERANCES[:-1:4]],
    ddeint: [[1, 2]],
}


def measure(solver, problem):
    """The error and the time of a warm call at each setting, from the fastest to the slowest."""
    run, rows = solver(problem), []
    for setting in itertools.product(*SETTINGS[solver]):
        call = functools.partial(run, *setting)
        missed, seconds = float(error(problem, call())), once(call)
        ms = 1e3 * (repeated(call, 0.02) if seconds < 0.05 else seconds)
        rows.append((solver.__name__, ", ".join(f"{value:.2g}" for value in setting), missed, ms))
    return pd.DataFrame(rows, columns=["solver", "setting", "error", "ms"]).sort_values("ms")


def main():
    figure, axes = plt.subplots(1, len(PROBLEMS), figsize=(12, 3.2), layout="constrained")
    fastest = []
    for ax, (name, problem) in zip(axes, PROBLEMS.items(), strict=True):
        for color, solver in enumerate(SETTINGS):
            if installed(solver) and not (solver is tsdynamics and callable(problem.tau)):
                table = measure(solver, problem)
                front = table[table.error == table.error.cummin()]
                ax.loglog(front.error, front.ms, ".-", color=f"C{color}", label=solver.__name__)
                fastest.append({"problem": name, **front.loc[front.error.clip(lower=TARGET).idxmin()]})
        ax.set(title=name, xlabel="largest error")
        ax.grid(alpha=0.3)
    axes[0].set_ylabel("time of a warm call, ms")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(FIGURE, dpi=80)
    show(fastest)


if __name__ == "__main__":
    main()
