"""How `learn` grows with the log's length and the plant's size, on simulated logs, with nothing specified."""

import resource

import numpy as np

import jaxdelay as jd

from .campaign import random_plant
from .measure import once, show, warm
from .truth import probed, true_excess


def periodic(plant, dt, samples):
    """A log of any length: one period of the steady response to harmonics, repeated."""
    period = round(60 / dt)
    harmonics = np.random.default_rng(0).integers(1, 96, (plant.m, 50)) * 2 * np.pi / 60
    xs, us = probed(plant, dt * np.arange(5 * period), harmonics)
    rows = 4 * period + np.arange(samples) % period
    return jd.Trajectory(dt * np.arange(samples), xs[rows], us[rows])


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def row(n, m, dt, samples):
    plant, R = random_plant(np.random.default_rng(1), n, m)
    log = periodic(plant, dt, samples)
    before, designs = peak(), []

    def learn():
        designs[:] = [jd.learn(log, plant.tau, 1, R)]
        return designs

    times = {"first call s": once(learn), "warm s": warm(learn, 0.2), "peak rose by GB": peak() - before}
    excess = true_excess(plant, designs[0].controller, np.eye(n), R)
    return {
        "states": n,
        "inputs": m,
        "samples": samples,
        "per delay": plant.tau[0] / dt,
        **times,
        "excess": excess,
    }


if __name__ == "__main__":
    lengths = [(2, 1, 0.005, 10**k) for k in range(4, 8)]
    show([row(*case) for case in [*lengths, (2, 1, 0.05, 10**7), (8, 3, 0.01, 6000), (20, 5, 0.01, 6000)]])
