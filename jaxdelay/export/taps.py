"""A sampled controller as a table, for a PLC or a spreadsheet."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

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
    measured, states = states, states[: len(law.x_op)]
    # The lags, outputs and signals along the axes of each array.
    terms: dict[str, Any] = {
        "x_op": ([""], [""], states),
        **dict.fromkeys(["u_op", "low", "high"], ([""], [""], inputs)),
        "feedforward": ([""], inputs, states),
        "Ki": ([""], inputs, [states[i] for i in law.integral]),
        "x_taps": (range(len(law.x_taps)), inputs, measured),
        "u_taps": (range(1, len(law.u_taps) + 1), inputs, inputs),
    }
    terms |= {} if law.load_op is None else {"load_op": ([""], [""], measured[len(states) :])}
    yield from _entries(law, "", terms)
    if (observer := law.observer) is not None:
        estimates, signals = [f"estimate[{i}]" for i in range(len(observer.A))], measured + inputs
        terms = {
            "A": ([1], estimates, estimates),
            "C": ([0], inputs, estimates),
            "reference": ([""], inputs, states),
            "steer": ([""], estimates, states),
            "rest": ([""], estimates + [f"bias of {name}" for name in inputs], signals),
        }
        yield from _entries(observer, "observer.", terms)
        for age, channel, column in zip(observer.ages, observer.channels, observer.B.T.tolist(), strict=True):
            for estimate, value in zip(estimates, column, strict=True):
                yield "observer.B", age + 1, estimate, signals[channel], value


def _entries(owner: Any, prefix: str, terms: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    for term, labels in terms.items():
        for place, value in zip(
            itertools.product(*labels), getattr(owner, term).ravel().tolist(), strict=True
        ):
            yield prefix + term, *place, value


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name
