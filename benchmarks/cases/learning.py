"""The learners beside `benchmarks.baseline`. A controller's error is its excess, and a fit's is in A."""

import dataclasses
import functools
import itertools

import numpy as np

import jaxdelay as jd

from .. import baseline, logs
from ..logs import INITIAL, PLANT, SIZE, TAU, Q, R
from . import Case, command, jobs, scored, transformed


def cutting(method):
    """The shape options are given. The errors are after a kick, which is all that the baseline aims at."""
    log = logs.probed()
    options = {"basis_size": SIZE, "delayed_input": False, "initial": INITIAL if method == "paper" else None}

    def learn(xs, throw=False):
        data = jd.Trajectory(log.ts, xs, log.us)
        return jd.learn(data, TAU, Q, R, method=method, throw=throw, **options).controller

    def kick(law):
        return jd.excess(PLANT, law, Q, R).kick

    return {
        "plain": scored(lambda: learn(log.xs, throw=True), kick),
        **transformed(lambda xs: learn(xs).K0, log.xs),
        "Algorithm 1 in NumPy": scored(
            lambda: baseline.algorithm_1(log, TAU, Q, R, INITIAL, SIZE),
            lambda K: kick(baseline.controller(K, TAU, 2)),
        ),
    }


def default(n, m, dt, samples, interfaces=(), jitter=0.0, noise=0.0):
    plant, log = logs.random_log(n, m, dt, samples)
    if noise:
        log = dataclasses.replace(log, xs=np.random.default_rng(0).normal(log.xs, noise * log.xs.std(0)))
    data = dataclasses.replace(log, ts=log.ts + jitter * dt * np.sin(np.arange(samples))) if jitter else log

    def gain(xs):
        return jd.learn(
            dataclasses.replace(log, xs=xs), 1, 1, 1, delayed_input=False, throw=False
        ).controller.K0

    calls = {
        "plain": scored(lambda: jd.learn(data, 1, 1, 1).controller, functools.partial(logs.excess, plant)),
        **transformed(gain, log.xs, interfaces),
    }
    if not jitter:
        calls["paired windows in NumPy"] = scored(
            lambda: baseline.paired(log, 1, np.eye(n), np.eye(m), min(8, round(1 / dt) // 2)),
            lambda K: logs.excess(plant, baseline.controller(K, 1.0, n)),
        )
    return calls


def another_length():
    jd.learn(logs.random_log(2, 1, 0.005, 6000)[1], 1, 1, 1)
    return default(2, 1, 0.005, 123_456)


def halves(half):
    log = logs.random_log(3, 2, 0.01, 6000)[1]

    def integrate(xs):
        return jd.integrals(dataclasses.replace(log, xs=xs), 1, basis_size=8, delayed_input=False)

    if half == "integrals":
        gram = transformed(lambda xs: integrate(xs).summary.features.gram, log.xs, ["jit"])
        return {"plain": lambda: integrate(log.xs), **gram}
    built = integrate(log.xs)

    def gain(R):
        return jd.policy_iteration(built, 1, R, throw=False).controller.K0

    return {"plain": lambda: jd.policy_iteration(built, 1, 1), **transformed(gain, 1.0)}


def identify(n, m, dt, samples, delay, interfaces=()):
    plant, log = logs.random_log(n, m, dt, samples)

    def fitted(xs, throw=False):
        return jd.identify(dataclasses.replace(log, xs=xs), throw=throw, **delay).plant.A

    def error(A):
        return abs(A - plant.A).max()

    return {
        "plain": scored(lambda: fitted(log.xs, throw=True), error),
        **transformed(fitted, log.xs, interfaces),
        "least squares in SciPy": scored(lambda: baseline.identify(log, **delay)[1][:, :n], error),
    }


def from_a_file(*arguments):
    log = logs.random_log(2, 1, 0.003, 20_000)[1]
    np.savetxt("log.csv", np.c_[log.ts, log.xs, log.us], "%.8g", ",", header="t,a,b,u", comments="")
    return {"command": command(arguments[0], "log.csv", "--states", "a,b", "--inputs", "u", *arguments[1:])}


def swept(method, seeds=32, plant=None):
    log, grid = logs.probed(), {"basis_sizes": range(1, 9), "noise": (0.1, 0.2**0.5)}
    options = {"method": method, "initial": INITIAL if method == "paper" else None, "delayed_input": False}

    def sweep():
        return jd.sweep_learning(log, TAU, Q, R, **grid, seeds=seeds, plant=plant, progress=False, **options)

    def loop():
        """Like the sweep, it draws the noise once for all sizes."""
        for noise, seed in itertools.product(grid["noise"], range(4)):
            xs = log.xs + noise * np.random.default_rng(seed).normal(size=log.xs.shape)
            for size in grid["basis_sizes"]:
                baseline.algorithm_1(dataclasses.replace(log, xs=xs), TAU, Q, R, INITIAL, size)

    return {"plain": jobs(16 * seeds, sweep), "a loop over Algorithm 1 in NumPy": jobs(64, loop)}


def sized(function, build, n, m, dt, samples, *arguments, note="", **options):
    words = f"{n} × {m}, {samples:,} samples, {round(1 / dt):,} to a delay{note}"
    return Case(function, words, functools.partial(build, n, m, dt, samples, *arguments, **options))


EVERY = "jit", "vmap", "grad"
CASES = [
    Case("learn", "cutting, 20,000 samples, size 6", lambda: cutting("paired")),
    Case("learn", 'the same with method="paper"', lambda: cutting("paper")),
    Case("learn", 'the same with method="value"', lambda: cutting("value")),
    sized("learn", default, 1, 1, 0.2, 1000),
    *(sized("learn", default, 2, 1, 0.005, 10**k) for k in range(4, 8)),
    *(sized("learn", default, 2, 1, 0.02, 10**k) for k in (6, 7)),
    *(sized("learn", default, 2, 1, 0.005, 10**k, note=", jittered", jitter=1e-3) for k in (6, 7)),
    sized("learn", default, 2, 1, 1e-4, 600_000),
    sized("learn", default, 8, 3, 0.01, 6000, EVERY),
    sized("learn", default, 20, 5, 0.01, 6000),
    sized("learn", default, 1, 1, 0.02, 3000, note=", 1% noise", noise=0.01),
    sized("learn", default, 2, 1, 0.005, 10**4, note=", 1% noise", noise=0.01),
    sized("learn", default, 8, 3, 0.01, 6000, note=", 1% noise", noise=0.01),
    Case("learn", "2 × 1, 123,456 samples, after a log of 6,000", another_length),
    Case("learn", "a file of 20,000 rows", lambda: from_a_file("learn", "--tau", 1, "--out", "law.json")),
    Case("integrals", "3 × 2, 6,000 samples", lambda: halves("integrals")),
    Case("policy_iteration", "3 × 2", lambda: halves("policy_iteration")),
    sized("identify", identify, 2, 1, 0.005, 10**4, {"tau": 1}, EVERY),
    sized("identify", identify, 2, 1, 0.005, 10**4, {"max_tau": 1.7}, note=", delay unknown"),
    sized("identify", identify, 2, 1, 0.005, 10**6, {"max_tau": 1.7}, note=", delay unknown"),
    sized("identify", identify, 20, 5, 0.01, 6000, {"tau": 1}),
    Case("identify", "a file of 20,000 rows", lambda: from_a_file("identify", "--max-tau", 1.7)),
    Case("sweep_learning", "cutting, per cell of 512", lambda: swept("paired")),
    Case("sweep_learning", "per cell of 5,120", lambda: swept("paired", 320)),
    Case("sweep_learning", "per cell of 512, with the true excess", lambda: swept("paired", plant=PLANT)),
    Case("sweep_learning", 'per cell of 512, method="paper"', lambda: swept("paper")),
    Case("sweep_learning", 'per cell of 512, method="value"', lambda: swept("value")),
]
