"""One search for the rightmost roots at a fixed basis size, which also tells the size that it needs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from .. import checks
from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.matrix_equations import one_at_a_time
from ..linear.model import closed_loop
from ..linear.plant import DelaySystem
from ..results import is_traced
from .characteristic import blocks, laplace, log_slopes, polish

# Further left than this, in units of one over the longest lag, exp(-s tau) swamps double precision.
DEPTH = 25.0
# Points of the trapezoidal rule round a root.
_CIRCLE = 16
_traced_eigenvalues = one_at_a_time(jnp.linalg.eigvals)


class Found(NamedTuple):
    """Roots, rightmost first and padded with -inf. None is missed if the basis size is at least `needed`."""

    roots: Complex[Any, " count"]
    needed: Float[Any, ""]


class Starts(NamedTuple):
    """All that refining needs of a lifted model. Its shapes do not depend on the basis size."""

    s: Complex[Array, " starts"]
    wanted: Bool[Array, " starts"]
    poles: Complex[Any, " n"]  # of the loop without its delayed terms
    size: int
    widest: Float[Array, ""]
    span: Float[Array, ""]


def search(plant: DelaySystem, law: Controller, lifting: Lifting, count: int, thorough: bool = True) -> Found:
    """The lifted model's eigenvalues, refined on the exact equation.

    A search that is not `thorough` skips the work that stiff plants and multiple roots need. It is as
    reliable, but asks for a larger size than they deserve.
    """
    return _refine(plant, law, _starts(plant, law, lifting, count, thorough), count, thorough)


def size_for(s: Any, width: Any) -> Any:
    """The basis size at which a piece of this width has its delay right to about three digits at s."""
    xp = checks.namespace(s, width)
    return width * xp.hypot(0.55 * s.imag, 0.85 * xp.minimum(s.real, 0)) + 3.0 * (width > 0)


def _eigenvalues(matrix: Any) -> Any:
    return _traced_eigenvalues(matrix) if is_traced(matrix) else np.linalg.eigvals(matrix).astype(complex)


def _starts(plant: DelaySystem, law: Controller, lifting: Lifting, count: int, thorough: bool) -> Starts:
    """The rightmost eigenvalues that the basis resolves. Outside a trace, a new size compiles nothing."""
    widest, span = lifting.widest, lifting.span
    s, poles = _eigenvalues(closed_loop(plant, law, lifting)), np.zeros(0)
    trusted = (size_for(s, widest) <= lifting.size + 1) & (s.real * span >= -DEPTH)
    if thorough:
        # A pole that no delayed term feeds back to is exact, however fast it is.
        poles = _eigenvalues(_undelayed(plant, law))
        trusted |= (abs(s[:, None] - poles) <= 1e-9 * abs(poles)).any(1)
    xp, spare = checks.namespace(trusted), np.zeros(count + (3 if thorough else 1))
    rank = xp.concatenate([xp.where(trusted & (s.imag >= 0), -s.real, np.inf), spare + np.inf])
    chosen = rank.argsort()[: len(spare)]
    return Starts(
        xp.concatenate([s, spare])[chosen], rank[chosen] < np.inf, poles, lifting.size, widest, span
    )


def _undelayed(plant: DelaySystem, law: Controller) -> Float[Any, "k k"]:
    """The loop's matrix over [x; integrators], without the terms that read the past."""
    xp, instant = checks.namespace(plant, law), (plant.tau == 0)[:, None, None]
    A, B = plant.A + (instant * plant.Ad).sum(0), plant.B + (instant * plant.Bd).sum(0)
    states = xp.concatenate([A - B @ law.K0, -B @ law.Ki], axis=1)
    return xp.concatenate([states, np.eye(*states.shape)[list(law.integral)]])


