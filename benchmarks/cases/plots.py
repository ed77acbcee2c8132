"""Each plot drawn into a PNG, beside matplotlib alone on the same numbers with no labels or legend."""

import functools
import io

import numpy as np
from matplotlib.figure import Figure

import jaxdelay as jd

from . import Case


def calls(ours, bare):
    def drawn(draw):
        figure = Figure()
        draw(figure.subplots())
        figure.savefig(io.BytesIO(), format="png")

    return {"plain": lambda: drawn(ours), "matplotlib": lambda: drawn(bare)}


def of_log(name, samples):
    ts = np.linspace(0, 20, samples)
    model = jd.Trajectory(ts, np.c_[np.sin(ts), np.cos(ts)])
    log = jd.Trajectory(ts, np.random.default_rng(0).normal(model.xs, 0.1))
    if name == "responses":
        return calls(lambda ax: jd.plots.responses(log, ax), lambda ax: ax.plot(ts, log.xs))
    return calls(lambda ax: jd.plots.fit(log, model, ax), lambda ax: ax.plot(ts, log.xs, ".", ts, model.xs))


def of_design(name):
    plant, Q, R, initial = jd.examples.cutting()
    design = jd.lqr(plant, Q, R, initial=initial, basis_size=6)
    law, value, theta = design.controller, design.value, np.linspace(-1.3, 0, 101)
    gains, roots = np.asarray(design.iterates.K)[: len(design.iterates), 0], np.roots(np.arange(1, 12))
    shown, bare = {
        "kernels": (law, lambda ax: ax.plot(theta, law.K1(theta)[:, 0])),
        "P2": (value, lambda ax: ax.pcolormesh(theta, theta, value.P2(theta[:, None], theta)[..., 0, 0])),
        "convergence": (design, lambda ax: ax.semilogy(np.linalg.norm(gains[:-1] - gains[-1], axis=1))),
        "spectrum": (roots, lambda ax: ax.plot(roots.real, roots.imag, "x")),
    }[name]
    return calls(lambda ax: getattr(jd.plots, name)(shown, ax), bare)


def of_sweep(name, side):
    x = np.linspace(0, 5, side)
    values = np.sin(x[:, None] * x)
    result = jd.SweepResult.of({"a": x, "b": x}, values)

    def chart(ax):
        ax.figure.colorbar(ax.pcolormesh(x, x, values))
        ax.contour(x, x, values, [0])

    def bands(ax):
        low, median, high = np.percentile(values, [10, 50, 90], axis=1)
        ax.plot(x, median, "o-")
        ax.fill_between(x, low, high)

    return calls(lambda ax: getattr(jd.plots, name)(result, ax), bands if name == "bands" else chart)


CASES = [
    *(
        Case(f"plots.{name}", f"{samples:,} samples", functools.partial(of_log, name, samples))
        for name, samples in [("responses", 1000), ("responses", 10**7), ("fit", 1000), ("fit", 10**6)]
    ),
    *(
        Case(f"plots.{name}", "2 states", functools.partial(of_design, name))
        for name in ("kernels", "P2", "convergence", "spectrum")
    ),
    *(
        Case(f"plots.{name}", f"{side**2:,} cells", functools.partial(of_sweep, name, side))
        for name, side in [("stability_chart", 300), ("bands", 300)]
    ),
]
