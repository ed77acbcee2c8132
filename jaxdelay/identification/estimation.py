"""The maximum of the likelihood for one structure, by the Levenberg-Marquardt method within bounds."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ..data.samples import Samples
from .model import Kind, Model, Parameter
from .predictor import Likelihood
from .residuals import Whiteness, whiteness
from .state_space import StateSpace, modes

_MOST_STEPS = 40


class Problem(NamedTuple):
    """A log, and what the user knows of its plant. Times are in the log's `time_unit`.

    Attributes:
        longest: No delay is looked for beyond this.
        given: The delays, where they are known.
        undelayed: The inputs that are known to act at once.
        order: The number of states, where it is known.
        most_order: The limit on each block's order.
        unseen_feedback: Whether feedback from signals outside the log may have held down an unstable mode.
    """

    log: Samples
    longest: float
    given: Float[np.ndarray, " delays"] | None = None
    undelayed: tuple[int, ...] = ()
    order: int | None = None
    most_order: int = 8
    unseen_feedback: bool = False

    @property
    def ceiling(self) -> float:
        """The bound on a delay's estimate, which may lie a little beyond a `longest` that is exact.

        A lag that is too fast for the log to show adds to a dead time.
        """
        return 1.2 * self.longest + max(2 * self.log.step, 0.15)

    @property
    def longest_memory(self) -> float:
        """The bound on a state delay. The unknown past of a longer one could stand in for any drift."""
        return self.log.duration / 8

    @property
    def price(self) -> float:
        """What the Bayesian information criterion charges for a parameter."""
        return math.log(self.log.size)


@dataclasses.dataclass
class Budget:
    """Floating-point operations, which bound a search's time and leave its result the same on any machine."""

    left: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A fitted model. `criterion` is Schwarz's, so lower is better."""

    likelihood: Likelihood
    gradient: Float[np.ndarray, " free"]
    information: Float[np.ndarray, "free free"]
    criterion: float

    def __lt__(self, other: "Estimate") -> bool:
        return self.criterion < other.criterion

    @property
    def model(self) -> Model:
        return self.likelihood.model

    @functools.cached_property
    def whiteness(self) -> Whiteness:
        return whiteness(self.likelihood)

    @property
    def unexplained(self) -> list[int]:
        """The outputs whose errors the past still predicts."""
        return np.flatnonzero(self.whiteness.rejected).tolist()

    @functools.cached_property
    def covariance(self) -> Float[np.ndarray, "free free"]:
        return np.linalg.inv(regularised(self.information))


def significance(fit: Estimate, j: int) -> float:
    """The effect of input j in standard errors, by Wald's test with the poles and the delays held."""
    free = fit.model.free
    own = [k for k, key in enumerate(free) if key.kind == Kind.INPUT and key.signal == j]
    theta = np.array([fit.model.values[free[k]] for k in own])
    return math.sqrt(max(theta @ fit.information[np.ix_(own, own)] @ theta, 0))


def regularised(information: Float[np.ndarray, "free free"]) -> Float[np.ndarray, "free free"]:
    return information + np.diag(1e-11 * information.diagonal() + 1e-9)


def square_root(covariance: Float[np.ndarray, "free free"]) -> Float[np.ndarray, "free free"]:
    """L with L Lᵀ equal to the positive semidefinite part, which rounding can leave short of the whole."""
    unit = np.sqrt(abs(covariance.diagonal()))[:, None] + 1e-150
    values, vectors = np.linalg.eigh(covariance / unit / unit.T)
    return unit * vectors * np.sqrt(np.maximum(values, 0))


def likelihood_of(model: Model, log: Samples, space: StateSpace | None = None) -> Likelihood | None:
    try:
        return Likelihood(model, log, space)
    except np.linalg.LinAlgError, FloatingPointError, OverflowError:
        return None


def slopes_of(likelihood: Likelihood) -> tuple[np.ndarray, np.ndarray] | None:
    """Its `derivatives`, unless they overflow, as at a predictor that is only just stable."""
    with np.errstate(all="ignore"):
        gradient, information = likelihood.derivatives()
    return (gradient, information) if information.trace() < 1e100 else None


def penalty(model: Model, problem: Problem) -> float:
    """Samples that are left out count as average ones, so leaving them out must beat chance."""
    skipped = (model.skip or 0) * problem.log.p * len(problem.log.runs)
    # A state delay is the best of many lags, and stands for several poles. The less likely reading of the
    # inputs must gain something too.
    choices = (
        (model.skip is not None) + (model.hold != problem.log.holds[0]) / 2 + 3 * len(model.state_delays)
    )
    unknowns = len(model.free) + choices - model.origin * problem.log.p
    # A delay of many times the outputs' own time scale was chosen from as many.
    lags = sum(2 * math.log(max(model.values[key], 1)) for key in model.free if key.kind == Kind.DELAY)
    return problem.price * unknowns + lags + 2 * math.sqrt(2 * skipped)


