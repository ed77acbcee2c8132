"""The best PID, and the bound on Ms of the other designs."""

import control
import jax
import numpy as np
import pytest

import jaxdelay as jd
from benchmarks import loops
from tests.outputs.logs import COLUMN, logged, process

s = control.tf("s")
LAGS = loops.Process("", 1.0, np.array([10.0, 3.0]), 2.0)


def test_the_published_optimum_is_found():
    design = jd.tune_pid(LAGS.plant)
    report = design.report
    assert (report.kp, report.ki, report.kd, report.cost) == pytest.approx(
        (2.775, 0.559, 7.39, 0.468), rel=3e-3
    )
    assert loops.judged(LAGS, loops.response(design.controller)) == pytest.approx(
        (report.cost, 1.6), rel=1e-4
    )
    assert "Ms         1.6, of at most 1.6" in str(report)


@pytest.mark.parametrize("index", [2, 4, 5])
def test_it_is_as_good_as_brute_force_and_within_the_bound(index):
    found = loops.optimum(loops.Process.random(0, index))
    assert abs(found["excess"]) < 0.01 and 1.599 < found["Ms"] <= 1.6


def test_a_pi_controller_has_no_derivative_and_costs_more():
    report = jd.tune_pid(LAGS.plant, max_sensitivity=1.4, derivative=False).report
    cost, Ms = loops.judged(LAGS, lambda s: report.kp + report.ki / s)
    assert report.kd == 0 and cost > 1 and (cost, Ms) == pytest.approx((report.cost, 1.4), rel=1e-4)


def test_an_unstable_plant_is_stabilised_or_told_its_least_sensitivity():
    plant = jd.DelaySystem(1, tau=0.5, Bd=1)
    with pytest.raises(jd.JaxdelayError, match=r"least Ms found is 2\.[01]"):
        jd.tune_pid(plant)
    found = jd.margins(plant, jd.tune_pid(plant, max_sensitivity=3))
    assert found.sensitivity == pytest.approx(3, rel=1e-3) and 0 < found.gain_down < 1


def test_two_loops_beat_the_published_tuning_of_the_column_at_its_own_sensitivity():
    G = control.combine_tf([[gain / (lag * s + 1) for gain, lag, _ in row] for row in COLUMN])
    plant, published = (
        jd.from_control(G, COLUMN[..., 2]),
        np.array([[0.375, -0.075], [0.375 / 8.29, -0.075 / 23.6]]),
    )
    omega = np.geomspace(1e-5, 50, 20_000)
    at = 1j * omega[:, None, None]
    response = COLUMN[..., 0] * np.exp(-at * COLUMN[..., 2]) / (COLUMN[..., 1] * at + 1)

    def figures(kp, ki):
        S = np.linalg.inv(np.eye(2) + (kp[:, None] + ki[:, None] / at) * response)
        return np.trapezoid((abs(response @ S / at) ** 2).sum((1, 2)), omega) / np.pi, np.linalg.norm(
            S, 2, (1, 2)
        ).max()

    cost, Ms = figures(*published)
    report = jd.tune_pid(plant, max_sensitivity=Ms, derivative=False).report
    assert (
        figures(report.kp, report.ki) == pytest.approx((report.cost, Ms), rel=1e-3)
        and report.cost < 0.8 * cost
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: jd.tune_pid(jd.DelaySystem(-1, 1)), "Give it its dead time"),
        (lambda: jd.tune_pid(jd.DelaySystem(1, tau=3, Bd=1)), "stabilises"),
        (lambda: jd.tune_pid(jd.examples.cutting().plant), "pairs each input"),
        (lambda: jd.tune_pid(LAGS.plant, max_sensitivity=1), "above 1"),
        (lambda: jax.jit(lambda Ms: jd.lqg(LAGS.plant, 1, 1, max_sensitivity=Ms))(1.6), "outside jit"),
        (lambda: jd.lqg(jd.DelaySystem(1, tau=0.5, Bd=1), 1, 1, max_sensitivity=1.2), "floor under Ms"),
    ],
)
def test_a_refusal_names_its_cause(call, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        call()


def test_lqg_is_detuned_to_the_bound_and_no_further():
    def design(**bound):
        return jd.lqg(LAGS.plant, 1, 1e-3, integral=[0], **bound)

    free, loose, tight = design(), design(max_sensitivity=5), design(max_sensitivity=1.4)
    np.testing.assert_array_equal(loose.controller.Ki, free.controller.Ki)
    assert 1.399 < loops.judged(LAGS, loops.response(tight.controller))[1] <= 1.4
    assert "of at most 1.4" in str(tight.report) and "the optimum has 2.4" in str(tight.report)


def test_round_an_unstable_pole_the_bound_makes_lqg_bolder():
    plant = jd.DelaySystem(1, tau=0.5, Bd=1)
    design = jd.lqg(plant, 1, 1, max_sensitivity=4)
    assert 3.99 < jd.margins(plant, design).sensitivity <= 4 and design.controller.observer.R < 1


def test_a_learned_controller_and_a_fits_pid_keep_the_bound_on_the_true_plant():
    log = logged(process([[(1.0, (10, 3), 2)]]), samples=1000)
    design = jd.learn(log, 5, 1, 1e-3, integral=[0], order=2, max_sensitivity=1.4)
    for controller in design.controller, jd.tune_pid(design.report.fit, max_sensitivity=1.4).controller:
        assert 1.39 < jd.margins(controller.plant, controller).sensitivity <= 1.4
        assert loops.judged(LAGS, loops.response(controller))[1] == pytest.approx(1.4, abs=0.05)
