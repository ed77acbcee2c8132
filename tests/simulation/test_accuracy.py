import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import jaxdelay as jd
from tests.simulation.independent import random_kernel, random_plant, reference


def scalar(tau, gain=-1.0):
    return jd.DelaySystem(0, tau=tau, Ad=gain)


def series(t, tau, gain=-1.0):
    """x' = gain x(t - tau) from the history 1."""
    count = min(int(t / tau) + 2, 60)
    return sum((gain * (t - (k - 1) * tau)) ** k / math.factorial(k) for k in range(count))


def held(ts, values):
    return lambda t: values[max(np.searchsorted(ts, t, "right") - 1, 0)]


@pytest.mark.parametrize(
    ("tau", "gain", "end"),
    [
        (1, -1, 10),
        (0.37, -2, 3.1),
        (1e-3, -1, 1),
        (1e-9, -1, 1),
        (1e9, -1, 3),
        (5e-8, -2e7, 4e-7),
        (3e7, -3e-8, 2e8),
    ],
)
def test_any_delay_in_any_unit_matches_the_closed_form(tau, gain, end):
    data = jd.simulate(scalar(tau, gain), [0, end], 1)
    assert_allclose(data.xs[-1], series(end, tau, gain), rtol=0, atol=1e-10)


def test_a_zero_delay_is_an_ordinary_equation():
    assert_allclose(jd.simulate(scalar(0), [0, 1], 1).xs[-1], 1 / np.e, rtol=1e-11)


def test_a_jump_at_the_start_is_kept():
    ts = np.array([0, 0.5, 1, 1.5, 2, 7.3])
    expected = [1, 1, 1, 0.5, 0, series(6.3, 1)]
    assert_allclose(jd.simulate(scalar(1), ts, 0, x0=1).xs[:, 0], expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "ts",
    [
        [0, 4, 10],
        np.linspace(0, 10, 1_000_001),
        [-7, -7, -6.9999, 1, 1, 3],
        [2.5],
        1e4 + np.linspace(0, 3, 7) ** 2,
    ],
)
def test_any_output_grid_is_equally_accurate(ts):
    data = jd.simulate(scalar(1.5 * np.pi, 1), ts, jnp.sin)
    assert np.abs(data.xs[:, 0] - np.sin(ts)).max() < 1e-9
    assert data.us.shape == (len(ts), 0)


def test_a_history_is_read_only_where_a_very_long_delay_needs_it():
    ts = np.array([0.0, 4, 10])
    assert_allclose(
        jd.simulate(scalar(1e5, 1), ts, jnp.sin).xs[:, 0], np.cos(1e5) - np.cos(ts - 1e5), atol=1e-9
    )


@pytest.mark.parametrize("start", [0, 1.7e9])
def test_thousands_of_jumps_pass_through_an_input_delay(start):
    rng = np.random.default_rng(0)
    ts, values = start + np.cumsum(rng.uniform(0.001, 0.02, 4000)), rng.normal(size=4000)
    plant = jd.DelaySystem(-0.5, tau=0.5, Bd=0.5)
    data = jd.simulate(plant, ts, 0, u=jd.Signal(ts, values, hold=True))
    ages = np.maximum(ts[::40, None] - ts - 0.5, 0)
    assert_allclose(data.xs[::40, 0], -np.expm1(-ages / 2) @ np.diff(values, prepend=0), rtol=0, atol=1e-10)
    assert data.hold is True
    assert (data.us[:, 0] == values).all()


def test_jumps_that_differ_by_rounding_alone_are_all_taken():
    ts = np.linspace(0, 3, 31)
    u, push = (jd.Signal(times, np.arange(31), hold=True) for times in (ts, np.nextafter(ts, 9)))
    data = jd.simulate(jd.DelaySystem(0, 1, tau=0.3, Bd=-2), ts, 0, u=u, disturbance=push)
    assert_allclose(data.xs[-1], 0.2 * (27 + 28 + 29), rtol=1e-11)


