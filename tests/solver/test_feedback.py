"""Controllers in `solve`, and `simulate` against it."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdelay as jd
from jaxdelay.linear.basis import Kernel
from jaxdelay.linear.feedback import feedback

TS = np.linspace(0, 8, 81)
PLANT = jd.DelaySystem(
    [[0, 1], [-5.5, -0.1]], [0, 0.5], tau=1.3, Ad=[[0, 0], [0.5, 0]], x_op=[2, 0], u_op=[-3]
)
K1 = Kernel(jd.Legendre(np.array([1.3]), 3), np.random.default_rng(0).normal(size=(3, 1, 2)) / 2)
CONTROLLER = jd.Controller([[1.7, 3.9]], K1, Ki=[[0.8]], integral=(0,), x_op=PLANT.x_op, u_op=PLANT.u_op)


def closed_loop(t, x, lagged, args):
    law, limit = args
    u = jnp.clip(law(x, lagged, x[2:]) - PLANT.u_op, -limit, limit)
    slope = PLANT.A @ (x[:2] - PLANT.x_op) + PLANT.Ad[0] @ (lagged[0, :2] - PLANT.x_op) + PLANT.B @ u
    return jnp.concatenate([slope, law.integrands(x)])


def run(limit, nodes=None):
    law = feedback(CONTROLLER, nodes)
    return jd.solve(closed_loop, [3, 0, 0], TS, [1.3, *law.tau], (law, limit)).xs[:, :2]


def test_a_controller_in_solve_agrees_with_simulate():
    expected = jd.simulate(PLANT, TS, [3, 0], controller=CONTROLLER).xs
    np.testing.assert_allclose(run(np.inf), expected, atol=2e-4)
    np.testing.assert_allclose(run(np.inf, nodes=100), expected, atol=1e-4)


def test_a_saturated_controller_leaves_the_plant_to_itself():
    np.testing.assert_allclose(run(0.0), jd.simulate(PLANT, TS, [3, 0]).xs, atol=1e-6)


def test_a_static_gain_is_a_feedback_too():
    law = feedback([[2.0, 3.0]])
    assert law(jnp.ones(2), jnp.ones((len(law.tau), 2))) == -5


def test_simulate_agrees_with_solve_on_delayed_states_and_inputs():
    rng = np.random.default_rng(1)
    A, B, Ad, Bd = (rng.normal(size=shape) / 2 for shape in [(3, 3), (3, 2), (2, 3, 3), (2, 3, 2)])
    plant = jd.DelaySystem(A - np.eye(3), B, tau=[0.37, 1.1], Ad=Ad, Bd=Bd)
    u = jd.Signal(np.arange(-1, 15) / 2, np.vstack([[0, 0], rng.normal(size=(15, 2))]), hold=True)

    def f(t, x, lagged, args):
        delayed = jnp.einsum("kij,kj->i", Ad, lagged) + jnp.einsum("kij,kj->i", Bd, u(t - plant.tau))
        return plant.A @ x + B @ u(t) + delayed

    def history(t):
        return jnp.cos(t * np.arange(3))

    xs = jd.solve(f, history, TS, plant.tau, x0=[1, 2, 3], rtol=1e-11).xs
    np.testing.assert_allclose(jd.simulate(plant, TS, history, x0=[1, 2, 3], u=u).xs, xs, atol=1e-8)


def test_what_solve_cannot_run_is_refused():
    with pytest.raises(jd.JaxdelayError, match="past inputs"):
        feedback(jd.Controller([[1.0]], Ku=Kernel(jd.Legendre(np.ones(1), 1), np.ones((1, 1, 1)))))
    law = feedback(CONTROLLER)
    with pytest.raises(jd.JaxdelayError, match="Pass its tau"):
        law(jnp.ones(2), jnp.ones((1, 2)))
    with pytest.raises(jd.JaxdelayError, match="integral action"):
        law(jnp.ones(2), jnp.ones((len(law.tau), 2)))