def estimate(
    model: Model,
    problem: Problem,
    bar: float = math.inf,
    tolerance: float = 0.3,
    budget: Budget | None = None,
    patience: int = 0,
) -> Estimate | None:
    """Descend from `model` until a step promises less deviance than `tolerance`.

    The result is None if the model has no predictor, or as soon as its criterion cannot get below `bar`,
    which is judged after `patience` steps. Once
    the `budget` is overdrawn, it takes only a few steps.
    """
    keys, charge, damping = model.free, penalty(model, problem), 1e-7
    if not keys:
        return None
    low, high, stride = _bounds(model, problem)
    theta = np.clip([model.values[key] for key in keys], low, high)

    def at(theta: np.ndarray, space: StateSpace | None) -> Likelihood | None:
        values = model.values | dict(zip(keys, theta.tolist(), strict=True))
        likelihood = likelihood_of(dataclasses.replace(model, values=values), problem.log, space)
        if budget is not None and likelihood is not None:
            budget.left -= likelihood.work
        return likelihood

    if (current := at(theta, None)) is None:
        return None
    total, gained = problem.log.size * problem.log.p, math.inf
    for count in range(_MOST_STEPS):
        if (slopes := slopes_of(current)) is None:
            return None
        gradient, information = slopes
        box = np.maximum(low - theta, -stride), np.minimum(high - theta, stride)
        step = _step(gradient, information, 0.0, *box)
        promised = -total * math.log(max(1 + step @ (2 * gradient + information @ step) / total, 1e-9))
        # Gauss-Newton promises too little in a curved valley, hence the factor.
        if count >= patience and current.deviance + charge - 3 * min(promised, 3 * gained) > bar:
            return None
        if (
            promised < tolerance
            or gained < tolerance / 3
            or count == _MOST_STEPS - 1
            or (budget and budget.left < 0 and count > 3)
        ):
            break
        while damping < 1e3:
            step = _step(gradient, information, damping, *box)
            trial = at(theta + step, current.space)
            if trial is not None and trial.deviance < current.deviance:
                gained, damping = current.deviance - trial.deviance, damping / 10
                current, theta = trial, theta + step
                break
            damping = _halving(gradient, information, step, damping, box)
        else:
            break
    found = Estimate(current, gradient, information, current.deviance + charge)
    return found if found.criterion < bar and not (bar < math.inf and _rings_by_itself(found)) else None


def _rings_by_itself(fit: Estimate) -> bool:
    """Whether a mode that outlasts the log is out of the inputs' reach. It is then drift or hum in disguise.

    Only its free first state makes it show, and no controller could stabilise a plant that had it. Out of
    reach means that white noise in the inputs would move it by less than a tenth of the outputs' spread.
    """
    (poles, residues), log = modes(fit.model), fit.likelihood.log
    return bool(((poles.real * log.duration > -3) & (residues * log.duration**0.5 < 0.1)).any())


def _halving(
    gradient: np.ndarray, information: np.ndarray, step: np.ndarray, damping: float, box: tuple
) -> float:
    """The damping that shortens a failed step by more than half."""
    length = step**2 @ information.diagonal()
    while (
        damping < 1e3
        and _step(gradient, information, damping, *box) ** 2 @ information.diagonal() > length / 8
    ):
        damping = max(5 * damping, 1e-8)
    return max(damping, 1e-8) if length else math.inf


def _step(
    gradient: np.ndarray, information: np.ndarray, damping: float, low: np.ndarray, high: np.ndarray
) -> Float[np.ndarray, " free"]:
    """The damped Gauss-Newton step. Entries that would leave the box stay on it, the worst first."""
    matrix = regularised(information) + np.diag(damping * information.diagonal())
    system, right = matrix.copy(), -gradient
    for _ in range(len(right) + 1):
        step = np.linalg.solve(system, right)
        inside = np.clip(step, low, high)
        beyond = np.abs(step - inside) / (np.abs(step) + 1e-6)
        if beyond[k := beyond.argmax()] < 1e-6:
            break
        system[k], system[k, k], right[k] = 0, 1, inside[k]
    return inside


def at_a_bound(model: Model, problem: Problem) -> Bool[np.ndarray, " free"]:
    low, high, _ = _bounds(model, problem)
    theta = np.array([model.values[key] for key in model.free])
    return (theta <= low + 1e-9) | (theta >= high - 1e-9)


def _bounds(model: Model, problem: Problem) -> Float[np.ndarray, "3 free"]:
    """Each free parameter's lowest and highest value, and its longest step."""
    step, duration = problem.log.step, problem.log.duration

    def bounds(key: Parameter) -> tuple[float, float, float]:
        if key.kind == Kind.DELAY:
            if key.signal in model.state_delays:
                return 3 * step, max(min(problem.ceiling, problem.longest_memory), 4 * step), math.inf
            return 0, problem.ceiling, math.inf
        if key.kind in (Kind.RATE, Kind.DAMPING):
            # A log cannot tell a disturbance that outlasts it from a drift, nor a very brief one from white.
            return -math.log(duration), math.log(3 / step), 2
        return (-25, 25, 2) if key.kind >= Kind.SENSOR else (-math.inf, math.inf, math.inf)

    return np.array([bounds(key) for key in model.free], float).T
