"""Linearisation and Lyapunov exponents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxdelay as jd
from tests.solver.problems import mackey_glass


def test_mackey_glass_is_linearised_at_its_equilibrium():
    plant = jd.linearise(mackey_glass, 1.3, 17, 0.2)
    assert_allclose([plant.x_op[0], plant.A[0, 0], plant.Ad[0, 0, 0], plant.tau[0]], [1, -0.1, -0.4, 17])
    # The delayed gain at the equilibrium is 0.1 / beta - 0.9.
    assert_allclose(jax.grad(lambda beta: jd.linearise(mackey_glass, 1.3, 17, beta).Ad.sum())(0.25), -1.6)


def test_a_network_and_a_line_of_equilibria():
    weights, tau = np.array([[0, 2.0], [1, 0]]), np.array([[0, 0.5], [0.7, 0]])
    plant = jd.linearise(lambda t, x, z, _: (weights * jnp.sin(z - x[:, None])).sum(1), [0.2, 0.5], tau)
    assert_allclose(plant.x_op[0], plant.x_op[1])
    assert_allclose(np.tensordot(plant.tau, plant.Ad, 1), weights * tau, atol=1e-12)
    with pytest.raises(jd.JaxdelayError, match="no equilibrium"):
        jd.linearise(lambda t, x, z, _: 1 + z[0] ** 2, 0.3, 1)


def test_the_exponents_of_mackey_glass_in_chaos_and_at_rest():
    chaos = jd.lyapunov_exponents(mackey_glass, 1.2, 17, 0.2, duration=60_000, count=2)
    assert_allclose(chaos, [0.0054, 0], atol=5e-4)
    rightmost = scipy.special.lambertw(-0.4 * 3 * np.exp(0.3)).real / 3 - 0.1
    assert_allclose(
        jd.lyapunov_exponents(mackey_glass, 1.2, 3, 0.2, duration=3000, count=2), rightmost, atol=1e-3
    )
