"""How much the inputs move at each frequency."""

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..linear.evidence import BANDS

Bands = Float[Array, "bands m"]


def band_powers(changes: Float[Array, "m samples"]) -> Bands:
    """From the inputs' first differences, the sum of each input's squares in each of `BANDS`."""
    xp, length = checks.namespace(changes), 2 ** (changes.shape[1] - 1).bit_length()
    omega = 2 * np.pi * np.arange(1, length // 2 + 1) / length
    spectrum = xp.fft.rfft(changes, length)[:, 1:]
    power = (spectrum.real**2 + spectrum.imag**2) / (2 * length * np.sin(omega / 2) ** 2)
    # Summing from the top keeps the faint high bands clear of the others' rounding errors.
    above = xp.pad(power[:, ::-1].cumsum(1)[:, ::-1], ((0, 0), (0, 1)))
    return (
        above[:, np.searchsorted(omega, BANDS / 2**0.125)]
        - above[:, np.searchsorted(omega, BANDS * 2**0.125)]
    ).T
