"""Seeded random plants, with good and with faulty simulated logs, judged on the true plant.

python -m benchmarks.campaign [--plants 1000] [--first 0] [--routes paired default]
"""

import argparse
import contextlib
import itertools
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.linalg
from tqdm import tqdm

import jaxdelay as jd

from .measure import machine
from .truth import Model, probed, true_excess

SHAPES = [(1, 1), (2, 1), (3, 2), (4, 1), (5, 2), (6, 2)]
WELL_PROBED = ["state delay"] * 4 + ["input delay", "step inputs", "upper bound on tau"]
FAULTS = ["loud noise", "short log", "poor probing", "tau too small", "unmeasured state", "wrong input"]
KINDS = [*WELL_PROBED, "disturbance", *FAULTS]


class Case(NamedTuple):
    kind: str
    plant: jd.DelaySystem
    R: np.ndarray
    log: jd.Trajectory
    tau: float


def random_plant(rng, n, m, delayed_input=False):
    """A plant with rates near 1, stable or not, and its R. It is drawn again if it is barely controllable."""
    while True:
        A = rng.normal(size=(n, n)) * rng.uniform(0.7, 2) / n**0.5 - rng.uniform(0, 1.2) * np.eye(n)
        Ad, B = rng.normal(size=(n, n)) * rng.uniform(0.3, 1) / n**0.5, rng.normal(size=(n, m))
        terms = {"Bd": B} if delayed_input else {"B": B, "Ad": Ad}
        plant, R = (
            jd.DelaySystem(A, tau=round(rng.uniform(0.3, 1.6), 4), **terms),
            10 ** rng.uniform(-1, 0.5) * np.eye(m),
        )
        with contextlib.suppress(np.linalg.LinAlgError):
            K, P = Model.of(plant, 8).optimum(np.eye(n), R)
            if abs(K[:, :n]).max() < 20 and abs(P).max() < 500:
                return plant, R


def _shape(seed):
    return SHAPES[seed // len(KINDS) % len(SHAPES)]


def draw(seed, shape=None):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    seen, m = shape or _shape(seed)
    plant, R = random_plant(rng, seen + (kind == "unmeasured state"), m, kind == "input delay")
    dt, duration = (
        rng.choice([0.01, 0.02]),
        rng.uniform(3, 10) if kind == "short log" else rng.choice([30, 60]),
    )
    ts, count, fastest = np.arange(0, duration, dt), 50, rng.uniform(5, 12)
    if kind == "poor probing":
        count, fastest = (rng.integers(1, 4), 10) if rng.random() < 0.6 else (50, rng.uniform(0.3, 1.5))
    options = {"hold": rng.random() < 0.4}
    if kind == "step inputs":
        options["steps"] = rng.choice([-1.0, 1.0], (len(ts), m)).repeat(rng.integers(1, 30), 0)[: len(ts)]
    if kind == "disturbance":
        options["disturbance"] = rng.uniform(0.3, 2) / dt**0.5 * rng.normal(size=(len(ts), m))
    xs, us = probed(plant, ts, rng.uniform(-fastest, fastest, (m, count)), **options)
    if kind == "wrong input":
        us[:, 0] = probed(plant, ts, rng.uniform(-fastest, fastest, (m, count)), **options)[1][:, 0]
    levels = [0, 0.001, 0.01, 0.02, 0.05] + [0.1, 0.3] * (kind in FAULTS)
    noise = rng.uniform(0.1, 0.3) if kind == "loud noise" else rng.choice(levels)
    xs = xs + noise * xs.std(0) * rng.normal(size=xs.shape)
    factor = {"tau too small": rng.uniform(0.2, 0.8), "upper bound on tau": rng.uniform(1.1, 2.5)}.get(
        kind, 1
    )
    return Case(kind, plant, R, jd.Trajectory(ts, xs[:, :seen], us), factor * plant.tau[0])


def default(case):
    return jd.learn(case.log, case.tau, 1, case.R).controller


def paired(case):
    return jd.learn(case.log, case.tau, 1, case.R, method="paired").controller


def paper(case):
    return jd.learn(case.log, case.tau, 1, case.R, method="paper").controller


def value(case):
    return jd.learn(case.log, case.tau, 1, case.R, method="value").controller


def identify_then_lqr(case):
    delay = {"max_tau" if case.kind == "upper bound on tau" else "tau": case.tau}
    fit = jd.identify(case.log, method="state", **delay)
    return jd.lqr(fit.plant, 1, case.R, basis_size=10).controller


def ignoring_the_delay(case):
    """The LQR of the true plant with its delay set to zero. It sees every state, and needs no log."""
    A, B = case.plant.A + case.plant.Ad.sum(0), case.plant.B + case.plant.Bd.sum(0)
    return jd.Controller(
        np.linalg.solve(case.R, B.T @ scipy.linalg.solve_continuous_are(A, B, np.eye(len(A)), case.R))
    )


def judged(route, case):
    """The excess of the route's controller on the true plant: inf if it destabilises, NaN if refused."""
    try:
        controller = jax.device_get(route(case))
    except jd.JaxdelayError:
        return np.nan
    return true_excess(case.plant, controller, np.eye(case.plant.n), case.R)


def summary(excess):
    accepted = excess.dropna()
    shares = accepted.quantile([0.5, 0.9, 1.0], interpolation="higher").set_axis(["median", "90%", "worst"])
    return pd.Series(
        {"logs": len(excess), "accepted": len(accepted), "unstable": np.isinf(accepted).sum(), **shares}
    )


def main():
    known = {
        route.__name__: route
        for route in (paired, identify_then_lqr, paper, value, ignoring_the_delay, default)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plants", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--routes", nargs="+", choices=known, default=[*known][:-1])
    args, rows = parser.parse_args(), []
    routes, seeds = [known[name] for name in args.routes], range(args.first, args.first + args.plants)
    for _, group in itertools.groupby(sorted(seeds, key=_shape), _shape):
        jax.clear_caches()  # the programs of one shape are of no use to the next
        for seed in tqdm(list(group), mininterval=30):
            case = draw(seed)
            rows += [(seed, case.kind, route.__name__, judged(route, case)) for route in routes]
    table = pd.DataFrame(rows, columns=["seed", "kind", "route", "excess"])
    table["group"] = table.kind.where(~table.kind.isin(WELL_PROBED), "well probed")
    print(machine())
    print(
        table.groupby(["group", "route"])
        .excess.apply(summary)
        .unstack()
        .to_string(float_format="{:.3g}".format)
    )
    print(table[np.isinf(table.excess) & (table.route != "ignoring_the_delay")].to_string())


if __name__ == "__main__":
    main()
