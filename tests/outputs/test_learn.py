"""`learn` with nothing but a log of outputs and the weights, judged on the true plant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from benchmarks import campaign
from benchmarks.logs import random_log
from benchmarks.processes import BASIC, FURTHER, experiment
from tests.learning.logs import CUTTING, cutting, noisy

from .logs import COLUMN, drift, excess, logged, pi, process, response, steps


@pytest.mark.parametrize("kind", BASIC + FURTHER)
def test_each_kind_of_plant_gets_a_nearly_optimal_controller(kind):
    found = []
    for seed in range(3 if kind in BASIC else 1):
        plant, log = experiment(seed, kind)
        found.append(excess(plant, jd.learn(jd.Trajectory(*log), None, 1, plant.R)))
    assert np.median(found) < 0.03 and max(found) < 0.3


@pytest.mark.parametrize("seed", range(4))
def test_a_long_log_of_an_unstable_plant_is_better_and_not_refused(seed):
    """It is averaged, which mixes the feedback's input with the noise that caused it."""
    plant, log = experiment(seed, "unstable", 30_000)
    assert excess(plant, jd.learn(jd.Trajectory(*log), None, 1, plant.R)) < 5e-3


def test_the_report_says_which_route_the_log_took():
    whole = jd.learn(noisy(cutting(), 0.01), 1.3, *CUTTING[1:3]).report
    part = jd.learn(logged(process([[(1, (30, 6), 9)]])), 20, 1, 0.1).report
    assert (whole.route, part.route) == ("state", "outputs")
    assert "whole state" in str(whole) and "columns are outputs" in str(part)


@pytest.mark.parametrize(("tau", "R"), [(60, 1e-3), (20, 1e-4), (None, 1e-2)])
def test_cheap_control_of_a_heat_exchanger_is_stable(tau, R):
    plant = process([[(0.8, (50, 15), 5)]], hold_time=900, load=1e-4, noise=0.05, R=R)
    design = jd.learn(logged(plant, samples=7200, law=pi(2.5, 50), set_point=True), tau, 1, R, integral=[0])
    assert np.isfinite(excess(plant, design))


@pytest.mark.parametrize("seed", [21087, 21173, 21031])
@pytest.mark.slow
def test_a_log_of_the_whole_state_keeps_its_route(seed):
    """Held inputs that look smooth, and steps whose clean response is not quite the plant's."""
    case = campaign.draw(seed)
    assert jd.learn(case.log, case.tau, 1, case.R).report.route == "state"


def test_a_clean_coarse_log_of_one_state_keeps_its_route():
    """Its sixth differences look like noise, and its input like a function of the state."""
    assert jd.learn(random_log(1, 1, 0.2, 1000)[1], 1, 1, 1).report.route == "state"


def test_one_noisy_column_gets_no_sharp_gain_that_a_hidden_lag_would_upset():
    plant = process([[(1, (45, 8), 13)]], load=0.05, noise=0.25, hold_time=150, R=1e-6)
    for seed in range(6):
        assert np.isfinite(excess(plant, jd.learn(logged(plant, seed, 1500), None, 1, plant.R)))


@pytest.mark.parametrize("bound", [0.2, 0.5])
def test_steps_and_ramps_from_the_second_row_show_a_motors_dead_time(bound):
    ts, rng = np.arange(800) * 0.005, np.random.default_rng(0)
    us = 7.0 * (ts > 0), -7.0 * (ts > 0), 0.25 * ts, -0.25 * ts
    runs = [jd.Trajectory(ts, rng.normal(response([8], [0.044, 1], 0.1, u, 0.005), 0.1), u) for u in us]
    law = jd.learn(runs, bound, 1, 1).controller.sample(0.005)
    assert law.is_stable(jd.DelaySystem(-1 / 0.044, tau=0.1, Bd=8 / 0.044))
    assert jd.identify(runs, max_tau=bound).plant.tau == pytest.approx(0.1, abs=0.003)


def test_a_columns_error_is_half_that_of_decentralised_pi():
    """That PI's integrated absolute error is 21.5 after a unit step of the first set point."""
    plant = process(COLUMN * [1, 4, 4], load=1e-6, noise=0.05, hold_time=100)
    log = logged(plant)
    fit = jd.identify(jd.Trajectory(log.ts / 4, log.xs, log.us), [1, 3, 7])
    law = jd.lqr(fit.plant, 1, 10, integral=[0, 1]).controller.sample(0.25)
    x, state, error = np.zeros(len(plant.A)), law.init([0, 0], [0, 0]), 0.0
    for _ in range(1200):
        u, state = law.step(state, plant.C @ x, [1, 0])
        x, error = plant.A @ x + plant.B @ u, error + 0.25 * abs(plant.C @ x - [1, 0]).sum()
    assert error < 21.5 / 2
    assert_allclose(plant.C @ x, [1, 0], atol=1e-3)


def test_a_measured_load_is_fitted_and_fed_forward_but_never_moved():
    rng, ts = np.random.default_rng(0), np.arange(3000.0)
    u, w = steps(rng, 3000, 50), steps(rng, 3000, 130)
    y = response([2], [20, 1], 4, u, 1.0) + response([-1], [30, 1], 12, w, 1.0)
    y += 0.02 * drift(rng, 3000, 300) + 0.01 * rng.normal(size=3000)
    design = jd.learn(jd.Trajectory(ts, y + 50, u + 5, loads=w + 20), None, 1, 0.01, setpoint=51)
    controller, (_, from_load) = design.controller, design.report.fit.elements
    assert_allclose([from_load.gain, *from_load.time_constants, from_load.dead_time], [-1, 30, 12], rtol=0.05)
    assert controller.u_op.shape == (1,) and controller.load_op == pytest.approx(20 + w.mean(), abs=0.01)
    assert controller.u_op == pytest.approx(5 + (1 + w.mean()) / 2, abs=0.03)

    def worst(told):
        """After a step of the load, on the true plant."""
        law, ys, us = controller.sample(1.0), [], []
        state, pushed = law.init(), response([-1], [30, 1], 12, np.ones(150), 1.0)
        for k in range(150):
            ys.append(pushed[k] + response([2], [20, 1], 4, np.r_[us, 0, 0], 1.0)[k])
            u, state = law.step(state, 51 + ys[-1], loads=law.load_op + told)
            us.append(u[0] - law.u_op[0])
        return np.abs(ys).max()

    assert jd.to_control(controller.sample(1.0)).ninputs == 2
    assert worst(told=1) < 0.25 * worst(told=0)


def test_a_quiet_log_still_gives_a_controller_that_regulates():
    rng = np.random.default_rng(0)
    u = steps(rng, 2000, 50)
    design = jd.learn(
        jd.Trajectory(np.arange(2000), response([1], [200, 45, 1], 8, u, 1.0), u), None, 1, 0.01
    )
    assert excess(process([[(1, (40, 5), 8)]], R=0.01), design) < 3
    plant = design.controller.plant
    assert abs(jd.frequency_response(plant, 1e-3, design.controller)) < 0.2


def test_a_weak_log_gives_a_gentler_controller_and_says_so():
    plant = process([[(1, (30, 6), 9)]], load=1, noise=0.1, hold_time=300, R=1e-7)
    design = jd.learn(logged(plant, samples=700), None, 1, 1e-7)
    assert str(design.report).startswith("caution") and design.report.caution.cost > 0
    assert np.isfinite(excess(plant, design))
