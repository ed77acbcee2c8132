"""A sampled controller as a table, for a PLC or a spreadsheet."""

import csv
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..linear.sampled import SampledController, require_sampled


def to_table(sampled: SampledController) -> str:
    """CSV with the columns term, lag, output, signal and value: every number that the law needs."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["term", "lag", "output", "signal", "value"])
    writer.writerows(_rows(require_sampled(sampled)))
    return text.getvalue()


def _rows(law: SampledController) -> Iterator[tuple[Any, ...]]:
    states, inputs = ([_as_text(name) for name in names] for names in law.names)
    yield "dt", "", "", "", law.dt
    for term, names in ("x_op", states), ("u_op", inputs), ("low", inputs), ("high", inputs):
        for name, value in zip(names, getattr(law, term).tolist(), strict=True):
            yield term, "", "", name, value
    for term, names in ("feedforward", states), ("Ki", [states[i] for i in law.integral]):
        for (i, j), value in np.ndenumerate(getattr(law, term)):
            yield term, "", inputs[i], names[j], float(value)
    for term, names, first in ("x_taps", states, 0), ("u_taps", inputs, 1):
        for (lag, i, j), value in np.ndenumerate(getattr(law, term)):
            yield term, first + lag, inputs[i], names[j], float(value)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name
