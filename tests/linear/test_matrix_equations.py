import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import scipy.linalg

import jaxdelay as jd
from jaxdelay.linear import matrix_equations
from jaxdelay.linear.lifting import lift
from jaxdelay.linear.resolution import lifting_for

optimum, lyapunov = jax.jit(matrix_equations.optimum), jax.jit(matrix_equations.lyapunov)
TURN = np.array([[0.6, 0.8], [-0.8, 0.6]])


@hypothesis.given(st.integers(0, 1000), st.booleans())
def test_both_solvers_agree_with_scipy_in_any_units(seed, weighed):
    rng = np.random.default_rng(seed)
    F, G, C, D = (
        rng.normal(size=(5, 5)),
        rng.normal(size=(5, 2)),
        rng.normal(size=5),
        10 ** rng.uniform(-4, 4, 5),
    )
    S, W, units = G @ G.T, weighed * np.outer(C, C), np.outer(D, D)
    expected = scipy.linalg.solve_continuous_are(F, G, W, np.eye(2))
    closed, cost = F - S @ expected, W + expected @ S @ expected
    for P, ok in (
        optimum(F * D[:, None] / D, G * D[:, None], W / units, np.eye(2))[1:],
        lyapunov(closed * D[:, None] / D, cost / units),
    ):
        assert ok
        np.testing.assert_allclose(P * units, expected, atol=1e-8 * (1 + abs(expected).max()))


@pytest.mark.parametrize("rate", [1.0, 0.0])
@pytest.mark.parametrize("turn", [np.eye(2), TURN])
def test_a_mode_out_of_reach_has_no_solution(rate, turn):
    F = turn @ np.diag([rate, -2]) @ turn.T
    assert not optimum(F, turn[:, 1:], np.eye(2), np.eye(1))[2]
    assert not lyapunov(F, np.eye(2))[1]


def test_cheap_control_keeps_its_digits():
    rng = np.random.default_rng(3)
    F, G, R = rng.normal(size=(5, 5)), rng.normal(size=(5, 2)), 1e-9 * np.eye(2)
    _, P, ok = optimum(F, G, np.eye(5), R)
    expected = scipy.linalg.solve_continuous_are(F, G, np.eye(5), R)
    assert ok
    np.testing.assert_allclose(P, expected, atol=1e-9 * abs(expected).max())


def test_a_padded_model_has_the_response_of_the_smaller_one():
    plant = jd.DelaySystem(-1, 1, tau=[0.4, 1.1], Ad=[0.3, -0.5], Bd=[0.2, 0.7])

    def response(size, active):
        F, G = jax.jit(lift)(plant, lifting_for(plant, None, size, ()), active)
        return np.linalg.solve(2j * np.eye(len(F)) - F, G)[0, 0]

    assert response(5, (2, 2)) == pytest.approx(response(2, (None, None)), rel=1e-12)
    assert response(5, (0, 0)) == pytest.approx(1.9 / (2j + 1.2), rel=1e-12)


def test_a_delay_inside_a_piece_is_read_off_its_series():
    lifting = lifting_for(jd.DelaySystem(-1, 1, tau=1.0, Ad=1), None, 14, ())
    F, G = lift(jd.DelaySystem(-1, 1, tau=0.37, Ad=0.5), lifting)
    assert np.linalg.solve(2j * np.eye(15) - F, G)[0, 0] == pytest.approx(
        1 / (2j + 1 - 0.5 * np.exp(-0.74j)), rel=1e-10
    )
