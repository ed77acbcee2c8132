"""The lags, filters and resonances in an actuator or a sensor that a log does not rule out.

Each rival is the fitted plant in series with w² / (s² + 2 z w s + w²). The log rules it out if it would have
raised the deviance beyond chance even after the plant's own terms had adapted, which is the power of a
likelihood-ratio test. By Parseval's theorem that deviance is a sum over bands of frequency.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float

from .. import checks
from ..data.bands import Bands
from ..linear.evidence import BANDS

_DAMPINGS = np.array([0.03, 0.06, 0.12, 0.25, 0.6, 1.5])
# A mode that rings must have been excited to count: the input's rate of change has half of its power above a
# quarter of the mode's frequency, as steps have throughout. Other rivals are damped at least this well.
_WELL_DAMPED, _REACH = 0.25, 4
# Schwarz's criterion and the search take a deviance of about 20 to add a pair of poles. A rival of this
# expected deviance falls short of that once in 200 logs.
DETECTED = 50.0


class _Rivals(NamedTuple):
    natural: Float[np.ndarray, " rivals"]
    damping: Float[np.ndarray, " rivals"]
    error: Float[np.ndarray, "rivals 2*bands"]  # the relative error's real parts, then its imaginary ones
    gone: Float[np.ndarray, "rivals bands"]  # whether the rival passes little of the band
    peak: Float[np.ndarray, "rivals bands"]  # the largest error, once a dead time has taken up its lag
    filled: Float[np.ndarray, "rivals bands"]  # the root-mean-square error over the largest


@functools.cache
def _rivals() -> _Rivals:
    damping, natural = _DAMPINGS.repeat(len(BANDS)), np.tile(BANDS, len(_DAMPINGS))
    x, z = 1j * BANDS / natural[:, None], damping[:, None]
    H = 1 / (1 + 2 * z * x + x**2)
    # A sharp peak fills only the share π z of its frequency, which is less than a band.
    filled = np.where(x == 1j, np.minimum(np.pi * z / np.log(2**0.25), 1) ** 0.5, 1)
    error, peak = -(2 * z * x + x**2) * H * filled, abs(H * np.exp(2 * z * x) - 1)
    return _Rivals(natural, damping, np.c_[error.real, error.imag], 1.0 * (abs(H) < 0.25), peak, filled)


def bound(
    powers: Bands, information: Bands, changes: Complex[np.ndarray, "m bands k"] | None = None
) -> Bands:
    """The largest relative error in each band, of any rival that the log does not rule out.

    Args:
        powers: From `band_powers`.
        information: The deviance that a relative error of one in each band would cause.
        changes: The fit's relative changes along independent errors of one standard deviation. It can absorb
            a rival through these, and always through a gain and a dead time.
    """
    xp, rivals = checks.namespace(powers, information), _rivals()
    weights = xp.tile(information.T**0.5, 2)[..., None]
    basis = weights * scipy.linalg.block_diag(np.ones((len(BANDS), 1)), BANDS[:, None])
    basis = basis / (xp.linalg.norm(basis, axis=1, keepdims=True) + 1e-300)
    peak: Any = rivals.peak
    if changes is not None:
        more = weights * np.hstack([changes.real, changes.imag])
        vectors, sizes, _ = np.linalg.svd(more - basis @ (basis.mT @ more), full_matrices=False)
        # A change that hardly shows for this input is held by what the log shows of the others.
        basis = np.dstack([basis, vectors * (sizes[:, None] > 0.1)])
    absorbed = rivals.error @ (weights * basis)
    left = rivals.error**2 @ weights**2 - (absorbed**2).sum(2, keepdims=True)
    if changes is not None:
        # What the fit has absorbed is no error.
        rest = rivals.error - absorbed @ (basis / (weights + 1e-30)).mT
        peak = np.minimum(peak, np.hypot(*np.split(rest, 2, 2)) / rivals.filled)
    # No change of the plant's terms brings back what a rival does not pass.
    deviance = xp.maximum(left[..., 0].T, rivals.gone @ information)
    rates = (powers * BANDS[:, None] ** 2).cumsum(0)
    excited = xp.minimum(_REACH * xp.asarray(BANDS)[(rates >= rates[-1] / 2).argmax(0)], np.pi)
    possible = (rivals.damping[:, None] >= _WELL_DAMPED) | (rivals.natural[:, None] <= excited)
    return (peak * (possible & ~(deviance >= DETECTED)).T[..., None]).max(1).T
