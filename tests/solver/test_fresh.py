"""A plain call computes its functions as they are now, and new numbers in them compile nothing."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxdelay as jd
from jaxdelay.compiled import traced
from jaxdelay.compiled.switches import Switched

GAIN = 1.0


class Plant:
    gain = 1.0

    def rate(self):
        return GAIN

    def __call__(self):
        return self.gain * self.rate()


def by_solve(gain):
    return jd.solve(lambda t, x, z, _: -gain() * z[0], 1, [0, 0.5], 1).xs[-1, 0]


def by_simulate(gain):
    return jd.simulate(jd.DelaySystem(0.0, 1.0), [0, 0.5], 1, u=lambda t: 0 * t - gain()).xs[-1, 0]


def by_sweep(gain):
    return jd.sweep(lambda t: 1 - gain() * t, {"t": [0.5]}).values[0]


@pytest.mark.parametrize("last", [by_solve, by_simulate, by_sweep])
def test_a_change_anywhere_takes_effect_and_compiles_nothing(last, monkeypatch, compiled):
    plant, options, table, array = Plant(), argparse.Namespace(gain=1), pd.Series({"gain": 1.0}), np.ones(())

    def gain():
        return plant() * options.gain * table["gain"] * array

    assert last(gain) == pytest.approx(0.5)
    compiled.clear()
    changes = [
        lambda: monkeypatch.setattr(Plant, "gain", 2.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: setattr(options, "gain", 2),
        lambda: table.update({"gain": 2.0}),
        lambda: array.fill(2),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert last(gain) == pytest.approx(1 - 2**count / 2, abs=1e-9)
    assert not compiled


def test_a_stability_chart_follows_a_global(monkeypatch):
    def plant(a):
        return jd.DelaySystem(a * GAIN, tau=1.0, Ad=0.0)

    assert jd.stability_chart(plant, {"a": [-1.0]}).values == pytest.approx(-1)
    monkeypatch.setitem(globals(), "GAIN", -2.0)
    assert jd.stability_chart(plant, {"a": [-1.0]}).values == pytest.approx(2)


def test_a_sweep_does_not_resume_after_its_callback_has_changed(tmp_path, monkeypatch):
    def cell(x):
        return jax.pure_callback(lambda x: GAIN * x, x, x, vmap_method="expand_dims")

    for _ in range(2):
        assert jd.sweep(cell, {"x": [1.0, 2.0]}, path=tmp_path / "sweep").values.tolist() == [1, 2]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    with pytest.raises(jd.JaxdelayError, match="callback gives other values"):
        jd.sweep(cell, {"x": [1.0, 2.0]}, path=tmp_path / "sweep")


def test_a_changed_rule_of_differentiation_is_another_program():
    def program(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda d, *_: slope * d)
        programs = []
        jax.grad(lambda x: programs.append(traced.trace(identity, 1.0).program) or x)(1.0)
        return programs[0]

    assert program(2.0) == program(2.0) != program(3.0)


def test_only_the_latest_programs_are_kept(monkeypatch, compiled):
    monkeypatch.setattr(traced, "KEPT", 2)
    double = traced.bounded_jit(lambda x, *, name: 2 * x)
    for name in "abbca":
        double(1.0, name=name)
    assert len(compiled) == 4


def test_jax_still_traces_as_the_solver_expects():
    """If this fails after an upgrade of JAX, jaxdelay/compiled/programs.py must follow."""

    def f(t):
        inner = jax.lax.scan(lambda total, y: (total + (t > y), total), 0.0, np.arange(3.0))[0]
        branch = jax.lax.cond(t < 1, jnp.floor, lambda t: 2 * t, t)
        return inner + branch + jnp.searchsorted(np.arange(4.0), t) + jnp.copysign(1, t) + jax.nn.relu(t)

    function = Switched.of(traced.trace(f, 1.0))
    assert [shape for _, shape in function.layout] == [(3,), (), (), (), ()]
    assert function(2.5) == f(2.5)
    assert function(2.5, modes=jnp.array([1.0, 0, 0, 1, 7, 2, 1])) == 1 + 7 + 2 - 1 + 2.5
