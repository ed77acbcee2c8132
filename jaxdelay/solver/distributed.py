"""Distributed delays as sums over point delays, and whether those are close enough together."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Array, ArrayLike, Float
from numpy.polynomial.legendre import legvander

from .. import checks
from ..compiled.staging import visible
from ..results import JaxdelayError, is_traced

MOST_NODES = 4096
# The numbers of nodes to choose from, and the one for a kernel that is traced.
_CHOICES, _TRACED = (64, 128, 256, 512, 1024), 128
# The error in a kernel's moments that is aimed for, and the most that is accepted, as for a kink in it.
_AIM, _ACCEPTED = 1e-9, 1e-5
_UNRESOLVED = (
    "The kernel is too narrow or too rough for the quadrature. Fit shortest and longest to where it is not "
    "zero, use a distributed_delay for each smooth piece, or pass nodes."
)

_gauss = functools.cache(scipy.special.roots_legendre)


def distributed_delay(
    longest: ArrayLike,
    kernel: Callable[[Array], Any] | None = None,
    *,
    shortest: ArrayLike = 0.0,
    nodes: int | None = None,
) -> tuple[Float[Array, " nodes"], Float[Array, "nodes *shape"]]:
    """Delays and weights with which ∫ kernel(s) x(t - s) ds, from `shortest` to `longest`, is a sum.

    Pass the delays to `solve` as `tau`. For a scalar kernel (by default 1) the integral is then
    `weights @ lagged`; for a matrix kernel it is `jnp.einsum("kij,kj->i", weights, lagged)`. The kernel is
    called on vectors of delays.

    The rule is Gauss-Legendre, by default with as many `nodes` as the kernel needs, and at least 64.
    """
    low, high = checks.shaped("shortest", shortest, ()), checks.shaped("longest", longest, ())
    if not is_traced(low, high) and not 0 <= low <= high:
        raise JaxdelayError(f"The delays need 0 <= shortest <= longest, but run from {low} to {high}.")

    def weighted(points: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        delays, weights = low + (high - low) / 2 * (points + 1), (high - low) / 2 * weights
        if kernel is None:
            return delays, weights
        values = checks.real_array("The kernel's values", kernel(delays))
        if values.shape[:1] not in ((), delays.shape):
            raise JaxdelayError(
                f"kernel must give one value for each of {len(points)} delays, but gives {values.shape}."
            )
        return delays, (values.T * weights).T

    if nodes is not None or kernel is None:
        return weighted(*_gauss(_CHOICES[0] if nodes is None else checks.count("nodes", nodes, MOST_NODES)))
    fine, shares = _panels()
    exact = weighted(fine, shares)[1].reshape(len(fine), -1)
    hidden = visible(exact) is None
    for count in (_TRACED,) if hidden else _CHOICES:
        delays, weights = weighted(*_gauss(count))
        moments = (
            legvander(_gauss(count)[0], 32).T @ weights.reshape(count, -1) - legvander(fine, 32).T @ exact
        )
        error = (abs(moments) / (abs(exact).sum(0) + 1e-300)).max()
        if hidden:
            return delays, eqx.error_if(weights, error > _ACCEPTED, _UNRESOLVED)
        if error <= _AIM:
            break
    if error > _ACCEPTED:
        raise JaxdelayError(_UNRESOLVED)
    return delays, weights


def _panels(count: int = 512) -> tuple[np.ndarray, np.ndarray]:
    """A composite rule on (-1, 1) that crowds towards the ends, against which the others are tested."""
    edges, (points, weights) = -np.cos(np.linspace(0, np.pi, count + 1)), _gauss(8)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (points + 1)).ravel(), (half * weights).ravel()


class Rule(NamedTuple):
    """A Gauss-Legendre rule among the delays: its first index, its size, and half its window."""

    first: int
    nodes: int
    half: float


def rules_among(tau: Any) -> list[Rule]:
    """The runs of delays that are a Gauss-Legendre rule. Users join them at will, so they go by value."""
    if callable(tau) or (tau := visible(tau)) is None or np.size(tau) < 6:
        return []
    gaps, rules, first = np.diff(tau), [], 0
    while first + 5 <= len(gaps):
        # A rule's gaps are symmetric, and the second is 1.5 to 1.9 times the first.
        if gaps[first] and 1.5 < gaps[first + 1] / gaps[first] < 1.9:
            for nodes in 6 + np.flatnonzero(np.isclose(gaps[first + 4 :], gaps[first], rtol=1e-6, atol=0)):
                points, run = _gauss(nodes)[0], tau[first : first + nodes]
                middle, half = run.mean(), (run[-1] - run[0]) / (2 * points[-1])
                if np.abs(run - middle - half * points).max() < 1e-6 * abs(gaps[first]):
                    rules.append(Rule(first, int(nodes), half))
                    first += nodes - 1
                    break
        first += 1
    return rules


def shortfall(rules: list[Rule], frequency: Any) -> Any:
    """By what factor the rules have too few nodes for a solution that turns at this angular frequency."""
    return frequency * max(abs(rule.half) / rule.nodes for rule in rules) / 1.5


def refined(tau: Any, rules: list[Rule], factor: int) -> tuple[Any, Float[np.ndarray, "delays more"]]:
    """The delays with so many times the nodes in each rule, and the matrix from their states to the user's.

    That projects the past onto the polynomials that a rule integrates exactly, so nothing is aliased.
    """
    xp, delays, blocks, done = checks.namespace(tau), [], [], 0
    for first, nodes, _ in rules:
        (coarse, _), (points, weights) = _gauss(nodes), _gauss(factor * nodes)
        share = (points - coarse[0]) / (coarse[-1] - coarse[0])
        delays += [tau[done:first], tau[first] + share * (tau[first + nodes - 1] - tau[first])]
        moments = (np.arange(nodes)[:, None] + 0.5) * legvander(points, nodes - 1).T * weights
        blocks += [np.eye(first - done), legvander(coarse, nodes - 1) @ moments]
        done = first + nodes
    return xp.concatenate([*delays, tau[done:]]), scipy.linalg.block_diag(*blocks, np.eye(len(tau) - done))
