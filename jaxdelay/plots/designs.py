"""Plots of controllers, values, iterations and roots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator

from .. import checks
from ..linear.controller import Controller
from ..linear.design import Design
from ..linear.value import Value
from ..results import JaxdelayError
from .canvas import FLOOR, Line, axes, channel_names, families, labelled, legend, plain


def kernels(
    controllers: Controller | Sequence[Controller] | Mapping[str, Controller],
    ax: Axes | None = None,
    *,
    labels: Sequence[str] | None = None,
) -> Axes:
    """Each entry of K1(θ) and Ku(θ), for one or several controllers. A dict gives their labels."""
    ax = axes(ax, "θ", "kernel")
    pairs = labelled(controllers, labels, "controller")
    if not all(isinstance(controller, Controller) for _, controller in pairs):
        raise JaxdelayError("kernels takes controllers. For a design, pass design.controller.")
    # Names from a log also serve a controller of the same shape that came from a model.
    named = next((controller for _, controller in pairs if controller.state_names), pairs[0][1])
    groups = [(label, _entries(c, named if c.K0.shape == named.K0.shape else c)) for label, c in pairs]
    if not any(lines for _, lines in groups):
        ax.text(0.5, 0.5, "This controller has no kernels.", ha="center", transform=ax.transAxes)
    return families(ax, groups)


def _entries(controller: Controller, named: Controller) -> list[Line]:
    (m, columns), n = controller.K0.shape, len(controller.x_op)
    states = channel_names(named.state_names, "x", n) + channel_names(named.load_names, "w", columns - n)
    inputs = channel_names(named.input_names, "u", m)
    lines = []
    for symbol, kernel, sources in (("K1", controller.K1, states), ("Ku", controller.Ku, inputs)):
        theta = np.linspace(-float(kernel.basis.span), 0, 401)
        values = np.asarray(kernel(theta))
        if values.any():
            lines += [
                (f"{symbol}: {sources[j]} → {inputs[i]}", theta, values[:, i, j])
                for i, j in np.ndindex(values.shape[1:])
            ]
    return lines


def P2(value: Value, ax: Axes | None = None, *, entry: tuple[int, int] = (0, 0)) -> Axes:
    """One entry of P2(ξ,θ), the weight on the history's products with itself, as a colour map."""
    span = float(value.lifting.x_basis.span)
    if span == 0:
        raise JaxdelayError("This value has no P2, since the plant's state is not delayed.")
    i, j = (checks.count("entry", k, value.lifting.n - 1, least=0) for k in entry)
    theta = np.linspace(-span, 0, 101)
    values = np.asarray(value.P2(theta[:, None], theta))[..., i, j]
    ax = axes(ax, "θ", "ξ")
    signed = values.min() < -0.01 * values.max()
    colours: dict[str, Any] = {"cmap": "RdBu_r", "norm": CenteredNorm()} if signed else {"cmap": "Reds"}
    mesh = ax.pcolormesh(theta, theta, values, rasterized=True, **colours)
    ax.figure.colorbar(mesh, ax=ax, label=f"P2(ξ, θ)[{i}, {j}]")
    ax.set_aspect("equal")
    return ax


def convergence(
    design: Design,
    ax: Axes | None = None,
    *,
    costs: Any = None,
    optimum: Any = None,
    label: str | None = None,
) -> Axes:
    """How policy iteration converged: by default, the distance of each gain from the last.

    With `costs`, one for each iterate, those are drawn instead. With the `optimum` too, it is their excess
    over it. An iterate of infinite cost leaves a gap.
    """
    count = len(design.iterates)
    if costs is None:
        if optimum is not None:
            raise JaxdelayError("optimum needs costs: pass the cost of each of design.iterates.")
        K = np.asarray(design.iterates.K)[:count]
        # The last distance is zero by definition.
        values = np.linalg.norm(K - K[-1], axis=(1, 2))[:-1] / (np.linalg.norm(K[-1]) or 1)
        name = "relative distance from the last gain"
    else:
        values, name = checks.real_array("costs", costs, finite=False), "cost"
        if values.shape != (count,):
            raise JaxdelayError(
                f"costs must hold {count} numbers, one per iterate, but has shape {values.shape}."
            )
        if optimum is not None:
            values, name = values / checks.shaped("optimum", optimum, ()) - 1, "excess cost, J / J* − 1"
    ax = axes(ax, "iteration", name)
    if name != "cost":
        values = np.maximum(values, FLOOR)
        ax.set_yscale("log")
    ax.plot(values, "o-", label=label and plain(label))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return legend(ax)


def spectrum(roots: Any, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Characteristic roots in the complex plane, with the imaginary axis that stable ones lie left of."""
    roots = np.asarray(roots)
    if roots.dtype.kind not in "iufc":
        raise JaxdelayError("spectrum takes an array of roots, such as roots(plant) returns.")
    ax = axes(ax, "real part", "imaginary part")
    ax.plot(roots.real.ravel(), roots.imag.ravel(), "x", label=label and plain(label))
    ax.axvline(0, color="0.4", linewidth=0.8)
    return legend(ax)
