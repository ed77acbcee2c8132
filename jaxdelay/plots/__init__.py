"""Figures. Each function draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from .designs import P2, convergence, kernels, spectrum
from .sweeps import bands, stability_chart
from .trajectories import fit, responses

__all__ = ["P2", "bands", "convergence", "fit", "kernels", "responses", "spectrum", "stability_chart"]
