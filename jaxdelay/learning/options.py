"""The options of the learners."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from .. import checks
from ..linear.controller import Controller, as_controller
from ..linear.lifting import Lifting
from ..linear.plant import DelaySystem
from ..results import JaxdelayError

METHODS, RULES = ("paired", "paper", "value"), ("gauss", "midpoint", "trapezoid", "simpson")
# The options that the library chooses unless the user gives them.
CHOSEN = "basis_size", "delayed_input", "width", "hold"

Shape = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Safeguards:
    """What `learn` does beyond the bare method. Each is on by default.

    Attributes:
        filter: Low-pass filter the states and inputs above the plant's bandwidth.
        noise_floor: Learn only along directions of the lifted state whose amplitude is this many times the
            sensor noise's. Zero keeps them all.
        offset: Allow for an operating point other than the origin.
        instruments: Use earlier windows as instruments when the log shows an unmeasured disturbance.
        fill: Take the directions below the noise floor from a fitted point-delay model. Only "paired" on
            Legendre functions does so.
        verify: Refuse a controller that the log does not show to be stabilising.
    """

    filter: bool = True
    noise_floor: float = 30.0
    offset: bool = True
    instruments: bool = True
    fill: bool = True
    verify: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.noise_floor < float("inf"):
            raise JaxdelayError(f"noise_floor must be zero or more, but is {self.noise_floor}.")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    """The choices that a program is compiled for."""

    method: str
    rule: str
    window: Shape | None
    safeguards: Safeguards
    fills: bool

    def __post_init__(self) -> None:
        for name, choices in ("method", METHODS), ("rule", RULES):
            if (value := getattr(self, name)) not in choices:
                raise JaxdelayError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")

    @property
    def model_free(self) -> bool:
        return self.method != "paired"


def box(s: Array) -> Array:
    return 1 + 0 * s


def checked_problem(lifting: Lifting, Q: Any, R: Any, gain: Any) -> tuple[Array, Array, Controller | None]:
    """The weights as matrices, and a gain as a controller, for a plant of this size."""
    n, m = lifting.n, lifting.m
    blank = DelaySystem(np.zeros((n, n)), np.zeros((n, m)))
    return *checks.weights(Q, R, n, m), None if gain is None else as_controller(gain, blank)
