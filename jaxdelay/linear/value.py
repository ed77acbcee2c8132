"""The value functional: the cost to go from a history."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..compiled.traced import bounded_jit, trace
from ..signals import Signal
from .basis import Kernel, gauss
from .history import CELLS, Rule, rule_for, state
from .lifting import Lifting, lift, projected
from .plant import DelaySystem


class Value(eqx.Module):
    """V = x'P0 x + 2 x' ∫ P1(θ) x(t+θ) dθ + ∫∫ x(t+ξ)' P2(ξ,θ) x(t+θ) dξ dθ, which is z'P z."""

    P: Float[Array, "d d"]
    lifting: Lifting
    x_op: Float[Array, " n"]

    @property
    def P0(self) -> Float[Array, "n n"]:
        return self.P[..., : self.lifting.n, : self.lifting.n]

    @property
    def P1(self) -> Kernel:
        """P1(θ), of shape (*θ.shape, n, n)."""
        return self.lifting.kernels(checks.namespace(self.P).asarray(self.P)[: self.lifting.n])[0]

    def P2(self, xi: Any, theta: Any) -> Float[Array, "*broadcast n n"]:
        """P2(ξ,θ), with ξ and θ broadcast against each other."""
        basis, n, c = self.lifting.x_basis, self.lifting.n, self.lifting.blocks[1]
        block = self.P[c, c].reshape(basis.dimension, n, basis.dimension, n)
        return jnp.einsum("...a,aibj,...b->...ij", basis(xi), block, basis(theta))

    def __call__(self, history: Any, *, x0: Any = None) -> Float[Array, ""]:
        """The cost from `history` (a constant, a function of t <= 0 or a `Signal`), with past inputs at rest.

        `x0` is the state at t = 0, where that differs from the end of the history.
        """
        return _from_history(self, *self._checked(history, x0))[1]

    def lifted(self, history: Any, *, x0: Any = None) -> Float[Array, " d"]:
        """z at t = 0, in deviations from the operating point."""
        return _from_history(self, *self._checked(history, x0))[0]

    def _checked(self, history: Any, x0: Any) -> tuple[Any, Any]:
        n = self.lifting.n
        if not callable(history):
            history = checks.real_array("history", history)
            history = checks.shaped("history", history if history.ndim else history * np.ones(n), (n,))
        elif not isinstance(history, Signal):
            history = trace(functools.partial(state, history, n=n), np.zeros(()))
        return history, None if x0 is None else checks.shaped("x0", x0, (n,))

    def _detail(
        self, rule: Rule, phi: Array, past: Array, c: Float[Array, "dimension n"]
    ) -> Float[Array, ""]:
        """What z'P z misses of a history that the basis does not resolve. Only a model can tell."""
        return jnp.zeros(())


