"""Single precision, filters in place of taps, and the ATmega328P."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxdelay as jd

from .test_c import call, compiled
from .test_c import pytestmark as needs_a_compiler
from .test_observers import PLANT

CHATTER, HEATER = jd.examples.chatter().plant, jd.DelaySystem(-1 / 144, tau=16, Bd=0.68 / 144, x_op=21)
AVR = ["avr-gcc", "-mmcu=atmega328p", "-std=c99", "-Os", "-Wall", "-Wextra", "-pedantic", "-Werror"]
needs_avr = pytest.mark.skipif(not shutil.which("avr-gcc"), reason="needs avr-gcc")


@pytest.fixture(scope="module")
def chatter():
    return jd.lqr(CHATTER, 100, 1).controller.sample(0.01)


@pytest.fixture(scope="module")
def heater():
    return jd.lqr(HEATER, 1, 0.01, integral=[0]).controller.sample(0.1, (0, 100))


def cost_in_c(law, folder, Q, R, start, setpoint, ticks, **options):
    """The compiled law round a plant that is stepped exactly, with its delayed state held at mid-tick."""
    library, real = (
        compiled(law, folder, **options),
        np.dtype(options.get("precision", "double").replace("float", "f4")),
    )
    plant, n = law.plant, law.plant.n
    lag, terms = round(plant.tau[0] / law.dt), np.hstack([plant.A, plant.Ad[0], plant.B, plant.Bd[0]])
    step = scipy.linalg.expm(np.pad(law.dt * terms, ((0, n + 2), (0, 0))))[:n]
    xs, us = np.full((lag + ticks + 1, n), start - plant.x_op), np.zeros((lag + ticks, 1))
    memory, u, target = np.zeros(1000), np.zeros(1, real), np.full(n, setpoint, real)
    call(library.law_init, memory, np.full(n, start, real), None)
    for k in range(lag, lag + ticks):
        call(library.law_step, memory, (xs[k] + plant.x_op).astype(real), target, None, u)
        us[k] = u
        xs[k + 1] = step @ np.concatenate([xs[k], (xs[k - lag] + xs[k - lag + 1]) / 2, us[k], us[k - lag]])
    errors, efforts = xs[lag:-1] + plant.x_op - setpoint, us[lag:] - us[-1]
    return law.dt * (Q * (errors**2).sum() + R * (efforts**2).sum())


@needs_a_compiler
@pytest.mark.parametrize(
    ("name", "task"), [("chatter", (100, 1, 1, 0, 2000)), ("heater", (1, 0.01, 21, 25, 4000))]
)
def test_single_precision_and_a_filter_cost_what_doubles_do(request, tmp_path, name, task):
    law, costs = request.getfixturevalue(name), []
    for options in {}, {"precision": "float"}, {"precision": "float", "order": "auto"}:
        (folder := tmp_path / str(len(options))).mkdir()
        costs.append(cost_in_c(law, folder, *task, **options))
    assert_allclose(costs[1], costs[0], rtol=1e-5)
    assert_allclose(costs[2], costs[0], rtol=3e-3)
    if name == "chatter":
        # The continuous optimum, which a sum over the ticks approaches to first order.
        assert_allclose(costs[0], 163.74, rtol=0.02)


@needs_a_compiler
def test_a_float_integrator_does_not_stall_on_small_errors(tmp_path):
    library = compiled(jd.Controller(0, Ki=1, integral=(0,)).sample(1), tmp_path, precision="float")
    memory, u = np.zeros(20), np.zeros(1, "f4")
    call(library.law_init, memory, None, None)
    for error in [100] + 1001 * [1e-6]:
        call(library.law_step, memory, np.full(1, error, "f4"), None, None, u)
    assert_allclose(u, -100.001, rtol=1e-7)


def test_a_filter_follows_the_taps_through_set_points_loads_and_limits():
    law = jd.lqg(PLANT, 1, 0.3, integral=[1]).controller.sample(0.02, (-1.5, 1.5))
    small = jd.to_c(law, order=8).sampled
    t = 0.02 * np.arange(300)[:, None]
    readings = law.origin + 0.3 * np.cos(t * (1 + np.arange(len(law.origin)) / 2))

    def inputs(law):
        state, us = law.init(readings[0], law.u_op + 0.2), []
        for k, x in enumerate(readings):
            u, state = law.step(state, x, law.x_op + 0.1 * (k > 100), applied=law.u_op + 0.2 * np.cos(t[k]))
            us.append(u)
        return np.array(us)

    assert_allclose(inputs(small), inputs(law), atol=1e-3)
    assert len(small.x_taps) + len(small.u_taps) == 3 and np.ptp(inputs(law)) > 1


def test_the_order_also_suits_a_feedforward_that_looks_far_back():
    kernel = jd.Kernel.of(lambda theta: [[0, np.cos(theta)]], 16)
    law = jd.Controller([[1, 0]], kernel, load_op=0, plant=jd.DelaySystem(-1, 1, E=1)).sample(0.1)
    small, t = jd.to_c(law, order="auto").sampled, 0.1 * np.arange(300)
    state, us = small.init(), []
    for load in np.sin(t):
        u, state = small.step(state, 0, loads=load)
        us.append(u[0])
    assert_allclose(us, -np.convolve(law.x_taps[:, 0, 1], np.sin(t))[:300], atol=0.05)


def test_a_filter_whose_loop_is_unstable_is_refused():
    law = jd.lqr(jd.DelaySystem(1, tau=2, Bd=1), 1, 1).controller.sample(0.05)
    with pytest.raises(jd.JaxdelayError, match="order 1 the sampled loop is not safe"):
        jd.to_c(law, order=1)


def build_for_avr(code, real, folder):
    (folder / "law.c").write_text(code)
    (folder / "law.h").write_text(code.header)
    (folder / "main.c").write_text(
        f'#include "law.h"\nstatic law_state state;\nint main(void) {{ {real} x[2] = {{0}}, u[1];\n'
        "law_init(&state, x, 0); for (;;) law_step(&state, x, 0, 0, u); }\n"
    )
    return subprocess.run([*AVR, "main.c", "law.c", "-o", "main"], cwd=folder, capture_output=True, text=True)


@needs_avr
@pytest.mark.parametrize(("precision", "order"), [("float", "auto"), ("float", None), ("double", None)])
def test_the_chatter_law_fits_an_atmega328p(chatter, tmp_path, precision, order):
    code = jd.to_c(chatter, "law", precision=precision, header="law.h", order=order)
    assert build_for_avr(code, precision, tmp_path).stderr == ""
    sizes = subprocess.check_output(["avr-size", tmp_path / "main"], text=True)
    text, data, bss = map(int, re.findall(r"\d+", sizes)[:3])
    assert bss <= code.ram and data + bss < (200 if order else 1200) and text < code.flash + 5000


@needs_avr
def test_a_law_that_does_not_fit_says_so_when_it_is_compiled(tmp_path):
    code = jd.to_c(jd.lqr(CHATTER, 100, 1).controller.sample(0.004), "law", precision="float", header="law.h")
    assert "does not fit in this chip's RAM" in build_for_avr(code, "float", tmp_path).stderr


@needs_a_compiler
@pytest.mark.parametrize(
    ("smith", "order", "atol"), [(False, None, 1e-11), (True, None, 1e-11), (True, 8, 0.01)]
)
def test_a_classical_controller_follows_its_set_point_in_c(tmp_path, smith, order, atol):
    pid = jd.pid(2, 0.02, 10)
    law = (jd.smith_predictor(HEATER, pid) if smith else pid).sample(0.5)
    library, memory, u, state = compiled(law, tmp_path, order=order), np.zeros(200), np.zeros(1), law.init()
    call(library.law_init, memory, None, None)
    for k in range(200):
        x, setpoint = law.x_op + np.sin(k / 30) ** 2, law.x_op + np.tanh(k / 50) ** 2
        expected, state = law.step(state, x, setpoint)
        call(library.law_step, memory, x, setpoint, None, u)
        assert_allclose(u, expected, rtol=0, atol=atol)
