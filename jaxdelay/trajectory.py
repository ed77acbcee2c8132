"""A log of one experiment."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from . import checks
from .results import JaxdelayError


class Trajectory(eqx.Module):
    """States `xs` and inputs `us` at the times `ts`, one row per sample.

    Sampling may be uneven, and may have gaps and repeated stamps. `hold` says whether the input is constant
    between samples; None leaves that to be told from the data.
    """

    ts: Float[Array, " samples"]
    xs: Float[Array, "samples n"]
    us: Float[Array, "samples m"]
    hold: bool | None = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    input_names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        ts: Any,
        xs: Any,
        us: Any = None,
        hold: bool | None = None,
        *,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
    ):
        self.ts = checks.times(ts)
        self.xs = _columns("xs", xs, len(self.ts))
        self.us = _columns("us", np.zeros((len(self.ts), 0)) if us is None else us, len(self.ts))
        self.hold = None if hold is None else bool(hold)
        self.state_names = checks.names("state_names", state_names, self.xs.shape[1])
        self.input_names = checks.names("input_names", input_names, self.us.shape[1])


def _columns(name: str, value: Any, samples: int) -> Any:
    array = checks.real_array(name, value)
    if array.ndim not in (1, 2) or len(array) != samples:
        raise JaxdelayError(
            f"{name} must have shape ({samples}, channels), one row for each time in ts, but has shape "
            f"{array.shape}."
        )
    return array[:, None] if array.ndim == 1 else array
