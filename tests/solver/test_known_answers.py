"""Each kind of delay equation against an exact or independently computed answer."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdelay as jd
from tests.solver.problems import decay, decay_from_one, mackey_glass

NODES, WEIGHTS = jd.distributed_delay(1.0)
STEP = jd.Signal([0.0, 1.0], [0.0, 2.0], hold=True)
SQUARE = jd.Signal(0.04 * np.arange(1000), 1 - np.arange(1000) % 2, hold=True)


def two_delays(t, x, lagged, args):
    return jnp.array([lagged[0, 0], lagged[0, 0] + lagged[1, 1], x[1]])


def vanishing_delay(t, x, args):
    return t - jnp.exp(1 - 1 / t)


def distributed(t, x, lagged, args):
    return -(np.pi**2) / 2 * WEIGHTS @ lagged


# The arguments of solve, the last state, and how much the equation amplifies the error of a step.
CASES = {
    "constant": ((decay, 1, [0, 10], 1, 1.0), 0.020241126543209878, 3),
    "chaotic": ((mackey_glass, 1.2, [0, 500], 17, 0.2), 1.0634503069151, 100),
    "two delays": ((two_delays, [1, 1, 1], [0, 5], [1, 0.2]), [19.175, 176.42257844738, 190.34420193607], 3),
    "vanishing": ((lambda t, x, z, _: 1 - z[0], jnp.log, [0.1, 10], vanishing_delay), np.log(10), 3),
    "state-dependent": (
        (lambda t, x, z, _: x * z[0] / t, 1, [1, 10], lambda t, x, _: t - jnp.log(x)),
        40.361728304672802,
        10,
    ),
    "distributed": ((distributed, lambda t: jnp.cos(np.pi * t), [0, 5.25], NODES), np.cos(5.25 * np.pi), 10),
    "far below the step": ((decay, 1, [0, 1], 0.001, 1.0), decay_from_one(1, tau=Fraction(1, 1000)), 3),
    "zero": ((decay, 1, [0, 1], 0, 1.0), 1 / np.e, 3),
    "another time unit": ((decay, 1, [0, 7.5e-8], 5e-8, 1 / 5e-8), -0.375, 3),
    "unstable": ((decay, jnp.sin, [0, 10], 1.5 * np.pi, -1.0), np.sin(10), 10),
    "dead time": ((lambda t, x, z, u: (u(t - 0.5) - x) / 2, 0, [0, 5], 0.5, STEP), 2 - 2 * np.exp(-1.75), 3),
    "pantograph": (
        (decay, 1, [0, 3], lambda t, x, _: t / 2, 1.0),
        sum((-3.0) ** k / math.factorial(k) / 2 ** (k * (k - 1) // 2) for k in range(20)),
        3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_in_proportion_to_the_tolerance(name):
    arguments, exact, amplification = CASES[name]
    for tolerance in (1e-4, 1e-6, 1e-8, 1e-10, 1e-12):
        x = jd.solve(*arguments, rtol=tolerance, atol=tolerance).xs[-1]
        assert np.all(np.abs(x - np.array(exact)) <= amplification * tolerance * (1 + np.abs(exact))), (
            tolerance
        )


def test_a_jump_at_the_start_is_carried_by_the_delay():
    xs = jd.solve(decay, 0, [0, 0.5, 1, 1.5, 2.5], 1, 1.0, x0=1).xs
    np.testing.assert_allclose(xs[:, 0], [1, 1, 1, 0.5, -0.375], atol=1e-14)


def test_rounding_at_a_thousand_breakpoints_loses_no_input():
    def f(t, x, lagged, u):
        return jnp.array([u(t) - lagged[0, 0], u(t)])

    sol = jd.solve(f, [0, 0], [0, 40], 0.3, SQUARE)
    assert sol.xs[-1, 1] == pytest.approx(20, abs=1e-11)
    assert sol.stats["num_rejected_steps"] == 0


def test_the_output_times_do_not_affect_the_steps():
    few, many = (jd.solve(decay, jnp.sin, np.linspace(0, 10, n), 1.5 * np.pi, -1.0) for n in (3, 3001))
    assert few.stats == many.stats
    np.testing.assert_allclose(few.xs, many.xs[::1500], rtol=0, atol=1e-14)
    np.testing.assert_allclose(many.xs[:, 0], np.sin(many.ts), atol=3e-8)


@pytest.mark.parametrize("tau", [1.5 * np.pi, 1e-3], ids=["long delay", "delay within the step"])
def test_fixed_steps_and_their_interpolant_converge_with_order_five(tau):
    def f(t, x, lagged, tau):
        return jnp.cos(t) - (x - jnp.sin(t)) + 0.5 * (lagged[0] - jnp.sin(t - tau))

    ts, steps = np.linspace(0, 10, 317), 0.4 / 2 ** np.arange(0, 3.5, 0.5)
    errors = [np.abs(jd.solve(f, jnp.sin, ts, tau, tau, dt=dt).xs[:, 0] - np.sin(ts)).max() for dt in steps]
    assert 4.8 < np.polyfit(np.log(steps), np.log(errors), 1)[0] < 6.3


def test_fixed_steps_are_as_long_as_asked():
    assert jd.solve(decay, 1, [0, 100], 1, 1.0, dt=0.1).stats["num_steps"] == 1000


@given(st.floats(0.05, 3), st.floats(-1, 1.5), st.floats(0.1, 6))
def test_any_delay_and_gain_match_the_series(tau, a, t):
    x = jd.solve(decay, 1, [0, t], tau, a, rtol=1e-10, atol=1e-10).xs[-1, 0]
    assert x == pytest.approx(decay_from_one(t, a, tau), rel=1e-8, abs=1e-8)


@given(st.integers(-12, 12), st.integers(-15, 15))
def test_the_default_tolerances_need_no_units(time, state):
    time, state = 10.0**time, 10.0**state
    x = jd.solve(decay, state, [0, 10 * time], time, 1 / time).xs[-1, 0]
    assert x / state == pytest.approx(decay_from_one(10), abs=3e-9)


def test_time_may_start_far_from_zero():
    x = jd.solve(decay, 1, [1.7e9, 1.7e9 + 10], 1, 1.0).xs[-1, 0]
    assert x == pytest.approx(decay_from_one(10), abs=1e-6)


def test_a_decayed_solution_with_a_short_delay_stays_stable():
    sol = jd.solve(decay, 1, [0, 200], 1e-4, 50.0)
    assert abs(sol.xs[-1, 0]) < 1e-9
    assert sol.stats["num_accepted_steps"] < 200 / 1e-4 / 50


def test_a_chain_at_rest_wakes_up_to_a_smooth_pulse():
    def f(t, x, lagged, args):
        return jnp.concatenate([jnp.exp(-((t - 40) ** 2))[None], lagged[0, :-1]]) - jnp.append(x[:-1], 0)

    assert jd.solve(f, np.zeros(8), [0, 100], 0.5).xs[-1, -1] == pytest.approx(np.sqrt(np.pi), rel=1e-7)


def test_a_distributed_delay_takes_a_kernel():
    tau, weights = jd.distributed_delay(2, lambda s: np.exp(-s)[:, None, None] * np.eye(2), shortest=0.5)
    integral = np.einsum("kij,kj->i", weights, np.stack([np.ones_like(tau), tau], axis=1))
    np.testing.assert_allclose(integral, [np.exp(-0.5) - np.exp(-2), 1.5 * np.exp(-0.5) - 3 * np.exp(-2)])


@pytest.mark.parametrize("history", [np.float32(1), jd.Signal([-1, 0], np.ones(2, np.float32))])
def test_the_history_sets_single_precision(history):
    sol = jd.solve(decay, history, [0, 10], 1, np.float64(1))
    assert sol.xs.dtype == np.float32
    assert sol.xs[-1, 0] == pytest.approx(decay_from_one(10), abs=1e-5)


@pytest.mark.slow
def test_it_works_with_double_precision_switched_off():
    with jax.enable_x64(False):
        x = jd.solve(*CASES["state-dependent"][0]).xs[-1, 0]
        slope = jax.grad(lambda tau: jd.solve(decay, 0, [0, 1.5], tau, 1.0, x0=1).xs[-1, 0])(1.0)
    assert x.dtype == slope.dtype == np.float32
    np.testing.assert_allclose([x, slope], [40.361728, 1], rtol=2e-4)
