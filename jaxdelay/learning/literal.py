"""The integrals of Algorithm 1 as they are printed: Riemann sums of the raw samples over box windows."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import scipy.signal
from jaxtyping import Array, Float

from .. import checks
from ..data.resampling import Stretch, as_runs, even_stretches, stated_hold
from ..linear.basis import Legendre, legendre
from ..linear.controller import Controller
from ..linear.design import Design, Iterates, Report
from ..linear.iteration import Gain
from ..linear.matrix_equations import Square
from ..linear.value import Value
from ..refusals import Finding, LearnStatus, Test
from ..results import JaxdelayError, is_traced
from ..trajectory import Trajectory
from . import algorithm
from .layout import Layout
from .options import checked_problem
from .rank import RankCondition, rank_condition

_MOST_NUMBERS = 200_000_000


class BoxIntegrals(eqx.Module):
    """For each window, the changes and the integrals of z⊗z and the integrals of u⊗z, in the log's units."""

    every: algorithm.Rows
    layout: Layout
    dt: float = eqx.field(static=True)
    steps: int = eqx.field(static=True)  # between samples, in a window
    method: str = eqx.field(static=True)
    rule: str = eqx.field(static=True)
    names: tuple[Any, Any] = eqx.field(static=True)

    @classmethod
    def of(cls, runs: list[Trajectory], layout: Layout, width: Any, method: str, rule: str) -> BoxIntegrals:
        """The windows lie end to end from the sample at tau. Their width is rounded to whole samples."""
        ends = layout.lifting.x_basis.ends
        if is_traced([run.ts for run in runs], ends, width):
            raise JaxdelayError(
                "With safeguards=None, ts, tau and width set the shapes, so they cannot be traced."
            )
        dt = float(even_stretches(runs, ends[-1])[1])
        width = max(ends[-1] / 10, dt) if width is None else float(checks.shaped("width", width, ()))
        if width < dt * (1 - 1e-6):
            raise JaxdelayError(f"width must be at least one sample, {dt:g}, but is {width:g}.")
        r, names = len(layout.selection), (runs[0].state_names, runs[0].input_names)
        empty = jnp.zeros((0, r * (r + 1 + layout.lifting.m)))
        return cls(empty, layout, dt, round(width / dt), method, rule, names).extended(runs)

    def extended(self, data: Trajectory | list[Trajectory]) -> BoxIntegrals:
        """With the windows of further runs, taken at the same interval."""
        runs, lifting = as_runs(data), self.layout.lifting
        stretches, dt, _ = even_stretches(runs, lifting.x_basis.ends[-1])
        if (runs[0].xs.shape[1], runs[0].us.shape[1]) != (lifting.n, lifting.m) or abs(
            dt / self.dt - 1
        ) > 1e-6:
            raise JaxdelayError(
                f"Further runs need {lifting.n} states, {lifting.m} inputs and the interval {self.dt:g} too."
            )
        if sum(len(one.xs) for one in stretches) / self.steps * self.every.shape[1] > _MOST_NUMBERS:
            raise JaxdelayError(
                f"M would have over {_MOST_NUMBERS:,} entries. Raise width, or lower basis_size."
            )
        parts = [self._windows(one, bool(stated_hold(runs))) for one in stretches]
        return dataclasses.replace(self, every=checks.namespace(self, parts).vstack([self.every, *parts]))

    def resized(self, size: Any) -> BoxIntegrals:
        """With only the first `size` Legendre functions of each piece in use. `size` may be traced."""
        return dataclasses.replace(self, layout=self.layout._replace(size=size))

    @property
    def kept(self) -> Array:
        return self.layout.selection.any(1)

    @property
    def rows(self) -> algorithm.Rows:
        """With zeros for the functions that are not in use."""
        used = algorithm.used_columns(self.kept, self.layout.lifting.m)
        return self.every * jnp.append(used[: self.every.shape[1] - len(used)], used)

    def regression(self, Q: Any, R: Any, K: Any) -> tuple[Array, Array]:
        """The paper's M and Y for a gain or `Controller` K, with a row for each window.

        The unknowns are the weights of z_i z_j in z'P z for i <= j, row by row, and then the rows of K⁺.
        """
        return algorithm.regression(self.rows, *self._problem(*checked_problem(self.layout.lifting, Q, R, K)))

    def rank_condition(self, Q: Any, R: Any, K: Any) -> RankCondition:
        """Whether that M has full rank. If not, the algorithm asks for more data: see `extended`."""
        return rank_condition(
            self.rows, self.kept, *self._problem(*checked_problem(self.layout.lifting, Q, R, K))
        )

    def _problem(self, Q: Square, R: Square, K: Controller | None) -> tuple[Square, Square, Any]:
        T = self.layout.selection
        return (
            T[:, : len(Q)] @ Q @ T[:, : len(Q)].T,
            R,
            None if K is None else self.layout.lifting.gain(K) @ T.T,
        )

    def _windows(self, stretch: Stretch, held: bool) -> algorithm.Rows:
        xp, lifting, steps = checks.namespace(stretch), self.layout.lifting, self.steps
        taps = _history_taps(lifting.x_basis, self.dt, self.rule)
        if (count := (len(stretch.xs) - len(taps)) // steps) < 1:
            return self.every[:0]
        convolve = (scipy.signal if xp is np else jax.scipy.signal).fftconvolve
        histories = [
            convolve(signal[:, None], taps[..., None], mode="valid", axes=(0,)).reshape(
                len(signal) - len(taps) + 1, -1
            )
            for signal in (stretch.xs, stretch.us)[: 1 + bool(lifting.u_basis.size)]
        ]
        z = xp.hstack([stretch.xs[len(taps) - 1 :], *histories]) @ self.layout.directions.T
        samples = steps * np.arange(count)[:, None] + np.arange(steps + 1)
        z, u, (i, j) = z[samples], stretch.us[len(taps) - 1 :][samples], np.triu_indices(z.shape[1])
        changes, weights = (
            z[:, -1, i] * z[:, -1, j] - z[:, 0, i] * z[:, 0, j],
            self.dt * _weights(self.rule, steps),
        )
        middles = (z[:, 1:] + z[:, :-1]) / 2
        # A held input jumps at the samples, so it is integrated one interval at a time.
        cross = self.dt * u[:, :-1].mT @ middles
        if self.rule == "midpoint":
            z, u = middles, (u[:, 1:] + u[:, :-1]) / 2
        weighted = weights[:, None] * z
        cross = cross if held else u.mT @ weighted
        return xp.hstack([changes, (z.mT @ weighted)[:, i, j], cross.reshape(count, -1)])

    def design(self, Q: Square, R: Square, initial: Controller | None, delta: Any) -> Design:
        """Nothing is checked but the rank of M and that the iteration ends."""
        return _design(self, Q, R, initial, delta)


def _weights(rule: str, steps: int) -> Float[np.ndarray, " nodes"]:
    """Over unit steps: at their middles for the midpoint rule, and else at their ends."""
    if rule == "midpoint":
        return np.ones(steps)
    if rule == "trapezoid" or steps == 1:
        return np.r_[0.5, np.ones(steps - 1), 0.5]
    weights = np.r_[1, np.tile([4, 2], steps // 2)[:-1], 1] / 3
    # An odd step at the end takes the parabola through the last three samples.
    return np.pad(weights, (0, 1)) + np.pad([-1, 8, 5], (steps - 2, 0)) / 12 if steps % 2 else weights


def _history_taps(basis: Legendre, dt: float, rule: str) -> Float[np.ndarray, "lags dimension"]:
    """From the samples, newest first, to ∫ φ(θ) x(t+θ) dθ. Between samples x is a straight line."""
    taps = np.zeros((math.ceil(basis.ends[-1] / dt - 1e-6) + 2, basis.pieces, basis.size))
    for piece, (end, width) in enumerate(zip(basis.ends, basis.widths, strict=True)):
        weights = _weights(rule, steps := max(round(float(width) / dt), 1))
        s = (np.arange(len(weights)) + 0.5 * (rule == "midpoint")) / steps
        values = legendre(s, basis.size) * (weights * width**0.5 / steps)[:, None]
        lag, share = np.divmod(np.round((end - s * width) / dt, 9).clip(0), 1)
        np.add.at(taps[:, piece], lag.astype(int), (1 - share[:, None]) * values)
        np.add.at(taps[:, piece], lag.astype(int) + 1, share[:, None] * values)
    return taps[:-1].reshape(len(taps) - 1, -1)


class LiteralReport(Report):
    """How Algorithm 1 or value iteration went on the raw samples. `residual` is |M Υ - Y| / |Y|."""

    built: BoxIntegrals = eqx.field(repr=False)
    problem: tuple[Square, Square, Gain] = eqx.field(repr=False)
    improvements: Array
    residual: Array

    @property
    def route(self) -> str:
        return "state"

    @property
    def rank_condition(self) -> RankCondition:
        """At the last gain."""
        return rank_condition(self.built.rows, self.built.kept, *self.problem)

    @property
    def singular_values(self) -> np.ndarray:
        return self.rank_condition.singular_values

    def rows(self) -> list[tuple[str, str]]:
        built = self.built
        return [
            (
                "method",
                f"{algorithm.NAMES[built.method]} to the letter, {int(self.improvements)} improvements",
            ),
            ("model", "none, so nothing has checked that this controller stabilises the plant"),
            ("basis size", str(int(built.layout.size))),
            (
                "windows",
                f"{len(built.every)} boxes of length {built.steps * built.dt:.3g}, by the {built.rule} rule",
            ),
            ("rank condition", str(self.rank_condition)),
            ("Bellman residual", f"{float(self.residual):.2g}"),
        ]


@jax.jit
def _design(built: BoxIntegrals, Q: Square, R: Square, initial: Controller | None, delta: Any) -> Design:
    (W, R, first), rows, kept = built._problem(Q, R, initial), built.rows, built.kept
    gram, lifting, T = rows.T @ rows, built.layout.lifting, built.layout.selection
    K, P, run = algorithm.solve_by(
        built.method, algorithm.least_squares, rows, gram, kept, W, R, first, delta
    )
    fixed = jax.lax.stop_gradient((W, R, K))
    M = algorithm.regression(jax.lax.stop_gradient(rows), *fixed[:2], run.K[0])[0]
    result = Finding.first(
        Test.RANK.at_least(
            jnp.linalg.matrix_rank(M / (jnp.linalg.norm(M, axis=0) + 1e-300)),
            algorithm.used_columns(kept, len(R)).sum(),
        ),
        LearnStatus.NOT_CONVERGED.when(~(run.evaluated & run.converged)),
    )
    x_op, u_op = jnp.zeros(lifting.n), jnp.zeros(lifting.m)
    return Design(
        lifting.controller(K @ T, state_names=built.names[0], input_names=built.names[1]),
        Value(T.T @ P @ T, lifting, x_op),
        Iterates(run.K @ T, T.T @ run.P @ T, run.length, lifting, x_op, u_op),
        result,
        LiteralReport(
            built, fixed, run.length - 1, algorithm.residual(*jax.lax.stop_gradient((gram, W, R, K, P)))
        ),
    )
