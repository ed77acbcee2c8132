"""Logs that were measured on hardware. The reference values are from other people's fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdelay as jd
from jaxdelay.cli import main
from tests.reference import shared

COLUMNS = {
    "hair_dryer.dat": {"states": [1], "inputs": [0], "dt": 0.08},
    "gas_furnace.csv": {"states": "Y", "inputs": "X", "dt": 9},
    "one_step.csv": {"states": "PV", "inputs": "CV", "dt": 0.1},
    "heater_sine.csv": {"states": "T1", "inputs": "Q1"},
    "heater_three_steps.csv": {"states": [2], "inputs": [1], "time": 0},
    "two_heaters_steps.txt": {"states": [3, 4], "inputs": [1, 2]},
}


def read(name):
    return jd.read_log(shared(f"measured/{name}"), **COLUMNS[name])


def gain(plant):
    return jd.frequency_response(plant, 0.0).real.item()


@pytest.mark.parametrize("name", COLUMNS)
def test_each_log_gives_a_model_that_replays_it(name):
    log = read(name)
    fit = jd.identify(log)
    assert (fit.simulation_error < 0.35 * log.xs.std(0)).all()
    assert ((log.xs.min(0) < fit.plant.y_op) & (fit.plant.y_op < log.xs.max(0))).all()


@pytest.mark.parametrize(("name", "subspace"), [("hair_dryer.dat", 0.080), ("gas_furnace.csv", 0.49)])
def test_the_rest_of_a_log_is_simulated_as_well_as_by_a_subspace_method(name, subspace):
    log = read(name)
    cut = int(0.6 * len(log.ts))
    fit = jd.identify(jd.Trajectory(log.ts[:cut], log.xs[:cut], log.us[:cut]))
    run = jd.simulate(fit.plant, log.ts, fit.plant.x_op, u=jd.Signal(log.ts, log.us, hold=bool(fit.hold)))
    assert (run.ys - log.xs)[cut:].std() < 1.1 * subspace * log.xs[cut:].std()


def test_one_step():
    plant = jd.identify(read("one_step.csv"), max_tau=35).plant
    slowest = -1 / np.linalg.eigvals(plant.A).real.max()
    assert_allclose([gain(plant), slowest, plant.tau.max()], [2.25, 251, 25], rtol=0.05)


def test_the_gas_furnace():
    plant = jd.identify(read("gas_furnace.csv"), max_tau=60).plant
    assert_allclose([gain(plant), plant.tau.max()], [-3.2, 25], rtol=0.15)


@pytest.mark.slow
def test_the_hair_dryer_becomes_c(tmp_path, monkeypatch, capsys):
    columns = [str(shared("measured/hair_dryer.dat")), "--outputs", "1", "--inputs", "0", "--dt", "0.08"]
    monkeypatch.chdir(tmp_path)
    assert main(["learn", *columns, "--integral", "1", "--R", "0.1", "--out", "law.json", "--plot"]) == 0
    assert main(["export", "law.json", "--dt", "0.08", "--limits", "3,7", "--out", "law.c"]) == 0
    assert "dead time" in capsys.readouterr().out and "_step(" in (tmp_path / "law.c").read_text()
    law = jd.load("law.json").sample(0.08)
    assert 3.2 < law.x_op[0] < 6.3 and law.is_stable(jd.DelaySystem(-1 / 0.38, tau=0.22, Bd=0.97 / 0.38))
