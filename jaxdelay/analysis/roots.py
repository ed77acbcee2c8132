"""The rightmost characteristic roots of a plant or a loop."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.plant import DelaySystem, known
from ..linear.resolution import given_lifting, largest_size, lifting_for
from ..linear.wiring import state_feedback
from ..results import Result, Status, is_traced
from .characteristic import moving_root
from .coordinates import with_fewest_histories
from .counting import all_found
from .search import search

SIZES = np.array([4, 6, 10, 16, 24, 36, 54, 80, 120, 180, 270, 400, 512])
_TRACED_SIZE = 24


class RootStatus(Status):
    SUCCESS = 0, "No root is missed to the right of the last one."
    UNRESOLVED = (
        1,
        "The basis is too small to rule out further roots at high frequencies. Under jit or with basis_size, "
        "pass a larger basis_size. Otherwise the loop is too fast for its delays, or too large: ask for "
        "fewer roots, or leave out its fastest modes.",
    )


def roots(
    plant: DelaySystem,
    controller: Any = None,
    *,
    count: int = 10,
    basis_size: int | None = None,
    throw: bool = True,
) -> Complex[Array, " count"]:
    """The `count` rightmost characteristic roots, rightmost first, with none missed to the right of the last.

    A conjugate pair counts as two, and a multiple root as many times as it occurs. There are fewer where the
    spectrum is finite, or continues only to the left of -25 / tau. Under `jit` those places hold -inf.

    Args:
        controller: A `Controller`, a static gain K with u = -K x, or None.
        basis_size: Legendre functions per piece of history. By default it grows as far as is needed.
        throw: Whether a size that is too small raises. Otherwise the roots are NaN.
    """
    return rightmost(
        *state_feedback(plant, controller), checks.count("count", count, 250), basis_size, throw
    )[0]


def spectral_abscissa(
    plant: DelaySystem, controller: Any = None, *, basis_size: int | None = None, throw: bool = True
) -> Float[Array, ""]:
    """The largest real part of any characteristic root, which is negative exactly for a stable loop.

    It is differentiable wherever the rightmost root, or pair, is simple. The arguments are those of `roots`.
    """
    return roots(plant, controller, count=1, basis_size=basis_size, throw=throw)[0].real


def rightmost(
    plant: DelaySystem, law: Controller, count: int, basis_size: int | None, throw: bool
) -> tuple[Complex[Array, " count"], Lifting]:
    """The roots, and the lifting that resolves them."""
    checks.require_doubles("The analysis of a loop")
    fixed: tuple[DelaySystem, Controller] = known((plant, law))
    lifting, traced = first_lifting(*fixed, count, basis_size), is_traced(fixed)
    if traced:
        found, needed = search(*fixed, lifting, count)
    else:
        found, needed, size = _grow(*fixed, lifting, count, basis_size or largest_size(lifting))
        lifting = lifting.resized(size)
    failed = ~(needed <= lifting.size)
    found = checks.namespace(found).where(failed, np.nan, found)
    if not traced:
        found = found[found != -np.inf]
    if is_traced(plant, law):
        found = _differentiable(plant, law, found)
    return Result(failed * 1, RootStatus).raise_if_failed(found) if throw else found, lifting


def first_lifting(plant: DelaySystem, law: Controller, count: int, basis_size: int | None) -> Lifting:
    """At `basis_size`, or else at a size that is likely to resolve `count` roots."""
    lifting = given_lifting(plant, law, law.integral, 1 if basis_size is None else basis_size)
    if basis_size is not None:
        return lifting
    size = _first_size(plant, law, lifting, count, is_traced(plant, law))
    return lifting.resized(min(size, largest_size(lifting)))


def _grow(
    plant: DelaySystem, law: Controller, lifting: Lifting, count: int, most: int
) -> tuple[Complex[np.ndarray, " count"], Float[np.ndarray, ""], int]:
    """Search on the host, even inside a caller's `jit`, until the basis is large enough or of size `most`.

    It returns the roots, the size that they need, and the size that was used.
    """
    if (fewer := with_fewest_histories(plant, law)) is not None and lifting.size:
        (plant, law), lifting = fewer, lifting_for(*fewer, lifting.size, ())
    while True:
        with jax.core.eval_context():
            found, needed = map(np.asarray, search(plant, law, lifting, count))
        listed = found[np.isfinite(found)]
        if needed <= lifting.size and not all_found(plant, law, listed, lifting, len(listed) < count):
            needed = np.float64(1.5 * lifting.size)
        if not lifting.size < min(needed, most):
            return found, needed, lifting.size
        # An estimate from far too small a size is not to be trusted.
        lifting = lifting.resized(min(_rung(min(needed, 2 * lifting.size)), most))


def _first_size(plant: DelaySystem, law: Controller, unit: Lifting, count: int, traced: bool) -> int:
    """A size that is likely to be enough. Each history that is read adds a chain of roots 2π / tau apart."""
    chains = max(len(unit.live) - unit.n, 1)
    guess = 4 + (1.7 * count + 2) / chains if chains < 15 else 4
    if traced:
        # A compiled program gets no second try.
        guess = max(1.5 * guess, min(_TRACED_SIZE, 400 / chains))
    return _rung(
        max(guess, *(one.basis.size for one in (law.K1, law.Ku, plant.distributed) if one is not None))
    )


def _rung(size: float) -> int:
    """The first of a few standard sizes that reaches `size`, so that compilations are shared."""
    return int(SIZES[np.searchsorted(SIZES[:-1], size)])


_differentiable = jax.jit(jax.vmap(moving_root, (None, None, 0)))
