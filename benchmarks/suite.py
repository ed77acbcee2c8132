"""Time the public functions through each interface, cold and warm, with peak memory, beside alternatives.

python -m benchmarks.suite                             # everything
python -m benchmarks.suite "learn|lqr" --only plain    # the cases that match, through some interfaces
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits

from . import cases
from .cases import INTERFACES
from .measure import once, peak_megabytes, repeated, show

MODULES = [module.name for module in pkgutil.iter_modules(cases.__path__)]


def listed(module):
    return importlib.import_module(f"{cases.__name__}.{module}").CASES


def timed(module, index, done):
    """The figures of a case's first call that is not `done`, and how many calls remain after it."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        calls = [item for item in listed(module)[index].build().items() if item[0] not in done]
        if not calls:
            return None, 0
        name, call = calls[0]
        if name not in INTERFACES:
            # NumPy and SciPy each bring a BLAS, and their threads slow each other many times over.
            threadpool_limits(1, "blas")
        with peak_megabytes() as peak:
            cold = once(call)
        each = repeated(call, 0.3) / getattr(call, "jobs", 1)
        row = {"call": name, "warm ms": 1e3 * each, "cold s": cold, "peak MB": peak.rise}
        return row | ({"error": float(call.error(call()))} if hasattr(call, "error") else {}), len(calls) - 1


def rows(module, index, skipped):
    """Each call gets a new process, in which nothing is compiled or allocated yet."""
    found, remaining = [], 1
    while remaining:
        done = [*skipped, *(row["call"] for row in found)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row, remaining = pool.submit(timed, module, index, done).result()
        found += [row] if row else []
    best = min((row["warm ms"] for row in found if row["call"] not in INTERFACES), default=float("nan"))
    return [row | {"ratio": best / row["warm ms"]} for row in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="searched for in 'function: input'")
    parser.add_argument("--only", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--out", type=Path, help="a CSV file for the figures")
    args = parser.parse_args()
    skipped, table, failed = set(INTERFACES) - set(args.only), [], []
    for module in MODULES:
        for index, case in enumerate(listed(module)):
            if re.search(args.pattern, title := f"{case.function}: {case.input}"):
                print(title, flush=True)
                names = {"function": case.function, "input": case.input}
                try:
                    table += [names | row for row in rows(module, index, skipped)]
                except Exception:
                    # The other cases take too long to lose.
                    traceback.print_exc()
                    failed.append(title)
                if args.out:
                    pd.DataFrame(table).to_csv(args.out, index=False, float_format="%.3g")
    show(table)
    if failed:
        sys.exit(f"These cases failed: {failed}")


if __name__ == "__main__":
    main()
