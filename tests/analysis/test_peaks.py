"""Ms, Mt, the disk margin and the peak gain, and the margins beside python-control's."""

import control
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jaxdelay as jd

s = control.tf("s")


def test_the_published_loops_have_their_margins():
    found = jd.margins(jd.from_control(1 / (4 * s + 1), 1), jd.pid(2, 0.5))
    assert (found.sensitivity, found.disk) == pytest.approx((1.59049, 0.88325), abs=1e-5)
    assert jd.margins(jd.from_control(2 / (5 * s + 1), 1), 1 + 0.2 / s).gain_up == pytest.approx(np.pi / 0.8)
    assert "61.35° at 0.5 " in str(found) and "+9.9 dB" in str(found) and "float" not in repr(found)


@hypothesis.given(st.integers(0, 1000))
def test_without_delay_the_margins_are_python_controls(seed):
    rng = np.random.default_rng(seed)
    G = control.zpk([], -(10 ** rng.uniform(-1, 1, 4)), 1)
    C = 10 ** rng.uniform(-0.5, 1) / G(0).real * (1 + rng.uniform(0.01, 0.3) / s)
    found, L = jd.margins(jd.from_control(G, 0), C, allow_unstable=True), C * G
    gain, phase, distance, _, crossover, _ = control.stability_margins(L)
    assert (found.gain_up, found.phase, found.crossover) == pytest.approx((gain, phase, crossover), rel=1e-7)
    if gain > 1:
        omega = np.geomspace(1e-5, 100, 100_000)
        S = 1 / (1 + L(1j * omega))
        expected = 1 / distance, abs(1 - S).max(), 1 / abs(S - 0.5).max()
        assert (found.sensitivity, found.complementary, found.disk) == pytest.approx(expected, rel=1e-4)


def test_an_unstable_loop_has_negative_margins_on_request():
    plant = jd.from_control(50 / (5 * s**3 + 10.25 * s**2 + 6.25 * s + 1), 0)
    with pytest.raises(jd.JaxdelayError, match="allow_unstable"):
        jd.margins(plant, 1)
    found = jd.margins(plant, 1, allow_unstable=True)
    # Routh's criterion gives the gain.
    assert found[:3] == pytest.approx((0, (10.25 * 6.25 / 5 - 1) / 50, -35.062), rel=1e-5)
    assert found.delay < 0 and (found.sensitivity, found.disk) == (np.inf, 0) and "unstable" in str(found)


@pytest.mark.parametrize("gain", [0.5, 30])
def test_an_unstable_loop_is_told_the_gains_that_would_stabilise_it(gain):
    plant = jd.DelaySystem(1, tau=0.3, Bd=1)
    found, stable = jd.margins(plant, gain, allow_unstable=True), jd.margins(plant, 2)
    assert gain * np.array(found[:2]) == pytest.approx(2 * np.array(stable[:2]))


@hypothesis.given(st.integers(0, 1000), st.integers(1, 3))
def test_the_peaks_of_several_loops_are_those_of_a_fine_grid(seed, m):
    rng = np.random.default_rng(seed)
    (A, Ad), B, C = 0.3 * rng.normal(size=(2, 3, 3)), rng.normal(size=(3, m)), rng.normal(size=(m, 3))
    plant, K = jd.DelaySystem(A - 3 * np.eye(3), tau=2, Ad=Ad, Bd=B, C=C), 0.1 * rng.normal(size=(m, m))
    at = 1j * np.linspace(0, 8, 3000)[:, None, None]
    G = C @ np.linalg.solve(at * np.eye(3) - plant.A - np.exp(-2 * at) * Ad, np.exp(-2 * at) * B)
    S, found = np.linalg.inv(np.eye(m) + K @ G), jd.margins(plant, jd.pid(K))
    peaks = [np.linalg.norm(one, 2, (1, 2)).max() for one in (G, G @ S, S, np.eye(m) - S, S - np.eye(m) / 2)]
    gains = jd.peak_gain(plant), jd.peak_gain(plant, jd.pid(K))
    assert (*gains, found.sensitivity, found.complementary, 1 / found.disk) == pytest.approx(peaks, rel=1e-4)


@hypothesis.given(st.floats(-6, -1), st.floats(-4, 4), st.floats(-2, 3))
def test_a_resonance_is_found_however_sharp_and_in_any_unit(exponent, rate, turns):
    damping, omega = 10**exponent, 10**rate
    A = omega * np.array([[0, 1], [-1, -2 * damping]])
    plant = jd.DelaySystem(A, tau=10**turns / omega, Bd=[0, omega], C=[1, 0])
    assert jd.peak_gain(plant) == pytest.approx(1 / (2 * damping * np.sqrt(1 - damping**2)), rel=1e-8)


def test_a_resonance_that_the_delay_makes_is_found():
    # x' = -x(t - tau) + u has the roots ±i at tau = π/2, whose real part grows by 1 / (1 + π²/4) with tau.
    plant = jd.DelaySystem(0, 1, tau=np.pi / 2 - 1e-6, Ad=-1)
    assert jd.peak_gain(plant) == pytest.approx(1e6 * np.hypot(1, np.pi / 2), rel=1e-5)
    assert jd.peak_gain(plant.replaced(tau=np.pi / 2 + 1e-6)) == np.inf


@pytest.mark.parametrize(("headway_gain", "stable"), [(0.02, True), (0.15708, False)])
def test_a_driver_is_string_stable_if_the_gain_from_the_speed_ahead_never_passes_one(headway_gain, stable):
    Ad = [[0, 0], [headway_gain, -0.3]]
    driver = jd.DelaySystem([[0, -1], [0, 0]], [1, 0], tau=1.2, Ad=Ad, Bd=[0, 0.2], C=[0, 1])
    at = 1j * np.linspace(0, 2, 20_000)
    expected = abs((0.2 * at + headway_gain) / (at**2 * np.exp(1.2 * at) + 0.3 * at + headway_gain)).max()
    assert jd.peak_gain(driver) == pytest.approx(expected) and (expected < 1 + 1e-12) == stable
