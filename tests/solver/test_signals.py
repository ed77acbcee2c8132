"""Signals and the probing input."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdelay as jd

TS = np.array([0.0, 0.5, 2.0, 2.25])
VALUES = st.lists(st.floats(-10, 10), min_size=4, max_size=4)


@given(VALUES, st.floats(-1, 3))
def test_a_signal_joins_its_samples_by_straight_lines(values, t):
    assert jd.Signal(TS, values)(t) == pytest.approx(np.interp(t, TS, values), abs=1e-12)


def test_a_held_signal_takes_each_value_from_its_own_time_on():
    u = jd.Signal(TS, [1, 2, 3, 4], hold=True)
    assert u([-1, 0, 0.49, 0.5, 2.1, 9]).tolist() == [1, 1, 1, 2, 3, 4]
    assert u.jumps.tolist() == TS.tolist()


def test_a_repeated_time_is_a_jump():
    assert jd.Signal([0, 1, 1, 2], [0, 1, 5, 7])([0.5, 1, 1.5]).tolist() == [0.5, 5, 6]


def test_the_shape_of_the_times_comes_before_that_of_the_values():
    assert jd.Signal(TS, np.zeros((4, 3)))(np.zeros((5, 2))).shape == (5, 2, 3)


def test_a_signal_can_be_built_and_differentiated_under_jit():
    slopes = jax.jit(jax.grad(lambda values, t: jd.Signal(TS, values)(t), (0, 1)))(np.arange(4.0), 1.0)
    np.testing.assert_allclose(np.append(*slopes), [0, 2 / 3, 1 / 3, 0, 2 / 3])


@pytest.mark.parametrize(
    ("ts", "values", "words"),
    [([1, 0], [0, 0], "must not decrease"), ([0, 1], [0], "one row for each"), ([0], [np.nan], "NaN")],
)
def test_bad_samples_are_refused(ts, values, words):
    with pytest.raises(jd.JaxdelayError, match=words):
        jd.Signal(ts, values)


def test_a_multisine_is_the_sum_of_its_sinusoids_and_follows_its_seed():
    u = jd.multisine(3, 2, amplitude=[1, 5], max_frequency=4, count=7)
    assert np.abs(u.frequencies).max() <= 4
    np.testing.assert_allclose(u(0.8), [1, 5] * np.sin(0.8 * u.frequencies).sum(1))
    assert (jd.multisine(jax.random.key(3), 2, max_frequency=4, count=7).frequencies == u.frequencies).all()
    with pytest.raises(jd.JaxdelayError, match="max_frequency"):
        jd.multisine(0, max_frequency=0)
