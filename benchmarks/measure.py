"""Timing and reporting shared by the benchmarks."""

import contextlib
import os
import platform
import statistics
import threading
import time
import types
from pathlib import Path

import jax
import pandas as pd
import psutil


def once(function):
    """Seconds for one call, waiting for JAX's asynchronous results."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def warm(function, seconds=0.5):
    once(function)
    return repeated(function, seconds)


def repeated(function, seconds):
    """The median seconds per call of a function that has been called before.

    It is called for about `seconds`, and at least three times unless one call takes over two seconds.
    """
    times = [once(function)]
    while sum(times) < seconds or (len(times) < 3 and times[-1] < 2):
        times.append(once(function))
    return statistics.median(times)


@contextlib.contextmanager
def peak_megabytes():
    """The rise of resident memory in the block, child processes included, sampled every 20 ms."""
    process, finished, peak = psutil.Process(), threading.Event(), types.SimpleNamespace(rise=0.0)
    before = process.memory_info().rss

    def sample():
        with contextlib.suppress(psutil.NoSuchProcess):
            resident = sum(p.memory_info().rss for p in [process, *process.children()])
            peak.rise = max(peak.rise, (resident - before) / 1e6)

    def watch():
        while not finished.wait(0.02):
            sample()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        finished.set()
        sample()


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
