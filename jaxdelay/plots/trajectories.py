"""Plots against time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from ..results import JaxdelayError
from ..trajectory import Trajectory
from .canvas import Line, axes, channel_names, families, labelled, legend, plain, thinned

Channels = str | int | Sequence[str | int] | None


def responses(
    data: Trajectory | Sequence[Trajectory] | Mapping[str, Trajectory],
    ax: Axes | None = None,
    *,
    labels: Sequence[str] | None = None,
    states: Channels = None,
    inputs: Channels = None,
) -> Axes:
    """One or several trajectories against time. A dict gives their labels.

    `states` and `inputs` choose channels by name or position. With neither, every state is drawn. For a
    simulated plant that has a C, the outputs stand in for the states.
    """
    groups = [(label, _lines(run, states, inputs)) for label, run in labelled(data, labels, "run")]
    names = {name for _, lines in groups for name, _, _ in lines}
    kind = "state" if inputs is None else "input" if states is None else ""
    return families(axes(ax, "time", plain(names.pop()) if len(names) == 1 else kind), groups)


def fit(log: Trajectory, simulated: Trajectory, ax: Axes | None = None, *, states: Channels = None) -> Axes:
    """The states of a log as dots, and those of a model's simulation as lines with their rms error."""
    (xs, names), (model_xs, _) = _measured(log), _measured(simulated)
    if xs.shape[1] != model_xs.shape[1]:
        raise JaxdelayError(
            f"The log has {xs.shape[1]} states and the simulation {model_xs.shape[1]}. Simulate a model of "
            "this log."
        )
    chosen = _positions(states, names) if states is not None else range(len(names))
    ax = axes(ax, "time", plain(names[chosen[0]]) if len(chosen) == 1 else "state")
    ts, model_ts = np.asarray(log.ts), np.asarray(simulated.ts)
    covered = slice(ts.searchsorted(model_ts[0]), ts.searchsorted(model_ts[-1], "right"))
    if not ts[covered].size:
        raise JaxdelayError("The log and the simulation share no time. Simulate at the log's own times.")
    for colour, k in enumerate(chosen):
        error = np.interp(ts[covered], model_ts, model_xs[:, k]) - xs[covered, k]
        label = f"model, off by {np.sqrt(error @ error / len(error)):.2g} rms"
        dots, line = thinned(ts, xs[:, k]), thinned(model_ts, model_xs[:, k])
        # Pale and not transparent, since a dense log would hide the line.
        pale = tuple(0.55 + 0.45 * part for part in to_rgb(f"C{colour}"))
        ax.plot(*dots, ".", color=pale, ms=3, label=plain(names[k]), rasterized=True, zorder=1)
        ax.plot(*line, color=f"C{colour}", linewidth=1, label=label)
    return legend(ax)


def _measured(run: Any) -> tuple[np.ndarray, list[str]]:
    """The outputs of a plant that has them, else the states, with their names."""
    if getattr(run, "outputs", None) is not None:
        return np.asarray(run.outputs), channel_names(run.output_names, "y", run.outputs.shape[1])
    return np.asarray(run.xs), channel_names(getattr(run, "state_names", None), "x", run.xs.shape[1])


def _lines(run: Any, states: Channels, inputs: Channels) -> list[Line]:
    if np.ndim(getattr(run, "xs", ())) != 2:
        raise JaxdelayError("responses takes a Trajectory, or a list or a dict of them, but not a batch.")
    ts, (xs, names) = np.asarray(run.ts), _measured(run)
    chosen = range(len(names)) if states is None and inputs is None else _positions(states, names)
    lines = [(names[k], ts, xs[:, k]) for k in chosen]
    if inputs is not None:
        us = np.asarray(run.us)
        if run.hold:
            ts, us = np.repeat(ts, 2)[1:], np.repeat(us, 2, axis=0)[:-1]
        names = channel_names(run.input_names, "u", us.shape[1])
        lines += [(names[k], ts, us[:, k]) for k in _positions(inputs, names)]
    return lines


def _positions(keys: Any, names: list[str]) -> list[int]:
    keys = [] if keys is None else [keys] if np.ndim(keys) == 0 else keys
    if unknown := [key for key in keys if key not in names and key not in range(len(names))]:
        raise JaxdelayError(f"There is no channel {unknown[0]!r}. Give a position, or one of {names}.")
    return [names.index(key) if isinstance(key, str) else int(key) for key in keys]
