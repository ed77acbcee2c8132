import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import scipy.linalg

import jaxdelay as jd
from jaxdelay.examples import chatter, cutting, turning
from tests.reference import PLANTS, reference

ONES = np.ones(2)


def close(actual, expected, digits):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=10.0**-digits * np.abs(expected).max())


@pytest.mark.parametrize("name", PLANTS)
def test_the_optimum_matches_an_independent_one(name):
    plant, case = reference(name)
    design, theta = jd.lqr(plant, case["Q"], case["R"]), np.array(case["theta"])
    close(design.controller.K0, case["K0"], 9)
    close(design.value.P0, case["P0"], 9)
    close(design.controller.K1(theta), case["K1"], 9)
    close(design.controller.Ku(theta), case.get("Ku", 0), 9)
    close(design.value(np.ones(plant.n)), case["cost"], 9)


@hypothesis.given(st.floats(0.5, 10), st.floats(0.2, 3))
def test_kalmans_identity_holds(force, tau):
    plant, Q, R = turning(force, tau), np.diag([30.0, 5.0]), 2.0
    controller = jd.lqr(plant, Q, R).controller
    nodes, weights = np.polynomial.legendre.leggauss(80)
    theta = tau * (nodes - 1) / 2
    for s in 1j * np.array([0.1, 1.7, 4.0, 20.0]):
        G = np.linalg.solve(s * np.eye(2) - plant.A - plant.Ad[0] * np.exp(-s * tau), plant.B)
        K = controller.K0 + np.tensordot(tau / 2 * weights * np.exp(s * theta), controller.K1(theta), 1)
        close(R * abs(1 + np.asarray(K) @ G) ** 2, R + (G.conj().T @ Q @ G).real, 9)


def test_every_iterate_stabilises_and_the_value_falls_to_the_optimum():
    plant, Q, R, first = chatter()
    design = jd.lqr(plant, Q, R, initial=first)
    costs = np.array([jd.cost(plant, iterate, Q, R, ONES) for iterate in design.iterates])
    close(design.iterates[0].K0, first, 14)
    close(costs, [value(ONES) for value in design.iterates.values], 11)
    P = np.asarray(design.iterates.P)
    assert np.linalg.eigvalsh(P[:-1] - P[1:]).min() > -1e-10
    assert 4 <= len(costs) <= 8 and costs[0] > 1.1 * costs[-1]
    close(design.controller.K0, jd.lqr(plant, Q, R).controller.K0, 12)
    assert len(jd.lqr(plant, Q, R, initial=1000 * first).iterates) > 10


def test_iteration_can_start_from_a_controller_with_another_window():
    plant, Q, R, _ = chatter()
    design = jd.lqr(plant, Q, R, initial=jd.lqr(turning(8.0, 1.2), Q, R).controller)
    close(design.controller.K0, jd.lqr(plant, Q, R).controller.K0, 9)


def test_without_delayed_terms_the_iterates_are_kleinmans():
    A, B, K = np.array([[0, 1], [2, -1.0]]), np.array([[0], [1.0]]), np.array([[9, 4.0]])
    design = jd.lqr(jd.DelaySystem(A, B, tau=1), 1, 1, initial=K)
    for iterate in design.iterates:
        close(iterate.K0, K, 12)
        K = B.T @ scipy.linalg.solve_continuous_lyapunov((A - B @ K).T, -np.eye(2) - K.T @ K)
    close(design.value.P0, scipy.linalg.solve_continuous_are(A, B, np.eye(2), 1), 12)


def test_delays_may_be_unsorted_repeated_or_zero():
    plant, Q, R, _ = cutting()
    Ad = plant.Ad[0]
    split = jd.DelaySystem(plant.A - Ad, plant.B, tau=[1.3, 0, 1.3], Ad=[Ad / 4, Ad, 3 * Ad / 4])
    expected = jd.lqr(plant, Q, R).controller.K0
    close(jd.lqr(split, Q, R).controller.K0, expected, 12)
    close(jax.jit(lambda plant: jd.lqr(plant, Q, R, basis_size=8).controller.K0)(split), expected, 8)


