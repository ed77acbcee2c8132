"""Coordinates in which a loop's delayed terms read as few states as possible.

Where k columns of Δ hold a factor exp(-s tau), rounding errors in det Δ grow as its k-th power, even if the
delayed terms have a lower rank. In a Smith predictor they then swamp the roots.
"""

import numpy as np
import scipy.linalg

from ..linear.controller import Controller
from ..linear.plant import DelaySystem


def with_fewest_histories(plant: DelaySystem, law: Controller) -> tuple[DelaySystem, Controller] | None:
    """A loop with the same roots, or None if there is nothing to gain. The arrays must be concrete."""
    if plant.n + len(law.integral) == 1 or plant.distributed is not None or law.K1.basis.size:
        return None
    extra, late = len(law.integral), plant.tau > 0
    K, Ad, Bd = np.hstack([law.K0, law.Ki]), plant.Ad * late[:, None, None], plant.Bd * late[:, None, None]
    # With Ku, u is one of Δ's own unknowns, so that a delayed input reads no state.
    gains = K[Bd.any((0, 1)) & (not law.Ku.basis.size)]
    readers = np.vstack([np.hstack([Ad.reshape(-1, plant.n), np.zeros((Ad.size // plant.n, extra))]), gains])
    (read,) = readers.any(0).nonzero()
    if len(read) < 2:
        return None
    # Scaled, so that the rank depends on no unit.
    readers = readers[readers.any(1)][:, read]
    units = abs(readers / abs(readers).max(1, keepdims=True)).max(0)
    readers = readers / abs(readers / units).max(1, keepdims=True) / units
    triangle, order = scipy.linalg.qr(readers, mode="r", pivoting=True, check_finite=False)
    rank = (abs(triangle.diagonal()) > 1e-14 * abs(triangle[0, 0])).sum()
    if rank == len(read):
        return None
    kept, dropped = read[order[:rank]], read[order[rank:]]
    shares = scipy.linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
    # Each state that is kept takes in its share of those that are dropped.
    eye = np.eye(plant.n + extra)
    mixed = eye[:, kept] @ (shares * units[order[rank:]] / units[order[:rank], None]) @ eye[dropped]
    into, back, unread = (eye + mixed)[:, : plant.n], eye - mixed, eye[dropped].any(0)
    A, B = plant.A + plant.Ad[~late].sum(0), plant.B + plant.Bd[~late].sum(0)
    A = np.vstack([A, np.eye(plant.n)[list(law.integral)]])
    K = np.where(Bd.any((0, 1))[:, None] & unread & (not law.Ku.basis.size), 0, K @ back)
    changed = DelaySystem(
        (eye + mixed) @ A @ back[: plant.n],
        into @ B,
        tau=plant.tau,
        Ad=into @ Ad @ eye[: plant.n] * ~unread,
        Bd=into @ Bd if plant.delayed_input else None,
    )
    return changed, Controller(K, None, law.Ku)
