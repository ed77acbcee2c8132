import argparse
import io
import subprocess
import sys

import numpy as np
import pytest

import jaxdelay as jd
from benchmarks.truth import true_excess
from jaxdelay.cli import main
from jaxdelay.cli.arguments import in_flags
from tests.learning.logs import cutting
from tests.reference import shared


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cutting()
    np.savetxt("log.csv", np.c_[run.ts, run.xs, run.us], delimiter=",", header="t,x,v,force", comments="")
    return ["log.csv", "--states", "x,v", "--inputs", "force"]


def test_help_does_not_import_jax():
    code = "import sys, jaxdelay.cli as c\ntry: c.main(['--help'])\nfinally: assert 'jax' not in sys.modules"
    assert (
        "identify"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_the_demo_reaches_the_optimum_and_draws_it(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path / "demo.png")]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines() if line[:9].strip().isdigit()]
    assert float(table[0][1]) == pytest.approx(232.73212515)
    np.testing.assert_allclose(np.array(table[4][1:], float), 181.60205962, rtol=1e-3)
    assert (tmp_path / "demo.png").stat().st_size > 10_000


@pytest.mark.slow
def test_a_log_with_an_unknown_delay_becomes_c(log, capsys):
    assert main(["learn", *log, "--max-tau", "2", "--Q", "100", "--out", "law.json", "--plot"]) == 0
    assert "Found the delay 1.3 " in capsys.readouterr().out
    np.testing.assert_allclose(jd.load("law.json").K0, [[3.72608, 10.52121]], rtol=1e-3)
    assert main(["export", "law.json", "--dt", "0.01", "--out", "law.c"]) == 0
    assert main(["identify", *log, "--max-tau", "2"]) == 0
    assert "[[[0, 0], [0.5, 0]]]" in capsys.readouterr().out


def test_the_log_is_never_overwritten(log, capsys):
    assert main(["learn", *log, "--tau", "1.3", "--out", "./log.csv"]) == 1
    assert "would replace" in capsys.readouterr().err
    assert len(jd.read_log("log.csv", states="x", inputs="force").ts) == 4001


def test_notes_and_refusals_speak_of_flags_in_any_code_page(tmp_path, monkeypatch):
    (path := tmp_path / "max_tau.csv").write_text("time_ms,Δx,u\n0,1,1\n5,,1\n10,2,1\n15,3,1\n", "utf-8")
    for name in "stdout", "stderr":
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    command = ["identify", str(path), "--states", "Δx", "--inputs", "u"]
    assert main([*command, "--tau", "1", "--blanks", "hold"]) == main([*command, "--time-unit", "age"]) == 1
    assert rb"max_tau.csv: Held each of the 3 entries of '\u0394x'" in sys.stdout.buffer.getvalue()
    assert b"--time-unit must be" in sys.stderr.buffer.getvalue()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "The log's max_tau, or pass open_loop=True, isn't tau.",
            "The log's --max-tau, or pass --open-loop, isn't --tau.",
        ),
        ('Leave `order` out, or use method="paired".', "Leave --order out, or use --method paired."),
        ("order must be whole. The time must advance.", "--order must be whole. The time must advance."),
        ("Name it with time=, or pass decimal=','.", "Name it with --time, or pass --decimal ','."),
        ("max_tau.csv has no column 'max_tau' or \"it's tau\". Try `multisine`.", None),
    ],
)
def test_keywords_become_flags_and_users_text_stays(message, expected):
    args = argparse.Namespace(
        **dict.fromkeys(["max_tau", "open_loop", "tau", "order", "method", "time", "decimal"])
    )
    assert in_flags(message, args) == (expected or message)


def test_a_read_only_output_is_refused_before_the_work(log, tmp_path, capsys):
    (tmp_path / "law.json").touch(0o444)
    assert main(["learn", *log, "--out", "law.json"]) == 1
    assert "read-only" in capsys.readouterr().err


def test_two_measured_heaters(tmp_path):
    columns = ["--states", "Temperature 1,Temperature 2", "--inputs", "Heater 1,Heater 2"]
    options = ["--tau", "30", "--Q", "1", "--R", "0.01", "--out", str(tmp_path / "law.json")]
    assert main(["learn", str(shared("measured/two_heaters_steps.txt")), *columns, *options]) == 0
    A, Bd = [[-0.0066, 0.0007], [0.0013, -0.0067]], [[0.0027, -0.0005], [-0.0005, 0.0011]]
    law = jd.load(tmp_path / "law.json")
    assert true_excess(jd.DelaySystem(A, tau=14, Bd=Bd), law, np.eye(2), 0.01 * np.eye(2)) < 0.03
    assert abs(law.Ku(np.linspace(-30, 0))).max() < 0.05
