"""Controllers with an observer and a measured load, through every export."""

import json
from pathlib import Path

import control
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd

from .test_c import call, compiled
from .test_c import pytestmark as needs_a_compiler
from .test_files import assert_identical, round_trip

PLANT = jd.DelaySystem(
    [[-0.5, 0.2, 0], [0, -1, 1], [0.1, 0, -2]],
    [[1, 0], [0, 0], [0, 0]],
    tau=[0.45, 0.8],
    Ad=[np.diag([0, -0.3, 0]), np.zeros((3, 3))],
    Bd=[np.zeros((3, 2)), [[0, 0], [0, 0], [0.5, 2]]],
    Ed=[[[1], [0], [0]], [[0], [0], [-1]]],
    C=np.eye(2, 3),
    x_op=[3, -1, 0],
    u_op=[0.5, -0.5],
    load_op=7,
)


@pytest.fixture(scope="module")
def lqg():
    return jd.lqg(PLANT, 1, 0.3, integral=[1]).controller


@needs_a_compiler
def test_c_gives_the_outputs_of_the_python_step(lqg, tmp_path):
    sampled, rng = lqg.sample(0.07, (-1.5, 1.5)), np.random.default_rng(1)
    library, memory, u = compiled(sampled, tmp_path), np.empty(1000), np.empty(2)
    start, before = sampled.origin + rng.normal(size=3), rng.normal(size=2)
    call(library.law_init, memory, start, before)
    state, clipped = sampled.init(start, before), 0
    for k in range(400):
        x, setpoint = sampled.origin + rng.normal(size=3), sampled.x_op + 0.5 * rng.normal(size=2)
        applied = None if k % 7 else rng.normal(size=2)
        expected, state = sampled.step(state, x[:2], setpoint, loads=x[2:], applied=applied)
        assert call(library.law_step, memory, x, setpoint, applied, u) == 0
        assert_allclose(u, expected, rtol=0, atol=1e-11)
        clipped += (abs(u) == 1.5).any()
    assert 20 < clipped < 380


def test_python_control_reads_the_outputs_and_then_the_loads(lqg):
    sampled, readings = lqg.sample(0.07), np.random.default_rng(0).normal(size=(100, 3))
    state, us = sampled.init(), []
    for reading in readings:
        u, state = sampled.step(state, sampled.origin + reading)
        us.append(u - sampled.u_op)
    assert_allclose(
        control.forced_response(jd.to_control(sampled), inputs=readings.T).outputs.T, us, atol=1e-10
    )


def test_the_table_has_the_observer(lqg):
    sampled = lqg.sample(0.1)
    rows = [row.split(",") for row in jd.to_table(sampled).splitlines()]
    assert_allclose([float(row[-1]) for row in rows if row[0] == "observer.A"], sampled.observer.A.ravel())


def test_a_file_keeps_every_bit(lqg, tmp_path):
    assert_identical(round_trip(lqg, tmp_path), lqg)
    assert json.loads((tmp_path / "c.json").read_text())["version"] == 2


def test_a_version_2_file_keeps_its_meaning():
    controller = jd.load(Path(__file__).with_name("controller_v2.json"))
    plant = jd.DelaySystem(-1, tau=0.5, Bd=1, E=2, C=3, x_op=4, u_op=5, load_op=6)
    again = jd.lqg(plant, 1, 1, disturbance=1, noise=0.1, integral=[0], basis_size=3).controller
    assert (controller.x_op, controller.u_op, controller.load_op) == (12, 5, 6)
    assert_allclose(jd.roots(plant, controller, count=2), jd.roots(plant, again, count=2), rtol=1e-6)
    assert_allclose(*(jd.to_control(one.sample(0.1))(0.9j) for one in (controller, again)), rtol=1e-6)
