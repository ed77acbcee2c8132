"""The safeguards that a researcher can switch off."""

import dataclasses

from ..results import JaxdelayError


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
