import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdelay as jd
from benchmarks.campaign import random_plant
from tests.learning.logs import CHATTER, CUTTING, chatter, cutting, excess, noisy, probe, rows
from tests.reference import reference, shared


def learn(log, tau=1.3, **options):
    return jd.learn(log, tau, 100, 1, **options)


def test_a_clean_log_gives_the_optimal_kernel_and_value():
    design, (_, optimum) = learn(cutting()), reference("cutting")
    assert excess(design) < 1e-9
    np.testing.assert_allclose(design.controller.K1(np.array(optimum["theta"])), optimum["K1"], atol=2e-3)
    np.testing.assert_allclose(design.value.P0, optimum["P0"], rtol=1e-3)
    assert design.value(np.ones(2)) == pytest.approx(optimum["cost"], rel=1e-3)
    assert not design.controller.x_op.any()
    assert not design.report.hold and not design.report.delayed_input


def test_an_unstable_plant_needs_no_first_gain():
    assert excess(learn(chatter()), CHATTER) < 1e-8


def test_the_papers_sensor_noise_costs_little():
    for seed in range(3):
        assert excess(learn(noisy(cutting(0.001), 0.2**0.5, seed))) < 1e-4


def test_the_reported_uncertainty_covers_the_scatter_over_noise():
    designs = [learn(noisy(cutting(), 0.2, seed)) for seed in range(12)]
    assert 0.1 < np.mean([excess(design) for design in designs]) / designs[0].report.expected_excess < 3
    assert (np.std([design.controller.K0 for design in designs], axis=0) < 0.1).all()


def test_the_report_gives_the_closed_loops_decay_rate():
    report = learn(chatter()).report
    rightmost = jd.roots(CHATTER.plant, jd.lqr(*CHATTER[:3], basis_size=12).controller)[0]
    assert report.decay_rate == pytest.approx(-rightmost.real, rel=1e-3)
    assert "state delay 1.3; it explains the log" in str(report)


@given(st.lists(st.floats(-6, 6), min_size=4, max_size=4), st.floats(-1e4, 1e4))
def test_units_offsets_and_the_clock_change_nothing(exponents, offset):
    log, (*x_unit, u_unit, t_unit) = noisy(cutting(), 0.05), 10.0 ** np.array(exponents)
    x_unit, shift = np.array(x_unit), np.array([offset, 0])
    moved = jd.Trajectory((log.ts + 1e3) * t_unit, (log.xs + shift) * x_unit, log.us * u_unit)
    law = jd.learn(moved, 1.3 * t_unit, 100 / x_unit**2, 1 / u_unit**2).controller
    np.testing.assert_allclose(law.K0 * x_unit / u_unit, learn(log).controller.K0, rtol=1e-5)
    if abs(offset) > 1:
        # At rest the spring balances the input: 10 x1 = u.
        assert 10 * (law.x_op[0] / x_unit[0] - offset) == pytest.approx(law.u_op[0] / u_unit, abs=0.5)


def test_a_setpoint_gets_the_input_that_holds_it():
    law = learn(cutting(), setpoint=[3, 0]).controller
    np.testing.assert_allclose([*law.x_op, *law.u_op], [3, 0, 30], atol=1e-4)
    with pytest.raises(jd.JaxdelayError, match="No constant input holds"):
        learn(cutting(), setpoint=[0, 5])


def test_a_held_input_is_recognised():
    design = learn(probe(CHATTER.plant, dt=0.02, gain=CHATTER.initial, hold=True))
    assert design.report.hold
    assert excess(design, CHATTER) < 1e-6


def test_dropped_rows_and_a_gap_are_bridged():
    log = chatter()
    kept = (np.random.default_rng(0).random(len(log.ts)) > 0.03) & ((log.ts < 8) | (log.ts > 10))
    assert excess(learn(rows(log, kept)), CHATTER) < 1e-7


def test_small_errors_of_a_held_log_do_not_buy_a_second_delay():
    log = probe(CHATTER.plant, dt=0.02, duration=40, gain=CHATTER.initial, hold=True)
    for seed in range(20):
        assert excess(learn(rows(log, np.random.default_rng(seed).random(2001) > 0.03)), CHATTER) < 1e-5


def test_uneven_repeated_and_epoch_stamps_are_resampled():
    log = rows(cutting(0.001), np.sort(np.random.default_rng(0).integers(20_000, size=4000)))
    assert (np.diff(log.ts) == 0).any()
    assert excess(learn(dataclasses.replace(log, ts=log.ts + 1.8e9))) < 1e-5


def test_runs_at_different_rates_are_combined():
    first, second = rows(cutting(), slice(1200)), rows(cutting(), slice(2000, 3600, 2))
    assert excess(learn([first, second])) < 1e-7


def test_an_upper_bound_on_the_delay_will_do():
    assert excess(learn(chatter(), tau=2.0), CHATTER) < 1e-4


@pytest.mark.slow
def test_a_second_delay_is_found_unasked():
    plant, case = reference("two_delays")
    assert excess(jd.learn(probe(plant), 1.1, 1, 1, basis_size=16), (plant, np.eye(2), np.eye(1))) < 1e-6
    np.testing.assert_allclose(jd.learn(probe(plant), [1.1, 0.4], 1, 1).controller.K0, case["K0"], rtol=1e-3)


@pytest.mark.slow
def test_four_states_and_two_inputs():
    for seed in range(3):
        plant, R = random_plant(np.random.default_rng(seed), 4, 2)
        log = probe(plant, duration=30, dt=plant.tau[0] / 50 + 1e-4)
        log = rows(log, slice(2000))
        for deviation, most in (0, 1e-6), (0.02 * log.xs.std(0), 1e-3):
            design = jd.learn(noisy(log, deviation), plant.tau, 1, R, basis_size=8, delayed_input=False)
            assert excess(design, (plant, np.eye(4), R)) < most


@pytest.mark.slow
def test_integral_action_matches_the_model_based_design():
    learned, exact = learn(cutting(), integral=[0]), jd.lqr(*CUTTING[:3], integral=[0], basis_size=12)
    np.testing.assert_allclose(learned.controller.Ki, exact.controller.Ki, rtol=1e-4)
    np.testing.assert_allclose(learned.controller.K0, exact.controller.K0, rtol=1e-3)


def test_the_rig_log():
    design = learn(jd.read_log(shared("logs/chatter_rig.csv"), states=["x1", "x2"], inputs="u"))
    assert excess(design, CHATTER) < 1e-4
    law = design.controller
    assert 10 * (law.x_op[0] - 120) == pytest.approx(law.u_op[0] + 30, abs=0.1)
    assert (law.state_names, law.input_names) == (("x1", "x2"), ("u",))


@pytest.mark.slow
def test_the_platoon_from_four_runs():
    runs = [jd.read_log(shared(f"logs/platoon_{k}.csv"), states=[1, 2, 3, 4], inputs=5) for k in range(1, 5)]
    platoon = jd.examples.platoon()
    assert excess(jd.learn(runs, 1.2, platoon.Q, platoon.R), platoon) < 1e-6
