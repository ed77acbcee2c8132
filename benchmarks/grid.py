"""`sweep` beside what one writes by hand, and how its time and memory grow with the grid."""

import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxdelay as jd

from .measure import once, show, warm


def regression(seed):
    """Least squares on 2,000 simulated samples, which take 64 kB: 6.4 GB for 100,000 cells at once."""
    x = jax.random.normal(jax.random.key(seed), (2000, 4))
    return jnp.linalg.solve(x.T @ x, x.T @ jnp.sin(x[:, 0]))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    seeds = np.arange(2000)
    batched, single = jax.jit(jax.vmap(regression)), jax.jit(regression)
    ways = {
        "sweep": lambda: jd.sweep(regression, {"seed": seeds}).values,
        "jit(vmap)": lambda: batched(seeds),
        "loop over jit": lambda: [single(seed) for seed in seeds],
    }
    growth = []
    for cells in (1000, 10_000, 100_000):
        seconds = once(
            lambda cells=cells: jd.sweep(regression, {"seed": np.arange(cells)}, progress=False).values
        )
        growth.append({"cells": cells, "s": seconds, "peak MB of the process": peak_megabytes()})
    show(growth)
    show([{"2,000 cells by": name, "warm s": warm(way)} for name, way in ways.items()])


if __name__ == "__main__":
    main()
