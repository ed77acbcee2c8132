import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import jaxdelay as jd
from jaxdelay.analysis.counting import all_found
from jaxdelay.analysis.roots import first_lifting
from jaxdelay.linear.wiring import state_feedback


def lambert(a, b, tau):
    """The roots of x' = a x + b x(t - tau)."""
    return a + scipy.special.lambertw(b * tau * np.exp(-a * tau), np.arange(-40, 40)) / tau


def assert_rightmost(roots, exact, tolerance=1e-10):
    assert (abs(roots[:, None] - exact).min(1) <= tolerance * abs(roots)).all()
    expected = np.sort(exact.real)[::-1][: len(roots)]
    assert (abs(roots.real - expected) <= tolerance * abs(roots)).all()


def test_the_roots_of_the_simplest_equation_are_lamberts():
    roots = jd.roots(jd.DelaySystem(0, tau=1, Ad=-1))
    assert len(roots) == 10
    assert roots[:2] == pytest.approx([-0.318131505 + 1.337235701j, -0.318131505 - 1.337235701j], abs=1e-9)
    assert_rightmost(roots, lambert(0, -1, 1), 1e-13)


@hypothesis.given(st.floats(-10, 10), st.floats(-5, 3), st.sampled_from([-1, 1]), st.floats(-7, 7))
def test_no_scalar_root_is_missed_or_spurious_in_any_unit_of_time(a, strength, sign, unit):
    tau = 10**unit
    a, b = a / tau + 1e-3 / tau, sign * 10**strength / tau
    roots = jd.roots(jd.DelaySystem(a, tau=tau, Ad=b))
    assert len(roots) == 10
    assert_rightmost(roots, lambert(a, b, tau))


def test_a_double_root_is_found_twice():
    roots = jd.roots(jd.DelaySystem(0, tau=1, Ad=-1 / np.e))
    assert roots[:3] == pytest.approx([-1, -1, -3.08884302 + 7.46148929j], abs=1e-7)


@pytest.mark.parametrize("gap", [0, 1e-6])
def test_twin_subsystems_give_twin_roots(gap):
    roots = jd.roots(jd.DelaySystem(np.zeros((2, 2)), tau=1, Ad=-np.diag([1, 1 + gap])))
    assert_rightmost(roots, np.append(lambert(0, -1, 1), lambert(0, -1 - gap, 1)))


def test_a_fast_lightly_damped_mode_is_not_missed():
    A = scipy.linalg.block_diag(0, [[-0.5, 25], [-25, -0.5]])
    plant = jd.DelaySystem(A, tau=1, Ad=np.diag([-1, 0.6, 0.6]))
    exact = np.concatenate([lambert(0, -1, 1), lambert(-0.5 + 25j, 0.6, 1), lambert(-0.5 - 25j, 0.6, 1)])
    assert jd.spectral_abscissa(plant) == pytest.approx(exact.real.max(), rel=1e-10)
    with pytest.raises(jd.JaxdelayError, match="basis_size"):
        jd.spectral_abscissa(plant, basis_size=6)
    assert np.isnan(jd.spectral_abscissa(plant, basis_size=6, throw=False))


@hypothesis.given(st.integers(0, 1000))
def test_the_argument_principle_counts_the_same_roots(seed):
    rng = np.random.default_rng(seed)
    A, *Ad = rng.normal(size=(3, 3, 3))
    plant = jd.DelaySystem(A, tau=rng.uniform(0.3, 1.2, 2), Ad=Ad)
    roots = jd.roots(plant, count=6)
    cut = np.argmax(-np.diff(roots.real[1:])) + 1
    s = roots.real[cut : cut + 2].mean() + 1j * np.append(
        np.linspace(0, 100, 20_000), np.geomspace(100, 1e4, 5000)
    )
    matrices = s[:, None, None] * np.eye(3) - A - np.tensordot(np.exp(-s[:, None] * plant.tau), Ad, 1)
    phase = np.unwrap(np.angle(np.linalg.det(matrices)))
    assert 3 / 2 - (phase[-1] - phase[0]) / np.pi == pytest.approx(cut + 1, abs=0.1)


def test_a_finite_spectrum_gives_fewer_roots():
    cascade = jd.DelaySystem(np.diag([-1, -100]), tau=1, Ad=[[0, 1], [0, 0]])
    assert jd.roots(cascade) == pytest.approx([-1, -100])


@hypothesis.given(st.integers(0, 1000))
def test_no_root_of_a_finite_spectrum_is_missed_or_repeated(seed):
    rng = np.random.default_rng(seed)
    A, Ad = np.triu(rng.normal(size=(2, 2, 2)))
    roots = jd.roots(jd.DelaySystem(A, tau=rng.uniform(0.1, 4), Ad=np.triu(Ad, 1)))
    assert roots == pytest.approx(np.sort(A.diagonal())[::-1])


@pytest.mark.parametrize("tau", [1, 2, 4, 8])
def test_a_smith_predictor_has_four_roots(tau):
    # The states are the plant's, the model's without and with its delay, and the integral of the error.
    error = np.array([-1, -1, 1, 0])
    u = 1.8 * error + [0, 0, 0, 4]
    A = np.diag([-1, -1, -1, 0]) + np.outer([0, 1, 0, 0], u) + np.outer([0, 0, 0, 1], error)
    roots = jd.roots(jd.DelaySystem(A, tau=tau, Ad=np.outer([1, 0, 1, 0], u)))
    assert roots == pytest.approx([-1, -1, *np.roots([1, 2.8, 4])], abs=1e-7)


