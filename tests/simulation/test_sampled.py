import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxdelay as jd
from tests.simulation.independent import random_kernel

# A dead-time fit to a board with two heaters, about room temperature.
HEATERS = jd.DelaySystem(
    [[-0.0066, 0.0007], [0.0013, -0.0067]], tau=14, Bd=[[0.0027, -0.0005], [-0.0005, 0.0011]], x_op=[21, 21]
)
DEAD_TIME = jd.DelaySystem([[0, 1], [1, -0.2]], tau=0.8, Bd=[0, 1])


@pytest.fixture(scope="module")
def predictor():
    return jd.lqr(DEAD_TIME, 1, 1, basis_size=12).controller


@given(st.floats(0.01, 3), st.integers(0, 1000))
def test_taps_are_exact_for_straight_states_and_held_inputs_at_any_dt(dt, seed):
    rng = np.random.default_rng(seed)
    law = jd.Controller([1, 2], random_kernel(rng, [0.4, 1.3], 5, 1, 2), random_kernel(rng, [0.9], 4, 1, 1))
    sampled = law.sample(dt)
    theta, weights = law.K1.basis.quadrature(8)
    lags = dt * np.arange(len(sampled.x_taps))
    for power in 0, 1:
        exact = law.K0 * (power == 0) + np.tensordot(weights * (-theta) ** power, law.K1(theta), 1)
        assert_allclose(np.tensordot(lags**power, sampled.x_taps, 1), exact, atol=1e-12)
    last = len(sampled.u_taps) - 1
    exact, _ = scipy.integrate.quad(lambda lag: law.Ku(-lag)[0, 0], last * dt, 0.9)
    assert_allclose(sampled.u_taps[last], exact, atol=1e-12)


def test_chatter_at_100_hz_costs_within_half_a_percent_of_the_optimum():
    plant, Q, R, _ = jd.examples.chatter()
    design = jd.lqr(plant, Q, R, basis_size=16)
    sampled = design.controller.sample(0.01)
    for history, x0 in ([1, 1], [1, 1]), ([0, 0], [0, 0.5]):
        assert 0 < sampled.cost(Q, R, history, x0=x0) / design.value(history, x0=x0) - 1 < 0.005
    assert_allclose(design.controller.sample(2e-5).decay_rate(), 0.7629, rtol=1e-3)
    assert design.controller.sample(0.5).cost(Q, R, [1, 1]) == np.inf


@pytest.mark.parametrize("dt", [0.01, 0.013, 0.3, 1.1])
def test_a_predictor_keeps_the_poles_of_the_loop_without_delay(predictor, dt):
    A, B = DEAD_TIME.A, DEAD_TIME.Bd[0]
    poles = np.linalg.eigvals(A - B @ B.T @ scipy.linalg.solve_continuous_are(A, B, np.eye(2), 1))
    sampled = predictor.sample(dt)
    if dt < 0.1:
        assert_allclose(sampled.decay_rate(), -poles.real.max(), rtol=0.03)
    data = jd.simulate(DEAD_TIME, [0, 60], [1, 0], controller=sampled)
    assert sampled.is_stable() == (np.abs(data.xs[-1]).max() < 1)


@pytest.mark.parametrize(("gain", "tau"), [(0.5, 0), (2.5, 0), (0.5, 1), (1.2, 0.3), (0, 0.3)])
def test_the_decay_rate_matches_the_closed_form(gain, tau):
    plant = jd.DelaySystem(0, tau=tau, Bd=1)
    growth = np.abs(np.roots([1, gain * (1 - tau) - 1, gain * tau])).max()
    assert_allclose(jd.Controller(gain).sample(1).decay_rate(plant), -np.log(growth), atol=1e-12)


