"""Plots of a sweep's results."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.ticker import MaxNLocator

from ..results import JaxdelayError
from ..sweeps.result import NONFINITE, SweepResult
from .canvas import FLOOR, axes, legend, plain


def stability_chart(result: SweepResult, ax: Axes | None = None, *, value: Any = None) -> Axes:
    """The spectral abscissa over two axes, blue where stable and red where not, with the boundary.

    `value` names the output that holds the abscissa, where there are several. Failed cells are grey.
    """
    if len(result.shape) != 2 or min(result.shape) < 2:
        raise JaxdelayError(f"A chart needs two axes of two values or more, but the grid is {result.shape}.")
    _, values = _numbers(result, value)
    (x_name, x), (y_name, y) = result.axes.items()
    values = np.ma.masked_invalid(values[np.ix_(np.argsort(x), np.argsort(y))].T)
    x, y = np.sort(x), np.sort(y)
    low, high = values.filled(0).min(initial=0), values.filled(0).max(initial=0)
    ax = axes(ax, plain(x_name), plain(y_name))
    ax.set_facecolor("0.7")
    norm = TwoSlopeNorm(0, low or -high or -1, high or -low or 1)
    mesh = ax.pcolormesh(x, y, values, cmap="RdBu_r", norm=norm, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="spectral abscissa (stable below 0)").ax.set_yscale("linear")
    if low < 0 < high:
        ax.contour(x, y, values, [0], colors="black", linewidths=1)
    return ax


def bands(
    result: SweepResult,
    ax: Axes | None = None,
    *,
    value: Any = None,
    x: str | None = None,
    over: str | None = None,
    band: tuple[float, float] = (10, 90),
    label: str | None = None,
) -> Axes:
    """An output against the axis `x`: its median and a band of percentiles over the axis `over`.

    There is a line for each value of the other axes. A cross at the top marks where cells failed, since the
    median and the band are those of the rest. The scale is logarithmic if the values span three decades.

    Args:
        result: A sweep of two axes or more.
        ax: The axes to draw on.
        value: The name of an output with one number per cell, or an array of the grid's shape.
        x: The axis along the bottom, by default the first.
        over: The axis to summarise, by default the last.
        band: The lower and upper percentiles.
        label: What each line's label starts with, to tell sweeps on the same axes apart.
    """
    names = list(result.axes)
    x = x or next((name for name in names if name != over), None)
    over = over or next((name for name in reversed(names) if name != x), None)
    if x not in names or over not in names or x == over:
        raise JaxdelayError(f"x and over must be two of the axes {names}, but are {x!r} and {over!r}.")
    name, values = _numbers(result, value)
    ax = axes(ax, plain(x), plain(name))
    if ax.get_yscale() == "log" or _spans_decades(values[np.isfinite(values)]):
        values = np.maximum(values, FLOOR)
        ax.set_yscale("log")

    points = (
        result.axes[x] if result.axes[x].dtype.kind in "iuf" else np.array(list(map(plain, result.axes[x])))
    )
    order = np.argsort(points) if points.dtype.kind in "iuf" else np.arange(len(points))
    points = points[order]
    values = np.moveaxis(values, [names.index(x), names.index(over)], [-2, -1])[..., order, :]
    others = [name for name in names if name not in (x, over)]
    for index in np.ndindex(values.shape[:-2]):
        settings = [f"{name} = {_short(result.axes[name][k])}" for name, k in zip(others, index, strict=True)]
        _band(ax, points, values[index], band, plain(", ".join(filter(None, [label, *settings]))))
    if points.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return legend(ax)


def _band(ax: Axes, points: np.ndarray, values: np.ndarray, band: tuple[float, float], label: str) -> None:
    failed = np.isnan(values)
    low, median, high = levels = np.full((3, len(points)), np.nan)
    known = ~failed.all(axis=1)
    levels[:, known] = np.nanpercentile(values[known], [band[0], 50, band[1]], axis=1)
    (line,) = ax.plot(points, median, "o-", markersize=4, label=label)
    ax.fill_between(points, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if failed.any():
        ax.margins(y=0.12)
        marked = points[failed.any(axis=1)]
        height = np.full(len(marked), 0.98 - 0.025 * sum(line.get_marker() == "x" for line in ax.get_lines()))
        note = ", ".join(filter(None, [label, f"{failed.sum():,} of {failed.size:,} failed"]))
        ax.plot(marked, height, "x", color=line.get_color(), transform=ax.get_xaxis_transform(), label=note)


def _numbers(result: SweepResult, value: Any) -> tuple[str, np.ndarray]:
    """The name of an output, and its number in each cell, which is NaN where the cell failed."""
    outputs = {name: a for name, a in result.outputs.items() if a.shape == result.shape}
    floats = [name for name, array in outputs.items() if array.dtype.kind == "f"]
    if value is None:
        value = floats[0] if len(floats) == 1 else "excess"
    name = value if isinstance(value, str) else "value"
    array = np.asarray(outputs.get(value) if isinstance(value, str) else value)
    if array.shape != result.shape:
        raise JaxdelayError(f"value must be one of {list(outputs)}, or an array of shape {result.shape}.")
    # NaN in another output is no reason to hide this one.
    return name, np.where((result.ok | (result.status == NONFINITE)) & np.isfinite(array), array, np.nan)


def _spans_decades(values: np.ndarray) -> bool:
    """Whether the values are positive but for rounding, and too far apart for a linear scale."""
    positive = values[values > 0]
    return bool(len(positive) and positive.max() > 1e3 * max(positive.min(), -values.min()))


def _short(point: Any) -> str:
    return f"{point:.4g}" if isinstance(point, np.floating) else str(point)