@functools.partial(jax.jit, static_argnames=("count", "thorough"))
def _refine(plant: DelaySystem, law: Controller, starts: Starts, count: int, thorough: bool) -> Found:
    upper, reached = jax.vmap(polish, (None, None, 0, 0))(plant, law, starts.s, starts.wanted)
    upper = jnp.where(abs(upper.imag) <= 1e-12 * abs(upper), upper.real, upper)
    multiplicity, radius = jnp.ones(len(upper)), 1e-8 * abs(upper)
    if thorough:
        # A root at the origin must not pass as stable through rounding.
        upper = jnp.where(abs(upper) <= 1e-15 * abs(starts.poles).max(), 0, upper)
        rate = jnp.where(starts.span > 0, 1 / starts.span, abs(starts.poles).max() + 1e-100)
        upper, multiplicity, radius = _clusters(plant, law, rate, upper, reached)
    roots, counted = _counted(starts.s, upper, reached, multiplicity, radius)
    failed = starts.wanted & ~counted
    # Whatever lies behind a start that led nowhere cannot be vouched for.
    roots = jnp.where(roots.real >= jnp.where(failed, starts.s.real, -np.inf).max(), roots, -np.inf)
    roots = roots[jnp.argsort(-roots.real, stable=True)[:count]]
    needed = _size_to_vouch(plant, law, starts, roots, thorough)
    return Found(roots, jnp.maximum(needed, _size_to_complete(starts, roots, failed)))


def _size_to_vouch(
    plant: DelaySystem, law: Controller, starts: Starts, roots: Complex[Array, " count"], thorough: bool
) -> Float[Array, ""]:
    """The size that resolves every root to the right of the last one."""
    last = jnp.maximum(jnp.where(jnp.isfinite(roots), roots.real, np.inf).min(), -DEPTH / starts.span)
    edge = jnp.where(jnp.isfinite(roots[0]), last, 0)
    bound = size_for(edge + 1j * frequency_bound(plant, law, edge), starts.widest)
    bound = jnp.where(starts.span > 0, bound, 0)
    if not thorough:
        return bound
    return jax.lax.cond(
        bound <= starts.size, lambda: bound, lambda: jnp.fmin(_sampled_size(plant, law, starts, edge), bound)
    )


def _size_to_complete(
    starts: Starts, roots: Complex[Array, " count"], failed: Bool[Array, " starts"]
) -> Float[Array, ""]:
    """Short of roots, the size that looks down to the floor, and again where a start failed."""
    deepest = size_for(-DEPTH + 1j * np.pi * (len(roots) + 4), starts.widest / starts.span)
    again = jnp.where(failed, 1.5 * size_for(starts.s, starts.widest) + 10, 0).max()
    size = jnp.where(jnp.isfinite(roots[0]), jnp.fmax(again, deepest), np.inf)
    return jnp.where(jnp.isfinite(roots[-1]), 0, size)