def test_rounding_at_breakpoints_loses_no_jump():
    ts = 0.04 * np.arange(1001)
    plant = jd.DelaySystem(np.zeros((2, 2)), [1, 1], tau=0.32, Ad=[[-1, 0], [0, 0]])
    data = jd.simulate(plant, ts, 0, u=jd.Signal(ts, 1 - np.arange(1001) % 2, hold=True))
    assert_allclose(data.xs[-1, 1], 20, rtol=1e-12)


@pytest.mark.parametrize("A", [[[-1e7, 1e7], [0, -1]], [[0, 1], [-9e6, -0.1]], [[-1, 1e9], [-1e-9, -1]]])
def test_stiff_fast_and_badly_scaled_plants_match_the_exponential(A):
    ts, x0 = np.array([0, 1e-8, 3e-7, 0.3, 5]), np.array([1, 1e-9])
    expected = np.array([scipy.linalg.expm(t * np.array(A)) @ x0 for t in ts])
    xs = jd.simulate(jd.DelaySystem(A, tau=0.7), ts, x0).xs
    assert (np.abs(xs - expected).max(0) < 3e-9 * np.abs(expected).max(0)).all()


def test_many_states_match_the_exponential_whether_stiff_or_not():
    rng, n = np.random.default_rng(0), 20
    modes, x0, ts = np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=n), np.linspace(0, 3, 7)
    for fastest, delayed in (3, 0), (1e5, 0), (1e5, 0.9):
        rates = np.geomspace(0.1, fastest, n)
        A = -modes * rates @ modes.T
        plant = jd.DelaySystem((1 - delayed) * A, tau=0, Ad=delayed * A - np.eye(n))
        expected = np.exp(-np.outer(ts, rates + 1)) * (x0 @ modes) @ modes.T
        assert_allclose(jd.simulate(plant, ts, x0).xs, expected, rtol=0, atol=1e-10)


def test_a_channel_of_pure_rounding_does_not_stall_the_steps():
    plant = jd.DelaySystem([[-0.3, 0, 0], [0, -0.1 - 0.2, 0], [1e3, -1e3, 0]], tau=1, Ad=np.diag([-1, -1, 0]))
    assert np.abs(jd.simulate(plant, [0, 30], [1, 1, 0], max_steps=128).xs[-1, 2]) < 1e-10


@pytest.mark.parametrize(("start", "width"), [(1, 100), (3.1415, 0.002), (4.99, 0.5)])
def test_undeclared_jumps_and_pulses_in_a_function_are_found(start, width):
    ts, edges = np.linspace(0, 10, 10_001), np.array([start, start + width])
    data = jd.simulate(jd.DelaySystem(-0.5, tau=0.5, Bd=0.5), ts, 0, u=Partial(_pulse, edges))
    expected = -np.expm1(-np.maximum(ts[:, None] - edges - 0.5, 0) / 2) @ [1, -1]
    assert_allclose(data.xs[:, 0], expected, rtol=0, atol=1e-10)
    assert (data.us[:, 0] == _pulse(edges, ts)).all()


def _pulse(edges, t):
    return (t >= edges[0]) & (t < edges[1])


def wave(t, xp=jnp):
    return xp.array([xp.cos(2 * t), t])


@settings(max_examples=4)
@given(st.integers(0, 10**6))
def test_every_feature_at_once_matches_an_independent_integrator(seed):
    rng = np.random.default_rng(seed)
    plant = random_plant(rng, rng.uniform(0.6, 1.4, 2), x_op=[3, 1], u_op=[2])
    kernels = random_kernel(rng, [0.65, 0.9], 3, 1, 2), random_kernel(rng, [0.8], 2, 1, 1)
    law = jd.Controller(rng.normal(size=2), *kernels, Ki=0.3, integral=(0,), x_op=[2, 0], u_op=1)
    ts, times, values = np.linspace(0, 2.5, 26), np.array([0, 0.33, 1.21]), rng.normal(size=3)
    common = {"x0": [1, 2], "controller": law}
    data = jd.simulate(plant, ts, wave, u=jd.Signal(times, values, hold=True), disturbance=wave, **common)
    slow = lambda t: wave(t, np)  # noqa: E731
    xs, us = reference(plant, ts, slow, u=held(times, values), disturbance=slow, jumps=times, **common)
    assert_allclose(data.xs, xs, rtol=0, atol=1e-8)
    assert_allclose(data.us, us, rtol=0, atol=1e-8)


