"""A model's Kalman predictor, and the Gaussian likelihood of a log under it.

The errors of a one-step predictor are white whatever the feedback was, so the estimate is consistent in
closed loop, and the predictor is stable where the plant is not. Each run's offset and first state enter the
errors linearly, and are eliminated by least squares (variable projection, with Kaufman's Jacobian).
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..data.samples import Run, Samples
from ..linear.discrete import Filter, Stack, in_blocks, kalman, sample_exactly
from .model import Kind, Model
from .state_space import Matrices, StateSpace

# Held values on the two halves of an interval have the mean and the first moment of a smooth signal if they
# are these mixtures of its values at the two Gauss nodes.
_GAUSS = 0.5 + np.array([-0.5, 0.5]) / 3**0.5
_HALVES = 0.5 + np.array([[1, -1], [-1, 1]]) / 3**0.5
_CUBIC = np.linalg.inv(np.vander([0.0, -1.0, -2.0, -3.0]))


class Predictor(NamedTuple):
    """A stack of s[k+1] = F s[k] + G z[k], whose errors y - C s have the covariance S.

    z[j] is the channel `channels[j]` of [y, u] as it was `ages[j]` samples ago. The present outputs come
    first.
    """

    F: Stack
    G: Stack
    C: Stack
    S: Stack
    channels: list[int]
    ages: list[int]

    def signals(self, run: Run, past: np.ndarray | None = None) -> Float[np.ndarray, "taps samples"]:
        """z. Before the run each channel is at its first value, unless their `past` is given."""
        rows, z = [*run.y, *run.u], np.empty((len(self.ages), run.y.shape[1]))
        for row, j, age in zip(z, self.channels, self.ages, strict=True):
            row[:age], row[age:] = rows[j][0] if past is None else past[j], rows[j][: max(len(row) - age, 0)]
        return z

    @property
    def whitening(self) -> Stack:
        """The matrix of determinant one that makes the errors' covariance a multiple of the identity."""
        root = np.linalg.cholesky(self.S)
        return np.linalg.inv(root) * np.linalg.det(root)[:, None, None] ** (1 / root.shape[1])

    @property
    def steady(self) -> Stack:
        """From a constant z to the predictor's state."""
        return np.linalg.solve(np.eye(self.F.shape[1]) - self.F, self.G)


def predictor(model: Model, space: StateSpace, matrices: Matrices, log: Samples) -> Predictor:
    """The first member decides the whole samples in each delay, so that the stack has one set of taps."""
    A, B, E, C, sensors, delays = matrices
    held = np.array([kind == Kind.INPUT and model.hold[j] for kind, j, _ in space.paths], bool)
    lags = delays / log.step
    # A smooth input is the cubic through the four nearest samples. Later ones than the present would let the
    # predictor read an output's next value off the feedback.
    ages = np.maximum(np.floor(lags[0] - 1.5 * ~held), 0).astype(int)
    Phi, whole, late, W = sample_exactly(A, B, E @ E.mT, log.step, np.where(held, 1 + ages - lags, 0.5))
    # A trace of noise on every state, too faint for the log to show, keeps the predictor strictly stable.
    W = W + 0.1 / log.size**2 * np.eye(space.d)
    K, S = kalman(Phi, C, W, sensors[:, None] * np.eye(log.p))
    columns, channels, taps = [K], list(range(log.p)), [0] * log.p
    for k, (kind, j, _) in enumerate(space.paths):
        parts = np.stack([late[..., k], whole[..., k] - late[..., k]], -1)
        if not held[k]:
            nodes = _GAUSS[::-1] + ages[k] - lags[:, k, None]
            parts = parts @ (_HALVES[::-1, ::-1] @ nodes[..., None] ** np.arange(3, -1, -1) @ _CUBIC)
        columns.append(parts)
        channels += [j + log.p * (kind == Kind.INPUT)] * parts.shape[-1]
        taps += range(ages[k], ages[k] + parts.shape[-1])
    return Predictor(Phi - K @ C, np.concatenate(columns, -1), C, S, channels, taps)


