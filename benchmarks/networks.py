"""Noisy Hopf oscillators with a delay on each edge, beside neurolib.

python -m benchmarks.networks [PYTHON]

PYTHON is an interpreter that has neurolib, whose Numba may need an older NumPy than jaxdelay does.
"""

import argparse
import subprocess

import jax
import jax.numpy as jnp
import numpy as np

import jaxdelay as jd

from .measure import once, peak_megabytes, show, warm

NODES, DT, DURATION, MEMBERS = 80, 0.1, 2000, 32
NEUROLIB = f"""
import timeit, numpy as np
from neurolib.models.hopf import HopfModel
rng = np.random.default_rng(0)
shape = {NODES}, {NODES}
model = HopfModel(Cmat=rng.uniform(size=shape) / {NODES}, Dmat=rng.uniform(1, 200, shape))
model.params.update(duration={DURATION}, dt={DT}, sigma_ou=0.01, signalV=20)
print(timeit.timeit(model.run, number=1), np.median(timeit.repeat(model.run, number=1, repeat=5)))
"""


def network(nodes, inputs, whole_steps=True, duration=DURATION):
    """A run from a key, for nodes with so many inputs each. neurolib rounds its delays to whole steps."""
    rng = np.random.default_rng(0)
    weights, tau = rng.uniform(size=(nodes, inputs)) / inputs, rng.uniform(0.05, 10, (nodes, inputs))
    tau = DT * np.round(tau / DT) if whole_steps else tau
    sources = np.argsort(rng.uniform(size=(nodes, nodes)))[:, :inputs]
    sources, degrees = np.sort(sources), weights.sum(1)

    def hopf(t, state, lagged, _):
        x, y = state.reshape(2, -1)
        growth, coupling = 0.25 - x**2 - y**2, (weights * lagged).sum(1) - degrees * x
        return jnp.concatenate([growth * x - 0.2 * y + 0.6 * coupling, growth * y + 0.2 * x])

    ts, noise = (
        np.arange(duration + 1.0),
        {"diffusion": lambda t, x, lagged, _: 0.01, "dt": DT, "throw": False},
    )
    return lambda key: jd.solve(hopf, np.full(2 * nodes, 0.1), ts, tau, sources=sources, key=key, **noise).xs


def timed(name, call):
    with peak_megabytes() as peak:
        first = once(call)
    return {"run": name, "first s": first, "warm s": warm(call, 2), "peak MB": peak.rise}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", nargs="?")
    python, key = parser.parse_args().python, jax.random.key(0)
    large, one, between = network(1000, 100, False, 200), network(NODES, NODES), network(NODES, NODES, False)
    ensemble, keys = jax.jit(jax.vmap(one)), jax.random.split(key, MEMBERS)
    rows = [
        timed("1,000 nodes, 100,000 edges, 2,000 steps", lambda: large(key)),
        timed("one", lambda: one(key)),
        timed("one, with delays between steps", lambda: between(key)),
        timed(f"{MEMBERS} by vmap", lambda: ensemble(keys)),
    ]
    if python:
        first, later = map(float, subprocess.check_output([python, "-c", NEUROLIB]).split()[-2:])
        rows.append({"run": "one by neurolib", "first s": first, "warm s": later})
    show(rows)


if __name__ == "__main__":
    main()