@pytest.mark.slow
def test_a_distributed_term_over_many_steps_matches_an_independent_integrator():
    rng = np.random.default_rng(1)
    plant = random_plant(rng, [0.5])
    law = jd.Controller([1, 0], random_kernel(rng, [1.5], 4, 1, 2), random_kernel(rng, [0.5, 1], 2, 1, 1))
    ts, values = np.arange(81) / 32, rng.normal(size=81)
    past = jd.Signal([-2, -1, 0], [[0, 1], [0, 1], [0, 1]])
    data = jd.simulate(plant, ts, past, controller=law, u=values)
    xs, us = reference(
        plant, ts, lambda t: [0, 1], controller=law, u=lambda t: np.interp(t, ts, values), jumps=ts
    )
    assert_allclose(np.hstack([data.xs, data.us]), np.hstack([xs, us]), rtol=0, atol=1e-9)


def test_the_probed_cutting_plant_matches_an_independent_integrator():
    plant, _, _, gain = jd.examples.cutting()
    ts, probe = np.linspace(0, 8, 801), jd.multisine(0)
    frequencies = np.asarray(probe.frequencies)
    data = jd.simulate(plant, ts, [1, 1], controller=gain, u=probe)
    xs, us = reference(
        plant,
        ts,
        lambda t: [1, 1],
        controller=jd.Controller(gain),
        u=lambda t: 20 * np.sin(frequencies * t).sum(),
    )
    assert_allclose(np.hstack([data.xs, data.us]), np.hstack([xs, us]), rtol=0, atol=1e-8)
    assert data.hold is False


@pytest.mark.parametrize("tau", [1.3, 1e-4])
def test_the_optimal_controller_costs_what_its_value_says_and_never_drifts(tau):
    plant = jd.examples.turning(8.0, tau)
    design = jd.lqr(plant, 100, 1, basis_size=16)
    edges = np.unique([*tau * np.arange(5), *np.linspace(0, 39, 301)])
    nodes, weights = np.polynomial.legendre.leggauss(8)
    ts = np.concatenate([a + (b - a) * (nodes + 1) / 2 for a, b in itertools.pairwise(edges)])
    data = jd.simulate(plant, [0, *ts, 2000], [1, 1], controller=design.controller)
    running = (100 * data.xs**2).sum(1) + data.us[:, 0] ** 2
    assert_allclose(
        running[1:-1] @ np.outer(np.diff(edges) / 2, weights).ravel(), design.value([1, 1]), rtol=1e-9
    )
    assert np.abs(data.xs[-1]).max() < 1e-10


def test_a_set_point_is_the_same_as_moving_the_operating_point():
    plant = jd.DelaySystem(-0.5, tau=0.5, Bd=2, x_op=20, u_op=5)
    gains = {
        "K0": 0.2,
        "Ku": random_kernel(np.random.default_rng(0), [0.5], 2, 1, 1),
        "Ki": 0.1,
        "integral": (0,),
    }
    law, moved = jd.Controller(**gains, x_op=20, u_op=5, plant=plant), jd.Controller(**gains, x_op=24, u_op=6)
    ts = np.linspace(0, 200, 41)
    data = jd.simulate(plant, ts, 20, controller=law, setpoint=24, disturbance=-1)
    assert_allclose(data.xs, jd.simulate(plant, ts, 20, controller=moved, disturbance=-1).xs, rtol=1e-11)
    assert_allclose([data.xs[-1, 0], data.us[-1, 0]], [24, 6.5], rtol=1e-8)
