"""What `learn` chose, and how far the log supports its controller."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ..linear.design import Report
from ..linear.plant import DelaySystem
from . import excitation
from .integrals import Settings
from .methods import Problem, Solution
from .point_delays import Model
from .verification import Judge, lifted_model


class LearnReport(Report):
    """The choices, checks and uncertainties behind a learned controller, in the log's units.

    `directions` counts those of the lifted state and input that the data decided, out of `dimension`.
    `significance` is the weakest input's effect in standard errors, and `misfit` the share of the derivative
    that the point-delay model leaves unexplained. `excess` is J/J* - 1 on that model. `chance` and `bias` are
    the loop's uncertainty from noise and from the misfit, as shares of its distance from instability.
    """

    basis_size: Array
    delayed_input: Array
    hold: Array
    disturbed: Array
    width: Array
    windows: Array
    directions: Array
    dimension: Array
    significance: Array
    misfit: Array
    residual: Array
    improvements: Array
    excess: Array
    chance: Array
    bias: Array
    evidence: tuple[Judge, Model, Array, Array, Array] = eqx.field(repr=False)
    settings: Settings = eqx.field(static=True)

    @classmethod
    def of(cls, problem: Problem, solved: Solution, plant: DelaySystem) -> "LearnReport":
        integrals = jax.lax.stop_gradient(problem.integrals)
        layout, found, units = integrals.layout, integrals.found, integrals.units
        size = (
            jax.numpy.maximum(layout.x_size, layout.u_size) if layout.mixing is None else len(layout.mixing)
        )
        evidence = problem.judge, found.model, solved.K @ problem.embedding, units.scale, units.span
        return cls(
            jax.numpy.asarray(size),
            layout.u_size > 0,
            found.model.hold,
            found.disturbed,
            integrals.features.width * units.span,
            found.model.count,
            solved.directions,
            layout.selection.any(1).sum() + plant.m,
            excitation.significance(found).min(),
            excitation.misfit(found),
            solved.residual,
            solved.iteration.count - 1,
            *solved.verdict,
            jax.lax.stop_gradient(evidence),
            integrals.settings,
        )

    @property
    def decay_rate(self) -> float:
        """The stability margin: minus the largest real part of a closed-loop root of the fitted model."""
        judge, _, K, _, span = jax.device_get(self.evidence)
        loop = judge.F - judge.G @ K
        # Padding is decoupled from the rest, and has roots of its own.
        live = np.flatnonzero(
            np.count_nonzero(loop, axis=0) + np.count_nonzero(loop, axis=1)
            > 2 * (np.arange(len(loop)) >= judge.lifting.n)
        )
        return -np.linalg.eigvals(loop[np.ix_(live, live)]).real.max() / span

    @property
    def gain_error(self) -> Float[np.ndarray, "m n"]:
        """The standard error of each entry of K0."""
        return self._uncertainty()[0]

    @property
    def expected_excess(self) -> float:
        """The expected J/J* - 1 on the true plant after a kick, from the noise in the log."""
        return self._uncertainty()[1] + max(float(self.excess), 0)

    def _uncertainty(self) -> tuple[np.ndarray, float]:
        """First-order changes of the optimum over seeded draws from the model's sampling distribution."""
        judge, model, _, scale, _ = jax.device_get(self.evidence)
        theta, n, m = model.regression.theta, judge.lifting.n, judge.lifting.m
        draws = (
            np.random.default_rng(0).standard_normal((24, n, theta[0].size)) * model.variance[:, None] ** 0.5
        )
        draws = draws @ np.linalg.inv(np.linalg.cholesky(model.regression.gram)) * model.mask.reshape(-1)
        Fs, Gs = jax.device_get(_lifted_models(model, judge, theta + draws.reshape(-1, *theta.shape)))
        loop, kicks = judge.F - judge.G @ judge.K, judge.starts[:, :m]
        T, U = scipy.linalg.schur(loop)
        changes = []
        for dF, dG in zip(Fs - judge.F, Gs - judge.G, strict=True):
            half = U.T @ judge.P @ (dF - dG @ judge.K) @ U
            dP = U @ scipy.linalg.lapack.dtrsyl(T, T, -half - half.T, trana="T")[0] @ U.T
            changes.append(np.linalg.solve(judge.R, dG.T @ judge.P + judge.G.T @ dP))
        dK, visited = np.array(changes), scipy.linalg.solve_continuous_lyapunov(loop, -kicks @ kicks.T)
        excess = np.vdot(judge.R @ dK, dK @ visited) / len(dK) / (np.vdot(kicks, judge.P @ kicks) + 1e-300)
        return np.sqrt((dK[..., :n] ** 2).mean(0)) * scale[n:, None] / scale[:n], excess

    def rows(self) -> list[tuple[str, str]]:
        settings, model, span = self.settings, self.evidence[1], self.evidence[4]

        def how(option: str, reason: str) -> str:
            return "as given" if option in settings.given else reason

        mask, n, lags = np.asarray(model.mask), len(model.variance), np.asarray(model.lags * span)
        terms = [
            f"{kind} delay {lag:.4g}"
            for lag, row in zip(lags[1:], mask[1:], strict=True)
            for kind, used in (("state", row[0]), ("input", row[n]))
            if used
        ]
        filled = settings.method == "paired" and settings.safeguards.fill and "basis" not in settings.given
        steps = int(self.improvements)
        rows = [
            (
                "method",
                ("Algorithm 1" if settings.method == "paper" else "paired windows")
                + (f", {steps} improvements" if steps else ", solved directly"),
            ),
            (
                "basis size",
                f"{int(self.basis_size)}, {'as given' if 'basis' in settings.given else how('basis_size', 'from the log')}",
            ),
            (
                "input",
                f"{'held' if self.hold else 'continuous'} between samples, {how('hold', 'from the log')}",
            ),
            (
                "input history",
                f"{'used' if self.delayed_input else 'not used'}, {how('delayed_input', 'from the log')}",
            ),
            (
                "windows",
                f"{int(self.windows)} of length {float(self.width):.3g}, "
                + (
                    "instrumented against a disturbance"
                    if self.disturbed and settings.method == "paired"
                    else how("width", "from the states' bandwidth")
                ),
            ),
            (
                "excitation",
                f"{float(self.directions):.0f} of {int(self.dimension)} directions from the data, the rest {'from the point-delay model' if filled else 'left out'}; weakest input at {float(self.significance):.3g} standard errors",
            ),
            (
                "point-delay model",
                f"{', '.join(terms) or 'no delay'}; "
                + (f"{float(self.misfit):.1%} unexplained" if self.misfit else "explains the log"),
            ),
            ("Bellman residual", f"{float(self.residual):.2g}"),
        ]
        if np.isfinite(self.excess):
            error, excess = self._uncertainty()
            rows += [
                (
                    "stability margin",
                    f"decay rate {self.decay_rate:.3g}; noise could use {float(self.chance):.1%} of the margin and the misfit {float(self.bias):.1%}",
                ),
                (
                    "gain uncertainty",
                    f"K0 ± {np.array2string(error, precision=2, separator=', ')}".replace("\n", ""),
                ),
                (
                    "cost uncertainty",
                    f"{excess + max(float(self.excess), 0):.2g} of the optimum, expected after a kick",
                ),
            ]
        return rows


@jax.jit
def _lifted_models(model: Model, judge: Judge, thetas: Any) -> tuple[Array, Array]:
    return jax.lax.map(functools.partial(lifted_model, model, judge.lifting, judge.sizes), thetas)
