import control
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxdelay as jd


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning:control")
@pytest.mark.parametrize("static", [False, True])
def test_the_state_space_model_gives_the_outputs_of_the_step(controller, static):
    sampled = (jd.Controller(controller.K0) if static else controller).sample(0.1)
    xs, state, us = np.random.default_rng(0).normal(size=(60, 3)), sampled.init(), []
    for x in xs:
        u, state = sampled.step(state, x + sampled.x_op)
        us.append(u - sampled.u_op)
    system = jd.to_control(sampled)
    assert system.dt == 0.1
    assert_allclose(control.forced_response(system, U=xs.T).outputs.T, us, atol=1e-11)


def test_python_control_finds_the_same_slowest_mode(controller):
    plant = jd.DelaySystem(controller.plant.A, tau=0.5, Bd=controller.plant.B)
    sampled = controller.sample(0.01)
    shift = control.ss(np.eye(100, k=2), np.eye(100, 2, k=-98), np.eye(2, 100), 0, 0.01)
    model = control.ss(plant.A, plant.Bd[0], np.eye(3), 0).sample(0.01) * shift
    poles = control.feedback(model, jd.to_control(sampled), sign=1).poles()
    assert_allclose(sampled.decay_rate(plant), -np.log(np.abs(poles).max()) / 0.01, rtol=1e-8)


def test_a_transfer_function_gets_its_output_and_its_derivative_as_states():
    plant = jd.from_control(control.tf(3, [2, 0.2, 10]), 0.4)
    assert_allclose(plant.A, [[0, 1], [-5, -0.1]], atol=1e-12)
    assert_allclose(plant.Bd, [[[0], [1.5]]], atol=1e-12)
    assert plant.tau == 0.4
    assert not plant.B.any()


def test_a_transfer_function_with_a_zero_keeps_its_response():
    system = control.tf([1, 2], [1, 3, 5, 1])
    plant = jd.from_control(system, 1)
    assert_allclose(np.linalg.solve(2j * np.eye(3) - plant.A, plant.Bd[0])[0, 0], system(2j))


def test_each_input_can_have_its_own_dead_time():
    plant = jd.from_control(control.ss(-np.eye(2), [[1, 2], [3, 4]], np.eye(2), 0), [0.1, 0.2])
    assert plant.Bd.tolist() == [[[1, 0], [3, 0]], [[0, 2], [0, 4]]]


@pytest.mark.parametrize(
    ("system", "dead_time", "cause"),
    [
        (control.tf(1, [1, 1], 0.1), 1, "discrete"),
        (control.tf([1, 0], [1, 1]), 1, "straight through"),
        (control.tf([1, 0, 0], [1, 1]), 1, "no state-space form"),
        (control.tf(1, [1, 1]), -1, "negative"),
        (control.tf(1, [1, 1]), [1, 2], "one number"),
        (np.eye(2), 1, "StateSpace"),
    ],
)
def test_a_bad_system_names_its_cause(system, dead_time, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.from_control(system, dead_time)


def test_a_model_too_large_for_memory_is_refused(controller):
    with pytest.raises(jd.JaxdelayError, match="states, and the limit is 10,000"):
        jd.to_control(controller.sample(1e-4))


def test_a_state_space_model_keeps_its_output():
    plant = jd.from_control(control.ss(control.tf(0.68, [144, 1])), 16)
    assert jd.simulate(plant, [0, 160], 0, u=1).ys[-1] == pytest.approx(0.68 * (1 - np.exp(-1)))
    with pytest.raises(jd.JaxdelayError, match="straight through"):
        jd.from_control(control.ss(-1, 1, 1, 0.5), 1)


def test_a_zero_among_slow_lags_is_kept():
    s, omega = control.tf("s"), np.geomspace(1e-5, 1e-2, 7)
    system = (1 - 900 * s) / (3600 * s + 1) ** 5
    assert_allclose(jd.frequency_response(jd.from_control(system, 0), omega)[:, 0, 0], system(1j * omega))


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([(), (3,), (2, 3)]))
def test_a_transfer_matrix_with_any_dead_times_keeps_its_response(seed, shape):
    rng, omega = np.random.default_rng(seed), np.array([0.03, 0.4, 2])
    poles = [[np.poly(-rng.uniform(0.1, 2, 2)) for _ in range(3)] for _ in range(2)]
    system, dead_time = control.tf(rng.normal(size=(2, 3, 2)).tolist(), poles), rng.uniform(0, 5, shape)
    expected = np.moveaxis(system(1j * omega), 2, 0) * np.exp(-1j * omega[:, None, None] * dead_time)
    assert_allclose(jd.frequency_response(jd.from_control(system, dead_time), omega), expected, rtol=1e-8)


def test_an_integrator_that_two_outputs_share_can_be_stabilised():
    plant = jd.from_control(control.tf([[[1]], [[2]]], [[[1, 0]], [[1, 1, 0]]]), 0.5)
    assert plant.n == 2 and jd.lqg(plant, 1, 1).controller.sample(0.1).is_stable()
