"""Logs of outputs, beside SIPPY's PARSIM-K at one order, and `lqg` beside SciPy's discrete Riccati solver."""

import functools
import importlib.util

import numpy as np

import jaxdelay as jd

from .. import output_peers
from ..processes import experiment
from . import Case, command, scored, transformed

SEED = 200_000


def identify(kind, samples, interfaces=()):
    plant, (ts, ys, us) = experiment(SEED, kind, samples)
    order = len(plant.F)

    def gain(ys):
        fit = jd.identify(jd.Trajectory(ts, ys, us), order=order, throw=False)
        return jd.frequency_response(fit.plant, 0.05)

    calls = {"plain": lambda: jd.identify(jd.Trajectory(ts, ys, us)), **transformed(gain, ys, interfaces)}
    # SIPPY needs memory for the square of the samples.
    if samples < 10_000 and importlib.util.find_spec("sippy_unipi"):
        calls["PARSIM-K"] = lambda: output_peers.parsim_k(ys, us, order + 2)
    return calls


def learn(kind):
    plant, (ts, ys, us) = experiment(SEED, kind)
    return {
        "plain": scored(
            lambda: jd.learn(jd.Trajectory(ts, ys, us), None, 1, plant.R).controller.sample(1.0),
            lambda law: plant.excess(jd.to_control(law)),
        ),
        "a long autoregression in NumPy": scored(
            lambda: output_peers.autoregression(ys, us).law(plant.R), plant.excess
        ),
    }


def from_a_file():
    table = np.column_stack(experiment(SEED, "two lags")[1])
    np.savetxt("log.csv", table, "%.8g", ",", header="t,y,u", comments="")
    return {"command": command("learn", "log.csv", "--outputs", "y", "--inputs", "u", "--out", "law.json")}


def lqg(kind, interfaces=()):
    """The alternative has a state for each sample of dead time."""
    process = experiment(SEED, kind, 1)[0]
    columns, inputs, delays = zip(*process.paths, strict=True)
    Bd = np.array(columns)[:, :, None] * np.eye(process.B.shape[1])[list(inputs), None]
    plant = jd.DelaySystem(process.F, tau=delays, Bd=Bd, C=process.H)

    def cost(R):
        return jd.lqg(plant, 1, R, basis_size=8, throw=False).report.mean_cost

    return {
        "plain": lambda: jd.lqg(plant, 1, process.R).controller.sample(1.0),
        **transformed(cost, process.R, interfaces),
        "SciPy's Riccati solver": process.optimal,
    }


def fitted(kind, samples=3000, interfaces=()):
    words = f"outputs only, {kind}, {samples:,} samples"
    return Case("identify", words, functools.partial(identify, kind, samples, interfaces))


EVERY = "jit", "vmap", "grad"
CASES = [
    fitted("two lags", interfaces=EVERY),
    *map(fitted, ["inverse response", "integrator", "resonance", "unstable", "column", "state delay"]),
    *(fitted(kind, samples) for kind in ("two lags", "column") for samples in (30_000, 300_000)),
    *(
        Case("learn", f"outputs only, {kind}", functools.partial(learn, kind))
        for kind in ("two lags", "column")
    ),
    Case("learn", "outputs only, a file of 3,000 rows", from_a_file),
    Case("lqg", "two lags, and its sampled law", lambda: lqg("two lags", EVERY)),
    Case("lqg", "a column, and its sampled law", lambda: lqg("column")),
    Case("lqg", "two lags, sampled 20 times as finely", lambda: lqg("finely sampled")),
]
