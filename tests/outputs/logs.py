"""Simulated logs of outputs, and a judge of their controllers, in NumPy and SciPy."""

import numpy as np
import scipy.signal

import jaxdelay as jd
from benchmarks.processes import Law, Process, chain, lags, transfer_matrix

# Wood and Berry's distillation column: each element's gain, time constant and dead time, in minutes.
COLUMN = np.array([[(12.8, 16.7, 1), (-18.9, 21, 3)], [(6.6, 10.9, 7), (-19.4, 14.4, 3)]])


def process(elements, *, load=0.3, load_time=200, noise=0.01, R=0.05, hold_time=40):
    """Each element is (gain, time constants, dead time), in samples."""
    rows = [
        [(*chain(lags(*np.atleast_1d(times)), [gain]), dead) for gain, times, dead in row] for row in elements
    ]
    return Process("test", *transfer_matrix(rows), load, load_time, noise, R, hold_time)


def logged(plant, seed=0, samples=3000, law=None, **options):
    return jd.Trajectory(*plant.log(np.random.default_rng(seed), samples, law, **options))


def pi(gain, reset):
    return Law(np.eye(1), np.eye(1), -gain / reset * np.eye(1), -gain * np.eye(1))


def excess(plant, design, dt=1.0):
    return plant.excess(jd.to_control(design.controller.sample(dt)))


def response(numerator, denominator, dead_time, u, dt):
    """From rest, to a held input. The dead time is a whole number of samples."""
    late = np.pad(u, (round(dead_time / dt), 0))[: len(u)]
    return scipy.signal.lsim((numerator, denominator), late, dt * np.arange(len(u)), interp=False)[1]


def steps(rng, samples, length):
    return rng.uniform(-1, 1, samples).repeat(length)[:samples]


def drift(rng, samples, time):
    """Of unit variance."""
    pole = np.exp(-1 / time)
    return scipy.signal.lfilter([(1 - pole**2) ** 0.5], [1, -pole], rng.normal(size=samples))


def numbers(element):
    return np.r_[element.gain, np.sort(element.time_constants), element.dead_time]
