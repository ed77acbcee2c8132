import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import jaxdelay as jd

PLANT, Q, R, _ = jd.examples.chatter()


def test_without_delayed_terms_tuning_recovers_the_riccati_gain_from_an_unstable_start():
    design = jd.tune(jd.DelaySystem(PLANT.A, PLANT.B, tau=1), Q, R, initial=[-30, -5])
    expected = PLANT.B.T @ scipy.linalg.solve_continuous_are(PLANT.A, PLANT.B, Q, R)
    np.testing.assert_allclose(design.controller.K0, expected, rtol=1e-8)
    assert abs(design.report.excess) < 1e-12 and "unstable" in str(design.report)


def cost(gain):
    return float(jd.cost(PLANT, gain, Q, R, [1, 1]))


def test_on_chatter_it_beats_the_lqr_that_ignores_the_delay_and_a_simplex_search():
    design = jd.tune(PLANT, Q, R, history=[1, 1])
    ignorant = PLANT.B.T @ scipy.linalg.solve_continuous_are(PLANT.A + PLANT.Ad[0], PLANT.B, Q, R)
    simplex = scipy.optimize.minimize(cost, ignorant[0], method="Nelder-Mead", options={"xatol": 1e-5})
    assert design.report.cost < 0.99 * cost(ignorant)
    np.testing.assert_allclose(design.controller.K0[0], simplex.x, rtol=1e-5)
    assert design.report.excess == pytest.approx(simplex.fun / 163.73895504 - 1, rel=1e-6)


def test_a_mask_keeps_entries_at_zero():
    (gain,) = jd.tune(PLANT, Q, R, history=[1, 1], initial=[0, 0], mask=[False, True]).controller.K0
    line = scipy.optimize.minimize_scalar(lambda k: cost([0, k]), bounds=(3, 30), method="bounded")
    assert gain[0] == 0 and gain[1] == pytest.approx(line.x, rel=1e-5)


def test_a_bound_on_ms_gives_the_cheapest_gain_within_it():
    def sensitivity(gain):
        s = 1j * np.linspace(0, 12, 4000)
        plant = 2 * s**2 + 0.2 * s + 18 - 8 * np.exp(-1.3 * s)
        return abs(plant / (plant + gain[0] + gain[1] * s)).max()

    # With so dear an input the best gain only just stabilises.
    free, bounded = (jd.tune(PLANT, Q, 1e3, history=[1, 1], max_sensitivity=Ms) for Ms in (9, 1.02))
    gain = np.asarray(bounded.controller.K0[0])
    assert free.report.sensitivity > 1.03 and sensitivity(gain) == pytest.approx(1.02, abs=1e-4)
    rivals = [gain + step for step in 0.05 * np.random.default_rng(0).normal(size=(30, 2))]
    costs = [jd.cost(PLANT, one, Q, 1e3, [1, 1]) for one in rivals if sensitivity(one) <= 1.02]
    assert len(costs) > 3 and free.report.cost < bounded.report.cost < min(costs)


def test_the_gain_does_not_depend_on_units():
    D, time = np.array([1e4, 1e-3]), 1e-4
    A, Ad = (matrix * D[:, None] / D / time for matrix in (PLANT.A, PLANT.Ad))
    scaled = jd.DelaySystem(A, PLANT.B * D[:, None] / time, tau=PLANT.tau * time, Ad=Ad)
    gain = jd.tune(scaled, 100 / D**2, R, history=D, initial=[0, 0]).controller.K0 * D
    np.testing.assert_allclose(gain, jd.tune(PLANT, Q, R, history=[1, 1]).controller.K0, rtol=1e-7)


@pytest.mark.parametrize(
    ("mask", "cause"), [([0, 0], "No stabilising"), ([2, 1], "True and False"), ([1], "shape")]
)
def test_a_refusal_names_its_cause(mask, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.tune(PLANT, Q, R, history=[1, 1], mask=mask)
