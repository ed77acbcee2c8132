"""`identify` on logs that hold only outputs."""

import dataclasses

import numpy as np
import pytest
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxdelay as jd
from benchmarks.processes import experiment

from .logs import COLUMN, drift, logged, numbers, pi, process, response, steps

TWO_LAGS = process([[(1.5, (40, 8), 11.4)]])


def test_it_prints_the_gain_the_time_constants_and_the_dead_time():
    fit = jd.identify(logged(TWO_LAGS))
    (element,) = fit.elements
    assert (fit.route, fit.order) == ("outputs", 2)
    assert_allclose(numbers(element), [1.5, 8, 40, 11.4], rtol=0.1)
    assert f"gain {element.gain:.4g} ± " in str(fit) and f"dead time {element.dead_time:.4g} ± " in str(fit)


def test_the_standard_errors_cover_the_truth():
    scores = []
    for seed in range(30):
        fit = jd.identify(logged(TWO_LAGS, seed))
        (one,), plant = fit.elements, fit.plant
        scores.append(
            [(one.gain - 1.5) / one.errors["gain"], (one.dead_time - 11.4) / one.errors["dead_time"]]
        )
        assert abs(plant.y_op - 1.5 * plant.u_op) <= 5 * np.hypot(fit.errors.y_op, 1.5 * fit.errors.u_op)
    assert (np.mean(np.abs(scores) < 2, axis=0) >= 0.8).all()
    # The dead time's error also allows for a third lag, which this plant does not have.
    assert (np.std(scores, axis=0) > [0.6, 0.25]).all()


def test_the_spectrum_is_that_of_the_load_and_the_noise():
    omega = np.geomspace(0.01, 2, 9)
    load = 2 * 0.3**2 * 200 / (1 + (200 * omega) ** 2)
    truth = load * 1.5**2 / (1 + (40 * omega) ** 2) / (1 + (8 * omega) ** 2) + 0.01**2
    assert_allclose(jd.identify(logged(TWO_LAGS, samples=10_000)).spectrum(omega)[:, 0], truth, rtol=0.25)


@settings(max_examples=6)
@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-4, 4), st.floats(-50, 50))
def test_units_and_offsets_do_not_matter(y_unit, u_unit, time_unit, offset):
    log, (a, b, c) = logged(TWO_LAGS, samples=1500), 10.0 ** np.array([y_unit, u_unit, time_unit])
    first = jd.identify(jd.Trajectory(log.ts, log.xs + 100, log.us - 30))
    other = jd.identify(jd.Trajectory(c * log.ts, a * (log.xs + 100 + offset), b * (log.us - 30)))
    assert_allclose(numbers(other.elements[0]), numbers(first.elements[0]) * [a / b, c, c, c], rtol=1e-3)
    assert_allclose(other.plant.y_op / a - offset, first.plant.y_op, atol=1e-3)


def test_each_element_of_a_column_has_its_own_dead_time():
    plant = process(COLUMN * [1, 4, 4], load=0.02, noise=0.05, hold_time=100)
    log = logged(plant)
    data = jd.Trajectory(log.ts / 4, log.xs + 96, log.us + 2)
    for fit in jd.identify(data), jd.identify(data, [1, 3, 7]):
        assert_allclose([numbers(one) for one in fit.elements], COLUMN.reshape(4, 3), rtol=0.04, atol=0.03)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_drift_that_comes_in_with_the_inputs_is_no_reason_for_shared_states(seed):
    rng = np.random.default_rng(seed)
    us = np.c_[steps(rng, 2400, 160), steps(rng, 2400, 200)]
    acting = us + 0.005 * rng.normal(size=us.shape).cumsum(0)
    ys = [
        sum(response([g], [T, 1], L, u, 0.25) for (g, T, L), u in zip(row, acting.T, strict=True))
        for row in COLUMN
    ]
    fit = jd.identify(jd.Trajectory(np.arange(2400) / 4, rng.normal(np.transpose(ys), 0.2), us))
    assert_allclose([numbers(one) for one in fit.elements], COLUMN.reshape(4, 3), rtol=0.15)


def test_steps_of_a_pi_loops_set_point_are_enough_despite_loads():
    plant = process([[(0.8, (50, 15), 5)]], hold_time=200, load=0.2)
    fit = jd.identify(logged(plant, law=pi(2.5, 50), set_point=True))
    assert_allclose(numbers(fit.elements[0]), [0.8, 15, 50, 5], rtol=0.15)


@pytest.mark.parametrize("kind", ["integrator", "unstable", "resonance", "inverse response"])
def test_the_frequency_response_is_the_plants(kind):
    (plant, log), omega = experiment(1, kind), np.array([0.03, 0.06, 0.1])
    ((column, _, dead_time),) = plant.paths
    truth = [plant.H[0] @ np.linalg.solve(1j * w * np.eye(len(column)) - plant.F, column) for w in omega]
    found = jd.frequency_response(jd.identify(jd.Trajectory(*log)).plant, omega)[:, 0, 0]
    assert_allclose(found, truth * np.exp(-1j * omega * dead_time), rtol=0.15)


@pytest.mark.slow
def test_a_state_delay_shows_in_the_position_alone():
    plant = jd.examples.cutting().plant
    ts, rng = np.arange(3000) * 0.05, np.random.default_rng(0)
    u = steps(rng, len(ts), 10)
    x = jd.simulate(plant, ts, [0, 0], u=jd.Signal(ts, u, hold=True)).xs[:, 0]
    fit = jd.identify(jd.Trajectory(ts, x + 0.01 * x.std() * rng.normal(size=len(ts)), u))
    assert fit.order == 2
    assert_allclose(fit.plant.tau[fit.plant.Ad.any((1, 2))], [1.3], rtol=0.01)
    assert_allclose(jd.roots(fit.plant, count=2), jd.roots(plant, count=2), atol=0.01)


