"""The quadrature of distributed delays suits both the kernel and the solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd


def by_quadrature(stiffness, nodes=None, **options):
    tau, weights = jd.distributed_delay(10, nodes=nodes)

    def f(t, x, z, _):
        return jnp.array([x[1], 2 * weights @ z[1:, 0] - 0.05 * x[1] - stiffness * x[0]])

    return jd.solve(f, [1, 0], np.linspace(0, 100, 11), [1, *tau], **options).xs[:, 0]


def by_a_running_integral(stiffness):
    def f(t, x, z, _):
        return jnp.array([x[1], 2 * x[2] - 0.05 * x[1] - stiffness * x[0], x[0] - z[0, 0]])

    return jd.solve(f, [1, 0, 10], np.linspace(0, 100, 11), 10, rtol=1e-10).xs[:, 0]


@pytest.mark.parametrize(
    ("stiffness", "nodes"), [(36.0, None), (36.0, 12), pytest.param(1600.0, None, marks=pytest.mark.slow)]
)
def test_a_solution_that_turns_fast_is_not_aliased(stiffness, nodes):
    assert_allclose(by_quadrature(stiffness, nodes), by_a_running_integral(stiffness), atol=2e-4)


def test_under_jit_too_few_nodes_fail_by_name():
    with pytest.raises(Exception, match="too few nodes"):
        jax.jit(lambda stiffness: by_quadrature(stiffness, 12, method="explicit"))(36.0).block_until_ready()


@pytest.mark.parametrize("width", [0.3, 0.03])
def test_a_narrow_kernel_keeps_its_mass(width):
    def mass(width):
        return jd.distributed_delay(10, lambda s: jnp.exp(-(((s - 5) / width) ** 2) / 2))[1].sum()

    assert_allclose(jax.value_and_grad(mass)(width), np.sqrt(2 * np.pi) * np.array([width, 1]), rtol=1e-7)


def test_a_kernel_that_cannot_be_resolved_is_refused():
    with pytest.raises(jd.JaxdelayError, match="too narrow or too rough"):
        jd.distributed_delay(10, lambda s: 1.0 * (s < 3.3))
