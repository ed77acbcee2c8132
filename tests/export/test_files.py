import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxdelay as jd

VERSION_1 = Path(__file__).with_name("controller_v1.json")


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert (x.shape, np.asarray(x).tobytes()) == (y.shape, np.asarray(y).tobytes())


def round_trip(controller, folder):
    jd.save(folder / "c.json", controller)
    return jd.load(folder / "c.json")


def test_every_field_round_trips_to_the_last_bit(controller, tmp_path):
    assert_identical(round_trip(controller, tmp_path), controller)
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4), st.text())
def test_any_gain_and_name_round_trip(tmp_path_factory, gain, name):
    controller = jd.Controller(gain, input_names=(name,))
    assert_identical(round_trip(controller, tmp_path_factory.mktemp("any")), controller)


def test_a_design_is_saved_as_its_controller_unless_it_failed(tmp_path):
    design = jd.lqr(jd.DelaySystem(1, 1, tau=1, Ad=0.5), 1, 1, basis_size=4)
    assert_identical(round_trip(design, tmp_path), design.controller)
    with pytest.raises(jd.JaxdelayError, match="cannot be stabilised"):
        jd.save(
            tmp_path / "c.json", jd.lqr(jd.DelaySystem(1, 0, tau=1, Ad=0.5), 1, 1, basis_size=4, throw=False)
        )


def test_a_version_1_file_keeps_its_meaning():
    controller = jd.load(VERSION_1)
    assert_allclose(controller.K1([-2, -4, -5])[:, 0], [[0.25, -0.5], [0.25 - 3**0.5, -0.5], [0, 0]])
    assert_allclose(controller.Ku([-0.5]), [[[0.125]]])
    assert (controller.K0.tolist(), controller.Ki.tolist(), controller.integral) == ([[3, 4]], [[0.5]], (0,))
    assert (controller.x_op.tolist(), controller.u_op.tolist()) == ([120, 0], [-30])
    assert (controller.state_names, controller.input_names) == (("position", "speed"), ("force",))
    assert (controller.plant.tau, controller.plant.Ad[0, 1, 0], controller.plant.delayed_input) == (
        4,
        0.5,
        False,
    )


def changed(**fields):
    return json.dumps(json.loads(VERSION_1.read_text()) | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a jaxdelay controller"),
        (b"\x89PNG\xff", "not a jaxdelay controller"),
        (b"[1]", "not a jaxdelay controller"),
        (b"[" * 5000, "not a jaxdelay controller"),
        (VERSION_1.read_bytes()[:200], "cut short"),
        (b'{"format": "jaxdelay-controller", "version": 1}', "has no 'K0'"),
        (changed(version=5), "version 5.*Upgrade"),
        (changed(version="x"), "damaged"),
        (changed(K0=[[1, 2, 3]]), "damaged.*shape"),
        (changed(K0=[[1, np.nan]]), "damaged.*NaN"),
        (changed(x_op=None), "damaged"),
        (changed(K1=7), "damaged"),
        (changed(plant=[1]), "damaged"),
    ],
    ids=range(13),
)
def test_a_foreign_damaged_or_newer_file_names_its_cause(content, cause, tmp_path):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(jd.JaxdelayError, match=cause):
        jd.load(tmp_path / "c.json")


def test_a_missing_file_or_folder_is_named(controller, tmp_path):
    with pytest.raises(jd.JaxdelayError, match=r"Cannot read.*absent"):
        jd.load(tmp_path / "absent")
    with pytest.raises(jd.JaxdelayError, match=r"Cannot write.*absent"):
        jd.save(tmp_path / "absent" / "c.json", controller)


def test_a_failed_save_leaves_the_old_file(controller, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    jd.save(tmp_path / "c.json", controller)
    monkeypatch.setattr("os.fsync", full)
    broken = jax.tree.map(lambda y: np.nan * y, controller)
    for other in replace(controller, K0=2 * controller.K0), broken, controller.sample(1):
        with pytest.raises(jd.JaxdelayError):
            jd.save(tmp_path / "c.json", other)
    assert_identical(jd.load(tmp_path / "c.json"), controller)
    assert len(list(tmp_path.iterdir())) == 1
