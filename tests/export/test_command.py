import argparse
import csv

import numpy as np
import pytest

import jaxdelay as jd
from jaxdelay.cli import export


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jd.save("loop.json", jd.Controller(1, plant=jd.DelaySystem(0, tau=0.5, Bd=1)))


def run(line):
    parser = argparse.ArgumentParser()
    export.add_arguments(parser)
    export.run(parser.parse_args(line.split()))


@pytest.mark.parametrize("limits", ["--limits -5 5", "--limits=-5,5", "--limits -5,5"])
def test_export_writes_c_and_reports_a_stable_loop(limits, tmp_path, capsys):
    run(f"loop.json --dt 0.1 {limits} --name pump --out pump.c")
    assert (tmp_path / "pump.c").read_text() == jd.to_c(jd.load("loop.json").sample(0.1, (-5, 5)), "pump")
    assert "is stable" in capsys.readouterr().out


def test_a_pair_in_single_precision_is_written_with_its_size(tmp_path, capsys):
    run("loop.json --dt 0.1 --limits 0,1 --precision float --order auto --header --out pump.c")
    code = jd.to_c(jd.load("loop.json").sample(0.1, (0, 1)), precision="float", header="pump.h")
    assert [(tmp_path / name).read_text() for name in ("pump.c", "pump.h")] == [code, code.header]
    assert f"u[0] from 0 to 1.\nThe state takes {code.ram} bytes of RAM" in capsys.readouterr().out


def test_an_unstable_sampled_loop_is_written_only_by_force(tmp_path, capsys):
    with pytest.raises(jd.JaxdelayError, match=r"unstable.*smaller --dt"):
        run("loop.json --dt 4 --out law.c")
    assert not (tmp_path / "law.c").exists()
    run("loop.json --dt 4 --force")
    printed = capsys.readouterr()
    assert "unstable" in printed.err
    assert printed.out == jd.to_c(jd.load("loop.json").sample(4))


def test_a_controller_without_a_plant_is_reported_as_unchecked(capsys):
    jd.save("bare.json", jd.Controller(1))
    run("bare.json --dt 1 --out law.c")
    assert "NOT checked" in capsys.readouterr().out


def test_the_table_holds_the_taps_exactly_and_its_names_are_no_formulas(controller, tmp_path):
    jd.save("full.json", controller)
    run("full.json --dt 0.1 --limits 0,100 -1,1 --out taps.csv --force")
    rows, sampled = (
        list(csv.DictReader((tmp_path / "taps.csv").read_text("utf-8").splitlines())),
        controller.sample(0.1),
    )
    for term in "x_taps", "u_taps", "Ki", "feedforward", "x_op", "u_op", "dt":
        assert [float(row["value"]) for row in rows if row["term"] == term] == np.ravel(
            getattr(sampled, term)
        ).tolist()
    assert [row["value"] for row in rows if row["term"] == "high"] == ["100.0", "1.0"]
    assert {"'=1+1", "'-7", "Q1, %"} < {row["signal"] for row in rows}


@pytest.mark.parametrize("out", ["loop.json", "link.c"])
def test_the_controller_is_never_written_over(out, tmp_path):
    (tmp_path / "link.c").symlink_to("loop.json")
    with pytest.raises(jd.JaxdelayError, match="would replace"):
        run(f"loop.json --dt 0.1 --out {out}")
    assert jd.load("loop.json").K0 == 1


@pytest.mark.parametrize("limits", ["5", "low,high", "5,1"])
def test_bad_limits_name_their_cause(limits):
    with pytest.raises(jd.JaxdelayError, match="pairs of numbers"):
        run(f"loop.json --dt 0.1 --limits {limits}")
