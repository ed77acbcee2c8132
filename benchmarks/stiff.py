"""Stiff delay equations, beside Guglielmi and Hairer's RADAR5.

python -m benchmarks.stiff [FOLDER]

FOLDER holds your own copy of RADAR5, with a program `run` that prints JSON: for each problem a list of its
"seconds", "steps" and final "state" at several tolerances.
"""

import argparse
import json
import subprocess
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxdelay as jd

from .measure import show

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "stiff.png"


class Problem(NamedTuple):
    """`final` holds RADAR5's values of some states at the end, and `resolved` their relative accuracy."""

    f: Callable
    history: list[float]
    tau: list[float]
    end: float
    final: dict[int, float]
    resolved: float

    def solve(self, history=None, **options):
        return jd.solve(
            self.f, self.history if history is None else history, [0, self.end], self.tau, **options
        )

    def error(self, state):
        return max(abs(state[k] / value - 1) for k, value in self.final.items())


def robertson(t, x, lagged, _):
    a, b, c = x
    first, third = -0.04 * a + 1e4 * lagged[0, 1] * c, 3e7 * b**2
    return jnp.array([first, -first - third, third])


def oregonator(t, x, lagged, _):
    p, q = 0.0804 * x[1], 1.6e9 * x[0] * lagged[0, 1]
    return jnp.array([p - q + 480 * x[0] - 8e7 * x[0] ** 2, -p - q + 480 * x[0]])


def hepatitis(t, x, lagged, _):
    """Bocharov, Marchuk and Romanyukha, Numerische Mathematik 73, 1996. The delays are 0.6, 2 and 3."""
    virus, infected, damaged, presenting, helper_1, helper_2, killer, b_cell, plasma, antibody = x
    healthy, strength, (short, middle, long) = 5e-13 - infected - damaged, 1 - damaged / 5e-13, lagged
    destroyed = 6.6e14 * infected * killer
    return jnp.array(
        [
            83 * infected + 5 * destroyed - virus * (3e11 * antibody + 0.4 + 2.5e7 * healthy),
            2.3e9 * virus * healthy - destroyed - 0.052 * infected,
            destroyed + 0.052 * infected - 0.15 * damaged,
            9.4e-6 * virus - 1.2 * presenting,
            2.7e16 * (2 * strength * short[3] * short[4] - presenting * helper_1)
            + (1e-18 - helper_1 - 5.3e27 * presenting * helper_1 * killer),
            2.7e16 * (2 * strength * short[3] * short[5] - presenting * helper_2)
            + (1e-19 - helper_2 - 8e28 * presenting * helper_2 * b_cell),
            5.3e33 * (16 * strength * middle[3] * middle[4] * middle[6] - presenting * helper_1 * killer)
            + (0.4 * (1e-18 - killer) - 1.6e14 * infected * killer),
            8e32 * (16 * strength * middle[3] * middle[5] * middle[7] - presenting * helper_2 * b_cell)
            + 0.1 * (1e-18 - b_cell),
            5.1e30 * strength * long[3] * long[5] * long[7] + 0.4 * (4.3e-22 - plasma),
            0.85e7 * plasma - antibody * (8.6e11 * virus + 0.043),
        ]
    )


HEALTHY = [2.9e-16, 0, 0, 0, 1e-18, 1e-19, 1e-18, 1e-18, 4.3e-22, 0.85e7 * 4.3e-22 / 0.043]
PROBLEMS = {
    "robertson": Problem(
        robertson, [1, 0, 0], [0.01], 1000, {0: 0.33687967628, 1: 2.0137375068e-6, 2: 0.66311830998}, 1e-6
    ),
    "oregonator": Problem(
        oregonator, [1e-10, 1e-5], [0.15], 100.5, {0: 2.749853016e-10, 1: 3.559048987e-7}, 1e-6
    ),
    "hepatitis": Problem(
        hepatitis, HEALTHY, [0.6, 2, 3], 110, {0: 6.134388495e-12, 2: 1.650911903e-13}, 1e-6
    ),
}
# The errors at which the two solvers are compared.
ERRORS = {"robertson": 2e-8, "oregonator": 3e-7, "hepatitis": 1e-6}


def points(problem):
    """(error, seconds, steps) under jit, at tolerances from loose to tight."""
    solve = jax.jit(lambda history, rtol: problem.solve(history, rtol=rtol, method="stiff", throw=False))
    history = jnp.array(problem.history, float)
    for rtol in 10 ** -np.arange(3, 11, 0.5):
        if (sol := solve(history, rtol)).result.ok:
            runs = timeit.repeat(
                lambda rtol=rtol: solve(history, rtol).xs.block_until_ready(), number=1, repeat=7
            )
            yield float(problem.error(sol.xs[-1])), min(runs), int(sol.stats["num_steps"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    peer = json.loads(subprocess.check_output(folder / "run")) if folder else {}
    figure, axes = plt.subplots(1, len(PROBLEMS), figsize=(10, 3.2), layout="constrained")
    fastest = []
    for ax, (name, problem) in zip(axes, PROBLEMS.items(), strict=True):
        theirs = [(problem.error(run["state"]), run["seconds"], run["steps"]) for run in peer.get(name, [])]
        for solver, found in ("jaxdelay", list(points(problem))), ("RADAR5", theirs):
            table = pd.DataFrame(found, columns=["error", "seconds", "steps"]).sort_values("seconds")
            front = table[table.error == table.error.cummin()]
            ax.loglog(front.error, 1e3 * front.seconds, ".-", label=solver)
            good = front[front.error <= ERRORS[name]]
            fastest += [{"problem": name, "solver": solver, **row} for row in good[:1].to_dict("records")]
        ax.set(title=name.capitalize(), xlabel="relative error at the end")
        ax.grid(alpha=0.3)
    axes[0].set_ylabel("time of a warm call, ms")
    axes[0].legend()
    figure.savefig(FIGURE, dpi=80)
    show(fastest)


if __name__ == "__main__":
    main()
