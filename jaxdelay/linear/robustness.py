"""Robust stability of a sampled loop on the evidence of a log, by three tests in the frequency domain.

1. Nyquist's criterion on the model-error model, and the distance from failing it in standard errors.
2. The same distance for errors in the plant's own terms, which can move a pole across the imaginary axis.
3. The small-gain theorem, for the lags, filters and resonances that the log does not rule out.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..refusals import Test
from .evidence import BANDS, Evidence, ModelError, Terms, as_complex, frequencies
from .matrix_equations import Square

# A loop must be this many standard errors from instability.
STANDARD_ERRORS = Test.MARGIN.limit
# This much of the return difference on the model-error model must be spare, however certain the rest.
_SPARE = 0.2
# Sampling folds images of the spectrum onto a frequency. The outermost stand for the rest too,
# which fall as the inverse square.
_IMAGES = np.array([2.6, 1, 1, 1, 2.6])

Response = Complex[Any, "omega rows columns"]


class Robustness(NamedTuple):
    """How a loop does on the evidence.

    Attributes:
        margin: Its least distance from instability, in standard errors. It is zero for an unstable loop.
        parasitic_gain: The loop gain through what the log does not rule out. It must be below one.
        frequency: Where the loop is nearest to failing, in radians per unit of time.
    """

    margin: Any = 0.0
    parasitic_gain: Any = 0.0
    frequency: Any = 0.0

    @property
    def judged(self) -> Any:
        """False for the default, which stands for a design that failed before it had a loop."""
        return self.frequency > 0

    @property
    def safe(self) -> Any:
        return (self.margin >= STANDARD_ERRORS) & (self.parasitic_gain <= Test.SMALL_GAIN.limit)

    def __str__(self) -> str:
        where = f"near {float(self.frequency):.2g} rad per unit of time"
        if self.safe:
            return (
                f"{float(self.margin):.3g} standard errors from instability, and a loop gain of "
                f"{float(self.parasitic_gain):.2g} through what the log may hide"
            )
        if self.margin >= STANDARD_ERRORS:
            return (
                f"a loop gain of {float(self.parasitic_gain):.2g} {where} through a lag or resonance that "
                "the log may hide, where the small-gain test allows 1"
            )
        if not self.margin:
            return f"no margin of stability at this tick, {where}"
        return f"a margin of {float(self.margin):.2g} standard errors {where}, short of {STANDARD_ERRORS:g}"


def loop_gain(T: Complex[Array, "omega m m"]) -> Float[Array, "omega m"]:
    """Each input's part in the complementary sensitivity T, whatever the inputs' units."""
    return checks.namespace(T).sqrt(abs(T * T.mT)).sum(2)


def parasitic_bound(parasitics: Float[Array, "bands m"], per_step: Float[Array, " omega"]) -> Array:
    """`Evidence.parasitics` at these frequencies."""
    xp = checks.namespace(parasitics, per_step)
    return parasitics[xp.searchsorted(np.sqrt(BANDS[1:] * BANDS[:-1]), per_step)]


class SampledPlant:
    """The evidence as a controller meets it that runs every `dt` and holds its output."""

    def __init__(self, evidence: Evidence, dt: float):
        self.evidence, self.dt, terms = evidence, dt, evidence.terms
        self.omega = omega = frequencies(evidence.duration, evidence.step)
        folded = omega + 2 * np.pi / dt * (np.arange(-2, 3)[:, None] - np.rint(omega * dt / 2 / np.pi))
        self.hold, self.G = _hold(omega * dt), _response(terms, 1j * omega)
        images = _hold(folded.ravel() * dt) * _response(terms, 1j * folded.ravel() + 1e-9 * omega[0])
        self.sampled = np.tensordot(_IMAGES, images.reshape(-1, *self.G.shape), 1)
        # Fast poles matter only through the loop. So the loop's characteristic function may be measured
        # against the plant's own, on a line to the right of that one's roots.
        self.own = _moves(terms, 1j * omega + evidence.growth, 0 * self.G.mT)

    def _to_inputs(self, K: Response) -> Response:
        """From what adds to the outputs to the held inputs, in the loop u = K y."""
        return self.hold * np.linalg.solve(np.eye(K.shape[1]) - K @ self.sampled, K)

    def robustness(self, K: Response) -> Robustness:
        """K is the law's response at `omega`. It must stabilise the fitted plant."""
        evidence, reach = self.evidence, self._to_inputs(K)
        # The images close an inner loop round the law, and bring an error in once more each.
        direct = self.hold * self.G
        folded = self.sampled - direct
        again = 1 + np.minimum(
            np.linalg.norm(folded, axis=(1, 2)) / np.linalg.norm(direct + 1e-300, axis=(1, 2)), 1.5
        )
        inner = self.hold * np.linalg.solve(np.eye(K.shape[1]) - K @ folded, K)
        moves = _moves(evidence.terms, 1j * self.omega, inner) * again[:, None]
        margins = 1 / (np.linalg.norm([moves, moves - self.own], axis=2).min(0) + 1e-300)
        if evidence.model_error is not None:
            margins = np.minimum(margins, _margins(evidence.model_error, reach))
        bound = parasitic_bound(evidence.parasitics, self.omega * evidence.step)
        gains = (loop_gain(reach @ self.G) * bound).max(1)
        worst = margins.argmin() if 0 < margins.min() < STANDARD_ERRORS else gains.argmax()
        return Robustness(margins.min(), gains.max(), self.omega[worst])

    def covariances(self, K: Response, disturbance: Response, sensors: Square) -> tuple[Square, Square]:
        """Of the outputs and the inputs, given the spectra that add to the outputs and to their readings."""
        reach, below = self._to_inputs(K) / self.hold, self.omega * self.dt <= np.pi
        passed = self.sampled @ reach
        pairs = (np.eye(len(sensors)) + passed, passed), (reach, reach)
        y, u = ((d @ disturbance @ d.conj().mT + v @ sensors @ v.conj().mT).real[below] for d, v in pairs)
        y, u = (np.trapezoid(spectrum, self.omega[below], axis=0) / np.pi for spectrum in (y, u))
        return y, u


