"""A second description of a log, which assumes no order and no delay, and a loop's stability on it.

It is Ljung's model-error model: the fitted predictor's errors ε are each regressed on their own past and on the
inputs' past,

    ε = Γ(z) ε + Δ(z) v + e,

where v is each input as the model says that it shows in the errors. So Δ is the plant's relative error. In
closed loop v = T(z) ε, and the loop is stable on this description if det(I - Γ - Δ T) does not wind round the
origin.

Δ has a Gaussian prior that decays with the lag, in two parts. One is smooth over each octave of frequency and
is never below 50%, so a loop must not depend on frequencies where the log is silent. The other is as detailed
and as large as the marginal likelihood finds, which is how a resonance that the model lacks comes in.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Complex, Float, Int

from ..data.lags import lag_edges, past_means
from ..identification.estimation import Estimate, regularised
from ..identification.model import modes
from ..identification.neighbours import with_free_poles
from ..identification.plants import Arrays, arrays, with_slopes
from ..linear.discrete import Filter, in_blocks
from ..linear.sampled import SampledController

# The standard deviations of the prior's smooth and detailed parts that the marginal likelihood chooses from.
_SMOOTH, _DETAILED = 0.5 * 4.0 ** np.arange(3), np.r_[0, 0.1 * 4.0 ** np.arange(4)]
# The loop must be this many standard errors from instability, with this much of its return difference spare.
STANDARD_ERRORS, _SPARE = 3.0, 0.2
_FREQUENCIES = 800

Response = Complex[np.ndarray, "omega rows columns"]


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
    def __init__(self, fit: Estimate, open_loop: bool, unseen_feedback: bool):
        likelihood, wide = fit.likelihood, with_free_poles(fit)
        values, slopes = with_slopes(wide, functools.partial(arrays, wide.model, likelihood.log, 1.0, None))
        root = np.linalg.inv(np.linalg.cholesky(regularised(wide.information)))
        # No feedback acts on a part that the inputs do not reach, so the bounded log vouches for its poles.
        reached = fit.model.reaches().any(1)[
            [block.output for block in fit.model.blocks.values() for _ in range(block.order)]
        ]
        slopes |= {name: slopes[name] * reached[:, None] for name in ("A", "Ad")}
        # The plant's matrices, and their changes along independent errors of one standard deviation.
        self.plant = plant = values, {name: np.tensordot(root, slope, 1) for name, slope in slopes.items()}
        self.log = log = likelihood.log
        # A log without feedback shows that the plant's own poles do not grow. With it, they may be anywhere
        # that the fit allows, but fast ones matter only through the loop.
        shift = 2 * max(modes(fit.model)[0].real.max(), 0) + (3 / log.duration if open_loop else 1)
        s = 1j * np.geomspace(0.1 / log.duration, np.pi / log.step, _FREQUENCIES) / log.time_unit
        self.own = _root_slopes(*plant, s + shift / log.time_unit, np.zeros((len(s), 0, log.p)))
        F, G, C = (stack[0] for stack in likelihood.predictor[:3])
        p, (channels, ages) = log.p, map(np.array, likelihood.predictor[4:])
        whiten, longest = likelihood.whitening[0] / likelihood.variance**0.5, round(log.duration / log.step)
        self.omega = omega = np.geomspace(0.1 / longest, np.pi, _FREQUENCIES)  # per sample
        through = C @ np.linalg.solve(np.exp(1j * omega)[:, None, None] * np.eye(len(F)) - F, G)
        through = through @ (np.exp(-1j * omega[:, None] * ages)[..., None] * np.eye(p + log.m)[channels])
        # ε = from_y y - from_u u.
        self.from_y, self.from_u = whiten @ (np.eye(p) - through[..., :p]), whiten @ through[..., p:]

        self.inputs = np.unique(channels)[p:] - p
        # An unstable mode that the model lacks shows as an error with a long memory.
        self.doubts_the_plant = unseen_feedback
        memory = longest // 4 if unseen_feedback else min(longest // 12, round(4 / log.step))
        reached = fit.model.reaches()[:, self.inputs]
        self.shown = self.from_u[:, :, self.inputs] * reached
        fine, coarse = (lag_edges(memory, per_octave) for per_octave in (4, 1))
        self.edges, smooth = [fine], [_spread(fine, coarse)]
        for j in self.inputs:
            # The bins are narrowest at the model's own delay, and reach back to the present.
            age = ages[channels == p + j].min()
            own, wide = (np.unique(np.maximum(np.r_[-one, 0, one], -age)) for one in (fine, coarse))
            self.edges, smooth = [*self.edges, own], [*smooth, _spread(own, wide)]
        shown = Filter(F[None], G[None], (whiten @ C)[None], np.zeros((1, p, G.shape[1])))
        grams = [0.0] * p
        for run, errors in likelihood.errors():
            errors, z = errors / likelihood.variance**0.5, likelihood.signals(run)
            alone = [z * (channels == p + j)[:, None] for j in self.inputs]
            vs = np.array([shown(in_blocks(one, shown.length), 0.0)[0, :, : z.shape[1]] for one in alone])
            for i in range(p):
                inputs = (
                    past_means(v[i : i + 1], edges)
                    for v, edges in zip(vs * reached.T[..., None], self.edges[1:], strict=True)
                )
                rows = np.vstack(
                    [
                        past_means(errors[i : i + 1], fine),
                        *(one[:, -errors.shape[1] :] for one in inputs),
                        errors[i],
                    ]
                )
                rows -= rows.mean(1, keepdims=True)
                grams[i] = grams[i] + rows @ rows.T
        self.weights, self.roots = map(
            np.array, zip(*(_posterior(gram, smooth) for gram in grams), strict=True)
        )

    def judge(self, law: SampledController) -> Verdict:
        """The law must stabilise the fitted model."""
        log, omega, p = self.log, self.omega, self.log.p
        tick, m = log.step * log.time_unit, len(law.u_op)
        # The model holds its inputs for its own tick, and the law for the law's.
        held = _response(law, omega * law.dt / tick) * np.exp(-0.5j * omega * law.dt / tick)[:, None, None]
        feedback = held * np.exp(0.5j * omega)[:, None, None] * log.scale[:p] / log.scale[p : p + m, None]
        y = np.linalg.inv(self.from_y - self.from_u[..., :m] @ feedback)
        u = np.pad(feedback @ y, ((0, 0), (0, log.m - m), (0, 0)))
        lags = [_bins(edges, omega) for edges in self.edges]
        shown = self.shown[..., None] * u[:, None, self.inputs]
        by_inputs = np.concatenate(
            [lag[:, None, :, None] * shown[:, :, None, k] for k, lag in enumerate(lags[1:])], 2
        )
        k = lags[0].shape[1]
        colour = 1 - lags[0] @ self.weights[:, :k].T
        error = (self.weights[:, None, k:] @ by_inputs)[:, :, 0] / colour[..., None]
        # How log |det| changes with each error's weights. An error in Γ alone changes the disturbance and not
        # the loop, so it counts only through Δ.
        changes = np.concatenate([lags[0][:, None, :, None] * error[:, :, None], by_inputs], 2)
        inverse = np.linalg.inv(np.eye(p) - error) / colour[:, None]
        slopes = (changes @ inverse.mT[..., None])[..., 0].real
        spread = np.linalg.norm(slopes.swapaxes(0, 1) @ self.roots, axis=(0, 2))
        room = 1 - _SPARE / np.abs(np.linalg.eigvals(np.eye(p) - error)).min(1)
        # A relative error cannot move a pole across the imaginary axis, but an error in the plant's terms can.
        by_terms = np.linalg.norm(_root_slopes(*self.plant, 1j * omega / tick, held) - self.own, axis=1)
        margins = np.minimum(np.maximum(room, 0) / (spread + 1e-300), 1 / (by_terms + 1e-300))
        stable = (
            np.abs(np.unwrap(np.angle(np.linalg.det(np.eye(p) - error) * colour.prod(1)))[[0, -1]]).max()
            < np.pi / 2
        )
        covariances = (
            np.trapezoid((one @ one.conj().mT).real, omega, axis=0) / np.pi * np.outer(unit, unit)
            for one, unit in ((y, log.scale[:p]), (u[:, :m], log.scale[p : p + m]))
        )
        return Verdict(margins.min() * stable, omega[margins.argmin()] / tick, *covariances)


def _root_slopes(
    plant: Arrays, changes: Arrays, s: np.ndarray, feedback: Response
) -> Float[np.ndarray, "omega changes"]:
    """How far each of the plant's `changes` moves the loop's characteristic function towards zero, as a share."""
    m, lags = feedback.shape[1], np.exp(-s[:, None] * plant["tau"])
    A, B = (plant[now] + np.tensordot(lags, plant[later], 1) for now, later in (("A", "Ad"), ("B", "Bd")))
    pushed = B[..., :m] @ feedback
    x = np.linalg.inv(s[:, None, None] * np.eye(A.shape[1]) - A - pushed @ plant["C"])
    u = np.pad(feedback @ plant["C"] @ x, ((0, 0), (0, B.shape[2] - m), (0, 0)))
    slopes = {"A": x.mT, "B": u.mT, "C": (x @ pushed).mT}
    slopes |= {
        later: lags[..., None, None] * slopes[now][:, None] for now, later in (("A", "Ad"), ("B", "Bd"))
    }
    slopes["tau"] = -s[:, None] * sum((slopes[name] * plant[name]).sum((2, 3)) for name in ("Ad", "Bd"))
    return sum(
        slope.real.reshape(len(s), -1) @ changes[name].reshape(len(changes[name]), -1).T
        for name, slope in slopes.items()
    )


def _spread(fine: np.ndarray, coarse: np.ndarray) -> Float[np.ndarray, "fine coarse"]:
    """Each coarse bin's mean in terms of the fine ones', scaled so that unit weights add up to a unit variance."""
    inside = (coarse[:-1] <= fine[:-1, None]) & (fine[:-1, None] < coarse[1:])
    return inside * np.diff(fine)[:, None] / np.diff(coarse) / (len(coarse) - 1) ** 0.5


def _posterior(gram: np.ndarray, smooth: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The weights' mean and a root of their covariance, under the prior of the largest marginal likelihood."""
    own, others = smooth[0] @ smooth[0].T, scipy.linalg.block_diag(*(one @ one.T for one in smooth[1:]))
    detail = np.diag(np.concatenate([np.full(len(one), 1 / len(one)) for one in smooth[1:]]))
    found = []
    for large, fine in itertools.product(_SMOOTH, _DETAILED):
        prior = scipy.linalg.block_diag(
            own + 0.01 * np.eye(len(own)), large**2 * others + (fine**2 + 1e-8) * detail
        )
        root = np.linalg.cholesky(prior)
        lower = np.linalg.cholesky(root.T @ gram[:-1, :-1] @ root + np.eye(len(root)))
        root = scipy.linalg.solve_triangular(lower, root.T, lower=True).T
        seen = root.T @ gram[:-1, -1]
        # A larger prior is one more parameter, which pays Akaike's price.
        evidence = (
            seen @ seen - 2 * np.log(lower.diagonal()).sum() - 2 * (int(large > _SMOOTH[0]) + int(fine > 0))
        )
        found.append((evidence, root @ seen, root))
    return max(found, key=lambda one: one[0])[1:]


