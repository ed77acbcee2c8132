"""What `python -m benchmarks.suite` times. Each module here lists its `CASES`."""

import dataclasses
import subprocess
import sys
from collections.abc import Callable

import jax
import numpy as np

BATCH = 8
INTERFACES = "plain", "jit", "vmap", "grad", "command"


@dataclasses.dataclass
class Case:
    """A public function on one input.

    `build()` makes the input and returns calls without arguments, by name: those of `INTERFACES` that apply,
    and each alternative under its own name. Every call is timed in a new process and an empty folder, after
    `build`, which should be quick and compile nothing that the calls need.
    """

    function: str
    input: str
    build: Callable[[], dict[str, Callable]]


def jobs(count, call):
    """Mark a call as doing `count` jobs, so that it is timed per job."""
    call.jobs = count
    return call


def scored(call, error):
    """Give a call a measure of its result's error, which the table shows beside its time."""
    call.error = error
    return call


def transformed(function, x, only=("jit", "vmap", "grad")):
    """The calls of `function`, from an array to an array, under JAX's transformations."""
    x = np.asarray(x, float)
    jitted, batched = jax.jit(function), jax.jit(jax.vmap(function))
    gradient = jax.jit(jax.grad(lambda x: function(x).real.sum()))
    batch = np.multiply.outer(np.linspace(1, 1.01, BATCH), x) if "vmap" in only else None
    calls = {
        "jit": lambda: jitted(x),
        "vmap": jobs(BATCH, lambda: batched(batch)),
        "grad": lambda: gradient(x),
    }
    return {name: calls[name] for name in only}


def command(*arguments):
    """A run of the command line. The first one finds the compilation cache empty."""
    line = [sys.executable, "-m", "jaxdelay", *map(str, arguments)]
    return lambda: subprocess.run(line, check=True, capture_output=True)
