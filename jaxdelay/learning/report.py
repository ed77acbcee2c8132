"""What `learn` chose, and how far the log supports its controller."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ..data.readings import BadReadings
from ..linear.caution import Caution
from ..linear.design import Report, in_words
from ..linear.plant import DelaySystem
from ..validation.regression import significance
from ..validation.terms import UPPER_BOUND
from .algorithm import NAMES
from .methods import Problem, Solution
from .models.point_delays import Model
from .options import CHOSEN, Settings
from .products import Products
from .rank import RankCondition, rank_condition, square_root
from .verification import Judge, lifted_model


class LearnReport(Report):
    """The choices, checks and uncertainties behind a learned controller, in the log's units.

    Attributes:
        directions: How many directions of the lifted state and input the data decided, out of `dimension`.
        significance: The weakest input's effect, in standard errors.
        misfit: The share of a derivative that the point-delay model leaves unexplained.
        residual: The Bellman equations' error, relative to their cost term.
        kick, excess: J/J* - 1 on that model after a kick, and the larger of that and its value from constant
            histories.
        chance, bias: The loop's uncertainty from noise and from the misfit, as shares of its distance from
            instability.
        hold_gain: The loop gain through the hold at the log's tick, and through lags that the log may hide.
        caution: How the loop does on the log's evidence, and how far it was backed off. It is None where the
            tests above suffice: for a clean log, and under a trace.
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
    kick: Array
    excess: Array
    chance: Array
    bias: Array
    hold_gain: Array
    evidence: tuple[Judge, Model, Array, Array, Array] = eqx.field(repr=False)
    given: Array | np.ndarray = eqx.field(repr=False)
    settings: Settings = eqx.field(repr=False)
    equations: tuple[Products, Array, Array, Array] | None = eqx.field(repr=False)
    caution: Caution | None = None
    bad_readings: BadReadings = eqx.field(static=True, default=BadReadings())

    @property
    def route(self) -> str:
        return "state"

    @classmethod
    def of(cls, problem: Problem, solved: Solution, plant: DelaySystem) -> LearnReport:
        summary = jax.lax.stop_gradient(problem.summary)
        layout, found, units = summary.layout, summary.found, summary.record.units
        size = jnp.maximum(*layout.sizes()) if layout.mixing is None else len(layout.mixing)
        evidence = problem.judge, found.model, solved.K @ problem.embedding, units.scale, units.span
        return cls(
            jnp.asarray(size),
            jnp.asarray(layout.past_inputs),
            summary.hold,
            found.disturbed,
            summary.width * units.span,
            found.model.windows,
            solved.directions,
            layout.selection.any(1).sum() + plant.m,
            significance(found).min(),
            found.misfit,
            solved.residual,
            solved.iteration.length - 1,
            *solved.verdict,
            jax.lax.stop_gradient(evidence),
            summary.given,
            summary.settings,
            jax.lax.stop_gradient(solved.equations),
        )

    @property
    def rank_condition(self) -> RankCondition | None:
        """That of Algorithm 1 at the last gain, on the excited directions. Paired windows have none."""
        if self.equations is None:
            return None
        products, *problem = self.equations
        return rank_condition(
            square_root(products.gram, products.equations), products.subspace.kept, *problem
        )

    @property
    def singular_values(self) -> np.ndarray | None:
        return self.rank_condition and self.rank_condition.singular_values

    @property
    def decay_rate(self) -> float:
        """The stability margin: minus the largest real part of a closed-loop root of the fitted model."""
        judge, _, K, _, span = jax.device_get(self.evidence)
        loop = judge.model.F - judge.model.G @ K
        # Padding is decoupled from the rest, and has roots of its own.
        live = np.flatnonzero(
            np.count_nonzero(loop, axis=0) + np.count_nonzero(loop, axis=1)
            > 2 * (np.arange(len(loop)) >= judge.model.lifting.n)
        )
        return -np.linalg.eigvals(loop[np.ix_(live, live)]).real.max() / span

    @property
    def gain_error(self) -> Float[np.ndarray, "m n"]:
        """The standard error of each entry of K0."""
        return self._uncertainty()[0]

    @property
    def expected_excess(self) -> float:
        """The expected J/J* - 1 on the true plant after a kick, from the noise in the log."""
        return self._uncertainty()[1][0]

    @property
    def excess_bound(self) -> float:
        """The upper end of its 95% interval."""
        return UPPER_BOUND * self.expected_excess

    def _uncertainty(self) -> tuple[np.ndarray, list[float]]:
        """First-order changes of the optimum over seeded draws from the model's sampling distribution.

        They give K0's standard errors, and the expected excess after a kick and from constant histories.
        """
        judge, model, _, scale, _ = jax.device_get(self.evidence)
        (F, G, lifting, _), theta = judge.model, model.regression.theta
        n = lifting.n
        draws = (
            np.random.default_rng(0).standard_normal((24, n, theta[0].size)) * model.variance[:, None] ** 0.5
        )
        draws = draws @ np.linalg.inv(np.linalg.cholesky(model.regression.gram)) * model.mask.reshape(-1)
        Fs, Gs = jax.device_get(_lifted_models(model, judge, theta + draws.reshape(-1, *theta.shape)))
        loop = F - G @ judge.K
        T, U = scipy.linalg.schur(loop)
        changes = []
        for dF, dG in zip(Fs - F, Gs - G, strict=True):
            half = U.T @ judge.P @ (dF - dG @ judge.K) @ U
            dP = U @ scipy.linalg.lapack.dtrsyl(T, T, -half - half.T, trana="T")[0] @ U.T
            changes.append(np.linalg.solve(judge.R, dG.T @ judge.P + G.T @ dP))
        # An optimum that is unstable at the tick has no cost to compare with, so the gentler one stands in.
        dK, expected, price = np.array(changes), [], np.nan_to_num(self.caution.cost if self.caution else 0)
        for starts, own in zip(judge.starts, (self.kick, self.excess), strict=True):
            visited = scipy.linalg.solve_continuous_lyapunov(loop, -starts @ starts.T)
            extra = np.vdot(judge.R @ dK, dK @ visited) / len(dK)
            expected.append(extra / (np.vdot(starts, judge.P @ starts) + 1e-300) + max(float(own), 0) + price)
        return np.sqrt((dK[..., :n] ** 2).mean(0)) * scale[n:, None] / scale[:n], expected

    def rows(self) -> list[tuple[str, str]]:
        report, settings = jax.device_get(self), self.settings
        given = dict(zip(CHOSEN, report.given, strict=True))
        source = {option: "as given" if flag else "from the log" for option, flag in given.items()}
        if report.evidence[1].hold_unclear:
            source["hold"] = "a guess, since the log does not tell: give `hold`"
        steps = f"{int(report.improvements)} improvements" if report.improvements else "solved directly"
        instrumented = report.disturbed and settings.method == "paired"
        windows = "instrumented against a disturbance" if instrumented else source["width"]
        rest = "from the point-delay model" if settings.fills else "left out"
        rows = [
            *(report.caution.rows() if report.caution else []),
            (
                "route",
                "the log's columns are the whole state, so the controller is learned from them directly",
            ),
            ("method", f"{NAMES.get(settings.method, 'paired windows')}, {steps}"),
            (
                "model",
                "only checks the result"
                if settings.model_free
                else "only checks the result and bounds the noise"
                if not settings.fills
                else "checks the result, and fills in what the log does not excite",
            ),
            *self.bad_readings.rows(),
            ("basis size", f"{int(report.basis_size)}, {source['basis_size']}"),
            ("input", f"{'held' if report.hold else 'continuous'} between samples, {source['hold']}"),
            ("input history", f"{'used' if report.delayed_input else 'not used'}, {source['delayed_input']}"),
            ("windows", f"{int(report.windows)} of length {report.width:.3g}, {windows}"),
            ("excitation", f"{report.directions:.0f} of {report.dimension} directions; the rest {rest}"),
            ("weakest input", f"its effect is {report.significance:.3g} standard errors"),
            ("point-delay model", report._model_in_words()),
            *([] if report.equations is None else [("rank condition", str(report.rank_condition))]),
            ("Bellman residual", f"{report.residual:.2g}"),
        ]
        if np.isfinite(report.excess):
            error, (kick, constant) = report._uncertainty()
            rows += [
                ("stability margin", f"the slowest mode decays at the rate {report.decay_rate:.3g}"),
                ("margin at risk", f"{report.chance:.1%} to noise, {report.bias:.1%} to the misfit"),
                ("gain uncertainty", f"K0 ± {in_words(error, 2)}"),
                (
                    "cost uncertainty",
                    f"{kick:.2g} above the optimum after a kick, {constant:.2g} from an offset",
                ),
            ]
        return rows

    def _model_in_words(self) -> str:
        _, model, _, _, span = self.evidence
        terms = [
            f"{kind} delay {lag * span:.4g}"
            for lag, row in zip(model.lags[1:], model.mask[1:], strict=True)
            for kind, used in (("state", row[0]), ("input", row[-1]))
            if used
        ]
        terms = [f"state delays spread over {span:.4g}"] if model.tapped else terms
        verdict = f"leaves {self.misfit:.1%} unexplained" if self.misfit > 5e-4 else "explains the log"
        return f"{', '.join(terms) or 'no delay'}; it {verdict}"


@jax.jit
def _lifted_models(model: Model, judge: Judge, thetas: Any) -> tuple[Array, Array]:
    return jax.lax.map(lambda theta: lifted_model(model, judge.model.lifting, judge.sizes, theta)[:2], thetas)
