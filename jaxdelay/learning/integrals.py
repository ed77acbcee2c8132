"""The first half of `learn`: the integrals of the log that no iteration changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..results import Result, is_traced
from .features import Features, Layout, lifted_moments, lifted_taps
from .log.record import Units
from .log.resampling import as_runs
from .log.windows import Windows
from .models import excitation
from .models.survey import Survey, only_if
from .options import Safeguards, Settings, Shape
from .plan import Plan, make_plan
from .products import Products, window_products
from .status import LearnStatus

# The width, in cells, of the least smoothing that gives an accurate derivative.
_LEAST_SMOOTHING = 12


class Integrals(eqx.Module):
    """Everything that `policy_iteration` needs of a log. Its size does not depend on the log's length.

    Time is in units of the longest delay, and each channel in units of its standard deviation.
    """

    layout: Layout
    features: Features
    products: Products | None
    found: Survey
    units: Units
    rate: Float[Array, ""]
    refusal: Int[Array, ""]
    given: Bool[Array | np.ndarray, " chosen"]
    settings: Settings
    names: tuple[Any, Any] | None = eqx.field(static=True, default=None)

    @property
    def result(self) -> Result:
        """Whether the log can be learned from. `policy_iteration` passes a refusal on."""
        return Result(self.refusal, LearnStatus)


def integrals(
    data: Any,
    tau: Any,
    *,
    method: str = "paired",
    basis_size: int | None = None,
    basis: Callable[[Any], Any] | None = None,
    window: Shape | None = None,
    width: Any = None,
    rule: str = "gauss",
    delayed_input: bool | None = None,
    open_loop: bool | None = None,
    safeguards: Safeguards = Safeguards(),
) -> Integrals:
    """Integrate a log against windows in time and a basis of the history.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The plant's delay or delays, or an upper bound on them.
        method: "paired" keeps the moments of the windowed states. "paper" adds the window integrals of z⊗z
            and u⊗z that Algorithm 1 needs.
        basis_size: Legendre functions per piece of history. The pieces end at the delays.
        basis: A function from θ to the values of N basis functions, in place of the Legendre functions.
        window: A function that gives the window's shape on -1 <= s <= 1.
        width: A window's length, in the log's unit of time.
        rule: The quadrature rule: "gauss", "midpoint", "trapezoid" or "simpson".
        delayed_input: Whether the controller gets a term on past inputs.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        safeguards: Which safeguards are on.
    """
    plan = make_plan(
        data,
        tau,
        method=method,
        basis_size=basis_size,
        basis=basis,
        window=window,
        width=width,
        rule=rule,
        delayed_input=delayed_input,
        open_loop=open_loop,
        safeguards=safeguards,
    )
    return named(build(plan), data)


def named(built: Integrals, data: Any) -> Integrals:
    """With the log's column names, which stay out of the compiled programs so that other names reuse them."""
    run = as_runs(data)[0]
    return (
        dataclasses.replace(built, names=(run.state_names, run.input_names))
        if run.state_names or run.input_names
        else built
    )


def build(plan: Plan) -> Integrals:
    """The integrals that `plan` asks for."""
    built = _quiet_integrals(plan)
    if plan.settings.method == "paper" or not (is_traced(plan.found) or plan.found.disturbed):
        return built
    features = only_if(plan.found.disturbed, lambda: _instrumented_features(plan), built.features)
    return dataclasses.replace(built, features=features)


@jax.jit
def _quiet_integrals(plan: Plan) -> Integrals:
    record, found, layout, width, given, settings = plan
    paper, least = settings.method == "paper", _LEAST_SMOOTHING * record.cell
    smoothing = found.width if settings.safeguards.filter else least
    if width is None:
        width = 1.2 * found.width if paper else smoothing
    # Algorithm 1 lays its windows over products of the filtered log. Paired windows are the filter itself.
    if paper or settings.window is None:
        windows, shape = Windows(smoothing if paper else width, jnp.zeros(())), None
    else:
        windows, shape = Windows(least, jnp.maximum(width - least, 2 * record.cell)), settings.window
    taps = lifted_taps(record, windows, layout, settings.rule, shape)
    features = lifted_moments(record, windows, taps, layout, found.model)._replace(width=width)
    products = window_products(record, windows, taps, layout, found, features, settings) if paper else None
    failures = excitation.unusable(record, found)
    if settings.safeguards.verify:
        failures += [(found.inputs.sinusoid, LearnStatus.ONE_SINUSOID)]
        failures += excitation.unconvincing(found)
    refusal = Result.first(*failures).code
    return Integrals(
        layout, features, products, found, record.units, record.rates.max(), refusal, given, settings
    )


@jax.jit
def _instrumented_features(plan: Plan) -> Features:
    record, found, layout = plan[:3]
    windows = Windows.instrumented(record, found.open_loop)
    taps = lifted_taps(record, windows, layout, plan.settings.rule)
    return lifted_moments(record, windows, taps, layout, found.model)
