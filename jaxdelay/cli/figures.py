"""Figures that subcommands write to files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .. import plots
from ..analysis.peaks import sensitivity
from ..analysis.roots import roots
from ..analysis.tune_pid import rival
from ..data.readings import screened
from ..linear.controller import Controller
from ..linear.design import Design
from ..linear.plant import on_host
from ..results import JaxdelayError
from ..trajectory import Trajectory
from ..validation.replay import replay


@contextlib.contextmanager
def figure(path: Path, rows: int, columns: int) -> Iterator[Any]:
    """Yield a grid's axes, then save it. No window opens."""
    sheet = Figure(figsize=(2 + 4.2 * columns, 0.6 + 3.2 * rows), layout="constrained")
    if path.suffix[1:].lower() not in sheet.canvas.get_supported_filetypes():
        raise JaxdelayError(f"Cannot draw into {path}: end its name in .png, .pdf or .svg.")
    yield sheet.subplots(rows, columns, squeeze=False).flat
    sheet.savefig(path, dpi=100)
    print(f"Wrote {path}.")


def learning_report(path: Path, runs: list[Trajectory], design: Design) -> None:
    """The fit, the learned law and its roots, and then that law beside the best PID at the same Ms."""
    law, report = on_host(design.controller), on_host(design.report)
    plant = law.plant
    with figure(path, 3, 3) as (fit, kernels, spectrum, *panels):
        plots.fit(*replay(plant, screened(runs)[0][0], bool(report.hold))[0], fit).set_title(
            "The fitted model on the log"
        )
        plots.kernels(law, kernels).set_title("The learned kernels")
        plots.spectrum(roots(plant), spectrum, label="open loop")
        plots.spectrum(roots(plant, law), spectrum, label="learned loop").set_title(
            "The fitted model's roots"
        )
        # A PID needs an output for each input: those with integral action, and then the first of the others.
        outputs = sorted(list(dict.fromkeys([*law.integral, *range(plant.p)]))[: plant.m])
        plots.comparison(plant, {"learned": law} | _best_pid(law, outputs), panels, outputs=outputs)


def _best_pid(law: Controller, outputs: list[int]) -> dict[str, Controller]:
    """Print the best PID on these outputs at the law's Ms, and return it by its label if there is one."""
    assert law.plant is not None
    names = ", ".join(np.array(law.state_names or range(law.plant.p), str)[outputs])
    Ms = sensitivity(law.plant, law)[0]
    try:
        design, safe = rival(law.plant, outputs, Ms)
    except JaxdelayError as error:
        print(f"\nThere is no PID on {names} to compare with. {error}")
        return {}
    print(f"\nThe learned controller has Ms {Ms:.4g}. The best PID on {names} at that Ms, or the nearest:")
    print(design.report)
    if not safe:
        print("This PID is for comparison only: at the log's tick it is not safe on the log's evidence.")
    return {"PID": design.controller}
