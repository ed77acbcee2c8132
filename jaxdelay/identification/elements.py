"""A transfer matrix in the terms that an engineer reads: gains, time constants and dead times."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jaxtyping import Float

from ..validation.fit import Element
from . import edits
from .estimation import Estimate
from .model import NONE, Kind, Model, Parameter
from .plants import Arrays, standard_errors, with_slopes


def elements(
    fit: Estimate, covariance: Float[np.ndarray, "free free"], prompt: dict[int, float]
) -> tuple[Element, ...]:
    """One for each input that moves an output. There are none unless every path is that simple.

    `prompt` has the standard error of each input's dead time, where the fit holds that at zero.
    """
    model, found = fit.model, []
    paths = edits.paths(model)
    if model.of(Kind.OUTPUT) or any(
        path not in model.values or np.iscomplex(np.roots(edits.numerator(model, path))).any()
        for path in paths
    ):
        return ()
    for path in paths:
        values: Any
        values, slopes = with_slopes(fit, functools.partial(_described, fit, path))
        errors = standard_errors(covariance, slopes)
        if path.delay == NONE:
            errors["dead_time"] = np.array(prompt.get(path.signal, 0.0) * fit.likelihood.log.time_unit)
        integrating = Parameter(Kind.DENOMINATOR, path.block) not in model.values
        found.append(
            Element(model.blocks[path.block].output, path.signal, integrating, **values, errors=errors)
        )
    return tuple(sorted(found, key=lambda one: (one.output, one.input)))


def _described(fit: Estimate, path: Parameter, stack: np.ndarray) -> Arrays:
    models = [
        dataclasses.replace(fit.model, values=dict(zip(fit.model.values, row, strict=True))) for row in stack
    ]
    log, T = fit.likelihood.log, fit.likelihood.log.time_unit
    poles, zeros = (
        np.array(sorted(np.roots(one), key=abs), complex) for one in _polynomials(fit.model, path)
    )
    rows = []
    for model in models:
        denominator, numerator = _polynomials(model, path)
        lags, leads = (
            _matched(np.roots(new), old) for new, old in ((denominator, poles), (numerator, zeros))
        )
        slope = model.blocks[path.block].order + 1 - len(denominator)
        units = log.scale[model.blocks[path.block].output] / log.scale[log.p + path.signal] / T**slope
        real, pairs = lags[poles.imag == 0], lags[poles.imag > 0]
        rows.append(
            {
                "gain": numerator[-1] / denominator[-1] * units,
                "time_constants": -T / real.real,
                "frequencies": np.abs(pairs) / T,
                "dampings": -pairs.real / np.abs(pairs),
                "leads": -T / leads.real,
                "dead_time": model.delay(path.delay) * T,
            }
        )
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _polynomials(model: Model, path: Parameter) -> tuple[np.ndarray, np.ndarray]:
    """The denominator and the numerator, without an integrator."""
    return np.trim_zeros(model.denominator(path.block), "b"), edits.numerator(model, path)


def _matched(roots: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return roots[np.abs(roots - reference[:, None]).argmin(1)] if len(roots) else reference
