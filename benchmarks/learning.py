"""`learn` by both methods beside Algorithm 1 in NumPy, on 20,000 samples of the simulated cutting plant.

Run with `python -m benchmarks.learning`. Add `--plain` to skip jit, vmap and grad, which compile slowly.
"""

import sys

import jax
import numpy as np

import jaxdelay as jd

from . import baseline
from .measure import once, show, warm

PLANT, Q, R, INITIAL = jd.examples.cutting()
TAU, SIZE, BATCH = 1.3, 6, 8


def probed(seed=0):
    """The paper's experiment: 20 s at 1 kHz under the first gain and the probing signal."""
    log = jd.simulate(PLANT, np.arange(20_000) / 1000, np.zeros(2), controller=INITIAL, u=jd.multisine(seed))
    return jax.device_get(log)


def numpy_gain(log, size=SIZE):
    return baseline.algorithm_1(log, TAU, Q, R, INITIAL, size)


def calls(log, method):
    """For each interface, a call and the number of logs that it learns from."""

    def learn(xs, throw=False):
        data = jd.Trajectory(log.ts, xs, log.us)
        options = {"method": method, "basis_size": SIZE, "delayed_input": False, "throw": throw}
        return jd.learn(data, TAU, Q, R, initial=INITIAL if method == "paper" else None, **options).controller

    batch = log.xs * np.linspace(1, 2, BATCH)[:, None, None]
    jitted, gradient = jax.jit(learn), jax.jit(jax.grad(lambda xs: learn(xs).K0.sum()))
    batched = jax.jit(jax.vmap(learn))
    return {
        "plain": (lambda: learn(log.xs, throw=True), 1),
        "jit": (lambda: jitted(log.xs), 1),
        "vmap": (lambda: batched(batch), BATCH),
        "grad": (lambda: gradient(log.xs), 1),
    }


def row(name, interface, call, logs, law=None):
    first = once(call)
    figures = {"method": name, "call": interface, "ms a log": 1e3 * warm(call) / logs, "first call s": first}
    if interface == "plain":
        figures["kick"], figures["constant"] = map(float, jd.excess(PLANT, law or call(), Q, R))
    return figures


def main():
    log = probed()
    rows = [row("NumPy", "plain", lambda: numpy_gain(log), 1, baseline.controller(numpy_gain(log), TAU, 2))]
    for method in ("paired", "paper"):
        for interface, (call, logs) in calls(log, method).items():
            if interface == "plain" or "--plain" not in sys.argv:
                rows.append(row(method, interface, call, logs))
    show([figures | {"ratio": rows[0]["ms a log"] / figures["ms a log"]} for figures in rows])


if __name__ == "__main__":
    main()
