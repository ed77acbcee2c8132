"""Neutral equations, networks, noise, and states of very different sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from tests.solver.problems import decay


def test_the_jumps_of_a_neutral_equation_do_not_smooth_out():
    def solve(tau):
        return jd.solve(lambda t, x, z, _: x + z[1][0], 1, [0, 1.5, 2, 3], tau, neutral=True).xs[1:, 0]

    e = np.e
    values, slopes = jax.jvp(solve, [1.0], [1.0])
    assert_allclose(values[1:], [e**2 + e, e**3 + 2 * e**2 + 1.5 * e], rtol=1e-8)
    # From tau to 2 tau, x is exp(t) + (t - tau) exp(t - tau).
    assert slopes[0] == pytest.approx(-1.5 * e**0.5, rel=1e-7)


@pytest.mark.slow
def test_each_edge_of_a_network_reads_one_component():
    rng = np.random.default_rng(0)
    weights, tau, rates = rng.normal(size=(9, 9)) / 4, rng.uniform(0.01, 1, (9, 9)), rng.normal(size=9)

    def exact(t):
        return jnp.sin(t + rates)

    def last(scale):
        def f(t, x, z, _):
            return (weights * (z - jnp.sin(t - tau + rates))).sum(1) + jnp.cos(t + rates)

        return jd.solve(f, exact, [0, 3], scale * tau).xs[-1]

    assert_allclose(last(1.0), exact(3), atol=1e-7)
    slope = jax.grad(lambda scale: last(scale).sum())(1.0)
    assert_allclose(slope, (last(1.005) - last(0.995)).sum() / 0.01, rtol=2e-4)


def test_a_sparse_network_equals_the_same_delays_on_all_states():
    tau, sources, history = [0.3, 1.1, 0.7], [1, 0, 1], jd.Signal([-2, 0], [[0, 1], [1, 3]])
    mix = np.array([[1, 0, -2], [0, -1, 0.5]])
    sparse = jd.solve(lambda t, x, z, _: mix @ z, history, [0, 4], tau, sources=sources, x0=[2, 0]).xs
    dense = jd.solve(lambda t, x, z, _: mix @ z[np.arange(3), sources], history, [0, 4], tau, x0=[2, 0]).xs
    assert_allclose(sparse, dense, rtol=1e-9)


def test_the_stationary_variance_of_a_noisy_delay_equation_and_its_gradient():
    def variance(p):
        def path(key):
            ts = np.linspace(0, 1000, 2001)
            noise = {"diffusion": lambda t, x, z, _: 0.5, "key": key, "dt": 0.01, "window": 200}
            return jd.solve(decay, 0, ts, p[1], p[0], **noise).xs[40:]

        return jax.vmap(path)(jax.random.split(jax.random.key(0), 16)).var()

    def exact(p):
        return 0.25 * (1 + jnp.sin(p.prod())) / (2 * p[0] * jnp.cos(p.prod()))

    p = jnp.array([0.8, 1.234])
    value, gradient = jax.jit(jax.value_and_grad(variance))(p)
    assert_allclose(value, exact(p), rtol=0.05)
    assert_allclose(gradient, jax.grad(exact)(p), rtol=0.15)


def test_a_member_of_an_ensemble_is_the_path_of_its_key_and_has_its_gradient():
    tau = np.array([[0.1, 0.37], [0.52, 0.2]])

    def path(key, gain=1.0):
        noise = {"diffusion": lambda t, x, z, _: x / 4, "key": key, "dt": 0.05}
        return jd.solve(lambda t, x, z, gain: -gain * z.sum(1), [1, 2], [0, 0.33, 3], tau, gain, **noise).xs

    keys = jax.random.split(jax.random.key(0), 3)
    assert_allclose(jax.vmap(path)(keys), [path(key) for key in keys], rtol=1e-12)
    assert_allclose(jax.vmap(path, (None, 0))(keys[0], jnp.ones(2))[1], path(keys[0]), rtol=1e-12)
    slope = jax.grad(lambda gain: path(keys[0], gain).sum())(1.0)
    assert_allclose(slope, (path(keys[0], 1 + 1e-6) - path(keys[0], 1 - 1e-6)).sum() / 2e-6, rtol=1e-7)


def test_the_strong_order_is_a_half_and_the_weak_order_one():
    """Geometric Brownian motion, beside its Wiener process."""

    def ends(dt):
        def path(key):
            noise = {"diffusion": lambda t, x, z, _: jnp.array([[x[0]], [1]]), "key": key, "dt": dt}
            return jd.solve(lambda t, x, z, _: z[0] * np.array([2, 0]), [1, 0], [0, 1], 0, **noise).xs[-1]

        x, w = jax.vmap(path)(jax.random.split(jax.random.key(1), 20_000)).T
        return x - np.exp(1.5 + w)

    steps = 1 / np.array([16, 32, 64, 120])
    errors = np.array([ends(dt) for dt in steps])
    strong, weak = (
        np.polyfit(np.log(steps), np.log(y), 1)[0] for y in (abs(errors).mean(1), -errors.mean(1))
    )
    assert 0.45 < strong < 0.75 and weak == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("units", [[1e10, 1, 1e24], [1e-20, 1e5, 1]])
def test_the_default_tolerance_does_not_depend_on_any_states_units(units):
    def solve(units):
        def f(t, x, z, _):
            slow, fast = x[2] / units[2], x[:2] / np.array(units[:2])
            return jnp.array([20 * fast[1], -20 * fast[0], -slow / 10]) * np.array(units)

        return jd.solve(f, np.array([1, 0, 1]) * units, [0, 10], 1).xs[-1] / np.array(units)

    assert_allclose(solve(units), solve([1.0, 1.0, 1.0]), rtol=1e-9)


def test_states_with_no_digits_of_their_own_do_not_stall_the_steps():
    def f(t, x, z, _):
        rounding = (x[0] + 0.1) - x[0] - 0.1
        return jnp.concatenate([jnp.array([jnp.cos(t), rounding]), jnp.append(x[0], x[2:-1]) - x[2:]])

    sol = jd.solve(f, np.zeros(60), [0, 20], 1)
    assert sol.stats["num_steps"] < 1500 and sol.xs[-1, 0] == pytest.approx(np.sin(20), abs=1e-7)
