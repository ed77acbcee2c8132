"""Controllers from simulated logs of outputs, judged on the true plant, beside other methods.

python -m benchmarks.outputs [--plants 100] [--further 30] [--subspace 4] [--first 110000]
"""

import argparse
import contextlib
import itertools
import time

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import jaxdelay as jd

from . import output_peers
from .campaign import summary
from .measure import machine
from .processes import BASIC, FURTHER, experiment

ORDERS = 4, 8, 12, 16, 24, 32


def learn(plant, log):
    try:
        design = jd.learn(jd.Trajectory(*log), None, 1, plant.R)
    except jd.JaxdelayError:
        return np.nan
    return plant.excess(jd.to_control(design.controller.sample(1.0)))


def _judged(plant, model):
    """NaN if the model has no controller."""
    with contextlib.suppress(np.linalg.LinAlgError, ValueError), np.errstate(all="ignore"):
        return plant.excess(model().law(plant.R))
    return np.nan


def autoregression(plant, log):
    return _judged(plant, lambda: output_peers.autoregression(*log[1:]))


def subspace(plant, log):
    """At the order that turns out best on the true plant."""
    return np.fmin.reduce([_judged(plant, lambda k=k: output_peers.subspace(*log[1:], k)) for k in ORDERS])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plants", type=int, default=100, help="of each basic kind")
    parser.add_argument("--further", type=int, default=30, help="plants of each further kind")
    parser.add_argument("--subspace", type=int, default=4, help="how many of each basic kind SIPPY fits too")
    parser.add_argument("--first", type=int, default=110_000, help="the first seed")
    parser.add_argument("--out", help="a CSV file for each log's figures")
    args, rows = parser.parse_args(), []
    threadpool_limits(1, "blas")
    cases = [*itertools.product(BASIC, range(args.plants)), *itertools.product(FURTHER, range(args.further))]
    for seed, (kind, k) in enumerate(tqdm(cases, mininterval=30), args.first):
        plant, log = experiment(seed, kind)
        shared = k < args.subspace and kind in BASIC
        for route in learn, autoregression, *[subspace] * shared:
            start = time.perf_counter()
            rows.append((seed, kind, shared, route.__name__, route(plant, log), time.perf_counter() - start))
    table = pd.DataFrame(rows, columns=["seed", "kind", "shared", "route", "excess", "seconds"])
    if args.out:
        table.to_csv(args.out, index=False)
    basic = table[table.kind.isin(BASIC)]
    groups = [
        table,
        basic.assign(kind="all basic"),
        basic[basic.shared].assign(kind="those that SIPPY fitted"),
    ]
    figures = pd.concat(groups).groupby(["kind", "route"], sort=False).excess.apply(summary).unstack()
    print(machine(), figures.to_string(float_format="{:.3g}".format), sep="\n")


if __name__ == "__main__":
    main()
