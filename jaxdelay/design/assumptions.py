"""The disturbances that `lqg` designs for: those given or fitted, and those that it assumes besides."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..linear.matrix_equations import Square
from ..linear.plant import DelaySystem, Disturbance
from ..linear.regulated import with_disturbance
from ..results import is_traced

# An assumed load lasts this many times longer than the loop takes to answer it.
_PERSISTENCE = 100
# The power of the white noise that is assumed everywhere, relative to the sensors' noise.
_FAINT = 0.01


def _responses(plant: DelaySystem, omega: Any) -> tuple[Any, Any]:
    """The outputs' response to a push on x', and to the inputs."""
    xp = checks.namespace(plant, omega)
    s = 1j * xp.asarray(omega)[..., None]
    A, B = (
        now + xp.tensordot(xp.exp(-s * plant.tau), late, 1)
        for now, late in ((plant.A, plant.Ad), (plant.B, plant.Bd))
    )
    pushed = plant.output_matrix @ xp.linalg.inv(s[..., None] * np.eye(plant.n) - A)
    return pushed, pushed @ B


def cross_spectra(plant: DelaySystem, disturbance: Disturbance, omega: Any) -> Complex[Any, "*omega p p"]:
    """What the disturbance adds to the outputs' spectral density, without the sensors' noise."""
    pushed, _ = _responses(with_disturbance(plant, disturbance), omega)
    return pushed @ disturbance.W @ pushed.conj().mT


def spectrum(plant: DelaySystem, disturbance: Disturbance, omega: Any) -> Float[Array, "*omega p"]:
    """The diagonal of `cross_spectra`."""
    return cross_spectra(plant, disturbance, omega).diagonal(axis1=-2, axis2=-1).real


def assume(
    plant: DelaySystem, R: Square, intensity: Square | None, noise: Square | None, time: Float[Array, ""]
) -> Disturbance:
    """From the user's `intensity` and `noise`, else the plant's own, for a loop that answers within `time`.

    A filter ignores a sensor whose plant shows no disturbance, and the controller would not regulate. So
    unless the user gives the intensity, each input gets a slow load that makes the disturbance at least as
    strong as the noise at the frequency 1 / time. What is left ten times above that counts as noise.
    """
    xp, known = checks.namespace(plant, R, intensity, noise, time), _given(plant, intensity, time)
    omega = xp.minimum(1 / time, known.band)
    reach = xp.abs(_responses(plant, omega)[1]) ** 2
    shown, fast = (spectrum(plant, known, k * omega) for k in (1, 10))
    V = known.V if noise is None else noise
    if noise is None and plant.disturbance is None:
        level = reach @ (1 / R.diagonal()) if intensity is None else shown
        V = xp.diag(xp.where(level > 0, level, level.max() + ~level.any()))
    floor, entry = V.diagonal() + xp.minimum(fast, shown), plant.B + plant.Bd.sum(0)
    # The intensity at each input that brings its clearest output up to the noise, and the others' shares
    # then.
    unit = 1 / ((reach / floor[:, None]).max(0) + ~reach.any(0))
    shares = reach / floor[:, None] * unit

    # A filter never corrects a mode that no noise moves, so there is a little at the inputs and on what the
    # sensors read. Beside the user's own intensity it is only a trace.
    read = xp.linalg.pinv(plant.output_matrix / floor[:, None] ** 0.5) * omega
    everywhere = xp.pad(entry * unit @ entry.T + read @ read.T, (0, len(known.A)))
    known = replace(known, W=known.W + (_FAINT if intensity is None else 1e-10) * everywhere, V=V)
    if intensity is not None:
        return known
    quiet = xp.maximum(2 - (shown + V.diagonal()) / floor, 0)[:, None] * (shares > _FAINT)
    missing = (quiet / xp.maximum(shares, _FAINT)).max(0)
    kept = np.arange(plant.m) if is_traced(missing) else np.flatnonzero(missing > 1e-3)
    return _with_loads(known, entry[:, kept], (missing * unit)[kept] * omega**2, omega / _PERSISTENCE)


def with_drift(plant: DelaySystem, omega: float, rate: float) -> DelaySystem:
    """With a further slow load at each input, which doubles its clearest output's spectrum at `omega`."""
    own = plant.disturbance
    assert own is not None
    shares = (
        np.abs(_responses(plant, omega)[1]) ** 2 / (spectrum(plant, own, omega) + own.V.diagonal())[:, None]
    )
    return plant.replaced(
        disturbance=_with_loads(own, plant.static[1], omega**2 / (shares.max(0) + 1e-300), rate)
    )


def _given(plant: DelaySystem, intensity: Square | None, time: Any) -> Disturbance:
    """The plant's own disturbance, or none, with the user's in its place."""
    n, p, own = plant.n, plant.p, plant.disturbance
    if own is not None and intensity is None:
        return own
    none: Any = (
        np.zeros((0, 0)),
        np.zeros((n, 0)),
        np.zeros((p, 0)),
        np.zeros((n, n)) if intensity is None else intensity,
    )
    rest: Any = np.eye(p), np.ones(plant.loads) / (_PERSISTENCE * time), np.array(np.inf)
    return Disturbance(*none, *(rest if own is None else (own.V, own.load_rates, own.band)))


def _with_loads(
    known: Disturbance, entry: Float[Array, "n k"], intensities: Float[Array, " k"], rate: Any
) -> Disturbance:
    xp, k = checks.namespace(known, entry, intensities, rate), len(intensities)
    return replace(
        known,
        A=xp.pad(known.A, (0, k)) - rate * np.diag(np.arange(len(known.A) + k) >= len(known.A)),
        B=xp.hstack([known.B, entry]),
        C=xp.pad(known.C, ((0, 0), (0, k))),
        W=xp.pad(known.W, (0, k)) + xp.diag(xp.pad(intensities, (len(known.W), 0))),
    )
