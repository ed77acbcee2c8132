"""Figures. Each function draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from .designs import P2, convergence, kernels, spectrum
from .loops import bode, comparison, nyquist
from .sweeps import bands, stability_chart
from .trajectories import fit, responses

__all__ = [
    "P2",
    "bands",
    "bode",
    "comparison",
    "convergence",
    "fit",
    "kernels",
    "nyquist",
    "responses",
    "spectrum",
    "stability_chart",
]