@pytest.mark.slow
def test_two_state_delays_are_told_apart():
    springs = [[[0, 0], [-1, 0]], [[0, 0], [2, 0]]]
    plant = jd.DelaySystem([[0, 1], [-5.5, -1.5]], [0, 1], tau=[0.7, 2.3], Ad=springs, C=[1, 0])
    ts, rng = np.arange(3000) * 0.05, np.random.default_rng(0)
    u = steps(rng, len(ts), 6)
    y = jd.simulate(plant, ts, [0, 0], u=jd.Signal(ts, u, hold=True)).ys
    fit = jd.identify(jd.Trajectory(ts, rng.normal(y, 0.003 * y.std()), u))
    assert_allclose(fit.plant.tau, [0.7, 2.3], rtol=0.03)


@pytest.mark.parametrize("kind", ["ramp", "hum", "idle load", "constant load"])
def test_what_is_not_the_plant_leaves_it_alone(kind):
    rng, ts = np.random.default_rng(0), np.arange(3000.0)
    u = steps(rng, 3000, 50)
    added = {"ramp": 1e-3 * ts, "hum": 0.03 * np.sin(0.2 * ts)}.get(kind, 0)
    loads = {"idle load": drift(rng, 3000, 50), "constant load": np.full(3000, 4)}.get(kind)
    y = rng.normal(response([0.8], [750, 65, 1], 5, u, 1.0) + added, 0.002)
    (element,) = jd.identify(jd.Trajectory(ts, y, u, loads=loads)).elements
    assert_allclose(numbers(element), [0.8, 15, 50, 5], rtol=0.03)


def test_an_actuator_that_rings_at_the_level_of_the_noise_is_found():
    rng = np.random.default_rng(0)
    u = steps(rng, 1500, 60)
    y = response([1.44], np.polymul([50, 1], [1, 0.08, 1.44]), 15, u, 1.0)
    (element,) = jd.identify(jd.Trajectory(np.arange(1500), rng.normal(y, 0.015), u)).elements
    assert_allclose(element.frequencies, [1.2], rtol=0.03)


def test_a_clean_chirp_gives_the_dead_time():
    fine = np.arange(30_001) / 1000
    y = scipy.signal.lsim(([1], [1, 0.5, 1]), np.sin(0.1 * np.maximum(fine - 2, 0) ** 2), fine)[1]
    ts = fine[::100]
    (element,) = jd.identify(jd.Trajectory(ts, y[::100], np.sin(0.1 * ts**2))).elements
    found = element.gain, *element.frequencies, *element.dampings, element.dead_time
    assert_allclose(found, [1, 1, 0.25, 2], rtol=2e-3)


@pytest.mark.parametrize("row", [1, 50])
@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_single_step_from_rest(row, noise):
    u = 10.0 * (np.arange(1500) >= row)
    y = 13 + response([2.25], [251, 1], 25, u, 1.0) + noise * np.random.default_rng(0).normal(size=len(u))
    fit = jd.identify(jd.Trajectory(np.arange(1500), y, u), max_tau=35)
    plant = fit.plant
    assert plant.n == 1
    assert_allclose(jd.frequency_response(plant, 0.0).real, 2.25, rtol=0.01)
    assert_allclose([-1 / plant.A[0, 0], plant.tau.max()], [251, 25], rtol=0.03)


def test_short_runs_at_different_levels_add_up():
    runs = [logged(TWO_LAGS, seed, 400) for seed in range(6)]
    runs = [dataclasses.replace(run, xs=run.xs + 0.5 * k) for k, run in enumerate(runs)]
    together, alone = (jd.identify(data).elements[0] for data in (runs, runs[0]))
    assert_allclose(numbers(together), [1.5, 8, 40, 11.4], rtol=0.12)
    assert together.errors["gain"] < 0.7 * alone.errors["gain"]


def test_a_drifting_sensor_does_not_bias_the_plant():
    rng = np.random.default_rng(0)
    u = steps(rng, 3000, 50)
    y = response([2], [100, 25, 1], 6, u, 1.0) + 0.5 * drift(rng, 3000, 2000) + 0.02 * rng.normal(size=3000)
    fit = jd.identify(jd.Trajectory(np.arange(3000), y, u))
    assert_allclose(numbers(fit.elements[0]), [2, 5, 20, 6], rtol=0.1)


def test_the_operating_point_lies_in_the_log_and_is_an_equilibrium():
    log = logged(process([[(1.5, (40, 8), 11.4)]], load=1e-6))
    data = jd.Trajectory(log.ts, log.xs + 70, log.us + 40)
    plant = jd.identify(data).plant
    assert abs(plant.y_op - 70) < 0.5 and abs(plant.y_op - 70 - 1.5 * (plant.u_op - 40)) < 0.01
    moved = jd.identify(data, setpoint=73).plant
    assert_allclose([moved.y_op, moved.u_op], [[73], [42]], atol=0.02)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_given_order_is_kept(order):
    assert jd.identify(logged(TWO_LAGS), order=order, throw=False).plant.n == order


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda u: 0 * u, {}, "never changes"),
        (lambda u: u[::-1], {}, "no measurable effect"),
        (lambda u: u, {"max_tau": 3}, "Raise max_tau"),
        (lambda u: u, {"order": 0}, "order must be"),
        (lambda u: u, {"order": 2, "method": "state"}, "Leave out order"),
    ],
)
def test_a_refusal_names_its_cause(change, options, message):
    log = logged(TWO_LAGS)
    with pytest.raises(jd.JaxdelayError, match=message):
        jd.identify(dataclasses.replace(log, us=change(log.us)), **options)
