"""PID controllers, python-control systems and Smith predictors, wherever a controller is taken."""

import json

import control
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from jaxdelay.analysis import frequency
from jaxdelay.linear.wiring import state_feedback
from tests.export.test_c import call, compiled
from tests.export.test_c import pytestmark as needs_a_compiler
from tests.export.test_files import assert_identical, round_trip

s = control.tf("s")
G = 2 / ((5 * s + 1) * (s + 1))
PID, AS_TF = jd.pid(1.5, 0.4, 0.9), 1.5 + 0.4 / s + 0.9 * s / (0.06 * s + 1)
PLANT, PROMPT = jd.from_control(G, 0.7), jd.from_control(G, 0)
SMITH = jd.smith_predictor(PLANT, PID)
TS, OMEGA = np.linspace(0, 20, 201), np.geomspace(0.01, 100, 9)


def loop_gain(plant, controller):
    return frequency.loop_gain(*state_feedback(plant, controller), OMEGA)


def poles(plant, controller):
    """Of a loop without delay."""
    plant, law = state_feedback(plant, controller)
    return np.sort_complex(np.linalg.eigvals(plant.static[0] - plant.static[1] @ law.K0))


@pytest.mark.parametrize(
    "C",
    [
        AS_TF,
        control.ss(AS_TF),
        (3 * s + 1) / (s + 2),
        1 / s,
        (s + 1) ** 2 / s**2,
        control.tf(2, 1),
        1 / (s**2 + 3),
    ],
    ids=["pid", "state space", "lead", "integrator", "two integrators", "gain", "resonant"],
)
def test_a_python_control_system_gives_its_own_loop_gain(C):
    assert_allclose(loop_gain(PLANT, C)[:, 0, 0], (C * G)(1j * OMEGA) * np.exp(-0.7j * OMEGA), rtol=1e-9)


@hypothesis.given(st.floats(-9, 9), st.booleans())
def test_a_controller_keeps_its_integrator_in_any_unit_of_time(exponent, as_state_space):
    T = 10**exponent
    C = (1 + 0.1 / (T * s) + T * s / (0.1 * T * s + 1)) * (T * s + 3) / (T * s + 1)
    law = jd.Controller.of(control.ss(C) if as_state_space else C)
    assert_allclose(law.Ki, [[0.3 / T]], rtol=1e-8)
    assert_allclose(frequency.controller_response(law, OMEGA / T)[:, 0, 0], C(1j * OMEGA / T), rtol=1e-8)


def test_several_loops_take_lists_matrices_and_transfer_matrices():
    plant = jd.DelaySystem(-np.eye(2), tau=0.5, Bd=np.eye(2), C=[[1, 0.3], [-0.4, 2]])
    alone = np.exp(-0.5j * OMEGA)[:, None, None] / (1j * OMEGA + 1)[:, None, None] * plant.C
    C = control.combine_tf([[AS_TF, 0], [0, 2 + 0 * s]])
    for controller in C, jd.pid([1.5, 2], [0.4, 0], [0.9, 0]), jd.pid(np.diag([1.5, 2]), [0.4, 0], [0.9, 0]):
        assert_allclose(loop_gain(plant, controller), C(1j * OMEGA).transpose(2, 0, 1) @ alone, atol=1e-12)


def test_two_errors_that_share_an_integrator_leave_no_root_at_the_origin():
    plant = jd.DelaySystem([[-1, 0], [1, -2]], [1, 0])
    expected = np.roots(np.polyadd(np.poly([0, -1, -2]), [0.5, 0.5 * 2 + 0.2]))
    assert_allclose(poles(plant, jd.pid([[0, 0]], [[0.5, 0.2]])), np.sort_complex(expected))


def test_a_pid_reads_the_output_where_the_state_would_fit_too():
    plant = jd.DelaySystem(-1, tau=0.5, Bd=1, C=3)
    expected = 3 * (2 + 1 / (1j * OMEGA)) * np.exp(-0.5j * OMEGA) / (1j * OMEGA + 1)
    assert_allclose(loop_gain(plant, jd.pid(2, 1))[:, 0, 0], expected)


def test_without_delay_poles_responses_and_costs_are_python_controls():
    closed = control.feedback(AS_TF * G)
    assert_allclose(poles(PROMPT, PID), np.sort_complex(closed.poles()), rtol=1e-9)
    warm = PROMPT.replaced(x_op=[21, 0], u_op=30)
    for controller in PID, AS_TF:
        run = jd.simulate(warm, TS, warm.x_op, controller=controller, setpoint=22)
        assert_allclose(run.ys[:, 0] - 21, control.step_response(closed, TS).outputs, atol=1e-8)
    # A kick of the state by B is an impulse at the input.
    y, u = (control.norm(one, 2) ** 2 for one in (control.feedback(G, AS_TF), closed))
    assert jd.cost(PROMPT, PID, 3, 0.5, 0, x0=PROMPT.Bd[0, :, 0]) == pytest.approx(3 * y + 0.5 * u, rel=1e-8)


