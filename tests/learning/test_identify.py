import numpy as np
import pytest

import jaxdelay as jd
from benchmarks.truth import true_excess
from tests.learning.logs import CHATTER, CUTTING, cutting, excess, noisy, probe
from tests.reference import shared


def designed(fit):
    return jd.lqr(fit.plant, 100, 1, basis_size=12)


def test_a_clean_log_gives_the_plant_and_its_delay_exactly():
    plant = jd.identify(cutting()).plant
    for name in "A", "B", "Ad", "Bd", "tau":
        np.testing.assert_allclose(getattr(plant, name), getattr(CUTTING.plant, name), atol=1e-5)


def test_the_standard_errors_cover_the_scatter():
    fits = [jd.identify(noisy(cutting(), 0.1, seed), max_tau=2) for seed in range(10)]
    for name, index in ("tau", 0), ("A", (1, 0)), ("B", (1, 0)):
        misses = [
            (getattr(f.plant, name) - getattr(CUTTING.plant, name))[index] / getattr(f.errors, name)[index]
            for f in fits
        ]
        assert 0.2 < np.sqrt(np.mean(np.square(misses))) < 2


def test_the_rig_log_gives_its_delay_and_only_the_true_terms():
    fit = jd.identify(jd.read_log(shared("logs/chatter_rig.csv"), states=[1, 2], inputs=3), max_tau=2)
    assert fit.plant.tau[0] == pytest.approx(1.3, rel=2e-3)
    assert (fit.plant.Ad != 0).tolist() == [[[False, False], [True, False]]]
    assert fit.hold and not fit.disturbed and not fit.plant.delayed_input
    assert excess(designed(fit), CHATTER) < 1e-4


@pytest.mark.slow
def test_a_disturbance_under_feedback_does_not_bias_the_controller():
    def shaken(seed):
        pushes = 7.5 * np.random.default_rng(seed).normal(size=(6001, 1))
        return noisy(
            probe(CHATTER.plant, dt=0.01, duration=60, seed=seed, gain=CHATTER.initial, disturbance=pushes),
            0.03,
        )

    fit = jd.identify(shaken(0), 1.3)
    assert fit.disturbed
    assert excess(designed(fit), CHATTER) < 5e-3
    # The disturbance is as strong as the probe, so single logs scatter.
    excesses = [excess(jd.learn(shaken(seed), 1.3, 100, 1, basis_size=8), CHATTER) for seed in range(7)]
    assert np.median(excesses) < 5e-3 and max(excesses) < 2e-2


def heater(name):
    return jd.read_log(shared(f"measured/heater_{name}.csv"), states="T1", inputs="Q1")


def test_a_measured_heater_shows_its_dead_time():
    fit = jd.identify(heater("sine"), max_tau=30)
    assert 14 < fit.plant.tau[0] < 18 and not fit.plant.Ad.any()
    assert fit.simulation_error[0] < 0.3
    assert "simulation error" in str(fit)


def test_one_sinusoid_is_too_little_for_two_states():
    with pytest.raises(jd.JaxdelayError, match="single sinusoid"):
        jd.identify(probe(CUTTING.plant, count=1, gain=CUTTING.initial), max_tau=2)


def test_a_constant_input_is_refused():
    with pytest.raises(jd.JaxdelayError, match="never changes"):
        jd.identify(heater("constant"), max_tau=30)


def test_an_unstable_plant_with_dead_time_is_learned():
    plant = jd.DelaySystem(1, tau=0.5, Bd=1)
    design = jd.learn(probe(plant), 0.5, 1, 1)
    assert design.report.delayed_input
    assert true_excess(plant, design.controller, np.eye(1), np.eye(1)) < 1e-8
