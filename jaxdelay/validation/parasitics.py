"""The lags, filters and resonances in an actuator or a sensor that a log does not rule out.

Each rival is the fitted plant in series with w² / (s² + 2 z w s + w²). The log rules it out if it would have
raised the deviance beyond chance even after the plant's own terms had adapted, which is the power of a
likelihood-ratio test. By Parseval's theorem that deviance is a sum over bands of frequency.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..linear.evidence import BANDS

_DAMPINGS = np.array([0.03, 0.06, 0.12, 0.25, 0.6, 1.5])
# A mode that rings must have been excited to count: the input's rate of change has half of its power above a
# quarter of the mode's frequency, as steps have throughout. Other rivals are damped at least this well.
_WELL_DAMPED, _REACH = 0.25, 4
# Schwarz's criterion and the search take a deviance of about 20 to add a pair of poles. A rival of this
# expected deviance falls short of that once in 200 logs.
DETECTED = 50.0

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


class _Rivals(NamedTuple):
    """Each rival's relative error Δ over each band, and the band's own moments."""

    natural: Float[np.ndarray, " rivals"]
    damping: Float[np.ndarray, " rivals"]
    square: Float[np.ndarray, "rivals bands"]  # the mean of |Δ|²
    along: Float[np.ndarray, "4 rivals bands"]  # the mean of Re Δ (jω)ᵏ*, which the plant's terms can follow
    moments: Float[np.ndarray, "4 4 bands"]
    gone: Float[np.ndarray, "rivals bands"]  # whether the rival passes little of the band
    peak: Float[np.ndarray, "rivals bands"]  # the largest |Δ|, once a dead time has taken up the rival's lag


@functools.cache
def _rivals() -> _Rivals:
    count, within = len(BANDS), 2 ** (np.arange(-8, 8) / 64)
    x, z = 1j * 2 ** (np.arange(1 - count, count) / 4)[:, None] * within, _DAMPINGS[:, None, None]
    H, powers = 1 / (1 + 2 * z * x + x**2), (1j * within) ** np.arange(4)[:, None]
    error, ratios = -(2 * z * x + x**2) * H, count - 1 + np.arange(count) - np.arange(count)[:, None]

    def table(by_ratio: np.ndarray) -> np.ndarray:
        return by_ratio[:, ratios].reshape(-1, count)

    along = [table((error * power.conj()).real.mean(2)) * BANDS**k for k, power in enumerate(powers)]
    scales = BANDS ** np.add.outer(np.arange(4), np.arange(4))[..., None]
    return _Rivals(
        np.tile(BANDS, len(_DAMPINGS)),
        _DAMPINGS.repeat(count),
        table((abs(error) ** 2).mean(2)),
        np.array(along),
        (powers @ powers.conj().T).real[..., None] / len(within) * scales,
        table(abs(H).max(2) < 0.25) * 1.0,
        table(abs(H * np.exp(2 * z * x) - 1).max(2)),
    )


def bound(powers: Bands, information: Bands, adaptable: int) -> Bands:
    """The largest relative error in each band, of any rival that the log does not rule out.

    Args:
        powers: From `band_powers`.
        information: The deviance that a relative error of one in each band would cause.
        adaptable: How many terms of a Taylor series in s the fit could have absorbed. Two are a gain and a
            dead time, and further ones stand for its poles and zeros.
    """
    xp, rivals = checks.namespace(powers, information), _rivals()
    gram: Any = (rivals.moments[:adaptable, :adaptable] @ information).T
    unit = (xp.diagonal(gram, axis1=1, axis2=2)[..., None] + 1e-300) ** -0.5
    along = (rivals.along[:adaptable] @ information).transpose(2, 0, 1) * unit
    absorbed = (along * (xp.linalg.inv(gram * unit * unit.mT + 1e-15 * np.eye(adaptable)) @ along)).sum(1).T
    # No change of the plant's terms brings back what a rival does not pass.
    deviance = xp.maximum(rivals.square @ information - absorbed, rivals.gone @ information)
    rates = (powers * BANDS[:, None] ** 2).cumsum(0)
    excited = xp.minimum(
        _REACH * (BANDS[:, None] * (rates >= rates[-1] / 2) + 1e3 * (rates < rates[-1] / 2)).min(0), np.pi
    )
    possible = (rivals.damping[:, None] >= _WELL_DAMPED) | (rivals.natural[:, None] <= excited)
    return (rivals.peak[..., None] * (possible & ~(deviance >= DETECTED))[:, None]).max(0)
