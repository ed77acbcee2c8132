"""`sweep` and its result, beside what one writes by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxdelay as jd

from . import Case


def regression(seed):
    """Least squares on 2,000 simulated samples, which take 64 kB: 6.4 GB for 100,000 cells at once."""
    x = jax.random.normal(jax.random.key(seed), (2000, 4))
    return jnp.linalg.solve(x.T @ x, x.T @ jnp.sin(x[:, 0]))


def sine(seed):
    return jnp.sin(1.0 * seed)


def swept(function, cells, ways):
    """Beside the first `ways` by hand: a loop is too slow for a large grid, and one vmap may be too large."""
    seeds, batched, single = np.arange(cells), jax.jit(jax.vmap(function)), jax.jit(function)
    by_hand = {"jit(vmap)": lambda: batched(seeds), "a loop": lambda: [single(seed) for seed in seeds]}
    return {
        "plain": lambda: jd.sweep(function, {"seed": seeds}, progress=False).values,
        **dict(list(by_hand.items())[:ways]),
    }


def result(method, side):
    axes = {"a": np.arange(side), "b": np.arange(side)}
    values = np.random.default_rng(0).normal(size=(side, side))
    found = jd.SweepResult.of(axes, values)
    found.save("sweep.npz")

    def frame():
        index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
        return pd.DataFrame({"value": values.ravel(), "status": found.status.ravel()}, index).reset_index()

    def ours():
        found.save("sweep.npz")
        return jd.SweepResult.load("sweep.npz")

    def archive():
        np.savez("plain.npz", values=values, **axes)
        return dict(np.load("plain.npz"))

    if method == "to_frame":
        return {"plain": found.to_frame, "pandas": frame}
    return {"plain": ours, "NumPy, without statuses": archive}


CASES = [
    *(
        Case(
            "sweep",
            f"{cells:,} cells of a {function.__name__}",
            functools.partial(swept, function, cells, ways),
        )
        for function, cells, ways in [
            (regression, 20, 2),
            (regression, 2000, 2),
            (regression, 20_000, 0),
            (sine, 1000, 2),
            (sine, 10**6, 1),
            (sine, 10**7, 1),
        ]
    ),
    *(
        Case(f"SweepResult.{method}", f"{side**2:,} cells", functools.partial(result, method, side))
        for method in ("to_frame", "save and load")
        for side in (10, 1000)
    ),
]