def _bins(edges: Int[np.ndarray, " bins+1"], omega: np.ndarray) -> Complex[np.ndarray, "omega bins"]:
    """The frequency response of the mean over each bin of lags."""
    return -np.diff(np.exp(-1j * omega[:, None] * edges)) / (np.diff(edges) * -np.expm1(-1j * omega[:, None]))


def _response(law: SampledController, omega: np.ndarray) -> Response:
    """From the outputs to u, at these frequencies per tick."""
    (m, p), columns, back = law.feedforward.shape, len(law.origin), np.exp(-1j * omega)[:, None, None]

    def polynomial(taps: np.ndarray) -> Response:
        return sum(
            (back**k * taps[k] for k in np.flatnonzero(taps.any((1, 2)))), 0 * back * np.zeros(taps.shape[1:])
        )

    on_y = (
        polynomial(law.x_taps[..., :p]) + law.dt * back / (1 - back) * law.Ki @ np.eye(p)[list(law.integral)]
    )
    on_u = np.eye(m) + back * polynomial(law.u_taps)
    if (observer := law.observer) is not None:
        entries = (
            back.mT ** (np.array(observer.ages)[:, None] + 1) * np.eye(columns + m)[list(observer.channels)]
        )
        seen = observer.C @ np.linalg.solve(np.eye(len(observer.A)) - back * observer.A, observer.B @ entries)
        on_y, on_u = on_y + seen[..., :p], on_u + seen[..., columns:]
    return -np.linalg.solve(on_u, on_y)