def test_a_smith_predictor_delays_the_response_of_the_loop_without_dead_time():
    closed = control.feedback(AS_TF * G)
    run = jd.simulate(PLANT, TS, 0, controller=SMITH, setpoint=1)
    assert_allclose(run.ys[7:, 0], control.step_response(closed, TS[:-7]).outputs, atol=1e-8)
    assert jd.margins(PLANT, SMITH).complementary == pytest.approx(
        abs(closed(1j * np.linspace(0, 3, 9000))).max()
    )


@pytest.mark.parametrize("controller", [PID, SMITH], ids=["pid", "smith"])
def test_the_sampled_law_acts_on_the_errors_as_the_continuous_one_does(controller):
    sampled, (readings, targets) = controller.sample(0.003), np.random.default_rng(0).normal(size=(2, 50))
    state, us = sampled.init(), []
    for reading, target in zip(readings, targets, strict=True):
        u, state = sampled.step(state, reading, target)
        us.append(u[0])
    law = jd.to_control(sampled)
    assert_allclose(us, control.forced_response(law, inputs=readings - targets).outputs, atol=1e-10)
    omega = OMEGA[:7]
    expected = loop_gain(PLANT, controller)[:7, 0, 0] / (G(1j * omega) * np.exp(-0.7j * omega))
    assert_allclose(-law(np.exp(0.003j * omega)), expected, rtol=0.02)


def test_a_sampled_pid_starts_without_a_bump_and_does_not_wind_up():
    sampled = jd.pid(1.5, 0.4, 0.9, plant=PLANT).sample(0.1, limits=(0, 0.6))
    assert sampled.step(sampled.init(0.8, 0.4), 0.8, 0.8)[0] == pytest.approx(0.4)
    # The set point is out of reach for long, and the input leaves its limit as soon as it is lowered.
    state = sampled.init()
    for _ in range(500):
        u, state = sampled.step(state, 1.2, 5.0)
    assert u == 0.6 and abs(state.bias) < 0.6
    assert [(out := sampled.step(state, 1.2, 1.0))[0], sampled.step(out[1], 1.2, 1.0)[0]] == [0, 0]


@needs_a_compiler
@pytest.mark.parametrize("controller", [jd.pid(1, 0.3), SMITH], ids=["pi", "smith"])
def test_c_gives_the_outputs_of_the_python_step(controller, tmp_path):
    sampled, rng = controller.sample(0.09, (-3, 3)), np.random.default_rng(1)
    library, memory, u = compiled(sampled, tmp_path), np.empty(1000), np.empty(1)
    start, before = rng.normal(size=(2, 1))
    call(library.law_init, memory, start, before)
    state = sampled.init(start, before)
    for x, setpoint in 0.2 * rng.normal(size=(200, 2, 1)):
        expected, state = sampled.step(state, x, setpoint)
        assert call(library.law_step, memory, x, setpoint, None, u) == 0
        assert_allclose(u, expected, rtol=0, atol=1e-11)


def test_a_file_keeps_every_bit(tmp_path):
    for controller in jd.pid(1, 0.3), PID, SMITH:
        assert_identical(round_trip(controller, tmp_path), controller)
        assert json.loads((tmp_path / "c.json").read_text())["version"] == 4
    assert_allclose(loop_gain(PLANT, round_trip(AS_TF, tmp_path)), loop_gain(PLANT, PID))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jd.pid([1, 2], [1, 2, 3]), "one length"),
        (lambda: jd.pid(1, np.nan), "ki contains NaN"),
        (lambda: jd.pid(0, 1, 1), "Give filter"),
        (lambda: jd.pid(1, 1, 1, 0), "positive time constant"),
        (lambda: jd.roots(jd.examples.cutting().plant, PID), r"replaced\(C"),
        (lambda: jd.roots(PLANT, s + 1), "filter"),
        (lambda: jd.roots(PLANT, control.tf(1, [1, 1], 0.1)), "discrete"),
        (lambda: jd.smith_predictor(jd.DelaySystem(0, tau=1, Bd=1), PID), "stable plant"),
        (lambda: jd.smith_predictor(jd.DelaySystem(-2, 1, tau=1, Ad=1), PID), "state is delayed"),
        (lambda: jd.Controller.of(2.0), "python-control system"),
        (lambda: jd.smith_predictor(PLANT, SMITH), "goes round"),
    ],
)
def test_a_refusal_names_its_cause(make, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        make()
