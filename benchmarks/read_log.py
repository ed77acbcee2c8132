"""`read_log` beside pandas alone, on a clean CSV file. Pass a number of rows, by default 20,000."""

import io
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

import jaxdelay as jd

from .measure import once, show, warm


def write(path, rows):
    block = io.StringIO()
    np.savetxt(block, np.random.default_rng(0).normal(size=(1000, 3)), "%.9g", ",")
    lines = block.getvalue().splitlines(keepends=True)
    with path.open("w") as file:
        file.write("t,x1,x2,u\n")
        file.writelines(f"{k / 1000},{lines[k % 1000]}" for k in range(rows))


def peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(rows):
    read_log = jd.read_log
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        write(path, rows)
        readers = {
            "read_log": lambda: read_log(path, states=["x1", "x2"], inputs="u"),
            "pandas.read_csv": lambda: pd.read_csv(path),
        }
        timed = warm if rows < 10**6 else once
        show(
            [
                {"reader": name, "s": timed(read), "peak MB": peak_megabytes(read)}
                for name, read in readers.items()
            ]
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20_000)
