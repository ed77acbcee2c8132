"""Batched work at growing batch sizes, on whichever device JAX finds, with the figures written as JSON.

    python -m benchmarks.accelerator solve    # or lqr, paired, paper or value

A batch goes through `sweep`, which cuts it into blocks that fit the device, so the times include fetching
the results. Growth stops before a batch that would take longer than `--seconds`.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jaxlib
import numpy as np

import jaxdelay as jd

from .logs import INITIAL, SIZE, TAU, Q, R, probed
from .measure import machine, once, show, warm


def mackey_glass(beta):
    """To t = 500 with 1,000 outputs, of which the largest is kept."""

    def f(t, x, lagged, beta):
        return beta * lagged[0] / (1 + lagged[0] ** 10) - 0.1 * x

    sol = jd.solve(f, [1.2], np.linspace(0, 500, 1000), 17.0, beta, rtol=1e-7, atol=1e-7, throw=False)
    return sol.xs.max(), sol.result


def optimal_gain(force):
    design = jd.lqr(jd.examples.turning(force), Q, R, basis_size=8, throw=False)
    return design.controller.K0, design.result


def solves(batch):
    return jd.sweep(mackey_glass, {"beta": np.linspace(0.18, 0.22, batch)}, progress=False)


def designs(batch):
    return jd.sweep(optimal_gain, {"force": np.linspace(1, 8, batch)}, progress=False)


def learning(method, log, batch):
    """Each run has 20,000 samples with noise of their own, so the runs share only the input."""
    options = {"method": method, "initial": INITIAL if method == "paper" else None, "delayed_input": False}
    grid = {"basis_sizes": [SIZE], "noise": 0.1, "seeds": batch}
    return jd.sweep_learning(log, TAU, Q, R, **grid, progress=False, **options)


def measure(run, seconds):
    for batch in 100, 1000, 10_000, 100_000, 1_000_000:
        call = functools.partial(run, batch)
        first, time = once(call), warm(call)
        failed = int((~call().ok).sum())
        yield {
            "batch": batch,
            "first call s": first,
            "warm s": time,
            "a second": batch / time,
            "failed": failed,
        }
        if 10 * time > seconds:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["solve", "lqr", "paired", "paper", "value"])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--out", type=Path, help="by default JOB-BACKEND.json")
    args = parser.parse_args()
    run = {"solve": solves, "lqr": designs}.get(args.job) or functools.partial(learning, args.job, probed())
    rows = list(measure(run, args.seconds))
    versions = {"jaxlib": jaxlib.__version__, "numpy": np.__version__, "devices": jax.device_count()}
    out = args.out or Path(f"{args.job}-{jax.default_backend()}.json")
    out.write_text(json.dumps({"job": args.job, "machine": machine() | versions, "figures": rows}, indent=2))
    show(rows)


if __name__ == "__main__":
    main()
