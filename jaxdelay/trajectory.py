"""A log of one experiment."""

import copy
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from . import checks
from .results import JaxdelayError


class Trajectory(eqx.Module):
    """What was measured, `xs`, and the inputs `us` at the times `ts`, one row per sample.

    The columns of `xs` need not be the whole state. `loads` are measured disturbances: inputs that a
    controller may read but cannot move. `simulate` puts the whole state in `xs`, and the outputs in `ys`.

    Sampling may be uneven, and may have gaps and repeated stamps. `hold` says whether the input is constant
    between samples; None leaves that to be told from the data.
    """

    ts: Float[Array, " samples"]
    xs: Float[Array, "samples n"]
    us: Float[Array, "samples m"]
    loads: Float[Array, "samples loads"] | None
    outputs: Float[Array, "samples p"] | None
    hold: bool | None = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    input_names: tuple[str, ...] | None = eqx.field(static=True)
    load_names: tuple[str, ...] | None = eqx.field(static=True)
    output_names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        ts: Any,
        xs: Any,
        us: Any = None,
        hold: bool | None = None,
        loads: Any = None,
        *,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        load_names: Sequence[str] | None = None,
        outputs: Any = None,
        output_names: Sequence[str] | None = None,
    ):
        self.ts = checks.times(ts)
        self.xs = _columns("xs", xs, len(self.ts))
        self.us = _columns("us", np.zeros((len(self.ts), 0)) if us is None else us, len(self.ts))
        self.hold = None if hold is None else bool(hold)
        self.state_names = checks.names("state_names", state_names, self.xs.shape[1])
        self.input_names = checks.names("input_names", input_names, self.us.shape[1])
        loads = None if loads is None else _columns("loads", loads, len(self.ts))
        self.loads = loads if loads is not None and loads.shape[1] else None
        self.load_names = checks.names("load_names", load_names, 0 if loads is None else loads.shape[1])
        self.outputs = None if outputs is None else _columns("outputs", outputs, len(self.ts))
        self.output_names = None if output_names is None else tuple(map(str, output_names))

    @property
    def ys(self) -> Float[Array, "samples p"]:
        """The outputs of a simulated plant that has a C, and otherwise `xs`."""
        return self.xs if self.outputs is None else self.outputs

    @property
    def notes(self) -> tuple[str, ...]:
        """What `read_log` skipped, held or assumed, one sentence each. A log that is derived has none."""
        return self.__dict__.get("_notes", ())

    def noted(self, notes: Sequence[str]) -> Trajectory:
        """With these `notes`. They are no field, so that logs stack and share programs whatever they say."""
        object.__setattr__(log := copy.copy(self), "_notes", tuple(notes))
        return log

    def filled(self, **arrays: Any) -> Trajectory:
        """With these arrays in place, unchecked."""
        return eqx.tree_at(
            lambda data: [getattr(data, name) for name in arrays],
            self,
            list(arrays.values()),
            is_leaf=lambda leaf: leaf is None,
        )


def _columns(name: str, value: Any, samples: int) -> Any:
    array = checks.real_array(name, value)
    if array.ndim not in (1, 2) or len(array) != samples:
        raise JaxdelayError(
            f"{name} must have shape ({samples}, channels), one row for each time in ts, but has shape "
            f"{array.shape}."
        )
    return array[:, None] if array.ndim == 1 else array
