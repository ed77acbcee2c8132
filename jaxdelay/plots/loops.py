"""Bode and Nyquist plots, and controllers side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
from jaxtyping import ArrayLike, Complex, Float
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.ticker import MultipleLocator

from .. import checks
from ..analysis.constrained import open_loop, open_loop_grid
from ..analysis.frequency import in_blocks, loop_gain
from ..analysis.margins import Margins, margins
from ..analysis.peaks import sensitivity
from ..linear.controller import as_controller, sensors
from ..linear.plant import DelaySystem, equilibria, on_host, require_plant
from ..linear.simulate import simulate
from ..linear.wiring import state_feedback
from ..results import JaxdelayError
from ..signals import Signal
from .canvas import DASHES, Line, axes, channel_names, families, labelled, legend, plain

Grid = Float[np.ndarray, " points"]
Curves = Complex[np.ndarray, "points curves"]

_POINTS = 3000


def bode(
    plant: DelaySystem,
    controllers: Any = None,
    ax: Sequence[Axes] | None = None,
    *,
    omega: ArrayLike | None = None,
) -> Sequence[Axes]:
    """Gain and phase on a pair of axes: of the plant's response, or of each controller's loop gain.

    `controllers` is one, or a dict of them by their labels. Several inputs give the loop gain's eigenvalues.
    """
    plant = _plant(plant)
    pairs = [] if controllers is None else _labelled(controllers)
    grid = _frequencies(plant, pairs) if omega is None else _checked(omega)
    groups = [(label, _loci(plant, controller, grid)) for label, controller in pairs]
    names = [f"locus {k + 1}" for k in range(plant.m)] if plant.m > 1 else ["L"]
    if not pairs:
        groups = [("", open_loop(plant, grid).reshape(len(grid), -1))]
        outputs = channel_names(None, "x" if plant.C is None else "y", plant.p)
        names = [f"{u} → {y}" for y in outputs for u in channel_names(None, "u", plant.m)]
    gain, phase = panels = _panels(ax, [["gain"], ["phase"]], sharex=True)
    for panel, name, read in (gain, "gain, dB", _decibels), (phase, "phase, degrees", _degrees):
        lines = [
            (
                label,
                [
                    (name, grid, read(curve))
                    for name, curve in zip(names, curves.T, strict=True)
                    if curve.any()
                ],
            )
            for label, curves in groups
        ]
        families(axes(panel, "angular frequency", name), lines).set_xscale("log")
        panel.grid(alpha=0.3)
    phase.yaxis.set_major_locator(
        MultipleLocator(45 * 2 ** np.ceil(np.log2(max(np.ptp(phase.get_ylim()) / 300, 1))))
    )
    phase.legend([], []).remove()
    if pairs:
        gain.axhline(0, color="0.4", linewidth=0.8)
        phase.axhline(-180, color="0.4", linewidth=0.8)
    return panels


def nyquist(
    plant: DelaySystem, controllers: Any, ax: Axes | None = None, *, omega: ArrayLike | None = None
) -> Axes:
    """Each controller's loop gain at positive frequencies near -1, and a circle of radius 1 / Ms.

    `controllers` is one, or a dict of them by their labels. Several inputs give the loop gain's eigenvalues.
    """
    plant, pairs = _plant(plant), _labelled(controllers)
    grid = _frequencies(plant, pairs, 10) if omega is None else _checked(omega)
    ax = axes(ax, "real part", "imaginary part")
    for k, (label, controller) in enumerate(pairs):
        Ms, loci = sensitivity(plant, controller)[0], _loci(plant, controller, grid)
        verdict = f"Ms {Ms:.2f}" if np.isfinite(Ms) else "unstable"
        lines = ax.plot(loci.real, loci.imag, color=f"C{k}")
        lines[0].set_label(plain(f"{label}, {verdict}" if label else verdict))
        ax.add_patch(
            Circle((-1, 0), 1 / Ms, fill=False, color=f"C{k}", linestyle=DASHES[1 + k % 3], linewidth=0.8)
        )
    ax.add_patch(Circle((0, 0), 1, fill=False, color="0.7", linewidth=0.8))
    ax.plot(-1, 0, "k+")
    ax.set(xlim=(-2.8, 1.6), ylim=(-1.9, 1.4), aspect="equal")
    ax.grid(alpha=0.3)
    return legend(ax)


def comparison(
    plant: DelaySystem,
    controllers: Any,
    ax: Sequence[Axes] | None = None,
    *,
    outputs: Sequence[int] | None = None,
    duration: float | None = None,
) -> Sequence[Axes]:
    """Controllers side by side on six axes: y and u after steps of set point and load, and the margins.

    Args:
        controllers: One, or a dict of them by their labels.
        outputs: The positions of the outputs to draw, by default the first for each input. The first of them
            gets a unit step of the set point, and the first input a unit load, which nothing measures.
        duration: Of each response. By default it follows from the loops' crossovers.
    """
    plant, pairs = _plant(plant), _labelled(controllers)
    chosen = [
        checks.count("Each entry of outputs", k, plant.p - 1, least=0)
        for k in outputs or range(min(plant.m, plant.p))
    ]
    laws = [(label, on_host(as_controller(controller, plant))) for label, controller in pairs]
    found = [margins(plant, law, allow_unstable=True) for _, law in laws]
    ts = np.linspace(
        0, _duration(plant, laws) if duration is None else _checked(duration, "duration")[0], 600
    )
    moved = plant.x_op + equilibria(plant.replaced(C=plant.output_matrix[chosen], disturbance=None))[0][:, 0]
    # The load reaches x' as the first input does, through its delays.
    starts = np.unique(np.append(0.0, plant.tau))
    load = plant.B[:, 0] + (starts[:, None] >= plant.tau) @ plant.Bd[..., 0]
    named = next((law for _, law in laws if law.state_names and len(law.x_op) == plant.p), laws[0][1])
    y_names = channel_names(named.state_names if len(named.x_op) == plant.p else None, "y", plant.p)
    u_names = channel_names(named.input_names, "u", plant.m)

    panels = _panels(ax, [["set point", "load", "nyquist"], ["its input", "the load's", "margins"]])
    for column, (title, state, size) in enumerate(
        [("Set-point step", moved, 0), ("Load step", plant.x_op, 1)]
    ):
        ys: list[tuple[str, list[Line]]] = []
        us: list[tuple[str, list[Line]]] = []
        for label, law in laws:
            push = Signal(
                np.append(starts, starts[-1] + ts[-1]), size * np.vstack([load, load[-1]]), hold=True
            )
            setpoint = sensors(law, plant) @ state
            run = on_host(
                simulate(
                    plant, ts, plant.x_op, controller=law, setpoint=setpoint, disturbance=push, throw=False
                )
            )
            ys += [(label, [(y_names[k], ts, run.ys[:, k] - plant.y_op[k]) for k in chosen])]
            us += [(label, [(name, ts, u) for name, u in zip(u_names, (run.us - plant.u_op).T, strict=True)])]
        families(
            axes(panels[column], "time", _change([y_names[k] for k in chosen], "outputs")), ys
        ).set_title(title)
        families(axes(panels[3 + column], "time", _change(u_names, "inputs")), us).set_title(
            f"{title}: the input"
        )
    nyquist(plant, dict(laws), panels[2]).set_title("Loop gain")
    _table(panels[5], [label for label, _ in laws], found)
    return panels


def _change(names: list[str], plural: str) -> str:
    return plain(f"change of {names[0] if len(names) == 1 else f'the {plural}'}")


def _table(ax: Axes, labels: list[str], found: list[Margins]) -> None:
    rows = {
        "Ms": "sensitivity",
        "Mt": "complementary",
        "disk margin": "disk",
        "gain up to": "gain_up",
        "gain down to": "gain_down",
        "phase, degrees": "phase",
        "extra delay": "delay",
        "crossover": "crossover",
    }
    cells = [[name, *(f"{float(getattr(one, field)):.3g}" for one in found)] for name, field in rows.items()]
    table = ax.table([["", *map(plain, labels)], *cells], cellLoc="right", edges="open", bbox=(0, 0, 1, 1))  # type: ignore[arg-type]
    table.auto_set_font_size(False)
    table.set_fontsize(9)
    table.auto_set_column_width(range(len(labels) + 1))
    for k in range(len(labels)):
        table[0, k + 1].get_text().set(color=f"C{k}", weight="bold")
    ax.set_title("Margins at the plant's input")
    ax.set_axis_off()


def _plant(plant: Any) -> DelaySystem:
    if not require_plant(plant := on_host(getattr(plant, "plant", plant))).m:
        raise JaxdelayError("The plant has no inputs, so it has no frequency response. Give it B or Bd.")
    return plant


def _labelled(controllers: Any) -> list[tuple[str, Any]]:
    """A list is a static gain here, so only a dict holds several."""
    return (
        labelled(controllers, None, "controller") if isinstance(controllers, Mapping) else [("", controllers)]
    )


def _checked(value: ArrayLike, name: str = "omega") -> Grid:
    values = np.sort(checks.real_array(name, value), axis=None)
    if not values.size or values[0] <= 0:
        raise JaxdelayError(f"{name} must be positive.")
    return values


def _panels(ax: Sequence[Axes] | None, names: list[list[str]], **options: Any) -> list[Axes]:
    rows, columns = np.shape(names)
    if ax is None:
        ax = plt.subplots(
            rows, columns, figsize=(2 + 4 * columns, 3.2 * rows), layout="constrained", **options
        )[1]
    if np.size(ax) != rows * columns:
        raise JaxdelayError(f"ax must hold {rows * columns} axes, for: {', '.join(np.ravel(names))}.")
    return list(np.ravel(ax))


def _loop_gains(plant: DelaySystem, controller: Any, omega: Grid) -> Curves:
    plant, law = on_host(state_feedback(plant, controller))
    return np.linalg.eigvals(in_blocks(lambda omega: loop_gain(plant, law, omega), omega, plant))


def _loci(plant: DelaySystem, controller: Any, omega: Grid) -> Curves:
    """The loop gain's eigenvalues, each continuing its nearest neighbour at the frequency before."""
    loci = _loop_gains(plant, controller, omega)
    for k in range(1, len(omega) if plant.m > 1 else 0):
        loci[k] = loci[k, scipy.optimize.linear_sum_assignment(abs(loci[k - 1, :, None] - loci[k]))[1]]
    return loci