def test_a_root_of_multiplicity_six_is_found_six_times():
    # s³ - 9 s² + 36 s - 60 + (3 s² + 24 s + 60) exp(-s) is Padé's remainder, here moved to -1.
    now, late = (
        np.polynomial.Polynomial(one)(np.polynomial.Polynomial([1, 1])).coef
        for one in ([-60, 36, -9, 1], [60, 24, 3])
    )
    A, Ad = np.eye(4, k=1), np.zeros((4, 4))
    A[2], Ad[2, :3], A[3, 3] = [*-now[:3], 0], -late / np.e, -40
    roots = jd.roots(jd.DelaySystem(A, tau=1, Ad=Ad))
    assert roots[:6] == pytest.approx([-1] * 6, abs=1e-5) and roots[6].real < -2


def test_the_count_notices_a_root_that_is_missing_or_listed_twice():
    plant, law = state_feedback(jd.DelaySystem(0, tau=1, Ad=-1), None)
    exact, lifting = lambert(0, -1, 1), first_lifting(plant, law, 6, None)
    exact = exact[np.argsort(-exact.real)]
    assert all_found(plant, law, exact[:6], lifting, short=False)
    for wrong in np.delete(exact[:8], [2, 3]), np.r_[exact[:2], exact[:4]]:
        assert not all_found(plant, law, wrong, lifting, short=False)
    assert not all_found(plant, law, exact[:4], lifting, short=True)


def test_a_predictor_leaves_only_the_pole_of_the_loop_without_delay():
    plant = jd.DelaySystem(1, tau=0.5, Bd=1)
    assert jd.roots(plant, jd.lqr(plant, 1, 1).controller, basis_size=36) == pytest.approx(
        [-np.sqrt(2)], rel=1e-10
    )


def test_a_predictor_of_fast_growth_is_found_stable():
    plant = jd.DelaySystem(5, tau=1, Bd=1)
    assert jd.spectral_abscissa(plant, jd.lqr(plant, 1, 1).controller) == pytest.approx(
        -np.sqrt(26), rel=1e-7
    )


@pytest.mark.slow
def test_the_least_effort_controller_mirrors_the_unstable_roots():
    plant = jd.examples.chatter().plant
    exact = jd.roots(plant)
    assert exact[0].real > 0
    mirrored = -abs(exact.real) + 1j * exact.imag
    assert_rightmost(jd.roots(plant, jd.lqr(plant, 0, 1).controller), mirrored, 1e-8)


def test_roots_compile_and_batch():
    gains = np.array([0.1, 1.0, 5.0])
    batch = jax.jit(jax.vmap(lambda k: jd.roots(jd.DelaySystem(0, tau=1, Bd=1), k, count=4)))(gains)
    for k, roots in zip(gains, np.asarray(batch), strict=True):
        assert_rightmost(roots, lambert(0, -k, 1))


def test_the_roots_of_a_fixed_plant_are_a_constant_inside_jit():
    shifted = jax.jit(lambda shift: shift + jd.roots(jd.DelaySystem(0, tau=1, Ad=-1)))(0.0)
    assert_rightmost(np.asarray(shifted), lambert(0, -1, 1))


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: jd.roots(lobes(1, 1), count=251), "250"),
        (lambda: jd.roots(lobes(1, 1), basis_size=513), "512"),
        (lambda: jd.roots(jd.DelaySystem(-1, tau=np.arange(1e5), Ad=np.ones(100_000))), "1,600"),
        (lambda: jd.stability_chart(lobes, {"tau": np.arange(1e4), "w": np.arange(1e4)}), "10,000,000"),
        (lambda: jd.stability_chart(lambda a: jd.DelaySystem(a * np.eye(900), tau=1), {"a": [1]}), "1,600"),
        (
            lambda: jd.frequency_response(jd.DelaySystem(np.eye(99), np.eye(99), tau=1), np.ones(10**5)),
            "100,000,000",
        ),
    ],
)
def test_too_large_a_request_is_refused_with_the_limit(call, limit):
    with pytest.raises(jd.JaxdelayError, match=limit):
        call()


def lobes(tau, w):
    return jd.DelaySystem([[0, 1], [-1 - w, -0.1]], tau=tau, Ad=[[0, 0], [w, 0]])


def test_the_lobes_reach_down_to_their_known_limit():
    lowest = 2 * 0.05 * (1 + 0.05)
    w = np.array([0, lowest - 1e-4, lowest + 1e-4, 0.3])
    chart = jd.stability_chart(lobes, {"tau": np.linspace(3, 6, 150), "w": w})
    assert chart.ok.all()
    assert (chart.values > 0).any(0).tolist() == [False, False, True, True]
    assert chart.values[:, 0] == pytest.approx(-0.05)


@pytest.mark.slow
def test_a_chart_settles_stiff_cells_and_marks_those_without_a_plant():
    def loop(a, k):
        return jd.DelaySystem(a, tau=1, Bd=1), k

    chart = jd.stability_chart(loop, {"a": [-80.0, 0.0, np.nan], "k": [0.5, 2.0]})
    expected = [[lambert(a, -k, 1).real.max() for k in (0.5, 2)] for a in (-80, 0)]
    np.testing.assert_allclose(chart.values[:2], expected, rtol=1e-10)
    assert chart.ok.tolist() == [[True, True], [True, True], [False, False]]


@pytest.mark.parametrize(
    ("function", "cause"), [(lambda tau: tau, "DelaySystem"), (lambda tau: lobes(tau, 1), "negative")]
)
def test_a_bad_chart_is_refused(function, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.stability_chart(function, {"tau": [1.0, -1.0]})
