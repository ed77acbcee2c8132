"""What the plots have in common: their axes, legends and families of lines."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ..results import JaxdelayError

DASHES = ("-", "--", ":", "-.")
# Numbers that are zero but for rounding are drawn here on a logarithmic axis.
FLOOR = 1e-16
# A longer line is thinned to this many stretches, which is still dozens for each pixel.
STRETCHES = 20_000

# A line's name, and its x and y.
Line = tuple[str, Any, Any]


def axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        ax = plt.subplots(layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def plain(text: Any) -> str:
    """Text that matplotlib shows as it is, though it holds dollar signs or starts with an underscore."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def legend(ax: Axes) -> Axes:
    if count := len(ax.get_legend_handles_labels()[0]):
        # Seeking the emptiest corner takes seconds among many long lines.
        crowded = sum(np.size(line.get_xdata()) for line in ax.get_lines()) > 200_000
        ax.legend(fontsize="small", ncols=1 + (count - 1) // 8, loc="upper right" if crowded else "best")
    return ax


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first, lowest and highest point of each stretch of a long line, so that no spike is lost."""
    length = len(y) // STRETCHES
    if length < 10:
        return x, y
    starts = np.arange(0, len(y) - length, length)
    stretches = y[: len(starts) * length].reshape(-1, length)
    rest = np.arange(stretches.size, len(y))
    kept = np.unique(
        np.r_[starts, starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1), rest]
    )
    return x[kept], y[kept]


def labelled(items: Any, labels: str | Sequence[str] | None, noun: str) -> list[tuple[str, Any]]:
    """One item, a list or a dict of them, as pairs of a label and an item."""
    if isinstance(items, Mapping):
        items, labels = list(items.values()), list(items) if labels is None else labels
    items = items if isinstance(items, list | tuple) else [items]
    if labels is None:
        labels = [f"{noun} {k + 1}" if len(items) > 1 else "" for k in range(len(items))]
    labels = [labels] if isinstance(labels, str) else labels
    if not items or len(labels) != len(items):
        raise JaxdelayError(
            f"Give a {noun} or more and a label for each, not {len(items)} and {len(labels)}."
        )
    return list(zip(map(str, labels), items, strict=True))


def families(ax: Axes, groups: list[tuple[str, list[Line]]]) -> Axes:
    """Lines of one name share a colour and lines of one group a dash, unless there is only one name."""
    names = list(dict.fromkeys(name for _, lines in groups for name, _, _ in lines))
    by_name = len(names) > 1 and len(groups) <= len(DASHES)
    first = len(ax.get_lines())
    for g, (group, lines) in enumerate(groups):
        for name, x, y in lines:
            k = names.index(name)
            colour, dash = (k, g) if by_name else (g, k)
            label = plain(", ".join(filter(None, [name if len(names) > 1 or not group else "", group])))
            ax.plot(
                *thinned(x, y), color=f"C{first + colour}", linestyle=DASHES[dash % len(DASHES)], label=label
            )
    return legend(ax)


def channel_names(names: Sequence[str] | None, letter: str, count: int) -> list[str]:
    return list(names or ([letter] if count == 1 else [f"{letter}{k + 1}" for k in range(count)]))
