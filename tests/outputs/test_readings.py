"""Bad readings are left out and counted, and good ones never are."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxdelay as jd
from benchmarks.processes import experiment
from jaxdelay.data.readings import screened
from tests.learning.logs import CUTTING, cutting, kick, noisy

from .logs import logged, numbers, process

LOG = logged(process([[(1.5, (40, 8), 11.4)]], load=0.05))


def spoilt(log, kind):
    xs, us, rows = (
        log.xs.copy(),
        log.us.copy(),
        np.random.default_rng(0).choice(len(log.ts), 20, replace=False),
    )
    match kind:
        case "spikes":
            xs[rows, 0] += xs[:, 0].std() * np.linspace(1, 30, 20) * (-1) ** rows
        case "one sentinel":
            xs[700, 0] = -999
        case "an outage":
            xs[700:900, 0] = us[1500, 0] = -9999
        case "stuck":
            xs[1000:1250, 0] = xs[999, 0]
        case "clipped":
            xs[:, 0] = np.minimum(xs[:, 0], np.quantile(xs[:, 0], 0.9))
    return dataclasses.replace(log, xs=xs, us=us)


COUNTS = {"spikes": (20, 0, 0), "one sentinel": (0, 1, 0), "an outage": (0, 201, 0), "stuck": (0, 0, 250)}


@pytest.mark.parametrize("kind", [*COUNTS, "clipped"])
def test_the_fit_of_a_spoilt_log_is_that_of_the_good_one(kind):
    fit = jd.identify(spoilt(LOG, kind))
    assert_allclose(numbers(fit.elements[0]), numbers(jd.identify(LOG).elements[0]), rtol=0.05)
    assert fit.bad_readings[:3] == COUNTS[kind] if kind in COUNTS else 250 < fit.bad_readings.stuck <= 300
    assert f"left out: {sum(fit.bad_readings)} " in str(fit)


@pytest.mark.parametrize("kind", COUNTS)
def test_the_state_route_leaves_them_out_too(kind):
    design = jd.learn(spoilt(noisy(cutting(), 0.01), kind), 1.3, *CUTTING[1:3])
    assert (design.report.route, design.report.bad_readings[:3]) == ("state", COUNTS[kind])
    assert kick(design) < 1e-4 and "bad readings" in str(design.report)


@given(st.integers(0, 10**6), st.sampled_from([1e-9, 0.01, 0.1, 0.3]), st.sampled_from([1, 3, 12]))
def test_a_coarse_or_slow_sensor_is_not_at_fault(seed, resolution, interval):
    ts, ys, us = experiment(seed, samples=1200)[1]
    log = jd.Trajectory(ts, (np.round(ys / resolution) * resolution)[::interval].repeat(interval, 0), us)
    assert not any(screened([log])[1][:3])


def test_a_pulse_or_a_level_of_999_in_an_input_is_kept():
    for us in 999.0 * (LOG.us > 0), 500 * (LOG.us + 2).round(), LOG.us + 50 * (LOG.ts == 100)[:, None]:
        assert not any(screened([dataclasses.replace(LOG, us=us)])[1])


def test_a_sensor_that_is_mostly_missing_is_named():
    with pytest.raises(jd.JaxdelayError, match="Only 500 of a run's 3,000 rows are usable"):
        jd.identify(dataclasses.replace(LOG, xs=np.where(LOG.ts[:, None] < 500, LOG.xs, -999)))
