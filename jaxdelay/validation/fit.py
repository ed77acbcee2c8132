"""What `identify` returns."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..data.readings import BadReadings
from ..design.assumptions import spectrum
from ..linear.design import Report, in_words
from ..linear.plant import DelaySystem
from ..refusals import Finding
from ..results import JaxdelayError
from ..trajectory import Trajectory
from .replay import replay


class StandardErrors(NamedTuple):
    """For each entry of a plant. It is zero where the entry was dropped or the delay was given.

    Those of the loads' terms and of the operating point come from the likelihood route only.
    """

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    Ad: Float[Array, "delays n n"]
    Bd: Float[Array, "delays n m"]
    tau: Float[Array, " delays"]
    E: Float[Array, "n loads"] | None = None
    Ed: Float[Array, "delays n loads"] | None = None
    y_op: Float[Array, " p"] | None = None
    u_op: Float[Array, " m"] | None = None
    disturbance: dict[str, Array] | None = None


class Element(NamedTuple):
    """One entry of a transfer matrix, from an input (or, after those, a load) to an output:

        gain Π(leads s + 1) exp(-dead_time s) / Π(time_constants s + 1) Π((s / w)² + 2 z s / w + 1),

    with w in `frequencies` and z in `dampings`, and over s if it is `integrating`. A negative time constant
    is an unstable pole, and a negative lead an inverse response. `errors` has their standard errors by name.
    """

    output: int
    input: int
    integrating: bool
    gain: float
    time_constants: Float[np.ndarray, " lags"]
    frequencies: Float[np.ndarray, " pairs"]
    dampings: Float[np.ndarray, " pairs"]
    leads: Float[np.ndarray, " zeros"]
    dead_time: float
    errors: dict[str, Any]

    def __str__(self) -> str:
        def listed(name: str) -> list[str]:
            values = np.atleast_1d(getattr(self, name))
            errors = np.atleast_1d(self.errors.get(name, 0 * values))
            return [
                f"{value:.4g}" + f" ± {error:.2g}" * bool(error)
                for value, error in zip(values, errors, strict=True)
            ]

        parts = [f"{'integrating, slope' if self.integrating else 'gain'} {listed('gain')[0]}"]
        parts += [
            f"time constant {text}{' (unstable)' * text.startswith('-')}" for text in listed("time_constants")
        ]
        parts += [
            f"resonance at {w} rad with damping {z}"
            for w, z in zip(listed("frequencies"), listed("dampings"), strict=True)
        ]
        parts += [f"lead {text}{' (inverse response)' * text.startswith('-')}" for text in listed("leads")]
        return ", ".join([*parts, f"dead time {listed('dead_time')[0]}"])


class Fit(Report):
    """A fitted plant and how well it fits. It prints as a report.

    Attributes:
        route: "state" for the regression on a log of the whole state, or "outputs" for maximum likelihood.
        residual: What the plant leaves over: the share of each state's derivative, or on the outputs route
            each output's error of prediction over one sample, as a share of its spread.
        misfit: The largest share that neither the sensors' noise nor a disturbance accounts for.
        elements: For a transfer matrix, each entry's gain, time constants and dead time.
    """

    plant: DelaySystem
    errors: StandardErrors
    hold: Array
    disturbed: Array
    residual: Float[Array, " p"]
    misfit: Array
    result: Finding
    runs: list[Trajectory] = eqx.field(repr=False)
    elements: tuple[Element, ...] = ()
    route: str = eqx.field(static=True, default="state")
    bad_readings: BadReadings = eqx.field(static=True, default=BadReadings())

    @property
    def report(self) -> Fit:
        return self

    @property
    def order(self) -> int:
        """The number of states."""
        return self.plant.n

    def spectrum(self, omega: ArrayLike) -> Float[np.ndarray, "*omega p"]:
        """The spectral density of each output's disturbance and noise. Its integral / 2π is a variance."""
        plant, omega = jax.device_get(self.plant), checks.real_array("omega", omega)
        if (own := plant.disturbance) is None:
            raise JaxdelayError(
                'This fit has no model of its disturbance. Call identify with method="outputs".'
            )
        return spectrum(plant, own, omega) + own.V.diagonal()

    def replay(self) -> list[tuple[Trajectory, Trajectory]]:
        """Pairs of (logged, simulated) stretches. An unstable plant restarts from the log now and then."""
        return [
            pair for run in self.runs for pair in replay(jax.device_get(self.plant), run, bool(self.hold))
        ]

    @property
    def simulation_error(self) -> Float[np.ndarray, " p"]:
        """Each output's root-mean-square difference between the log and `replay`."""
        errors = np.vstack([logged.xs - simulated.xs for logged, simulated in self.replay()])
        return np.sqrt(np.mean(errors**2, axis=0))

    def rows(self) -> list[tuple[str, str]]:
        plant, errors = jax.device_get((self.plant, self.errors))
        refused = [] if self.result.ok else [("refused", self.result.message)]
        if self.route == "state":
            rows = [("route", "the columns are the whole state: regression of their derivatives")]
            rows += self._responses(_first_order(plant)) + _matrices(plant, errors)
            point = f"x = {in_words(plant.x_op)}, u = {in_words(plant.u_op)}"
            disturbance, residual = (
                "found, and instrumented against" if self.disturbed else "none found",
                "the derivatives",
            )
        elif refused and not plant.B.any() and not plant.Bd.any():
            return refused
        else:
            rows = [("route", f"the columns are outputs: maximum likelihood, order {plant.n}")]
            rows += self._responses(self.elements) or _matrices(plant, errors)
            point = f"y = {in_words(plant.y_op)} ± {in_words(errors.y_op, 2)}"
            point += f", u = {in_words(plant.u_op)} ± {in_words(errors.u_op, 2)}"
            point += f", loads = {in_words(plant.load_op)}" if plant.loads else ""
            disturbance, residual = _disturbance(plant, self), "the outputs' spread, one sample ahead"
        rows += [
            *self.bad_readings.rows(),
            ("operating point", point),
            ("input", "held between samples" if self.hold else "continuous between samples"),
            ("disturbance", disturbance),
            ("residual", f"{in_words(self.residual, 2)} of {residual}"),
            ("unexplained", f"{float(self.misfit):.1%}"),
        ]
        return rows + (refused or [("simulation error", f"{in_words(self.simulation_error, 3)} rms")])

    def _responses(self, elements: tuple[Element, ...]) -> list[tuple[str, str]]:
        run, plant = self.runs[0], self.plant
        counts = {
            "y": (run.state_names, plant.p),
            "u": (run.input_names, plant.m),
            "w": (run.load_names, plant.loads),
        }
        y, u, w = (
            [*(names or (f"{letter}[{i}]" for i in range(count)))]
            for letter, (names, count) in counts.items()
        )
        return [(f"{y[one.output]} from {(u + w)[one.input]}", str(one)) for one in elements]


