"""The evidence of a log about a plant fitted by likelihood. A model cannot vouch for itself."""

import functools
from typing import Any

import numpy as np
import scipy.signal
from jaxtyping import Complex

from .. import checks
from ..data.bands import Bands, band_powers
from ..identification.estimation import Estimate, Problem, square_root
from ..identification.model import Kind, Model
from ..identification.plants import arrays, with_slopes
from ..identification.predictor import Likelihood
from ..identification.state_space import modes
from ..linear.evidence import BANDS, Evidence, ModelError, Terms, as_pairs, frequencies
from ..linear.robustness import response_changes
from . import parasitics
from .error_model import relative_errors
from .terms import few_changes


def evidence(fit: Estimate, terms: Terms, problem: Problem, open_loop: bool) -> Evidence:
    """`terms` are from `term_errors`."""
    likelihood, log = fit.likelihood, fit.likelihood.log
    step, duration = log.step * log.time_unit, log.duration * log.time_unit
    # A log without feedback shows that the plant's own poles do not grow. With it, they may be anywhere that
    # the fit allows.
    growth = 2 * max(modes(fit.model)[0].real.max(), 0) + (3 / log.duration if open_loop else 1)
    # An unstable mode that unseen feedback held down would show as errors that are not white, or as drift.
    hidden = problem.unseen_feedback and (fit.unexplained or fit.model.of(Kind.RATE))
    m, xp = terms.B.shape[-1], checks.namespace()
    return Evidence(
        tick=xp.asarray(step / log.factor),
        duration=xp.asarray(duration),
        step=xp.asarray(step),
        parasitics=_parasitics(likelihood, terms, step),
        growth=xp.asarray(growth / log.time_unit),
        may_hide_a_mode=xp.asarray(bool(hidden), float),
        terms=terms,
        model_error=_model_error(likelihood, problem, m, frequencies(duration, step) * step),
    )


def _predictor(likelihood: Likelihood, omega: np.ndarray) -> list[Complex[np.ndarray, "omega p channels"]]:
    """M and N at these frequencies per sample, where the errors M y - N u are white and of unit variance."""
    (F, G, C, _, channels, ages), log = likelihood.predictor, likelihood.log
    taps = np.exp(-1j * np.outer(omega, ages))[..., None] * np.eye(log.p + log.m)[channels]
    predicted = C[0] @ np.linalg.solve(
        np.exp(1j * omega)[:, None, None] * np.eye(F.shape[1]) - F[0], G[0] @ taps
    )
    whiten = likelihood.whitening[0] / likelihood.variance**0.5
    return [whiten @ (np.eye(log.p) - predicted[..., : log.p]), whiten @ predicted[..., log.p :]]


def _parasitics(likelihood: Likelihood, terms: Terms, step: float) -> Bands:
    model, log, m = likelihood.model, likelihood.log, terms.B.shape[-1]
    powers: Any = np.zeros((len(BANDS), m))
    for run, errors in likelihood.errors():
        changes = np.diff(run.u[:m, -errors.shape[1] :])
        # A change near the end has no time to show its effect. Near the start it has, if the past is known.
        taper = scipy.signal.windows.tukey(changes.shape[1], 0.2)
        taper[: len(taper) // 2] **= model.skip is not None
        powers += band_powers(changes * taper)
    M, N = _predictor(likelihood, BANDS)
    # Each change's part along the plant's own response, as the predictor's errors show them.
    G, dG = (M / log.scale[: log.p] @ one for one in response_changes(terms, BANDS / step))
    relative = (G.conj() * dG).sum(2) / ((abs(G) ** 2).sum(1) + 1e-300)
    hidden = parasitics.bound(powers, powers * (abs(N[..., :m]) ** 2).sum(1), relative.T)
    # An input that jumps may have been held, even if the fit prefers straight lines between its samples. The
    # fit then has half a sample of lag too much, also in the image that sampling folds onto each frequency.
    doubted, omega = (np.array(log.holds[0]) > np.array(model.hold))[:m], np.minimum(BANDS, np.pi)[:, None]
    error = abs(np.exp(0.5j * omega) / np.sinc(omega / (2 * np.pi)) - 1)
    return np.maximum(hidden, doubted * error * (1 + (omega / (2 * np.pi - omega)) ** 2))


def term_errors(model: Model, wide: Estimate, added: np.ndarray, m: int) -> Terms:
    """For a log with m inputs besides its loads.

    `wide` is the fit with the terms that it holds at zero, and `added` is its covariance beyond Fisher's.
    """
    plant, slopes = with_slopes(wide, functools.partial(arrays, wide.model, wide.likelihood.log, 1.0, None))
    # No feedback acts on a part that the inputs do not reach, so the bounded log vouches for its poles.
    reached = model.reaches()[[output for output, order in model.blocks.values() for _ in range(order)]]
    slopes |= {name: slopes[name] * reached.any(1, keepdims=True) for name in ("A", "Ad")}
    # The widened model lists the fit's own parameters first.
    covariance = wide.covariance + np.pad(added, (0, len(wide.covariance) - len(added)))
    root = few_changes(len(covariance)) @ square_root(covariance).T
    stacks = {
        name: np.concatenate([plant[name][None], np.tensordot(root, slopes[name], 1)]) for name in plant
    }
    A, B = (np.concatenate([stacks[now][:, None], stacks[f"{now}d"]], 1) for now in "AB")
    parts: Any = np.pad(stacks["tau"], ((0, 0), (1, 0))), A, B[..., :m], stacks["C"]
    return Terms(*parts)


def _model_error(likelihood: Likelihood, problem: Problem, m: int, omega: np.ndarray) -> ModelError:
    """`omega` is per sample. Above Nyquist's frequency only the parasitics count."""
    log, below = likelihood.log, omega <= np.pi
    samples = round(log.duration / log.step)
    # An unstable mode that feedback held down shows as an error with a long memory.
    memory = samples // 4 if problem.unseen_feedback else min(samples // 12, round(4 / log.step))
    errors, (M, N) = relative_errors(likelihood, memory, omega[below]), _predictor(likelihood, omega[below])
    # The predictor's inputs are held for a sample, and the controller brings its own hold.
    N = N[..., :m] / log.scale[log.p : log.p + m] * np.exp(0.5j * omega[below])[:, None, None]
    parts = (
        as_pairs(log.scale[: log.p, None] * np.linalg.inv(M)),
        as_pairs(errors.mean[..., :m] * N),
        errors.variance[..., :m] * np.abs(N) ** 2,
        as_pairs(errors.square[..., :m] * N**2),
    )
    spare = 0, int(np.count_nonzero(~below))
    padded: Any = [np.pad(part, [spare] + [(0, 0)] * (part.ndim - 1)) for part in parts]
    padded.append(np.pad(errors.phase, spare, "edge"))
    return ModelError(*padded)
