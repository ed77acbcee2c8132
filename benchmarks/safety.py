"""Whether any route hands over a controller that destabilises the true plant, and whether error bars hold.

python -m benchmarks.safety [--logs 2000] [--first 600000] [--out logs.csv]
"""

import argparse
import concurrent.futures
import multiprocessing
import time

import jax
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import jaxdelay as jd

from . import hazards
from .measure import machine


def learn(case, runs, **options):
    return jd.learn(runs, case.bound, 1, case.R, integral=case.integral, **options)


def identify_then_lqr(case, runs):
    return jd.lqr(jd.identify(runs, max_tau=case.bound).plant, 1, case.R, integral=case.integral)


def identify_then_lqg(case, runs):
    return jd.lqg(jd.identify(runs, max_tau=case.bound), 1, case.R, integral=case.integral)


def paired(case, runs):
    return learn(case, runs, method="paired")


def paper(case, runs):
    return learn(case._replace(integral=[]), runs, method="paper")


def value(case, runs):
    return learn(case._replace(integral=[]), runs, method="value")


OTHERS = (
    identify_then_lqr,
    paired,
    identify_then_lqg,
    paper,
    identify_then_lqr,
    paired,
    identify_then_lqg,
    value,
)


def judged(route, case):
    """A row of figures. `misses` are in standard errors."""
    start, row = time.perf_counter(), {"kind": case.kind, "probed": case.probed, "route": route.__name__}
    try:
        design = route(case, [jd.Trajectory(*run) for run in case.runs])
        sampled = design.controller.sample(case.dt)
    except jd.JaxdelayError as error:
        return row | {"accepted": False, "seconds": time.perf_counter() - start, "refusal": str(error)[:100]}
    row |= {"accepted": True, "seconds": time.perf_counter() - start}
    law = jd.to_control(sampled)
    row["doubted"] = not sampled.is_stable()
    row["unstable"] = not case.is_stable(law)
    row["cautious"] = bool(design.report.caution and not design.report.caution.optimum.safe)
    if route is learn and design.report.route == "outputs":
        if case.process is not None and not case.integral:
            row["excess"] = case.process.excess(law)
            # The other bounds are for a kick, or for disturbances that the design assumes.
            if case.truth and design.report.disturbed and sampled.observer is not None:
                row["bound"] = design.report.excess_bound
        for element in design.report.fit.elements[: bool(case.truth)]:
            for name, true in zip(("gain", "dead_time"), case.truth, strict=True):
                row[name] = abs(getattr(element, name) - true) / (element.errors[name] + 1e-12)
    return row


def rows(seed):
    """Every log goes to `learn`, and every fourth one to one of the other routes, which take turns."""
    threadpool_limits(1, "blas")
    # Compiled programs would otherwise pile up until the system refuses to map more.
    if len(jax.extend.backend.get_backend().live_executables()) > 300:
        jax.clear_caches()
    case, (turn, left) = hazards.draw(seed), divmod(seed // len(hazards.KINDS), 4)
    return [
        {"seed": seed} | judged(route, case)
        for route in (learn, OTHERS[turn % len(OTHERS)])[: 1 + (not left)]
    ]


def report(table):
    table = table.reindex(columns=[*{*table, "gain", "dead_time", "excess", "bound", "cautious"}])
    own, counts = table[table.route == "learn"], {"logs": ("seed", "size")}
    counts |= {name: (name, "sum") for name in ("accepted", "unstable", "doubted")}
    print(table.groupby(["route", "probed"]).agg(**counts))
    more = {"cautious": ("cautious", "sum"), "excess": ("excess", "median"), "seconds": ("seconds", "median")}
    print(own.groupby("kind").agg(**counts, **more).to_string(float_format="{:.2g}".format))
    misses = {"gain": own.gain / 1.96, "dead time": own.dead_time / 1.96, "excess": own.excess / own.bound}
    for name, miss in misses.items():
        print(f"The 95% interval of the {name} holds in {(miss <= 1).sum()} of {miss.count()} logs.")
    print(table[table.unstable.eq(True)][["seed", "kind", "route"]].to_string(index=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--logs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=600_000, help="the first seed")
    parser.add_argument("--out", help="a CSV file for each log's figures")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.logs)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pairs = tqdm(pool.map(rows, seeds), total=len(seeds), mininterval=60)
        table = pd.DataFrame([row for pair in pairs for row in pair])
    if args.out:
        table.to_csv(args.out, index=False)
    print(machine())
    report(table)


if __name__ == "__main__":
    main()