class ModelValue(Value):
    """The value of the gain K on a known plant.

    P2 has a kink on ξ = θ, which polynomials resolve slowly. The plant's equations give it exactly from
    kernels of one variable, by integrating (∂ξ + ∂θ) P2 = S along the lines of constant θ - ξ.
    """

    plant: DelaySystem
    K: Float[Array, "m d"]
    R: Float[Array, "m m"]

    def P2(self, xi: Any, theta: Any) -> Float[Array, "*broadcast n n"]:
        if not self.lifting.x_basis.size or self.plant.distributed is not None:
            return super().P2(xi, theta)
        return _along_characteristics(self, checks.real_array("xi", xi), checks.real_array("theta", theta))

    def _source(self) -> tuple[Kernel, Kernel]:
        """K1 and M = R K1 - 2 B'P1, for which S(ξ,θ) is the symmetric part of K1(ξ)'M(θ)."""
        _, G = lift(self.plant, self.lifting)
        return self.lifting.kernels(self.K)[0], self.lifting.kernels(self.R @ self.K - 2 * G.T @ self.P)[0]

    def _detail(
        self, rule: Rule, phi: Array, past: Array, c: Float[Array, "dimension n"]
    ) -> Float[Array, ""]:
        # P is accurate wherever one factor is of low degree. The rest of the history is costed directly, as
        # it slides out of the window by s: V = ∫ 2 (Σ Ad x(s - tau))' ∫ P1 x + (∫ K1 x)' ∫ M x ds.
        basis = self.lifting.x_basis
        high = np.tile(np.arange(basis.size) >= (basis.size + 1) // 2, basis.pieces)[:, None]
        rest = past - phi @ (c * ~high)
        grid, step = jnp.linspace(-1, 0, CELLS + 1) * basis.span, basis.span / CELLS
        spectra = [jnp.fft.rfft(rule.averages(values, grid), 2 * CELLS, axis=0) for values in (phi, rest)]
        slid = step * jnp.fft.irfft(spectra[0].conj()[:, :, None] * spectra[1][:, None], axis=0)
        slid = (slid[:CELLS] + slid[1 : CELLS + 1]) / 2
        P1, K1, M = (jnp.einsum("arj,saj->sr", kernel.weights, slid) for kernel in (self.P1, *self._source()))
        delayed = jax.vmap(lambda tau: rule.averages(rest, grid + basis.span - tau))(self.plant.tau)
        pushes = jnp.einsum("kij,ksj->si", self.plant.Ad, delayed)
        if (spread := self.plant.distributed) is not None:
            pushes += jnp.einsum("arj,saj->sr", projected(spread, basis).weights, slid)
        direct = step * (2 * jnp.vdot(pushes, P1) + jnp.vdot(K1, M))
        z = _stacked(self.lifting, jnp.zeros(self.lifting.n), c * high)
        return direct - z @ self.P @ z


def _stacked(lifting: Lifting, x: Float[Array, " n"], c: Float[Array, "dimension n"]) -> Float[Array, " d"]:
    return jnp.pad(jnp.append(x, c), (0, lifting.dimension - x.size - c.size))


@bounded_jit
def _from_history(value: Value, history: Any, x0: Any) -> tuple[Float[Array, " d"], Float[Array, ""]]:
    """z and the cost."""
    basis, n = value.lifting.x_basis, value.lifting.n
    end = (state(history, 0.0, n) if callable(history) else history) - value.x_op
    c, detail = jnp.outer(basis.integrals, end), jnp.zeros(())
    if callable(history) and basis.size:
        rule = rule_for(history, basis, n)
        phi, past = (
            basis(rule.theta),
            jax.vmap(jax.vmap(lambda t: state(history, t, n)))(rule.theta) - value.x_op,
        )
        c = jnp.einsum("cq,cqa,cqi->ai", rule.weights, phi, past)
        detail = value._detail(rule, phi, past, c)
    z = _stacked(value.lifting, end if x0 is None else x0 - value.x_op, c)
    return z, z @ value.P @ z + detail


@jax.jit
def _along_characteristics(value: ModelValue, xi: Array, theta: Array) -> Float[Array, "*broadcast n n"]:
    basis, tau, Ad = value.lifting.x_basis, value.plant.tau, value.plant.Ad
    (K1, M), P1, span = value._source(), value.P1, basis.span
    nodes, weights = gauss(basis.size)

    def at(point: Float[Array, "2"]) -> Float[Array, "n n"]:
        a, b = point.min(), point.max()
        # P2 jumps by Ad'P1 where the line crosses a delay. On ξ = θ both terms take the limit from a < b.
        crossed = (-jnp.array([[a], [b]]) <= tau * (1 + 1e-14)) & (tau > 0)
        entry = P1(jnp.stack([jnp.minimum(b - a - tau, 0), a - b - tau - 1e-13 * span]))
        first, second = jnp.einsum("ek,kli,eklj->eij", crossed, Ad, entry)
        breaks = jnp.sort(jnp.minimum(jnp.concatenate([-basis.ends - a, -basis.ends - b, jnp.zeros(1)]), 0))
        widths = jnp.diff(breaks)[:, None]
        back = (breaks[:-1, None] + widths * nodes).reshape(-1)
        both = jnp.stack([a + back, b + back])
        S = jnp.einsum("q,eqri,eqrj->eij", (widths * weights).reshape(-1), K1(both), M(both)[::-1])
        P2 = first + second.T + (S[0] + S[1].T) / 2
        inside = (b <= 0) & (-a <= span * (1 + 1e-14))
        return inside * jnp.where(point[0] <= point[1], P2, P2.T)

    points = jnp.stack(jnp.broadcast_arrays(xi, theta), axis=-1)
    return jax.lax.map(at, points.reshape(-1, 2), batch_size=128).reshape(*points.shape[:-1], *Ad.shape[1:])
