"""Probe a simulated metal-cutting plant, learn by both methods, and compare with the optimum."""

import argparse
import itertools
from pathlib import Path

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("jaxdelay-demo.png"), help="the figure (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    import jaxdelay as jd

    from .figures import figure

    arguments.check_outputs([args.out])
    plant, Q, R, initial = jd.examples.cutting()
    ts, history, size = np.linspace(0, 20, 20_001), np.ones(2), 6
    print("Probing the simulated metal-cutting plant for 20 s, and learning from that log alone.\n")

    def costs(design: jd.Design) -> list[float]:
        return [float(jd.cost(plant, law, Q, R, history, basis_size=12)) for law in design.iterates]

    def learn(method: str) -> jd.Design:
        return jd.learn(log, plant.tau, Q, R, initial=initial, method=method, basis_size=size)

    # Nearly all the time goes into compiling, which threads can share.
    with ThreadPoolExecutor(2) as pool:
        exact = pool.submit(jd.lqr, plant, Q, R, basis_size=12)
        log = jd.simulate(plant, ts, np.zeros(2), controller=initial, u=jd.multisine(0))
        designs = dict(
            zip(("Algorithm 1", "paired windows"), pool.map(learn, ("paper", "paired")), strict=True)
        )
    best = exact.result().controller
    table = {name: costs(design) for name, design in designs.items()}
    optimum = float(jd.cost(plant, best, Q, R, history, basis_size=12))

    print("iteration" + "".join(f"{name:>17}" for name in [*table, "optimum"]))
    for i, row in enumerate(itertools.zip_longest(*table.values())):
        print(f"{i:9}" + "".join(" " * 17 if J is None else f"{J:17.7f}" for J in (*row, optimum)))
    print("\nEach figure is the cost on the true plant from a constant history of ones.")
    print("No real motion has that history, so the log says nothing of it: paired windows fill that gap")
    print("from a fitted model. Algorithm 1 takes its gain from the log alone, and a model only checks it.")
    print(f"\n{designs['paired windows'].report}\n")

    with figure(args.out, 1, 2) as (convergence, kernels):
        for name, design in designs.items():
            jd.plots.convergence(design, convergence, costs=table[name], optimum=optimum, label=name)
        jd.plots.kernels({"optimal": best, "learned": designs["paired windows"].controller}, kernels)