@pytest.mark.parametrize(("time", "states"), [(1e-7, [1, 1]), (1e5, [1e6, 1e-6]), (1, [1e-5, 1e4])])
@pytest.mark.parametrize("Q", [100, 0])
def test_the_answer_does_not_depend_on_units(time, states, Q):
    plant, D = chatter().plant, np.array(states, float)
    A, Ad = (matrix * D[:, None] / D / time for matrix in (plant.A, plant.Ad))
    scaled = jd.DelaySystem(A, plant.B * D[:, None] / time, tau=plant.tau * time, Ad=Ad)
    close(jd.lqr(scaled, Q / D**2, 1).controller.K0 * D, jd.lqr(plant, Q, 1).controller.K0, 7)


def test_unstable_modes_that_q_does_not_see_are_mirrored():
    root = 0.5671432904097838  # of s = exp(-s)
    plant = jd.DelaySystem(0, 1, tau=1, Ad=1)
    # Mirroring the pole moves the sum of the roots by -2 root, which is -K0.
    close(jd.lqr(plant, 0, 1).value.P0, 2 * root, 10)
    assert not np.any(jd.lqr(cutting().plant, 0, 1).controller.K0)


TURN = np.array([[0.6, 0.8], [-0.8, 0.6]])


@pytest.mark.parametrize(
    ("A", "B", "tau", "R"),
    [
        (TURN @ np.diag([10, -1]) @ TURN.T, [1, 0.3], 1, 1),
        (TURN @ np.diag([8, -1]) @ TURN.T, [1, 0.3], 2, 1),
        ([[0, 1], [0, 0]], [0, 1], 600, 1),
        ([[-1, 1], [1, -0.5]], [0.3, 1], 1, 1e-9),
        ([[-1, 1], [0, -1e5]], [0, 1e5], 1, 1),
    ],
    ids=["unstable", "more unstable", "long delay", "cheap control", "fast actuator"],
)
def test_behind_an_input_delay_the_optimum_is_the_predictor(A, B, tau, R):
    A, B, theta = np.array(A, float), np.array(B)[:, None], -tau * np.array([0.01, 0.3, 0.9])
    gain = B.T @ scipy.linalg.solve_continuous_are(A, B, np.eye(2), R) / R
    controller = jd.lqr(jd.DelaySystem(A, tau=tau, Bd=B), 1, R).controller
    # A growth of exp(16) over the delay leaves the seventh digit to the processor's rounding.
    digits = 6 if np.linalg.eigvals(A).real.max() * tau > 15 else 7
    close(controller.K0, gain @ scipy.linalg.expm(A * tau), digits)
    close(controller.Ku(theta), [gain @ scipy.linalg.expm(-A * t) @ B for t in theta], digits)


def test_a_predictor_of_fast_growth_has_its_cost():
    plant, growth = jd.DelaySystem(12, tau=1, Bd=1), np.exp(24)
    cost = jd.cost(plant, jd.lqr(plant, 1, 1).controller, 1, 1, 1.0)
    close(cost, (growth - 1) / 24 + (12 + np.sqrt(145)) * growth, 7)


@pytest.mark.parametrize(("rate", "reach", "weight"), [(1, 0, 1), (0, 0, 1), (0, 1, 0)])
def test_a_change_of_frame_does_not_turn_rounding_into_a_solution(rate, reach, weight):
    for turn in TURN, *np.linalg.qr(np.random.default_rng(0).normal(size=(12, 2, 2)))[0]:
        plant = jd.DelaySystem(turn @ np.diag([rate, -1]) @ turn.T, tau=1, Bd=turn @ [reach, 1])
        design = jd.lqr(plant, turn @ np.diag([weight, 1]) @ turn.T, 1, throw=False)
        assert design.result.name == "NOT_STABILISABLE"


def test_a_tiny_delay_gives_the_ordinary_riccati_gain():
    plant = turning(8.0, 1e-10)
    P = scipy.linalg.solve_continuous_are(plant.A + plant.Ad[0], plant.B, np.eye(2), 1)
    close(jd.lqr(plant, 1, 1).value.P0, P, 7)


