"""A sampled controller judged on the log that its plant was fitted to. A model cannot vouch for itself."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ..identification.estimation import Estimate, Problem
from ..linear.plant import on_host
from ..linear.sampled import SampledController
from .error_model import ErrorModel
from .term_errors import TermErrors

# A loop must be this many standard errors from instability.
STANDARD_ERRORS = 3.0
_FREQUENCIES = 800


class Verdict(NamedTuple):
    """How a loop does on the witness.

    Attributes:
        margin: Its least distance from instability, in standard errors. It is zero for an unstable loop.
        frequency: Where that is, in radians per unit of time.
        outputs, inputs: Their covariances in the loop on the fitted model, with the sensors' noise.
    """

    margin: float
    frequency: float
    outputs: Float[np.ndarray, "p p"]
    inputs: Float[np.ndarray, "m m"]

    @property
    def safe(self) -> bool:
        return self.margin >= STANDARD_ERRORS


class Witness:
    """The evidence of one log.

    Attributes:
        may_hide_a_mode: Whether feedback may have held down an unstable mode that the model lacks: it came
            from outside the log, or the model leaves errors that are not white.
    """

    def __init__(self, fit: Estimate, problem: Problem, open_loop: bool):
        likelihood = fit.likelihood
        self.may_hide_a_mode = problem.unseen_feedback or (not open_loop and bool(fit.unexplained))
        self.log = log = likelihood.log
        samples, self.tick = round(log.duration / log.step), log.step * log.time_unit
        self.omega = omega = np.geomspace(0.1 / samples, np.pi, _FREQUENCIES)  # per sample
        # Such a mode shows as an error with a long memory.
        memory = samples // 4 if problem.unseen_feedback else min(samples // 12, round(4 / log.step))
        self.relative = ErrorModel(likelihood, memory, omega)
        self.terms = TermErrors(fit, omega / self.tick, open_loop, problem.undelayed)

        F, G, C, _, channels, ages = likelihood.predictor
        taps = np.exp(-1j * np.outer(omega, ages))[..., None] * np.eye(log.p + log.m)[channels]
        predicted = C[0] @ np.linalg.solve(
            np.exp(1j * omega)[:, None, None] * np.eye(F.shape[1]) - F[0], G[0] @ taps
        )
        whiten = likelihood.whitening[0] / likelihood.variance**0.5
        # The errors, of unit variance, are from_y y - from_u u.
        self.from_y, self.from_u = (
            whiten @ (np.eye(log.p) - predicted[..., : log.p]),
            whiten @ predicted[..., log.p :],
        )

    def judge(self, law: SampledController) -> Verdict:
        """The law must stabilise the fitted model."""
        omega, p, m = self.omega, self.log.p, len(law.u_op)
        y_unit, u_unit = self.log.scale[:p], self.log.scale[p : p + m]
        # The law holds its output for its own tick, and the predictor assumes a hold of the log's.
        own = omega * law.dt / self.tick
        held = _response(on_host(law), own) * np.exp(-0.5j * own)[:, None, None]
        feedback = held * np.exp(0.5j * omega)[:, None, None] * y_unit / u_unit[:, None]
        y = np.linalg.inv(self.from_y - self.from_u[..., :m] @ feedback)
        u = feedback @ y
        shown = self.from_u[..., None] * np.pad(u, ((0, 0), (0, self.log.m - m), (0, 0)))[:, None]
        margins = np.minimum(self.relative.margins(shown), self.terms.margins(held))

        def covariance(response: np.ndarray, unit: np.ndarray) -> np.ndarray:
            return (
                np.trapezoid((response @ response.conj().mT).real, omega, axis=0)
                / np.pi
                * np.outer(unit, unit)
            )

        # An unstable loop has no margin anywhere, so the frequency is then where it acts most.
        worst = margins.argmin() if margins.any() else np.abs(shown).max((1, 2, 3)).argmax()
        return Verdict(margins.min(), omega[worst] / self.tick, covariance(y, y_unit), covariance(u, u_unit))


def _response(law: SampledController, omega: np.ndarray) -> Complex[np.ndarray, "omega m p"]:
    """From the outputs to u, at these frequencies per tick."""
    (m, p), columns, back = law.feedforward.shape, len(law.origin), np.exp(-1j * omega)[:, None, None]

    def polynomial(taps: Float[np.ndarray, "taps m columns"]) -> np.ndarray:
        used = np.flatnonzero(taps.any((1, 2)))
        return sum((back**k * taps[k] for k in used), 0 * back * np.zeros(taps.shape[1:]))

    integrators = law.dt * back / (1 - back) * law.Ki @ np.eye(p)[list(law.integral)]
    on_y = polynomial(np.asarray(law.x_taps)[..., :p]) + integrators
    on_u = np.eye(m) + back * polynomial(np.asarray(law.u_taps))
    if (observer := law.observer) is not None:
        entries = (
            back ** (np.array(observer.ages)[:, None] + 1) * np.eye(columns + m)[list(observer.channels)]
        )
        seen = observer.C @ np.linalg.solve(np.eye(len(observer.A)) - back * observer.A, observer.B @ entries)
        on_y, on_u = on_y + seen[..., :p], on_u + seen[..., columns:]
    return -np.linalg.solve(on_u, on_y)
