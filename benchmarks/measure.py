"""Timing and reporting shared by the benchmarks."""

import os
import platform
import statistics
import time
from pathlib import Path

import jax
import pandas as pd


def once(function):
    """Seconds for one call, waiting for JAX's asynchronous results."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def warm(function, seconds=0.5):
    """The median seconds per call after a first call, over at least three calls and about `seconds`."""
    once(function)
    times = []
    while len(times) < 3 or sum(times) < seconds:
        times.append(once(function))
    return statistics.median(times)


def machine():
    """The hardware and versions that a figure belongs to."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


def show(rows):
    """Print a list of dicts as a table under the machine's description."""
    print(machine())
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))
