"""`sweep_learning` beside a loop over the NumPy baseline, on 20,000 samples of the simulated cutting plant.

python -m benchmarks.sweep_learning          # 8 basis sizes, 2 noise levels and 32 seeds, by both methods
python -m benchmarks.sweep_learning growth   # time and memory up to 100,000 cells
"""

import functools
import itertools
import sys

import numpy as np

import jaxdelay as jd

from .grid import peak_megabytes
from .learning import INITIAL, PLANT, TAU, Q, R, numpy_gain, probed
from .measure import once, show, warm

SIZES, NOISE = range(1, 9), (0.1, 0.2**0.5)


def swept(log, seeds, method="paired", plant=None):
    options = {"method": method, "initial": INITIAL if method == "paper" else None, "delayed_input": False}
    grid = {"basis_sizes": SIZES, "noise": NOISE, "seeds": seeds}
    return jd.sweep_learning(log, TAU, Q, R, **grid, plant=plant, progress=False, **options)


def loop(log, seeds):
    """Like the sweep, it draws the noise once for all sizes."""
    for noise, seed in itertools.product(NOISE, range(seeds)):
        xs = log.xs + noise * np.random.default_rng(seed).normal(size=log.xs.shape)
        noisy = jd.Trajectory(log.ts, xs, log.us)
        for size in SIZES:
            numpy_gain(noisy, size)


def ratios(log):
    numpy = once(lambda: loop(log, 32))
    rows = [{"512 cells by": "a loop over NumPy", "warm s": numpy}]
    for method, plant in ("paired", None), ("paper", None), ("paired", PLANT):
        call = functools.partial(swept, log, 32, method, plant)
        first, name = once(call), method + (", with the true excess" if plant else "")
        rows.append(
            {"512 cells by": name, "warm s": warm(call), "first call s": first, "ok": call().ok.sum()}
        )
    show([row | {"ratio": numpy / row["warm s"]} for row in rows])


def growth(log):
    swept(log, 50)
    rows = []
    for seeds in 50, 625, 6250:
        seconds, cells = once(functools.partial(swept, log, seeds)), seeds * len(SIZES) * len(NOISE)
        rows.append(
            {"cells": cells, "s": seconds, "ms a cell": 1e3 * seconds / cells, "peak MB": peak_megabytes()}
        )
    show(rows)


if __name__ == "__main__":
    (growth if "growth" in sys.argv else ratios)(probed())
