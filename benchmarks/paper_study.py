"""The study of Cui, Pang and Jiang on simulated plants, with the default method and further plants added.

`python -m benchmarks.paper_study [FOLDER]` writes the figures and table there, by default in docs/figures.
"""

import itertools
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxdelay as jd

from . import discretised
from .logs import probed

SIZE, DELTA, STEP, NOISE, SEEDS = 4, 1e-3, 0.1, 0.2**0.5, 32
LITERAL = {"safeguards": None, "width": 0.1, "rule": "simpson"}


def model_free(example, log, size=SIZE, method="paper", **options):
    plant, Q, R, initial = example
    built = jd.integrals(log, plant.tau, method=method, basis_size=size, delayed_input=False, **options)
    return jd.policy_iteration(
        built, Q, R, initial=initial if method == "paper" else None, delta=DELTA, throw=False
    )


def learned(example, log, size=SIZE, suffix=""):
    designs = {
        "Algorithm 1": model_free(example, log, size),
        "Algorithm 1 to the letter": model_free(example, log, size, **LITERAL),
        "value iteration": model_free(example, log, size, "value"),
        "default": default(example, log),
    }
    print(f"To the letter{suffix}:", designs["Algorithm 1 to the letter"].report.rank_condition)
    return {name + suffix: design for name, design in designs.items()}


def default(example, log):
    return jd.learn(log, example.plant.tau, example.Q, example.R, throw=False)


def cost(example, law):
    """From the constant history of ones."""
    return float(jd.cost(example.plant, law, example.Q, example.R, np.ones(example.plant.n)))


def excess(example, law):
    """J/J* - 1 after a kick and from constant histories, for a sampled law too."""
    plant, Q, R, _ = example
    if not isinstance(law, jd.SampledController):
        return tuple(map(float, jd.excess(plant, law, Q, R)))

    def totals(law):
        kicks = sum(jd.cost(plant, law, Q, R, 0 * column, x0=column) for column in plant.B.T)
        return np.array([kicks, sum(jd.cost(plant, law, Q, R, history) for history in np.eye(plant.n))])

    return tuple(totals(law) / totals(jd.lqr(plant, Q, R).controller) - 1)


def rows(name, example, laws):
    """The table's rows for a plant. A design that was refused shows the cause too."""
    plant, Q, R, initial = example
    undelayed = jd.DelaySystem(plant.A + plant.Ad[0], plant.B, tau=0)
    known = {
        "optimum": jd.lqr(plant, Q, R).controller,
        "first gain": initial,
        "LQR that ignores the delay": jd.lqr(undelayed, Q, R).controller.K0,
    }
    for label, law in (known | laws).items():
        row = {"plant": name, "controller": label}
        if isinstance(law, jd.Design):
            row, law = row | ({} if law.result.ok else {"refusal": law.result.name}), law.controller
        kick, constant = excess(example, law)
        yield row | {"cost": cost(example, law), "kick": kick, "constant": constant}


def baselines(example):
    """DLQR, and discrete-time ADP on as much data as Algorithm 1 and on ten times that."""
    plant, Q, R, initial = example
    F, G = discretised.semi_discretise(plant, STEP)
    laws = {f"DLQR, {len(F)} states": discretised.held(discretised.dlqr(F, G, Q, R), plant.n, STEP)}
    first, white = jd.Controller(initial).sample(STEP), np.random.default_rng(0).normal(0, 100, (2000, 1))
    for name, samples, u in ("20 s", 200, jd.multisine(0)), ("200 s of white probing", 2000, white):
        log = jd.simulate(plant, STEP * np.arange(samples), np.zeros(plant.n), controller=first, u=u)
        tried = {}
        for cutoff in None, *10.0 ** np.arange(-10, -2):
            K, rank, unknowns = discretised.discrete_adp(
                log.xs, log.us, len(F) // plant.n, Q, R, initial, cutoff
            )
            tried.setdefault(f"rank {rank} of {unknowns}", discretised.held(K, plant.n, STEP))
        # Choosing the cut-off on the true plant favours this baseline.
        plain, best = next(iter(tried)), min(tried, key=lambda rank: cost(example, tried[rank]))
        laws[f"discrete ADP, {name}, {plain}"] = tried[plain]
        laws[f"discrete ADP, {name}, best cut-off, {best}"] = tried[best]
    return laws


