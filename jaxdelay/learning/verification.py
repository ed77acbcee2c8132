"""Judging a learned gain on the point-delay model, and on every plant that the log cannot tell from it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Bool, Complex, Float

from ..analysis.characteristic import bordered
from ..linear.basis import Legendre
from ..linear.cost import excess_ratios, excess_starts
from ..linear.iteration import Gain
from ..linear.lifting import Lifting, lift
from ..linear.matrix_equations import Square, optimum, solve
from ..linear.model import LiftedModel
from ..linear.robustness import loop_gain, parasitic_bound
from ..refusals import Outcome, Test
from .layout import Layout
from .log.record import Record
from .models.plants import as_plant
from .models.point_delays import Model
from .models.survey import Survey

# A judge with fewer Legendre functions than this could be wrong about stability.
_LEAST_SIZE = 8
# This estimate counts neither the choice of a structure nor the errors of its delays, so it must show more
# standard errors than the evidence does.
_MOST_CHANCE = 0.15
_LONG_LOG = 30  # independent windows


class Judge(NamedTuple):
    """The point-delay model on a lifting at least as fine as the learner's, and its optimum."""

    model: LiftedModel
    sizes: tuple[Array, Array]
    W: Square
    R: Float[Array, "m m"]
    K: Gain
    P: Square
    stabilisable: Bool[Array, ""]
    starts: tuple[Array, Array]

    def regret(self, K: Gain) -> Float[Array, "2"]:
        """J/J* - 1 after a kick and from constant histories. It is inf if K is unstable."""
        extra, stable = self.model.regret(K, self.K, self.R)
        return jnp.where(stable, excess_ratios(self.starts, extra, self.P), np.inf)


class Verdict(NamedTuple):
    """How a gain does. `chance` and `bias` are the loop's uncertainty over its distance from instability."""

    kick: Float[Array, ""]  # J/J* - 1 on the model after a kick
    excess: Float[Array, ""]  # the larger of that and its value from constant histories
    chance: Float[Array, ""]
    bias: Float[Array, ""]
    hold_gain: Float[Array, ""]  # the loop gain through the hold at the log's tick and the parasitics

    @property
    def safe(self) -> Bool[Array, ""]:
        return jnp.isfinite(self.excess) & (self.chance < _MOST_CHANCE) & (self.bias < Test.MISFIT_GAIN.limit)

    def tests(self, found: Survey) -> list[Outcome]:
        """With half the room for chance where extra terms may mimic a delay that is out of reach."""
        suspect, stable = ~(found.model.plain | found.open_loop | found.disturbed), jnp.isfinite(self.excess)
        return [
            Test.MARGIN.at_least(1 / self.chance, (1 + suspect) / _MOST_CHANCE, stable),
            Test.MISFIT_GAIN.at_most(self.bias, where=stable),
        ]

    @property
    def consistent(self) -> Bool[Array, ""]:
        """Whether the gain is as near the model's optimum as the model is likely to be to the truth."""
        return self.excess < 1e-7 + jnp.minimum(self.chance**2 / 4 + self.bias**2, 0.02)


def lifted_model(model: Model, lifting: Lifting, sizes: tuple[Any, Any], theta: Any = None) -> LiftedModel:
    """The model on a lifting, or other coefficients at its lags."""
    plant = as_plant(model.regression.theta if theta is None else theta, model.lags, True)
    return LiftedModel(*lift(plant, lifting, sizes), lifting)


def appoint(
    model: Model, layout: Layout, Q: Square, R: Array, integral: tuple[int, ...], weight: Any
) -> Judge:
    """The judge of gains on `layout`."""
    own, n = layout.lifting, layout.lifting.n
    x_basis, u_basis = (
        Legendre(b.ends, max(b.size, _LEAST_SIZE) * bool(b.size)) for b in (own.x_basis, own.u_basis)
    )
    lifting = Lifting(x_basis, u_basis, n, own.m, integral)
    # Up to the least size the judge does not depend on the layout's, so a batch of sizes shares one.
    sizes = layout.sizes(_LEAST_SIZE if own.size <= _LEAST_SIZE else jnp.maximum(layout.size, _LEAST_SIZE))
    lifted = lifted_model(model, lifting, sizes)
    W = lifted.weight_with_integrators(Q, R, weight)
    starts = excess_starts(as_plant(model.regression.theta, model.lags, True), lifting)
    return Judge(lifted, sizes, W, R, *optimum(lifted.F, lifted.G, W, R), starts)


