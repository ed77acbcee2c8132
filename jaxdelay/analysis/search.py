"""One search for the rightmost roots at a fixed basis size, which also tells the size that it needs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.matrix_equations import one_at_a_time
from ..linear.plant import DelaySystem
from ..linear.resolution import closed_loop
from .characteristic import blocks, log_slopes, polish

# Further left than this, in units of one over the longest lag, exp(-s tau) swamps double precision.
DEPTH = 25.0
eigenvalues = one_at_a_time(jnp.linalg.eigvals)


class Found(NamedTuple):
    """Roots, rightmost first and padded with -inf. None is missed if the basis size is at least `needed`."""

    roots: Complex[Array, " count"]
    needed: Float[Array, ""]


def extent(lifting: Lifting) -> tuple[Any, Any]:
    """The widest piece and the longest lag, both zero without a history."""
    bases = [basis for basis in (lifting.x_basis, lifting.u_basis) if basis.size]
    widths, spans = [basis.widths.max() for basis in bases], [basis.span for basis in bases]
    return jnp.array([0.0, *widths]).max(), jnp.array([0.0, *spans]).max()


def size_for(s: Any, width: Any) -> Any:
    """The basis size at which a piece of this width has its delay right to about three digits at s."""
    return width * jnp.hypot(0.55 * s.imag, 0.85 * jnp.minimum(s.real, 0)) + 3.0 * (width > 0)


@functools.partial(jax.jit, static_argnames=("count", "thorough"))
def search(plant: DelaySystem, law: Controller, lifting: Lifting, count: int, thorough: bool = True) -> Found:
    """The lifted model's eigenvalues, refined on the exact equation.

    A search that is not `thorough` skips the work that stiff plants and multiple roots need. It is as
    reliable, but asks for a larger size than they deserve.
    """
    width, span = extent(lifting)
    floor = -DEPTH / span
    starts = eigenvalues(closed_loop(plant, law, lifting))
    trusted = (size_for(starts, width) <= lifting.size + 1) & (starts.real >= floor)
    if thorough:
        # A pole that no delayed term feeds back to is exact, however fast it is.
        poles = eigenvalues(_frozen(plant, law, 1e30 / jnp.where(span > 0, span, 1) + 0j).real)
        trusted |= (abs(starts[:, None] - poles) <= 1e-9 * abs(poles)).any(1)
    rank = jnp.where(trusted & (starts.imag >= 0), starts.real, -np.inf)
    rank, chosen = jax.lax.top_k(rank, min(count + (3 if thorough else 1), len(rank)))
    starts, wanted = starts[chosen], rank > -np.inf
    upper, reached = jax.vmap(polish, (None, None, 0, 0))(plant, law, starts, wanted)
    upper = jnp.where(abs(upper.imag) <= 1e-12 * abs(upper), upper.real, upper)
    multiplicity = jnp.ones(())
    if thorough:
        # A root at the origin must not pass as stable through rounding.
        upper = jnp.where(abs(upper) <= 1e-15 * abs(poles).max(), 0, upper)
        multiplicity = jax.vmap(_multiplicity, (None, None, 0))(plant, law, upper)
    roots, failed = _with_conjugates(upper, reached, starts.imag > 0, multiplicity)
    failed = wanted & (failed | ~reached)
    # Whatever lies behind a start that led nowhere cannot be vouched for.
    roots = jnp.where(roots.real >= jnp.where(failed, starts.real, -np.inf).max(), roots, -np.inf)
    roots = jnp.pad(roots, (0, max(count - len(roots), 0)), constant_values=-np.inf)
    roots = roots[jnp.argsort(-roots.real, stable=True)[:count]]

    last = jnp.maximum(jnp.where(jnp.isfinite(roots), roots.real, np.inf).min(), floor)
    edge = jnp.where(jnp.isfinite(roots[0]), last, 0)
    needed = size_for(edge + 1j * frequency_bound(plant, law, edge), width)
    if thorough:
        sampled = functools.partial(_sampled_size, plant, law, lifting, edge, poles)
        needed = jax.lax.cond(needed <= lifting.size, lambda: needed, lambda: jnp.fmin(sampled(), needed))
    # Short of roots, look down to the floor, and again where a start failed.
    deepest = size_for(-DEPTH + 1j * np.pi * (count + 4), width / span)
    again = jnp.maximum(
        jnp.where(failed, 1.5 * size_for(starts, width) + 10, 0).max(), jnp.nan_to_num(deepest)
    )
    again = jnp.where(jnp.isfinite(roots[0]), again, np.inf)
    return Found(roots, jnp.where(jnp.isfinite(roots[-1]), needed, jnp.maximum(needed, again)))


def _multiplicity(plant: DelaySystem, law: Controller, root: Complex[Array, ""]) -> Float[Array, ""]:
    first, second, singular = log_slopes(plant, law, root * (1 + 1e-7 * np.exp(1j)))
    return jnp.where(singular, np.inf, jnp.round(abs(first**2 / second)))


def _with_conjugates(
    upper: Complex[Array, " k"], reached: Bool[Array, " k"], paired: Bool[Array, " k"], multiplicity: Any
) -> tuple[Complex[Array, " 2*k"], Bool[Array, " k"]]:
    """Each root followed by its conjugate or -inf, and which were reached more often than they occur."""
    roots = jnp.stack([upper.real + 1j * abs(upper.imag), upper.real - 1j * abs(upper.imag)], 1)
    roots = jnp.where(jnp.stack([reached, reached & paired], 1), roots, -np.inf).reshape(-1)
    copies = (abs(upper[:, None] - roots) <= 1e-8 * abs(upper[:, None])).sum(1)
    return roots, copies > multiplicity


def frequency_bound(plant: DelaySystem, law: Controller, edge: Any) -> Float[Array, ""]:
    """A bound on |s| for the roots with Re s >= edge, or inf for a controller with memory.

    It is the Perron root of the terms' absolute values: rigorous, but loose for stiff or dense plants.
    """
    if law.K1.basis.size or law.Ku.basis.size or law.integral:
        return jnp.array(np.inf)
    closed = abs(
        jnp.concatenate([plant.A[None], plant.Ad]) - jnp.concatenate([plant.B[None], plant.Bd]) @ law.K0
    )
    terms = (closed * jnp.exp(jnp.minimum(-edge * jnp.append(0.0, plant.tau), 200))[:, None, None]).sum(0)
    power = jax.lax.fori_loop(0, 11, lambda _, power: (terms * power).sum(1), terms.sum(1))
    return jnp.nan_to_num(power.max() ** (1 / 12), nan=np.inf, posinf=np.inf)


def _frozen(plant: DelaySystem, law: Controller, s: Complex[Array, ""]) -> Complex[Array, "n n"]:
    A, B, K = blocks(plant, law, s)
    return A - B @ K


def _sampled_size(
    plant: DelaySystem, law: Controller, lifting: Lifting, edge: Any, poles: Complex[Array, " n"]
) -> Float[Array, ""]:
    """The size that resolves every frequency at which a root could cross Re s = edge.

    Such a root is an eigenvalue of the loop with its delayed terms frozen at that s. Beyond the model's
    reach those terms turn quickly, so their phases are sampled, with a margin for the gaps between samples.
    """
    width, span = extent(lifting)
    if not lifting.size:
        return width
    samples = np.arange(6 if len(plant.tau) == 1 and not law.K1.basis.size else 24)
    turns = jnp.ceil(lifting.size * span / (np.pi * width)) + samples * 7 % len(samples)
    omega = np.pi * (2 * turns + (samples + 0.5) / len(samples)) / span
    # A predictor cancels the delayed input, which grows without bound leftwards. Freezing cannot see that.
    line = jnp.maximum(edge, -1 / span) if law.Ku.basis.size else edge
    frozen = jax.vmap(eigenvalues)(jax.vmap(_frozen, (None, None, 0))(plant, law, line + 1j * omega)).reshape(
        -1
    )
    frozen = jnp.append(frozen, poles)
    margin = 0.25 * abs(frozen[:, None] - poles).min(1)
    return size_for(edge + 1j * jnp.where(frozen.real + margin >= edge, abs(frozen.imag), 0).max(), width)
