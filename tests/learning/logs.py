"""Simulated logs for the learning tests, from an integrator that shares no code with the library."""

import dataclasses
import functools

import jax
import numpy as np

import jaxdelay as jd
from benchmarks.truth import probed, true_excess

CUTTING, CHATTER = jd.examples.cutting(), jd.examples.chatter()


def probe(plant, *, dt=0.005, duration=20, seed=0, count=50, gain=None, **options):
    ts = np.arange(round(duration / dt) + 1) * dt
    frequencies = np.random.default_rng(seed).uniform(-10, 10, (plant.m, count))
    xs, us = probed(plant, ts, frequencies, gain=gain, **options)
    return jd.Trajectory(ts, 20 * xs, 20 * us)


@functools.cache
def cutting(dt=0.005):
    return probe(CUTTING.plant, dt=dt, gain=CUTTING.initial)


@functools.cache
def chatter():
    return probe(CHATTER.plant, gain=CHATTER.initial)


def noisy(log, deviation, seed=0):
    return dataclasses.replace(
        log, xs=log.xs + deviation * np.random.default_rng(seed).normal(size=log.xs.shape)
    )


def rows(log, kept):
    return jd.Trajectory(log.ts[kept], log.xs[kept], log.us[kept])


def excess(design, example=CUTTING):
    """The larger of the excesses after a kick and from constant histories."""
    return true_excess(example[0], jax.device_get(design.controller), *example[1:3])


def kick(design, example=CUTTING):
    return float(jd.excess(example[0], design.controller, *example[1:3], basis_size=12).kick)
