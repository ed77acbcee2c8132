"""A sampled controller's long memory as a filter of low order.

Each signal's past is a shift register. Galerkin's method on polynomials in the lag turns that into a stable
filter, the discrete counterpart of a Padé approximant. It is exact for a constant signal, so set points keep
their offsets, and it errs first at high frequency, where the loop has little gain.
"""

import dataclasses
from typing import Literal

import numpy as np
import scipy.linalg
from jaxtyping import Float

from .. import checks
from ..analysis.frequency import frequency_response
from ..linear.basis import legendre
from ..linear.controller import sensors
from ..linear.robustness import Response
from ..linear.sampled import SampledController, SampledObserver, response
from ..results import JaxdelayError

MOST_ORDER = 40
# What "auto" accepts: the relative rms change of a response, and the return difference's at any frequency.
TOLERANCE, MOST_CHANGE = 0.01, 0.3

Matrix = Float[np.ndarray, "rows columns"]


def reduced(law: SampledController, order: int | Literal["auto"]) -> SampledController:
    """The law with a filter for its taps, once its loop has passed the checks. Few taps stay taps."""
    if law.plant is None:
        raise JaxdelayError(
            "A filter's loop must be checked, but this controller has no plant. Leave `order` out, or "
            "make the controller with its plant."
        )
    order = (
        _lowest_order(law) if order == "auto" else checks.count("`order`, unless 'auto',", order, MOST_ORDER)
    )
    candidate = _filtered(law, order)
    if not candidate.is_stable():
        remedy = (
            "Raise `order`, or use order='auto'"
            if law.is_stable()
            else "Nor is it without. Use a smaller `dt`"
        )
        raise JaxdelayError(
            f"With a filter of order {order} the sampled loop is not safe on its plant. {remedy}."
        )
    return candidate


def _lowest_order(law: SampledController) -> int:
    """By the small-gain theorem, a change of the return difference below one keeps the loop stable."""
    assert law.plant is not None
    memory = law.dt * _ticks(law).max()
    omega = np.geomspace(1e-3 * np.pi / memory, np.pi / law.dt, 2000)
    plant = law.plant.replaced(C=sensors(law, law.plant))
    G = np.asarray(frequency_response(plant, omega)) * np.exp(-0.5j * omega * law.dt)[:, None, None]
    K, p = _from_readings(law, omega), G.shape[1]
    to_outputs = G @ np.linalg.inv(np.eye(K.shape[1]) - K[..., :p] @ G)

    def rms(responses: Response) -> Float[np.ndarray, " columns"]:
        return np.sqrt(np.trapezoid((np.abs(responses) ** 2).sum(axis=1), omega, axis=0))

    # A pulse at each input, and a step of each load that fades over the length of the memory.
    step = 1 / (1j * omega + 1 / memory)[:, None, None]
    allowed = TOLERANCE * rms(np.dstack([to_outputs, to_outputs @ K[..., p:] * step]))
    for order in range(1, MOST_ORDER + 1):
        candidate = _filtered(law, order)
        error = _from_readings(candidate, omega) - K
        change = error[..., :p] @ to_outputs
        close = (rms(to_outputs @ np.dstack([change, error[..., p:] * step])) <= allowed).all()
        # Eigenvalues, unlike a norm, do not depend on the inputs' units.
        close &= np.abs(np.linalg.eigvals(change)).max() < MOST_CHANGE
        if close and (candidate.is_stable() or not law.is_stable()):
            return order
    raise JaxdelayError(
        f"No filter up to order {MOST_ORDER} keeps this loop within {TOLERANCE:.0%}. Leave `order` out to "
        "export the taps, or give a number to accept a larger change."
    )


def _from_readings(law: SampledController, omega: Float[np.ndarray, " omega"]) -> Response:
    """`response`, with further columns for the loads."""
    return response(dataclasses.replace(law, x_op=law.origin, load_op=None, feedforward=law.x_taps[0]), omega)