class _Projected(NamedTuple):
    """One run's signals in blocks, what is eliminated from its errors, and what is left of them."""

    run: Run
    blocks: np.ndarray
    basis: Float[np.ndarray, "nuisance entries"]
    inverse: Float[np.ndarray, "nuisance nuisance"]
    weights: Float[np.ndarray, " nuisance"]
    errors: Float[np.ndarray, "p samples"]


class Likelihood:
    """A model on a log. `deviance` is -2 log L but for a constant, with the noise's common scale eliminated.

    Raises `numpy.linalg.LinAlgError` or `FloatingPointError` for a model that has no predictor.
    """

    def __init__(self, model: Model, log: Samples, space: StateSpace | None = None):
        self.model, self.log, self.space = model, log, space or StateSpace(model)
        theta = np.array(list(model.values.values()))
        free = [k for k, key in enumerate(self.space.keys) if key not in model.fixed]
        relative = np.array([self.space.keys[k].kind < Kind.DELAY for k in free])
        self.steps = 1e-6 * np.where(relative, np.abs(theta[free]) + 0.03, 1)
        self.stack = stack = np.tile(theta, (1 + len(free), 1))
        stack[np.arange(1, len(stack)), free] += self.steps
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            self.predictor = predictor(model, self.space, self.space(stack), log)
            F, G, C = self.predictor[:3]
            self.whitening = W = self.predictor.whitening if log.p > 1 else np.ones((len(F), 1, 1))
            self.filter = Filter(F, G, -W @ C, W @ np.eye(log.p, G.shape[2]))
            self.first, self.offset = self._nuisance()
            self.runs = [self._project(run) for run in log.runs if run.y.shape[1] > 1.5 * (model.skip or 0)]
        self.count = sum(run.errors.size for run in self.runs)
        self.eliminated = sum(len(run.weights) for run in self.runs)
        if self.count <= 2 * (self.eliminated + len(free)):
            raise np.linalg.LinAlgError("The log is too short for this model.")
        self.variance = sum(np.vdot(run.errors, run.errors) for run in self.runs) / (
            self.count - self.eliminated
        )
        self.deviance = log.size * log.p * math.log(self.variance)

    @property
    def work(self) -> float:
        """About how many floating-point operations it took, with its derivatives."""
        stack, d, taps = self.predictor.G.shape
        return stack * (200 * d**3 + 2 * self.count * (self.filter.length * taps + 2 * d + stack))

    @property
    def sensor_variance(self) -> float:
        """The variance of the first output's noise, which all of the model's variances are relative to."""
        return self.variance / np.linalg.det(self.predictor.S[0]) ** (1 / self.log.p)

    @property
    def deviations(self) -> Float[np.ndarray, " p"]:
        """The standard deviation of each output's errors."""
        return np.sqrt(self.sensor_variance * self.predictor.S[0].diagonal())

    def _nuisance(self) -> tuple[Stack, Stack]:
        """How a run's own unknowns enter: through the predictor's first state, and as a constant error."""
        _, G, C = self.predictor[:3]
        (stack, d, _), p = G.shape, self.log.p
        if self.model.origin:
            free = 0 if self.model.skip is None else d
            return np.broadcast_to(np.eye(d, free), (stack, d, free)), np.zeros((1, p, free))
        if self.model.skip is not None:
            return np.broadcast_to(np.eye(d, d + p), (stack, d, d + p)), np.eye(p, d + p, d)[None]
        # At rest, the only unknowns are the outputs' levels.
        steady = self.predictor.steady @ np.equal.outer(self.predictor.channels, range(p))
        return -steady, self.whitening @ (np.eye(p) - C @ steady)

    def signals(self, run: Run) -> Float[np.ndarray, "channels samples"]:
        """The predictor's signals, as deviations from the origin or else from the run's first values."""
        level = -self.log.mean / self.log.scale if self.model.origin else np.append(run.y[:, 0], run.u[:, 0])
        z = self.predictor.signals(run, level if self.model.skip is None else None)
        z -= level[self.predictor.channels, None]
        return z

    def _project(self, run: Run) -> _Projected:
        z = self.signals(run)[:, self.model.skip :]
        blocks, (p, samples) = in_blocks(z, self.filter.length), (self.log.p, z.shape[1])
        errors = self.filter(blocks, 0.0, slice(1))[0, :, :samples].reshape(-1)
        basis = self.first[0].T @ self.filter.free_response(samples).reshape(self.space.d, -1)
        basis.reshape(len(basis), p, samples)[:] += self.offset[0].T[..., None]
        gram = basis @ basis.T
        inverse = np.linalg.inv(gram + np.diag(1e-11 * gram.diagonal() + 1e-18))
        weights = -inverse @ (basis @ errors)
        return _Projected(run, blocks, basis, inverse, weights, (errors + weights @ basis).reshape(p, -1))

    def errors(self) -> list[tuple[Run, Float[np.ndarray, "p samples"]]]:
        """Each run with its last errors, which are uncorrelated between the outputs and of equal variance."""
        return [(one.run, one.errors) for one in self.runs]

    def jacobians(self) -> list[Float[np.ndarray, "free entries"]]:
        """For each run, the derivatives of its errors in the free parameters."""
        found = []
        for run in self.runs:
            errors = self.filter(run.blocks, self.first @ run.weights)[..., : run.errors.shape[1]]
            if len(self.offset) > 1:
                errors += (self.offset @ run.weights)[..., None]
            J = (errors[1:] - errors[0]).reshape(len(self.steps), -1)
            J -= J @ run.basis.T @ run.inverse @ run.basis
            J /= self.steps[:, None]
            found.append(J)
        return found

    def gradient_in_data(self) -> list[Run]:
        """The deviance's derivative in each sample of the log, by the adjoint filter."""
        (F, G, C, _, channels, ages), W, p = self.predictor, self.whitening[:1], self.log.p
        adjoint = Filter(F[:1].mT, -(W @ C[:1]).mT, G[:1].mT, np.eye(G.shape[2], p) @ W.mT)
        scale = 2 * self.log.size * p / (self.variance * (self.count - self.eliminated))
        gradients = {id(run): np.zeros((p + self.log.m, run.y.shape[1])) for run in self.log.runs}
        known = self.model.skip is None
        for run, errors in self.errors():
            table, samples = gradients[id(run)], run.y.shape[1]
            z = adjoint(in_blocks(scale * errors[:, ::-1], adjoint.length), 0.0)[
                0, :, errors.shape[1] - 1 :: -1
            ]
            for row, j, age in zip(z, channels, ages, strict=True):
                times = np.arange(samples - len(row), samples) - age
                # A known past is the origin, or else the first value, which the whole run is measured from.
                read = (times >= 0) | (not (known and self.model.origin))
                table[j] += np.bincount(np.maximum(times, 0), row * read, samples)
                table[j, 0] -= row.sum() * (known and not self.model.origin)
        return [Run(table[:p], table[p:]) for table in gradients.values()]

    def derivatives(self) -> tuple[Float[np.ndarray, " free"], Float[np.ndarray, "free free"]]:
        """Half the deviance's gradient, and Fisher's information."""
        jacobians, scale = self.jacobians(), self.log.size * self.log.p / self.count / self.variance
        gradient = scale * np.sum(
            [J @ run.errors.ravel() for J, run in zip(jacobians, self.runs, strict=True)], 0
        )
        information = scale * np.sum([J @ J.T for J in jacobians], 0)
        if self.log.p > 1:
            # Gauss-Newton sees only part of the curvature in the errors' covariance.
            change = (self.whitening[1:] - self.whitening[0]) @ np.linalg.inv(self.whitening[0])
            diagonal = np.einsum("kii->ki", change) / self.steps[:, None]
            information += self.log.size * diagonal @ diagonal.T
        return gradient, information