def test_the_basis_grows_with_the_delay():
    design = jd.lqr(turning(8.0, 9.0), 100, 1)
    assert design.report.basis_size > 16 and "refined" in str(design.report)
    assert jd.excess(turning(8.0, 9.0), design.controller, 100, 1).constant < 1e-14


def test_the_controller_carries_its_plant_and_operating_point():
    base, Q, R, _ = cutting()
    plant = jd.DelaySystem(base.A, base.B, tau=1.3, Ad=base.Ad, x_op=[120, 0], u_op=-30)
    design = jd.lqr(plant, Q, R)
    close(design.controller.plant.A, plant.A, 15)
    close(design.controller.u_op, [-30], 15)
    close(design.value([121, 1]), jd.lqr(base, Q, R).value(ONES), 13)


def test_integral_action_equals_lqr_of_the_plant_with_an_integrator():
    plant, Q, R, _ = chatter()
    controller = jd.lqr(plant, Q, R, integral=[0]).controller
    weight = 100 / (4 * 222.93949341 / 100) ** 2
    A, Ad = np.pad(plant.A, (0, 1)), np.pad(plant.Ad[0], (0, 1))
    A[2, 0] = 1
    longer = jd.lqr(jd.DelaySystem(A, [0, 0.5, 0], tau=1.3, Ad=Ad), [100, 100, weight], R).controller
    close(np.hstack([controller.K0, controller.Ki]), longer.K0, 9)
    assert 0 < jd.excess(plant, controller, Q, R, basis_size=16).kick < 0.02


def test_an_integrators_weight_sets_its_gain():
    controller = jd.lqr(jd.DelaySystem(-1, 1, tau=1), 1, 4, integral=[0], integral_weight=9).controller
    close(controller.Ki, 1.5, 12)


def test_a_failed_member_of_a_batch_shows_in_its_result():
    def solve(b):
        return jd.lqr(jd.DelaySystem(1, b, tau=1, Ad=1), 1, 1, throw=False)

    designs = jax.jit(jax.vmap(solve))(np.array([1.0, 0.0]))
    assert designs.result.name.tolist() == ["SUCCESS", "NOT_STABILISABLE"]
    close(designs.controller.K0[0], 2.8093977773, 9)


def test_policy_iteration_batches_over_first_gains():
    plant = jd.DelaySystem(1, 1, tau=1, Ad=1)
    designs = jax.vmap(lambda K: jd.lqr(plant, 1, 1, initial=K, basis_size=8, throw=False))(
        np.array([3, 50.0, 1])
    )
    assert designs.result.name.tolist() == ["SUCCESS", "SUCCESS", "UNSTABLE_INITIAL"]
    close(designs.controller.K0[:2], 2.8093977773, 9)


def test_too_coarse_a_compiled_answer_is_a_failure():
    solve = jax.jit(lambda tau: jd.lqr(turning(8.0, tau), 100, 1, throw=False).result)
    assert [solve(tau).name for tau in (1.3, 40.0)] == ["SUCCESS", "UNRESOLVED"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"plant": jd.DelaySystem(1, 0, tau=1, Ad=1)}, "cannot be stabilised"),
        ({"initial": [0, 0]}, "first gain"),
        ({"initial": [1, 2, 3]}, "shape"),
        ({"Q": [1, -1]}, "Q must be positive semidefinite"),
        ({"R": 0}, "R must be positive definite"),
        ({"basis_size": 0}, "basis_size"),
        ({"plant": jd.examples.platoon(50).plant, "basis_size": 100}, "limit"),
        ({"plant": jd.DelaySystem(-np.eye(1601), tau=1)}, "limit .* is 1,600"),
        ({"plant": jd.DelaySystem(-1, tau=np.arange(1e5), Ad=np.ones(100_000))}, "limit .* is 1,600"),
        ({"integral": [0, 1]}, "at most 1"),
        ({"integral": [2]}, "integral"),
        ({"integral": [0], "Q": [0, 1]}, "integral_weight"),
    ],
)
def test_a_refusal_names_its_cause(options, cause):
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.lqr(**{"plant": chatter().plant, "Q": 1, "R": 1} | options)
