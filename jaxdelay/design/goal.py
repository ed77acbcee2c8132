"""What a controller of a fitted plant is designed for."""

import dataclasses
from typing import Any

from ..compiled.records import STATIC, record
from ..linear.design import Design
from ..linear.matrix_equations import Square
from ..linear.plant import DelaySystem
from .lqg import lqg
from .lqr import lqr


@record
class Goal:
    """The arguments of `lqr` and `lqg`, checked."""

    Q: Square
    R: Square
    integral_weight: Square | None
    integral: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    basis_size: int | None = dataclasses.field(metadata=STATIC)
    caution: float = dataclasses.field(default=1.0, metadata=STATIC)

    @property
    def weights(self) -> dict[str, Square | None]:
        return {"Q": self.Q, "R": self.R, "integral_weight": self.integral_weight}

    def design(self, plant: DelaySystem, filtered: bool, effort: Any = 1.0, noise: Any = 1.0) -> Design:
        """With R and the sensors' noise times these factors. A failure does not raise."""
        options: Any = self.weights | {
            "R": effort * self.R,
            "integral": self.integral,
            "basis_size": self.basis_size,
        }
        return (
            lqg(plant, caution=self.caution * noise, throw=False, **options)
            if filtered
            else lqr(plant, throw=False, **options)
        )
