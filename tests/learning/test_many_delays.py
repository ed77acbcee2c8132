"""Plants that no model of one or two delays explains."""

import functools

import numpy as np
import pytest

import jaxdelay as jd
from tests.learning.logs import kick, noisy, probe

SPRING, FORCE = {"A": [[0, 1], [-5.5, -0.1]], "B": [0, 0.5]}, np.array([[0, 0], [1, 0]])
PLANTS = {
    "three delays": jd.DelaySystem(**SPRING, tau=[0.4, 0.9, 1.3], Ad=[1.5 * FORCE, -2 * FORCE, 3 * FORCE]),
    "distributed": jd.DelaySystem(**SPRING, distributed=jd.Kernel.of(lambda theta: -8 * FORCE, 1.3)),
}


@functools.cache
def log(name):
    return probe(PLANTS[name], dt=0.01, duration=40)


@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.slow
def test_the_default_learns_them(name, noise):
    design = jd.learn(noisy(log(name), noise * log(name).xs.std(0)), 1.5, 100, 1)
    assert kick(design, (PLANTS[name], 100, 1)) < 1e-3 and "spread over 1.5" in str(design.report)


@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.slow
def test_algorithm_1_learns_them(name):
    assert kick(jd.learn(log(name), 1.5, 100, 1, method="paper", basis_size=4), (PLANTS[name], 100, 1)) < 1e-2