def _bandwidths(plant: DelaySystem, pairs: list[tuple[str, Any]], grid: Grid) -> list[float]:
    """Each frequency at which the size of a loop gain falls through one."""
    above = [abs(_loop_gains(plant, controller, grid)) > 1 for _, controller in pairs]
    return [omega for one in above for omega in grid[1:][np.diff(one.sum(1)) < 0]]


def _frequencies(plant: DelaySystem, pairs: list[tuple[str, Any]], widening: float = 1) -> Grid:
    """From below the slowest corner to where the dead time has made a few turns."""
    grid, poles = open_loop_grid(plant)
    crossovers, span = _bandwidths(plant, pairs, grid), float(plant.memory)
    corners = abs(poles if span else poles[:-1])
    low = 0.05 * min([*corners, *crossovers], default=1)
    # Dead time winds the phase down without end, so only resonances and crossovers are followed beyond that.
    features = [*(2 * abs(poles[abs(poles.real) < 0.1 * poles.imag][:3])), *(5 * np.array(crossovers))]
    high = max(10 / span if span else 30 * max(corners, default=1), *features, 0)
    low, high = low / widening, high * widening
    return np.union1d(np.geomspace(low, high, _POINTS), grid[(grid > low) & (grid < high)])


def _duration(plant: DelaySystem, pairs: list[tuple[str, Any]]) -> float:
    grid, poles = open_loop_grid(plant)
    # A loop gain that stays below one leaves the plant to settle by itself.
    rates = [min(_bandwidths(plant, [pair], grid), default=2 * abs(poles.real).min()) for pair in pairs]
    return 2 * float(plant.memory) + 12 / max(min(rates), max(rates) / 10)


def _decibels(curve: Complex[np.ndarray, " points"]) -> Grid:
    return 20 * np.log10(abs(curve) + 1e-300)


def _degrees(curve: Complex[np.ndarray, " points"]) -> Grid:
    """Unwrapped from a start between -225° and 135°, so that integrators lag."""
    degrees = np.degrees(np.unwrap(np.angle(curve)))
    return degrees - 360 * (degrees[0] > 135)