def _first_order(plant: DelaySystem) -> tuple[Element, ...]:
    """The elements of a plant with one state and no delay in it."""
    if plant.n > 1 or plant.Ad.any():
        return ()
    a, none, lags = plant.A[0, 0], np.zeros(0), np.append(0, plant.tau)
    terms = np.ndenumerate(np.vstack([plant.B, plant.Bd[:, 0]]))
    return tuple(
        Element(
            0, j, not a, -b / a if a else b, np.array([-1 / a]) if a else none, none, none, none, lags[k], {}
        )
        for (k, j), b in terms
        if b
    )


def _matrices(plant: DelaySystem, errors: StandardErrors) -> list[tuple[str, str]]:
    tau = in_words(plant.tau) + (f" ± {in_words(errors.tau, 2)}" if errors.tau.any() else ", as given")
    delayed = any(np.any(term) for term in (plant.Ad, plant.Bd, plant.Ed))
    rows = [("tau", tau if delayed else "the log shows no delay")]
    for name in "A", "B", "Ad", "Bd", "E", "Ed":
        if np.any(getattr(plant, name)):
            rows += [(name, in_words(getattr(plant, name))), ("  ±", in_words(getattr(errors, name), 2))]
    return rows + ([] if plant.C is None else [("C", in_words(plant.C))])


def _disturbance(plant: DelaySystem, fit: Fit) -> str:
    """Its time scales, and the sensors' noise."""
    assert plant.disturbance is not None
    poles, W = np.linalg.eigvals(plant.disturbance.A), plant.disturbance.W
    parts = ["white"] * bool(W[: plant.n, : plant.n].any())
    parts += [
        f"periodic at {pole.imag:.3g} rad" if pole.imag else f"lasting {-1 / pole.real:.3g}"
        for pole in poles
        if pole.imag >= 0
    ]
    noise = np.sqrt(plant.disturbance.V.diagonal() / np.median(np.diff(np.unique(fit.runs[0].ts[:1000]))))
    return f"{', '.join(parts) or 'none found'}; sensor noise {in_words(noise, 2)} rms"
