"""How many basis functions to use, where the user has not said."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..linear.iteration import MOST_ITERATES
from ..results import is_traced
from .layout import MOST_SIZE
from .log.record import Record
from .models.point_delays import Model

SIZES = 8, 12, 16, 24, 32
LEAST_SIZE = {"paired": SIZES[0], "paper": 1, "value": 1}
# The model-free methods take this many where they cannot try several.
USUAL_SIZE = 4
# A smaller Bellman residual than this is rounding, and a fall by less than this factor is noise.
_EXACT, _FALL = 1e-6, 2.5


def model_free_size(record: Record, ends: Any, past_inputs: Any) -> int:
    """The most worth trying. The unknowns grow as the square of the lifted state."""
    channels = record.n + record.m * bool(is_traced(past_inputs) or past_inputs)
    return int(np.clip((32 - record.n) // (channels * len(ends)), 1, USUAL_SIZE if is_traced(record) else 8))


def by_residual(solve: Callable[[int], Any], most: int) -> Any:
    """The design at the size where the Bellman residual stops falling. More functions would fit noise."""
    designs, residuals = [], []
    for size in range(1, most + 1):
        designs.append(solve(size))
        report = designs[-1].report
        residuals.append(
            np.nan_to_num(float(report.residual), nan=np.inf)
            if report.improvements < MOST_ITERATES - 1
            else np.inf
        )
        if residuals[-1] < _EXACT or (
            size > 3 and min(residuals[:-2]) < _FALL * min(residuals[-2:]) < np.inf
        ):
            break
    return designs[np.argmax(np.array(residuals) <= max(_FALL * min(residuals), _EXACT))]


def paired_size(record: Record, model: Model, ends: Any) -> int:
    """The kernels oscillate as the plant does, and jump where a delay lies inside a piece."""
    if is_traced(model):
        return SIZES[0]
    theta, fits, mask = map(np.asarray, (model.regression.theta, model.fits, model.mask))
    natural = np.abs(np.linalg.eigvals(np.nan_to_num(theta[:, 0, : record.n])).imag).max()
    turns = max(record.rates.max(), natural * fits) * np.diff(ends, prepend=0).max() / 2
    needed = 4 + turns + 6 * (mask[-1].any() or model.tapped)
    return next((size for size in SIZES if size >= needed), MOST_SIZE)