def test_the_cost_matches_the_closed_form():
    # x' = u with u = -x/2 held for a unit of time: x halves at each tick.
    sampled = jd.Controller(0.5).sample(1)
    assert_allclose(
        sampled.cost(1, 2, 1, plant=jd.DelaySystem(0, 1, tau=1)), (7 / 12 + 1 / 2) * 4 / 3, rtol=1e-8
    )


def test_simulate_runs_the_step_function_on_the_exact_plant(predictor):
    dt, probe = 0.1, jd.multisine(1, amplitude=0.1, count=3)
    sampled, ts = predictor.sample(dt, (-1.5, 1.5)), np.linspace(3, 9, 61)
    data = jd.simulate(DEAD_TIME, ts, [0.5, 0], controller=sampled, u=probe)
    flow = scipy.linalg.expm(dt * np.block([[DEAD_TIME.A, DEAD_TIME.Bd[0]], [np.zeros((1, 3))]]))[:2]
    x, state, us = np.array([0.5, 0]), sampled.init([0.5, 0]), [np.zeros(1)] * 8
    for k, added in enumerate(np.asarray(probe(ts))):
        u, state = sampled.step(state, x, probe=added)
        us.append(u)
        assert_allclose([*data.xs[k], *data.us[k]], [*x, *u], atol=1e-10)
        x = flow @ np.append(x, us[-9])
    assert data.hold is True
    assert data.us.min() == -1.5


def test_integral_action_removes_the_offset_under_a_load_without_winding_up():
    sampled = jd.lqr(HEATERS, 1, 0.01, integral=[0, 1], basis_size=6).controller.sample(2, (0, 100))
    ts = np.arange(0, 12_001, 2.0)

    def run(first):
        targets = jd.Signal([0, 3000], [first, [35, 28]], hold=True)
        return jd.simulate(
            HEATERS, ts, [21, 21], controller=sampled, setpoint=targets, disturbance=[-0.01, 0.005]
        )

    step, impossible = run([21, 21]), run([200, 200])
    for data in step, impossible:
        assert_allclose(data.xs[-1], [35, 28], atol=1e-4)
        assert 0 <= data.us.min() <= data.us.max() == 100
    assert step.xs[:, 0].max() < 36.5
    assert np.abs(impossible.xs[ts > 4500] - [35, 28]).max() < 0.5


def test_a_set_point_that_the_plant_can_hold_is_reached_without_integrators(predictor):
    data = jd.simulate(DEAD_TIME, [0, 60], [0, 0], controller=predictor.sample(0.01), setpoint=[2, 0])
    assert_allclose([*data.xs[-1], *data.us[-1]], [2, 0, -2], atol=1e-9)


def test_the_input_really_applied_is_remembered(predictor):
    sampled = predictor.sample(0.1, (-1, 1))
    u, state = sampled.step(sampled.init(), [5, 0])
    assert u == state.us[0] == -1
    overridden, _ = sampled.step(state, [0, 0], applied=0.25)
    assert_allclose(overridden, -0.25 * sampled.u_taps[0, 0])
    assert_allclose(jax.jit(lambda s: sampled.step(s, [0, 0], applied=0.25)[0])(state), overridden)


@pytest.mark.parametrize(
    ("dt", "limits", "cause"),
    [
        (0, None, "positive"),
        (np.nan, None, "NaN"),
        (1e-9, None, "taps"),
        (0.1, 5, "pair"),
        (0.1, (1, -1), "below"),
        (0.1, (np.nan, 1), "below"),
        (0.1, ([0, 0], 1), "one for each input"),
    ],
)
def test_bad_sampling_names_its_cause(predictor, dt, limits, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        predictor.sample(dt, limits)


def test_a_check_without_a_plant_and_a_bad_measurement_are_refused():
    sampled = jd.Controller(1).sample(1)
    with pytest.raises(jd.JaxdelayError, match="without a plant"):
        sampled.is_stable()
    with pytest.raises(jd.JaxdelayError, match="x contains NaN"):
        sampled.step(sampled.init(), np.nan)