def _memory(law: SampledController) -> Float[np.ndarray, "ages m+estimates signals"]:
    """What each past z = [x, loads, u], the last first, takes from u and adds to an observer's estimate."""
    observer, (m, readings) = law.observer, law.x_taps.shape[1:]
    ages = max(len(law.x_taps) - 1, len(law.u_taps), 1)
    memory = np.zeros((ages, m + (0 if observer is None else len(observer.A)), readings + m))
    memory[: len(law.x_taps) - 1, :m, :readings] = law.x_taps[1:]
    memory[: len(law.u_taps), :m, readings:] = law.u_taps
    if observer is not None:
        np.add.at(memory, (list(observer.ages), slice(m, None), list(observer.channels)), observer.B.T)
    return memory


def _ticks(law: SampledController) -> np.ndarray:
    """How far back each signal is read."""
    used = _memory(law).any(axis=1)
    return np.maximum((used * np.arange(1, len(used) + 1)[:, None]).max(axis=0), 1)


def _galerkin(taps: Float[np.ndarray, "ages outputs"], order: int) -> tuple[Matrix, Matrix, Matrix]:
    """(A, B, C) with Σ_j taps[j] z[k-j] ≈ C w[k], where w[k] = A w[k-1] + B z[k]."""
    basis = np.linalg.qr(legendre((np.arange(len(taps)) + 0.5) / len(taps), min(order, len(taps))))[0]
    return basis[1:].T @ basis[:-1], basis[:1].T, taps.T @ basis


def _filter(tail: Float[np.ndarray, "ages outputs signals"], order: int) -> tuple[Matrix, Matrix, Matrix]:
    """One register for each signal or, by transposing, for each output, whichever are fewer."""
    if flipped := tail.any(axis=(0, 2)).sum() < tail.any(axis=(0, 1)).sum():
        tail = tail.mT
    used = np.flatnonzero(tail.any(axis=(0, 1)))
    As, Bs, Cs = zip(*(_galerkin(np.trim_zeros(tail[..., k], "b", axis=0), order) for k in used), strict=True)
    A, B, C = (
        scipy.linalg.block_diag(*As),
        scipy.linalg.block_diag(*Bs) @ np.eye(tail.shape[2])[used],
        np.hstack(Cs),
    )
    return (A.T, C.T, B.T) if flipped else (A, B, C)


def _filtered(law: SampledController, order: int) -> SampledController:
    """The filter becomes part of the law's observer, so that every method and export serves it as it is."""
    memory, (m, n), readings = _memory(law), law.feedforward.shape, len(law.origin)
    if (ticks := _ticks(law)).max() <= order:
        return law
    # A signal that is read only at the last tick needs no filter.
    short = ticks == 1
    direct = memory[0] * short
    A, B, C = _filter(memory * ~short, order)
    old = law.observer or SampledObserver(
        np.zeros((0, 0)),
        np.zeros((0, 0)),
        np.zeros((m, 0)),
        np.zeros((m, n)),
        np.zeros((0, n)),
        np.zeros((m, readings + m)),
        (),
        (),
    )
    rest = np.linalg.solve(np.eye(len(A)) - A, B)
    # The taps act on deviations from the set point, and the filter on those from the operating point.
    setpoint = np.vstack([np.eye(readings, n), law.feedforward])
    observer = SampledObserver(
        A=np.block([[A, np.zeros((len(A), len(old.A)))], [C[m:] @ A, old.A]]),
        B=np.vstack([B, C[m:] @ B + direct[m:]]),
        C=np.hstack([C[:m], old.C]),
        reference=old.reference + C[:m] @ rest @ setpoint,
        steer=np.pad(old.steer, ((len(A), 0), (0, 0))),
        rest=np.vstack([rest, old.rest]),
        ages=(0,) * (readings + m),
        channels=tuple(range(readings + m)),
    )
    x_taps = np.stack([law.x_taps[0], direct[:m, :readings]])
    return dataclasses.replace(law, x_taps=x_taps, u_taps=direct[None, :m, readings:], observer=observer)