def cutting(folder):
    example, log = jd.examples.cutting(), probed()
    noisy = jd.Trajectory(log.ts, log.xs + np.random.default_rng(0).normal(0, NOISE, log.xs.shape), log.us)
    designs = learned(example, log) | learned(example, noisy, suffix=", noisy")
    draw_iterations(example, designs, folder / "paper_iterations.png")
    draw_sizes(example, log, folder / "paper_sizes.png")
    return rows("cutting", example, designs | baselines(example))


def draw_iterations(example, designs, path):
    figure, (weights, costs, responses) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    optimum = cost(example, jd.lqr(*example[:3]).controller)
    for label in "Algorithm 1", "Algorithm 1, noisy":
        design = designs[label]
        each = [cost(example, law) for law in design.iterates]
        print(label, "costs by iteration:", np.round(each, 4))
        jd.plots.convergence(design, weights, label=label)
        jd.plots.convergence(design, costs, costs=each, optimum=optimum, label=label)
    laws = {"first gain": example.initial, "learned": designs["Algorithm 1"].controller}
    ts = np.linspace(0, 8, 400)
    runs = {name: jd.simulate(example.plant, ts, np.ones(2), controller=law) for name, law in laws.items()}
    jd.plots.responses(runs, responses)
    figure.savefig(path, dpi=75)


def draw_sizes(example, log, path):
    plant, Q, R, initial = example
    figure, panels = plt.subplots(2, 3, figsize=(13, 6.4), layout="constrained", sharex=True, sharey=True)
    grid = {"basis_sizes": range(1, 9), "noise": [0, 0.02, NOISE], "seeds": SEEDS, "plant": plant}
    methods = {
        "Algorithm 1": {"method": "paper", "initial": initial},
        "value iteration": {"method": "value"},
        "default": {},
    }
    for column, (name, options) in zip(panels.T, methods.items(), strict=True):
        result = jd.sweep_learning(
            log, plant.tau, Q, R, **grid, delayed_input=False, **options, progress=False
        )
        for ax, value in zip(column, ("kick", "constant"), strict=True):
            jd.plots.bands(result, ax, value=value).set(
                title=name, xlabel="N", ylabel=f"excess cost, {value}"
            )
            print(f"{name}, {value}, medians by noise and size:\n{np.median(result.values[value], 2).T}")
        print(result)
    figure.savefig(path, dpi=75)


def chatter():
    example = jd.examples.chatter()
    ts = np.arange(20_000) / 1000
    log = jd.simulate(example.plant, ts, np.zeros(2), controller=example.initial, u=jd.multisine(0))
    return rows("chatter", example, learned(example, log))


def platoon(drivers):
    """The input does not reach the human drivers, so several runs start them from random states."""
    example, rng = jd.examples.platoon(drivers), np.random.default_rng(0)
    plant, ts = example.plant, np.arange(1000) / 50
    logs = [
        jd.simulate(
            plant, ts, rng.normal(size=plant.n), controller=example.initial, u=jd.multisine(k, amplitude=0.1)
        )
        for k in range(8 * drivers)
    ]
    return rows(f"platoon({drivers})", example, learned(example, logs, 2))


def main(folder="docs/figures"):
    np.set_printoptions(linewidth=120, formatter={"float": "{:.6g}".format})
    table = pd.DataFrame(itertools.chain(cutting(Path(folder)), chatter(), platoon(1), platoon(3)))
    table.to_csv(Path(folder) / "paper_table.csv", index=False, float_format="%.6g")
    print(table.to_string(index=False, na_rep="", float_format="{:.6g}".format))


if __name__ == "__main__":
    main(*sys.argv[1:])
