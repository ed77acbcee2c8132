import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from tests.learning.logs import CHATTER, CUTTING, chatter, cutting, kick, noisy, rows


def algorithm_1(log, initial=CUTTING.initial, **options):
    return jd.learn(log, 1.3, 100, 1, method="paper", initial=initial, **{"basis_size": 4} | options)


def test_four_basis_functions_reach_the_optimum_after_a_kick():
    assert kick(algorithm_1(cutting(0.001))) < 1e-6


def test_the_papers_sensor_noise_costs_little():
    for seed in range(3):
        assert kick(algorithm_1(noisy(cutting(0.001), 0.2**0.5, seed))) < 1e-3


def test_the_iterates_follow_the_model_based_ones():
    learned, exact = algorithm_1(cutting()), jd.lqr(*CUTTING[:3], initial=CUTTING.initial, basis_size=12)
    kicked = [
        [jd.cost(CUTTING.plant, law, 100, 1, [0, 0], x0=[0, 1], basis_size=12) for law in design.iterates[:4]]
        for design in (learned, exact)
    ]
    np.testing.assert_allclose(*kicked, rtol=1e-3)
    np.testing.assert_allclose(learned.iterates[0].K0, CUTTING.initial)


@pytest.mark.slow
def test_the_size_and_the_first_gain_may_be_left_open():
    assert kick(algorithm_1(chatter(), None, basis_size=None), CHATTER) < 1e-6


def test_a_destabilising_first_gain_is_refused():
    with pytest.raises(jd.JaxdelayError, match="first gain"):
        algorithm_1(chatter(), [[0, 0]])


def test_too_few_windows_fail_the_excitation_check():
    with pytest.raises(jd.JaxdelayError, match="full rank"):
        algorithm_1(rows(cutting(), slice(900)))


def test_the_paired_method_also_keeps_its_iterates():
    design = jd.learn(cutting(), 1.3, 100, 1, initial=CUTTING.initial)
    costs = [float(value(np.ones(2))) for value in design.iterates.values]
    assert len(costs) > 3 and (np.diff(costs) < 1e-6).all()
    assert costs[0] == pytest.approx(232.732, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"basis_size": 4, "method": "paper", "rule": "simpson", "window": lambda s: 1.0, "width": 0.5},
        {"basis": lambda theta: [1, theta, theta**2, np.sin(theta)], "rule": "midpoint"},
        {
            "basis_size": 4,
            "rule": "trapezoid",
            "window": lambda s: jnp.cos(np.pi * s / 2) ** 2,
            "width": 0.8,
            "safeguards": jd.Safeguards(False, 0.1, False, False, False, False),
        },
    ],
)
@pytest.mark.slow
def test_a_researcher_can_change_the_basis_the_windows_and_the_rule(options):
    design = jd.policy_iteration(
        jd.integrals(cutting(), 1.3, **options), 100, 1, initial=CUTTING.initial, delta=1e-3
    )
    assert kick(design) < 1e-4


def test_value_iteration_needs_no_first_gain_on_an_unstable_plant():
    design = jd.learn(chatter(), 1.3, 100, 1, method="value", basis_size=4)
    values = [float(value.P0[1, 1]) for value in design.iterates.values]
    assert (
        kick(design, CHATTER) < 1e-4
        and not design.iterates[0].K0.any()
        and values[0] < values[1] < values[-1]
    )


def test_the_gain_owes_nothing_to_the_model():
    """Another model changes the verdict, and not the gain."""
    built = jd.integrals(noisy(chatter(), 0.05), 1.3, method="paper", basis_size=4)
    wrong = eqx.tree_at(
        lambda built: built.summary.found.model.regression.theta, built, replace_fn=jnp.negative
    )
    right, refused = (jd.policy_iteration(one, 100, 1, throw=False) for one in (built, wrong))
    assert right.result.ok and not refused.result.ok and right.report.rank_condition.holds
    np.testing.assert_array_equal(right.controller.K1.weights, refused.controller.K1.weights)


def test_further_runs_complete_the_rank():
    built = jd.integrals(rows(cutting(), slice(900)), 1.3, method="paper", basis_size=4)
    assert not built.rank_condition(100, 1, CUTTING.initial).holds
    built = built.extended(rows(cutting(), slice(900, None)))
    assert kick(jd.policy_iteration(built, 100, 1, initial=CUTTING.initial)) < 1e-5


def test_too_small_a_basis_never_gives_an_absurd_gain():
    built = jd.integrals(chatter(), 1.3, method="paper", basis_size=4)
    for size in 1, 2:
        design = jd.policy_iteration(built.resized(size), 100, 1, throw=False)
        assert not design.result.ok or kick(design, CHATTER) < 1
