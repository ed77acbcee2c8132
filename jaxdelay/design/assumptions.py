"""The disturbances that `lqg` designs for: those given or fitted, and what it assumes where they are silent."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..linear.plant import DelaySystem, Disturbance
from ..linear.regulated import with_disturbance
from ..results import is_traced

# An assumed load lasts this many times longer than the loop takes to answer it.
_PERSISTENCE = 100
# The power of the white noise that is assumed everywhere, relative to the sensors' noise.
_FAINT = 0.01


def _resolvent(plant: DelaySystem, omega: Any) -> tuple[Any, Any]:
    """The outputs' response to a push on x', and to the inputs."""
    xp = checks.namespace(plant, omega)
    lags = xp.exp(-1j * omega * plant.tau)[:, None, None]
    pushed = plant.output_matrix @ xp.linalg.inv(
        1j * omega * np.eye(plant.n) - plant.A - (lags * plant.Ad).sum(0)
    )
    return pushed, pushed @ (plant.B + (lags * plant.Bd).sum(0))


def spectrum(plant: DelaySystem, disturbance: Disturbance, omega: Any) -> Float[Array, " p"]:
    """What the disturbance adds to each output's power spectral density, without the sensor's noise."""
    pushed, _ = _resolvent(with_disturbance(plant, disturbance), omega)
    return ((pushed @ disturbance.W) * pushed.conj()).sum(1).real


def assume(plant: DelaySystem, R: Any, intensity: Any, noise: Any, time: Float[Array, ""]) -> Disturbance:
    """From the user's `intensity` and `noise`, else the plant's own, for a loop that answers within `time`.

    A filter ignores a sensor whose plant shows no disturbance, and the controller would not regulate. So
    unless the user gives the intensity, each input gets a slow load that makes the disturbance at least as
    strong as the noise at the frequency 1 / time. What is left ten times above that counts as noise.
    """
    xp, (n, m), p = checks.namespace(plant, R, intensity, noise, time), plant.B.shape, plant.p
    own, omega = plant.disturbance, 1 / time
    if own is None:
        own = Disturbance(
            np.zeros((0, 0)),
            np.zeros((n, 0)),
            np.zeros((p, 0)),
            np.zeros((n, n)),
            None,
            omega / _PERSISTENCE * np.ones(plant.loads),
            np.array(np.inf),
        )
    omega = xp.minimum(omega, own.band)
    A, B, C, W, V = own.A, own.B, own.C, own.W, own.V if noise is None else noise
    reach = xp.abs(_resolvent(plant, omega)[1]) ** 2
    if intensity is not None:
        A, B, C, W = A[:0, :0], B[:, :0], C[:, :0], intensity
    shown, fast = (
        spectrum(plant, Disturbance(A, B, C, W, V, own.load_rates, own.band), k * omega) for k in (1, 10)
    )
    if V is None:
        level = reach @ (1 / R.diagonal()) if intensity is None else shown
        V = xp.diag(xp.where(level > 0, level, level.max() + ~level.any()))
    entry = plant.B + plant.Bd.sum(0)
    floor = V.diagonal() + xp.minimum(fast, shown)
    clarity = reach / floor[:, None]
    unit = 1 / (clarity.max(0) + ~clarity.any(0))
    # A filter never corrects a mode that no noise moves, so there is a little at the inputs and on what the
    # sensors read. Beside the user's own intensity it is only a trace.
    read = xp.linalg.pinv(plant.output_matrix / floor[:, None] ** 0.5) * omega
    W = W + (_FAINT if intensity is None else 1e-10) * xp.pad(
        entry * unit @ entry.T + read @ read.T, (0, len(A))
    )
    quiet = xp.maximum(2 - (shown + V.diagonal()) / floor, 0)[:, None] * (clarity * unit > _FAINT)
    missing = (quiet / xp.maximum(clarity * unit, _FAINT)).max(0) * (intensity is None)
    kept = (
        np.arange(m)
        if is_traced(missing) and intensity is None
        else np.flatnonzero(False if is_traced(missing) else missing > 1e-3)
    )
    k = len(kept)
    A = xp.pad(A, (0, k)) - xp.diag(xp.append(np.zeros(len(A)), omega / _PERSISTENCE * np.ones(k)))
    W = xp.pad(W, (0, k)) + xp.diag(xp.append(np.zeros(len(W)), (missing * unit)[kept] * omega**2))
    return Disturbance(
        A, xp.hstack([B, entry[:, kept]]), xp.pad(C, ((0, 0), (0, k))), W, V, own.load_rates, own.band
    )
