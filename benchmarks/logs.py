"""Simulated logs for timing the learners."""

import jax
import numpy as np

import jaxdelay as jd

from . import truth

PLANT, Q, R, INITIAL = jd.examples.cutting()
TAU, SIZE = 1.3, 6


def probed(seed=0):
    """The paper's experiment: 20 s at 1 kHz under the first gain and the probing signal."""
    log = jd.simulate(PLANT, np.arange(20_000) / 1000, np.zeros(2), controller=INITIAL, u=jd.multisine(seed))
    return jax.device_get(log)


def random_log(n, m, dt, samples, seed=2027):
    """A random stable plant with a delay of 1 s, and a clean log of it.

    Beyond a minute the log repeats, so that any length is quick to make. It is exact all the same, since it
    is the steady response to harmonics of that period.
    """
    rng = np.random.default_rng([seed, n])
    A, Ad, B = (rng.normal(size=(n, k)) / n**0.5 for k in (n, n, m))
    A -= (np.linalg.eigvalsh(A + A.T)[-1] / 2 + 0.5 * np.linalg.norm(Ad, 2) + 0.3) * np.eye(n)
    plant = jd.DelaySystem(A, B, tau=1.0, Ad=0.5 * Ad)
    period, fastest = round(60 / dt), min(12, 0.4 / dt)
    omega = 2 * np.pi / 60 * np.arange(1, fastest * 60 / (2 * np.pi))
    s = 1j * omega[:, None, None]
    inputs = np.exp(2j * np.pi * rng.random((len(omega), m, 1)))
    states = np.linalg.solve(s * np.eye(n) - A - plant.Ad[0] * np.exp(-s), B @ inputs)
    spectra = (np.pad(part[..., 0], ((1, 0), (0, 0))) * period / 20 for part in (states, inputs))
    xs, us = (np.resize(np.fft.irfft(part, period, axis=0), (samples, part.shape[1])) for part in spectra)
    return plant, jd.Trajectory(dt * np.arange(samples), xs, us)


def excess(plant, controller, Q=1.0, R=1.0):
    return truth.true_excess(plant, jax.device_get(controller), Q * np.eye(plant.n), R * np.eye(plant.m))
