import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import scipy.optimize
import scipy.signal

import jaxdelay as jd


def dead_time(a, tau):
    return jd.DelaySystem(a, tau=tau, Bd=1)


@hypothesis.given(st.floats(-0.9, 0.9), st.floats(-5, 5), st.floats(0, 0.99))
def test_the_scalar_critical_delay_has_its_closed_form(ratio, exponent, share):
    k = 10**exponent
    expected = np.arccos(ratio) / (k * np.sqrt(1 - ratio**2))
    start = max(share, 1e-3) * expected
    assert jd.critical_delay(dead_time(ratio * k, start), k) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    ("plant", "gain", "expected"),
    [
        (dead_time(0, 0.1), 1, np.pi / 2),
        (dead_time(1, 0.1), 1 + np.sqrt(2), 0.520494),
        (dead_time(-2, 0.1), 1, np.inf),
        (dead_time(-1, 0.1), 1, np.inf),
        (jd.DelaySystem(0, tau=0, Ad=-1), None, np.pi / 2),
        (jd.DelaySystem(np.diag([-2, -0.9]), tau=0.1, Ad=[[-1, 0], [-1, -1]]), None, 6.17258),
    ],
)
def test_known_critical_delays(plant, gain, expected):
    assert jd.critical_delay(plant, gain) == pytest.approx(expected, rel=1e-6)


def test_the_first_of_several_crossovers_decides():
    numerator = 0.25 * np.polymul([30, 0.6], [0.04, 0.0001, 1.1])
    A, B, C, _ = scipy.signal.tf2ss(numerator, np.polymul([1, 0.03, 254.9], [1, 1, 0.25]))
    plant = jd.DelaySystem(A, tau=0.01, Bd=B)
    assert jd.critical_delay(plant, C) == pytest.approx(0.108309, abs=1e-6)


def lobes(tau, w):
    return jd.DelaySystem([[0, 1], [-1 - w, -0.1]], tau=tau, Ad=[[0, 0], [w, 0]])


@pytest.mark.parametrize(("w", "start", "lobe"), [(0.3, 0.5, 0), (0.3, 6.5, 1), (0.105 + 1e-7, 0.5, 0)])
def test_a_lobe_is_met_from_a_later_window_and_at_its_very_tip(w, start, lobe):
    omega = np.sqrt(np.roots([1, 0.01 - 2 * (1 + w), 1 + 2 * w]).max())
    phase = -np.angle(1 + w - omega**2 + 0.1j * omega) % (2 * np.pi)
    assert jd.critical_delay(lobes(start, w)) == pytest.approx((phase + 2 * np.pi * lobe) / omega, rel=1e-8)


def test_below_the_lobes_no_delay_destabilises():
    assert jd.critical_delay(lobes(0.5, 0.105 - 1e-7)) == np.inf


def test_incommensurate_delays_grow_in_proportion():
    def plant(h):
        return jd.DelaySystem(-1, tau=[h / np.sqrt(2), h], Ad=[-0.7, -0.6])

    critical = jd.critical_delay(plant(0.1))
    assert jd.spectral_abscissa(plant(critical)) == pytest.approx(0, abs=1e-12)
    assert all(jd.spectral_abscissa(plant(h)) < 0 for h in np.linspace(0.1, 0.99 * critical, 10))


def test_an_unstable_loop_has_no_margins():
    with pytest.raises(jd.JaxdelayError, match="unstable already"):
        jd.critical_delay(dead_time(0, 2), 1)
    assert np.isnan(jd.margins(dead_time(0, 2), 1, throw=False)).all()


def test_the_margins_of_a_delayed_unstable_pole_have_their_closed_form():
    crossover = np.sqrt(2**2 - 1)
    lag = np.arctan(crossover) - 0.3 * crossover
    turned = scipy.optimize.brentq(lambda omega: np.arctan(omega) - 0.3 * omega, 1, 10, xtol=1e-14)
    expected = 0.5, np.hypot(1, turned) / 2, np.degrees(lag), lag / crossover, crossover
    assert jd.margins(dead_time(1, 0.3), 2) == pytest.approx(expected, rel=1e-10)


def test_with_two_inputs_the_weaker_loop_sets_each_margin():
    both = jd.margins(jd.DelaySystem(np.diag([1, 0]), tau=0.3, Bd=np.eye(2)), np.diag([2, 3.0]))
    alone = np.array([jd.margins(dead_time(1, 0.3), 2), jd.margins(dead_time(0, 0.3), 3)])
    assert both[:4] == pytest.approx([alone[:, 0].max(), *alone[:, 1:4].min(0)], rel=1e-9)


@pytest.mark.slow
def test_a_controller_with_memory_stays_fixed_while_the_delay_grows():
    plant = dead_time(1, 0.5)
    controller = jd.lqr(plant, 1, 1).controller
    critical = jd.critical_delay(plant, controller, basis_size=24)
    margins = jd.margins(plant, controller, basis_size=24)
    assert margins.delay == pytest.approx(critical - 0.5, rel=1e-10)
    # The predictor's loop is (s - 1) + k (1 - exp((1 - s) / 2)) + k exp(1/2 - s tau), with k = 1 + √2.
    k, s = 1 + np.sqrt(2), 1j * margins.crossover
    assert abs(s - 1 + k * (1 - np.exp((1 - s) / 2)) + k * np.exp(0.5 - s * critical)) < 1e-9


def test_frequency_responses_are_exact_at_any_frequency():
    plant, Q, R, _ = jd.examples.chatter()
    omega = np.geomspace(1e-2, 1e5, 40)
    s = 1j * omega
    G = np.stack([s**0, s], 1) / (2 * s**2 + 0.2 * s + 18 - 8 * np.exp(-1.3 * s))[:, None]
    np.testing.assert_allclose(jd.frequency_response(plant, omega)[..., 0], G, rtol=1e-10)
    controller = jd.lqr(plant, Q, R).controller
    L = np.asarray(jd.frequency_response(plant, omega, controller, loop=True))[:, 0]
    np.testing.assert_allclose(abs(1 + L[:, 0]) ** 2 - 1, 100 * (abs(G) ** 2).sum(1), rtol=1e-5)
    np.testing.assert_allclose(
        jd.frequency_response(plant, omega, controller)[..., 0], G / (1 + L), rtol=1e-10
    )


@pytest.mark.parametrize("shape", [(), (0,), (3, 400)])
def test_a_predictors_response_is_that_without_delay_at_frequencies_of_any_shape(shape):
    plant, omega = dead_time(1, 0.5), np.random.default_rng(0).uniform(0, 30, shape)
    response = jd.frequency_response(plant, omega, jd.lqr(plant, 1, 1).controller)
    np.testing.assert_allclose(
        response[..., 0, 0], np.exp(-0.5j * omega) / (1j * omega + np.sqrt(2)), rtol=1e-9
    )