def _hold(angles: np.ndarray) -> Response:
    return (np.exp(-0.5j * angles) * np.sinc(angles / 2 / np.pi))[:, None, None]


def _at(terms: Terms, s: np.ndarray) -> tuple[np.ndarray, Response, Response]:
    """Each delay's factor, s - A(s) and B(s)."""
    lags = np.exp(-s[:, None] * terms.tau[0])
    A, B = (np.tensordot(lags, matrices[0], 1) for matrices in (terms.A, terms.B))
    return lags, s[:, None, None] * np.eye(A.shape[1]) - A, B


def _response(terms: Terms, s: np.ndarray) -> Response:
    return terms.C[0] @ np.linalg.solve(*_at(terms, s)[1:])


def response_changes(terms: Terms, omega: np.ndarray) -> tuple[Response, Complex[Any, "changes omega p m"]]:
    """The plant's frequency response, and its changes."""
    s = 1j * omega
    lags, characteristic, B = _at(terms, s)
    seen, x = terms.C[0] @ (inverse := np.linalg.inv(characteristic)), inverse @ B
    late = -s[:, None] * lags * terms.tau[1:, None]
    dA, dB = (
        np.einsum("wd,kdij->kwij", lags, one[1:]) + np.tensordot(late, one[0], 1)
        for one in (terms.A, terms.B)
    )
    return seen @ B, seen @ (dA @ x + dB) + terms.C[1:, None] @ x


def _moves(terms: Terms, s: np.ndarray, K: Response) -> Float[np.ndarray, "omega changes"]:
    """How far each change moves the loop's characteristic function towards zero, as a share of it."""
    (lags, characteristic, B), C = _at(terms, s), terms.C[0]
    x = np.linalg.inv(characteristic - B @ K @ C)
    by_A, by_B = (lags[..., None, None] * one.mT[:, None] for one in (x, K @ C @ x))
    by_tau = -s[:, None] * ((by_A * terms.A[0]).sum((2, 3)) + (by_B * terms.B[0]).sum((2, 3)))
    pairs = (by_tau, terms.tau), (by_A, terms.A), (by_B, terms.B), ((x @ B @ K).mT, terms.C)
    return np.sum([by.real.reshape(len(s), -1) @ one[1:].reshape(len(one) - 1, -1).T for by, one in pairs], 0)


def _margins(error: ModelError, reach: Response) -> Float[np.ndarray, " omega"]:
    """The distance from instability at each frequency. It is zero throughout for an unstable loop."""
    inputs = reach @ as_complex(error.noise)
    difference = np.eye(inputs.shape[1]) - inputs @ as_complex(error.mean)
    # How log det changes with each entry. Only the real part moves a root towards the axis.
    slopes = np.linalg.solve(difference, inputs).mT
    variance = (abs(slopes) ** 2 * error.variance + (slopes**2 * as_complex(error.square)).real).sum(
        (1, 2)
    ) / 2
    room = np.maximum(1 - _SPARE / np.abs(np.linalg.eigvals(difference)).min(1), 0)
    phase = np.unwrap(np.angle(np.linalg.det(difference))) + error.phase
    return room / np.sqrt(np.maximum(variance, 1e-300)) * (np.abs(phase[[0, -1]]).max() < np.pi / 2)
