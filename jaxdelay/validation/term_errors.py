"""How near a loop is to instability, given the standard errors of its plant's own terms.

A relative error cannot move a pole across the imaginary axis, but an error in these terms can.
"""

import functools

import numpy as np
from jaxtyping import Complex, Float

from ..identification.estimation import Estimate, regularised
from ..identification.neighbours import with_dropped_terms
from ..identification.plants import arrays, with_slopes
from ..identification.state_space import modes


class TermErrors:
    """At the angular frequencies `omega`, in the log's unit of time."""

    def __init__(
        self, fit: Estimate, omega: Float[np.ndarray, " omega"], open_loop: bool, undelayed: tuple[int, ...]
    ):
        model, log, wide = fit.model, fit.likelihood.log, with_dropped_terms(fit, undelayed)
        self.plant, slopes = with_slopes(wide, functools.partial(arrays, wide.model, log, 1.0, None))
        # No feedback acts on a part that the inputs do not reach, so the bounded log vouches for its poles.
        outputs = [output for output, order in model.blocks.values() for _ in range(order)]
        slopes |= {
            name: slopes[name] * model.reaches()[outputs].any(1, keepdims=True) for name in ("A", "Ad")
        }
        root = np.linalg.inv(np.linalg.cholesky(regularised(wide.information)))
        # The plant's changes along independent errors of one standard deviation.
        self.changes = {name: root @ slope.reshape(len(root), -1) for name, slope in slopes.items()}
        # A log without feedback shows that the plant's own poles do not grow. With it, they may be anywhere
        # that the fit allows, but fast ones matter only through the loop. So the loop's characteristic
        # function is measured against the plant's, on a line that lies just or well to the right of its
        # poles.
        shift = 2 * max(modes(model)[0].real.max(), 0) + (3 / log.duration if open_loop else 1)
        self.s = 1j * omega
        self.own = self._moves(self.s + shift / log.time_unit, np.zeros((len(omega), 0, log.p)))

    def margins(self, feedback: Complex[np.ndarray, "omega m p"]) -> Float[np.ndarray, " omega"]:
        """How many standard errors it takes to put a root of the loop at each frequency."""
        return 1 / (np.linalg.norm(self._moves(self.s, feedback) - self.own, axis=1) + 1e-300)

    def _moves(self, s: np.ndarray, feedback: np.ndarray) -> Float[np.ndarray, "omega changes"]:
        """How far each change moves the loop's characteristic function towards zero, as a share of it."""
        plant, m = self.plant, feedback.shape[1]
        lags = np.exp(-s[:, None] * plant["tau"])
        A, B = (plant[now] + np.tensordot(lags, plant[f"{now}d"], 1) for now in "AB")
        pushed = B[..., :m] @ feedback
        x = np.linalg.inv(s[:, None, None] * np.eye(A.shape[1]) - A - pushed @ plant["C"])
        u = np.pad(feedback @ plant["C"] @ x, ((0, 0), (0, B.shape[2] - m), (0, 0)))
        slopes = {"A": x.mT, "B": u.mT, "C": (x @ pushed).mT}
        slopes |= {f"{now}d": lags[..., None, None] * slopes[now][:, None] for now in "AB"}
        slopes["tau"] = -s[:, None] * sum((slopes[name] * plant[name]).sum((2, 3)) for name in ("Ad", "Bd"))
        return np.sum(
            [slope.real.reshape(len(s), -1) @ self.changes[name].T for name, slope in slopes.items()], 0
        )