def _clusters(
    plant: DelaySystem,
    law: Controller,
    rate: Float[Array, ""],
    roots: Complex[Array, " k"],
    reached: Bool[Array, " k"],
) -> tuple[Complex[Array, " k"], Float[Array, " k"], Float[Array, " k"]]:
    """The centre, the number and the radius of the roots that rounding cannot tell from each of `roots`.

    Rounding blurs a root of multiplicity k by its k-th root. Just outside the blur, contour integrals of
    (log det Δ)' give the number of roots and their mean to many digits. With no such circle the number is 0.
    """
    scale, powers = jnp.maximum(abs(roots), rate), np.arange(1, 4)[:, None]

    def widen(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        points, pending, radius, number, shift, sharp = carry

        def add(k: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            offset = radius * jnp.exp(2j * np.pi * (k + 0.5) / _CIRCLE)
            first, _, noise = jax.vmap(log_slopes, (None, None, 0))(plant, law, roots + offset)
            return sums[0] + first * offset**powers / points, jnp.maximum(sums[1], noise)

        (inside, mean, square), noise = jax.lax.fori_loop(0, points, add, (0 * roots * powers, 0 * radius))
        whole, mean = jnp.round(inside.real), mean / inside
        # One point settles the usual case: a simple root that Newton's method has found sharply.
        sharp = jnp.where(points == 1, noise < 1e-3, sharp)
        # Roots that lie further apart than rounding explains are not one.
        close = abs(square / inside - mean**2) < noise * radius**2 + (1e-4 * scale) ** 2
        clear = jnp.where(points == 1, sharp & (whole == 1), (noise < 0.1) & (whole > 0) & close)
        clear &= pending & (abs(inside - whole) < 0.02)
        number, shift = jnp.where(clear, whole, number), jnp.where(clear, mean, shift)
        pending &= ~clear & (radius < scale)
        return jnp.array(_CIRCLE), pending, jnp.where(pending, 2.5 * radius, radius), number, shift, sharp

    nearest = 1e-7 * jnp.where(roots == 0, 1e-7 * scale, abs(roots))
    start: tuple[Array, ...] = jnp.array(1), reached, nearest, 0 * scale, 0 * roots, reached
    _, _, radius, number, shift, sharp = jax.lax.while_loop(lambda carry: carry[1].any(), widen, start)
    centres = jnp.where(sharp | (roots == 0), roots, roots + shift)
    # A circle that holds a root's conjugate too is centred on the real axis. It must not hide the origin.
    centres = jnp.where(~sharp & (abs(centres.imag) < radius / 4), centres.real, centres)
    centres = jnp.where(abs(centres) < radius / 100, 0, centres)
    return centres, number, radius / 2


def _counted(
    start: Complex[Array, " k"],
    upper: Complex[Array, " k"],
    reached: Bool[Array, " k"],
    multiplicity: Float[Array, " k"],
    radius: Float[Array, " k"],
) -> tuple[Complex[Array, " 2*k"], Bool[Array, " k"]]:
    """Each root followed by its conjugate or -inf, and which starts they count for.

    A root goes to as many starts as its multiplicity, the nearest first.
    """
    upper, paired = upper.real + 1j * abs(upper.imag), start.imag > 0
    place = abs(start - upper).argsort().argsort()
    rivals = reached & (place <= place[:, None])
    same, mirrored = (abs(upper[:, None] - one) <= radius[:, None] for one in (upper, upper.conj()))
    counted = reached & ((rivals & same).sum(1) + (rivals & mirrored & paired).sum(1) <= multiplicity)
    roots = jnp.where(jnp.stack([counted, counted & paired], 1), jnp.stack([upper, upper.conj()], 1), -np.inf)
    return roots.reshape(-1), counted


def frequency_bound(plant: DelaySystem, law: Controller, edge: Any) -> Float[Array, ""]:
    """A bound on |s| for the roots with Re s >= edge, or inf for a loop with kernels or integrators.

    It is the Perron root of the terms' absolute values: rigorous, but loose for stiff or dense plants.
    """
    if law.K1.basis.size or law.Ku.basis.size or law.integral or plant.distributed is not None:
        return jnp.array(np.inf)
    closed = abs(
        jnp.concatenate([plant.A[None], plant.Ad]) - jnp.concatenate([plant.B[None], plant.Bd]) @ law.K0
    )
    terms = (closed * jnp.exp(jnp.minimum(-edge * jnp.append(0.0, plant.tau), 200))[:, None, None]).sum(0)
    power = jax.lax.fori_loop(0, 11, lambda _, power: (terms * power).sum(1), terms.sum(1))
    return jnp.nan_to_num(power.max() ** (1 / 12), nan=np.inf, posinf=np.inf)


def _frozen(plant: DelaySystem, law: Controller, s: Complex[Array, ""]) -> Complex[Array, "k k"]:
    """The loop's matrix with its delayed terms evaluated at s. A root s is one of its eigenvalues."""
    A, B, K = blocks(plant, law, s)
    if not law.Ku.basis.size:
        return A - B @ K
    # The integral of past inputs is a state too, whose rate cancels much of a predictor's delayed input.
    rate = s * laplace(law.Ku, s)
    return jnp.block([[A - B @ K, -B], [-rate @ K, -rate]])


def _sampled_size(plant: DelaySystem, law: Controller, starts: Starts, edge: Any) -> Float[Array, ""]:
    """The size that resolves every frequency at which a root could cross Re s = edge.

    Such a root is an eigenvalue of the loop with its delayed terms frozen at that s. Beyond the model's
    reach those terms turn quickly, so their phases are sampled, with a margin for the gaps between samples.
    """
    _, _, poles, size, width, span = starts
    kernels = law.K1.basis.size or law.Ku.basis.size or plant.distributed is not None
    samples = np.arange(6 if len(plant.tau) == 1 and not kernels else 24)
    turns = jnp.ceil(size * span / (np.pi * width)) + samples * 7 % len(samples)
    omega = np.pi * (2 * turns + (samples + 0.5) / len(samples)) / span
    # The delayed input grows without bound leftwards. A predictor cancels it all, but not once frozen.
    line = jnp.maximum(edge, -1 / span) if law.Ku.basis.size else edge
    frozen = jnp.append(jax.vmap(lambda s: _eigenvalues(_frozen(plant, law, s)))(line + 1j * omega), poles)
    margin = 0.25 * abs(frozen[:, None] - poles).min(1)
    return size_for(edge + 1j * jnp.where(frozen.real + margin >= edge, abs(frozen.imag), 0).max(), width)
