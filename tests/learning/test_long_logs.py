import dataclasses

import jax
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import jaxdelay as jd
from benchmarks import logs
from jaxdelay.data.resampling import Stretch, even_stretches
from jaxdelay.learning.log.cells import decimate
from jaxdelay.learning.log.moments import over_log
from jaxdelay.learning.log.windows import Windows
from jaxdelay.learning.models.regression import lag_sums, lag_taps
from tests.learning.logs import cutting


def noise(seed, samples):
    xs, us = np.hsplit(np.random.default_rng(seed).normal(size=(samples, 3)), [2])
    return Stretch(xs, us, us)


@given(st.integers(100, 100_000), st.integers(1, 4))
def test_filtering_in_pieces_equals_one_convolution(samples, level):
    stretch, factor = noise(samples, samples), 2**level
    spline = np.polynomial.polynomial.polypow(np.ones(factor) / factor, 4)
    expected = np.convolve(stretch.xs[2:-1, 1], np.r_[0, 0, 0, spline], "valid")[::factor]
    cells = decimate([stretch], level)
    np.testing.assert_allclose(cells.rows[0][1, cells.stretch == 0], expected, atol=1e-13)


@given(st.lists(st.integers(16, 9000), min_size=1, max_size=3))
def test_sums_over_blocks_count_each_window_once_and_none_across_a_gap(lengths):
    stretches = [noise(k, length) for k, length in enumerate(lengths)]
    windows, lags = Windows(np.float64(1 / 50), np.float64(0.5)), np.array([0, 0.4, 1])
    tap = np.asarray(lag_taps(windows, lags))[:75, 1]  # a span and a width
    means = [scipy.signal.correlate(s.xs[2:-1, 0], tap, "valid")[::4] for s in stretches if len(s.xs) > 77]
    products = over_log(lag_sums, decimate(stretches, 0), windows, lags).products
    assert products[0, 0] == sum(map(len, means))
    assert products[5, 5] == pytest.approx(sum(mean @ mean for mean in means), rel=1e-10)


def test_a_long_uneven_log_is_resampled_without_seams():
    ts = 0.01 * (np.arange(70_000) + np.random.default_rng(0).uniform(-0.3, 0.3, 70_000))
    (stretch,), dt, _ = even_stretches([jd.Trajectory(ts, np.sin(ts), np.cos(ts))], 1.0)
    np.testing.assert_allclose(stretch.xs[:, 0], np.sin(ts[0] + dt * np.arange(70_000)), atol=1e-8)


def test_a_log_of_another_length_compiles_nothing(caplog):
    def both(samples):
        plant, log = logs.random_log(2, 1, 0.01, samples)
        assert logs.excess(plant, jd.learn(log, 1, 1, 1).controller) < 1e-8
        assert jd.identify(log, max_tau=1.7).plant.tau[0] == pytest.approx(1, abs=1e-6)

    both(9000)
    with jax.log_compiles():
        for samples in 2000, 300_000:
            both(samples)
    assert not caplog.records


def test_a_log_that_a_traced_function_closes_over_is_surveyed_as_in_a_plain_call():
    log = cutting()
    traced = jax.eval_shape(lambda Q: jd.learn(log, 1.3, Q, 1, throw=False).controller, 100.0)
    assert not traced.Ku.basis.size and traced.plant.tau.shape == (1,)


@pytest.mark.slow
def test_eight_states_and_three_inputs():
    plant, log = logs.random_log(8, 3, 0.01, 6000, seed=1)
    assert logs.excess(plant, jd.learn(log, 1, 1, 1).controller) < 1e-5


@pytest.mark.parametrize(
    ("states", "inputs", "options", "limit"),
    [
        (150, 1, {}, "limit is 100 channels"),
        (40, 1, {"basis_size": 48}, '"paired" is 1,500'),
        (90, 1, {"tau": [0.2, 0.5, 1]}, '"paired" is 1,500'),
        (8, 1, {"basis_size": 8, "method": "paper"}, '"paper" is 64'),
        (1, 99, {"basis_size": 48}, "channels times functions is 4,000"),
    ],
)
def test_too_large_a_request_is_refused_before_anything_is_compiled(states, inputs, options, limit, caplog):
    log = dataclasses.replace(cutting(), xs=np.ones((4001, states)), us=np.ones((4001, inputs)))
    with jax.log_compiles(), pytest.raises(jd.JaxdelayError, match=limit):
        jd.learn(**{"data": log, "tau": 1, "Q": 1, "R": 1} | options)
    assert not caplog.records
