"""Logs in, and controllers out. All data are random."""

import functools
import gzip
import importlib.util
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.signal

import jaxdelay as jd

from . import Case, command

COLUMNS = {"states": ["x1", "x2"], "inputs": ["u"]}


def write_log(path, rows, stamp="{}"):
    """A thousand rows a second. Each second repeats the first one's values, which makes this quick."""
    values = np.random.default_rng(0).normal(size=(1000, 3))
    second = "".join(f"@.{k:03},{x1:.9g},{x2:.9g},{u:.9g}\n" for k, (x1, x2, u) in enumerate(values))
    with open(path, "w") as file:
        file.write("t,x1,x2,u\n")
        file.writelines(second.replace("@", stamp.format(k, *divmod(k, 60))) for k in range(rows // 1000))


def arrays(frame):
    """What a trajectory holds, though unchecked."""
    return [frame[names].to_numpy() for names in ("t", *COLUMNS.values())]


def text_log(rows):
    write_log("log.csv", rows)
    calls = {
        "plain": lambda: jd.read_log("log.csv", **COLUMNS),
        "pandas": lambda: arrays(pd.read_csv("log.csv")),
    }
    if importlib.util.find_spec("polars"):
        import polars

        calls["polars"] = lambda: arrays(polars.read_csv("log.csv"))
    return calls


def dated_log():
    write_log("log.csv", 200_000, "24.03.2024 10:{1:02}:{2:02}")
    dates = {"parse_dates": ["t"], "date_format": "%d.%m.%Y %H:%M:%S.%f"}
    return {
        "plain": lambda: jd.read_log("log.csv", **COLUMNS),
        "pandas, given the format": lambda: arrays(pd.read_csv("log.csv", **dates)),
    }


def compressed_log():
    write_log("log.csv", 10**6)
    Path("log.csv.gz").write_bytes(gzip.compress(Path("log.csv").read_bytes(), 1))
    return {
        "plain": lambda: jd.read_log("log.csv.gz", **COLUMNS),
        "pandas": lambda: arrays(pd.read_csv("log.csv.gz")),
    }


def parquet_log():
    write_log("log.csv", 10**6)
    pd.read_csv("log.csv").to_parquet("log.parquet")
    return {
        "plain": lambda: jd.read_log("log.parquet", **COLUMNS),
        "pandas": lambda: arrays(pd.read_parquet("log.parquet")),
    }


def historian_log():
    write_log("log.csv", 300_000)
    pd.read_csv("log.csv").melt("t", var_name="tag").to_csv("log.csv", index=False)
    wide = {"index": "t", "columns": "tag", "values": "value"}
    return {
        "plain": lambda: jd.read_log("log.csv", **COLUMNS),
        "pandas": lambda: arrays(pd.read_csv("log.csv").pivot(**wide).reset_index()),
    }


def workbook():
    write_log("log.csv", 20_000)
    pd.read_csv("log.csv").to_excel("log.xlsx", index=False)
    return {
        "plain": lambda: jd.read_log("log.xlsx", **COLUMNS),
        "pandas": lambda: arrays(pd.read_excel("log.xlsx", engine="calamine")),
    }


def controller(n, m, size=8):
    """With kernels on one second of the states and of the inputs."""
    normal, basis = np.random.default_rng(0).normal, jd.Legendre([1.0], size)
    K1, Ku = (jd.Kernel(basis, normal(size=(size, m, columns))) for columns in (n, m))
    return jd.Controller(normal(size=(m, n)), K1, Ku)


def saving(n, m):
    law = controller(n, m)
    jd.save("law.json", law)
    document = json.loads(Path("law.json").read_text())
    return {
        "plain": lambda: jd.save("law.json", law),
        "json, unchecked and not atomic": lambda: Path("law.json").write_text(json.dumps(document)),
    }


def loading(n, m):
    jd.save("law.json", controller(n, m))
    return {
        "plain": lambda: jd.load("law.json"),
        "json, unchecked": lambda: json.loads(Path("law.json").read_text()),
    }


def as_text(function, n, m, taps):
    law = controller(n, m).sample(1 / taps)
    numbers = np.r_[law.x_taps.ravel(), law.u_taps.ravel()]
    return {"plain": lambda: function(law), "numpy.savetxt": lambda: np.savetxt(io.StringIO(), numbers)}


def to_control(taps):
    import control

    law = controller(1, 1).sample(1 / taps)
    numerator, denominator = -law.x_taps.ravel(), np.r_[1, law.u_taps.ravel()]
    return {
        "plain": lambda: jd.to_control(law),
        "scipy.signal.tf2ss": lambda: control.ss(*scipy.signal.tf2ss(numerator, denominator), law.dt),
    }


def from_control(n):
    import control

    system = control.tf(1, np.poly(-np.linspace(1, 2, n)))
    return {"plain": lambda: jd.from_control(system, 1.0), "control.ss": lambda: control.ss(system)}


def export(taps):
    plant, Q, R, _ = jd.examples.chatter()
    jd.save("law.json", jd.lqr(plant, Q, R, basis_size=8))
    return {"command": command("export", "law.json", "--dt", plant.tau[0] / taps, "--out", "law.c")}


def case(function, size, build, *arguments):
    return Case(function, size, functools.partial(build, *arguments))


CASES = [
    *(case("read_log", f"CSV, {rows:,} rows", text_log, rows) for rows in (20_000, 10**6, 10**7)),
    Case("read_log", "CSV with dates, 200,000 rows", dated_log),
    Case("read_log", "gzipped CSV, 1,000,000 rows", compressed_log),
    Case("read_log", "Parquet, 1,000,000 rows", parquet_log),
    Case("read_log", "tag, time and value, 900,000 rows", historian_log),
    Case("read_log", "xlsx, 20,000 rows", workbook),
    *(
        case(function, f"{n} states", build, n, m)
        for function, build in [("save", saving), ("load", loading)]
        for n, m in [(2, 1), (20, 5)]
    ),
    *(
        case(function.__name__, f"{n} states, {taps:,} taps", as_text, function, n, m, taps)
        for function in (jd.to_c, jd.to_table)
        for n, m, taps in [(2, 1, 100), (8, 3, 10_000)]
    ),
    *(case("to_control", f"{taps:,} taps", to_control, taps) for taps in (100, 4000)),
    *(case("from_control", f"{n} states", from_control, n) for n in (2, 20)),
    *(case("jaxdelay export", f"{taps:,} taps", export, taps) for taps in (100, 10_000)),
    Case("jaxdelay demo", "20,000 samples", lambda: {"command": command("demo")}),
]
