import dataclasses

import numpy as np
import pytest

import jaxdelay as jd
from benchmarks import campaign
from tests.learning.logs import CHATTER, CUTTING, chatter, cutting, noisy, probe, rows


def with_input(us):
    return dataclasses.replace(cutting(), us=us)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (lambda: rows(cutting(), slice(10)), "too short"),
        (lambda: rows(cutting(), slice(330)), "too short"),
        (lambda: with_input(np.ones(4001)), "never changes"),
        (lambda: with_input(-cutting().xs @ CUTTING.initial.T), "only follows the states"),
        (lambda: probe(CUTTING.plant, count=1, gain=CUTTING.initial), "single sinusoid"),
        (lambda: with_input(probe(CUTTING.plant, seed=1).us), "no measurable effect"),
        (lambda: noisy(dataclasses.replace(cutting(), xs=cutting().xs * [0, 1]), 0.1), "does not move"),
    ],
)
def test_a_useless_log_is_refused_with_its_cause(log, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.learn(log(), 1.3, 100, 1, basis_size=8)


def test_too_small_a_delay_is_refused():
    for log in cutting(), chatter():
        with pytest.raises(jd.JaxdelayError, match="tau"):
            jd.learn(log, 0.4, 100, 1, basis_size=8)


def test_a_mode_out_of_reach_is_named():
    ts = cutting().ts
    log = jd.Trajectory(
        ts,
        np.c_[probe(jd.DelaySystem(-1, 1, tau=1.3, Ad=0.5)).xs, np.exp(0.1 * ts)],
        probe(jd.DelaySystem(-1, 1, tau=1.3, Ad=0.5)).us,
    )
    with pytest.raises(jd.JaxdelayError, match=r"cannot be stabilised|too uncertain"):
        jd.learn(log, 1.3, 100, 1, basis_size=8)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": np.ones((9, 2))}, "Trajectory"),
        ({"data": jd.Trajectory([0, 1], [0, 1])}, "no inputs"),
        ({"tau": -1}, "negative delay"),
        ({"tau": np.nan}, "NaN"),
        ({"Q": [1, -1]}, "Q must be positive semidefinite"),
        ({"Q": np.eye(3)}, "shape"),
        ({"R": 0}, "R must be positive definite"),
        ({"initial": [1, 2, 3]}, "shape"),
        ({"basis_size": 10**6}, "from 1 to 48"),
        ({"method": "best"}, "paired, paper"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.learn(**{"data": chatter(), "tau": 1.3, "Q": CHATTER.Q, "R": 1} | change)


@pytest.mark.slow
def test_no_accepted_controller_of_a_small_campaign_destabilises():
    def learn(case):
        return jd.learn(
            case.log, case.tau, 1, case.R, basis_size=8, delayed_input=case.kind == "input delay" or None
        ).controller

    cases = [campaign.draw(seed, shape=(2, 1)) for seed in range(42)]
    cases = [case._replace(log=rows(case.log, slice(2000))) for case in cases]
    excess = np.array([campaign.judged(learn, case) for case in cases])
    good = np.array([case.kind in campaign.WELL_PROBED for case in cases])
    assert not np.isinf(excess).any()
    assert np.isfinite(excess[good]).mean() >= 0.95
    assert np.nanmedian(excess[good]) < 1e-4


@pytest.mark.slow
def test_large_cancelling_terms_do_not_beat_the_true_structure():
    """With many states and a short delay, x(t - tau) is nearly a combination of the other regressors."""
    assert campaign.judged(campaign.default, campaign.draw(832)) < 1e-5
    assert campaign.judged(campaign.identify_then_lqr, campaign.draw(192)) < 1e-8


def test_a_safe_controller_that_is_far_from_the_optimum_is_refused():
    with pytest.raises(jd.JaxdelayError, match="over twice the optimum"):
        campaign.paired(campaign.draw(5373))


@pytest.mark.slow
def test_extra_terms_that_hide_too_short_a_delay_are_not_trusted():
    case = campaign.draw(9391)
    with pytest.raises(jd.JaxdelayError, match="standard errors from instability"):
        jd.policy_iteration(jd.integrals(case.log, case.tau), 1, case.R)