def embedding(small: Lifting, large: Lifting) -> Float[np.ndarray, "small large"]:
    """The matrix that takes the smaller lifted state from the larger, on the same pieces."""
    pairs = (small.x_basis, large.x_basis, small.n), (small.u_basis, large.u_basis, small.m)
    blocks = [np.kron(np.kron(np.eye(a.pieces), np.eye(a.size, b.size)), np.eye(k)) for a, b, k in pairs]
    return scipy.linalg.block_diag(np.eye(small.n), *blocks, np.eye(len(small.integral)))


def verdict(judge: Judge, model: Model, record: Record, parasitics: Array, K: Gain) -> Verdict:
    """Judge the gain K, given on the judge's lifting.

    An error Δ in the coefficients changes the loop, broken at the input, by Δ's response to the regressors
    that a signal added there would cause. The loop stays stable while that change is below one.
    """
    n, omega = record.n, jnp.geomspace(0.01 * record.rates.max(), 2 * np.pi / record.interval, 96)
    s = 1j * omega
    plant, law = as_plant(model.regression.theta, model.lags, True), judge.model.lifting.controller(K)
    channels = np.r_[:n, -plant.m : 0]  # the loop's equations have the integrators between x and u
    response = _inverse(jax.vmap(lambda s: bordered(plant, law, s))(s))[:, channels][:, :, channels]
    shifts = jnp.exp(-s[:, None] * model.lags)
    regressors = shifts[:, :, None, None] * model.possible[..., None] * response[:, None]
    regressors = regressors.reshape(len(s), model.mask.size, -1)
    seen = regressors.conj().swapaxes(1, 2) @ (
        solve(model.possible_gram, np.eye(model.mask.size)) @ regressors
    )
    returned = response[:, n:, :n]
    gains = (returned.conj() * (seen[:, n:, n:] @ returned)).sum(1).real
    chance, bias = jnp.sqrt((gains @ jnp.stack([model.variance, model.bias], axis=1)).max(0))
    # A long log would have shown an unstable mode that the controller leaves alone. A short one may not have.
    anywhere = jnp.sqrt((jnp.diagonal(seen, axis1=1, axis2=2)[:, :n].real @ model.variance).max())
    chance = jnp.maximum(chance, _MOST_CHANCE * anywhere * (model.independent < _LONG_LOG))
    # Mirkin's bound: sampling and holding change a signal by at most 2/π of a tick's worth of its rate.
    T = (returned[..., None] * jnp.tensordot(shifts, model.regression.theta[..., n:], (1, 1))[:, None]).sum(2)
    errors = parasitic_bound(parasitics, omega * record.cell) + 2 / np.pi * record.interval * omega[:, None]
    excess = judge.regret(K)
    return Verdict(excess[0], excess.max(), chance, bias, (loop_gain(T) * errors).max())


def _inverse(matrices: Complex[Array, "batch k k"]) -> Complex[Array, "batch k k"]:
    """Gauss-Jordan elimination without pivoting: a few digits do here, and it vectorises over the batch."""
    k = matrices.shape[-1]

    def eliminate(i: Array, table: Array) -> Array:
        row = table[:, i] / table[:, i, i, None]
        return (table - table[:, :, i, None] * row[:, None]).at[:, i].set(row)

    table = jnp.concatenate([matrices, jnp.broadcast_to(np.eye(k), matrices.shape)], axis=-1)
    return jax.lax.fori_loop(0, k, eliminate, table)[..., k:]
