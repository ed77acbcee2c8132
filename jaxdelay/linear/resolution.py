"""Where to cut a model's history into pieces, and how many Legendre functions each piece needs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Legendre
from .controller import Controller
from .lifting import SAME_LAG, Lifting, lift
from .plant import DelaySystem

LARGEST_DIMENSION = 1600
_LARGEST_SIZE = 512
_MOST_LAGS_TO_CUT = 6
_CONVERGED = 1e-10
_ACCEPTABLE = 1e-6
_EMPTY = Legendre.empty()


def known(tree: Any) -> Any:
    """`tree` without its derivatives, which leaves concrete values under `grad` though not under `jit`."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def lifting_for(
    plant: DelaySystem, controller: Controller | None, size: int, integral: tuple[int, ...], cut: bool = False
) -> Lifting:
    """A lifting with a piece ending at each delay and at each end of the controller's pieces.

    With `cut`, pieces also end at the differences of those lags, where the kernels have kinks.
    """
    Bd: Any = plant.Bd if plant.delayed_input else np.zeros(plant.Bd.shape)
    x_lags = _lags(plant.tau, plant.Ad, _EMPTY if controller is None else controller.K1.basis)
    u_lags = _lags(plant.tau, Bd, _EMPTY if controller is None else controller.Ku.basis)
    lags = known((x_lags, u_lags))
    # The derivative with respect to a delay of zero needs some history too.
    if is_traced(lags) or (is_traced(plant.tau) and not known(plant.tau).any()):
        ends = _distinct(x_lags, plant), _distinct(u_lags, plant)
    else:
        ends = _shared_ends(x_lags, u_lags, cut), _shared_ends(u_lags, x_lags, cut)
    x_basis, u_basis = (Legendre(own, size) if len(own) else _EMPTY for own in ends)
    return Lifting(x_basis, u_basis, plant.n, plant.m, integral, _unread(plant, controller))


def _unread(plant: DelaySystem, controller: Controller | None) -> tuple[int, ...]:
    readers = [plant.Ad] if controller is None else [plant.Ad, controller.K1.weights]
    if is_traced(readers):
        return ()
    return tuple(np.flatnonzero(sum(np.asarray(reader).any((0, 1)) for reader in readers) == 0).tolist())


def _lags(tau: Float[Array, " delays"], matrices: Float[Array, "delays n _"], basis: Legendre) -> Any:
    """The lags at which one channel's history is read, the plant's first."""
    lags = tau if is_traced(matrices) else tau[np.asarray(matrices).any((1, 2))]
    if not basis.size:
        return lags
    return checks.namespace(lags, basis).concatenate([lags, basis.ends])


def _new(lags: Float[Array | np.ndarray, " lags"], span: Float[Array, ""]) -> Bool[Any, " lags"]:
    """Which lags lie in the window, and differ from zero and from all that come before them."""
    repeats = (abs(lags[:, None] - lags) <= SAME_LAG * span) & np.tri(len(lags), k=-1, dtype=bool)
    return (lags > SAME_LAG * span) & (lags <= span) & ~repeats.any(1)


def _shared_ends(
    own: Float[Array, " own"], other: Float[Array, " other"], cut: bool
) -> Float[Array, " ends"]:
    """Increasing ends at one channel's lags and, within its window, at the other channel's."""
    if not len(own):
        return own
    xp = checks.namespace(own, other)
    lags = xp.concatenate([own, other])
    if cut and len(lags) <= _MOST_LAGS_TO_CUT:
        lags = xp.concatenate([lags, abs(lags[:, None] - lags)[np.triu_indices(len(lags), 1)]])
    values = np.asarray(known(lags))
    (kept,) = _new(values, values[: len(own)].max()).nonzero()
    return lags[kept[values[kept].argsort()]]


def _distinct(lags: Float[Array, " lags"], plant: DelaySystem) -> Float[Array, " lags"]:
    """Increasing ends, one for each traced lag. Those that repeat or are zero split the widest piece."""
    if not len(lags):
        return lags
    new = _new(jnp.asarray(lags), lags.max())
    ends = jnp.sort(jnp.where(new, lags, 0))
    widths = jnp.diff(ends, prepend=0.0)
    widest = widths.argmax()
    spare = ends[widest] - widths[widest] * jnp.cumsum(~new) / ((~new).sum() + 1)
    # If every delay is zero the history is never read, and any window on the plant's time scale will do.
    rate = jnp.abs(plant.A * plant.A.T).sum() + jnp.abs(plant.Ad * plant.Ad.mT).sum()
    idle = np.arange(1, len(lags) + 1) * jax.lax.stop_gradient(jnp.where(rate > 0, rate, 1)) ** -0.5
    return jnp.where(new.any(), jnp.sort(jnp.where(new, lags, spare)), idle)


def resized(lifting: Lifting, size: int) -> Lifting:
    x_basis, u_basis = (Legendre(b.ends, size) if b.size else b for b in (lifting.x_basis, lifting.u_basis))
    return Lifting(x_basis, u_basis, lifting.n, lifting.m, lifting.integral, lifting.unread)


def layout(lifting: Lifting) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of z its Legendre degree, -1 outside the histories, and a label for its channel."""
    n, m, integrators = lifting.n, lifting.m, len(lifting.integral)
    degrees, channels, first = [], [], 0
    for count, basis in (n, None), (n, lifting.x_basis), (m, lifting.u_basis), (integrators, None):
        degree = np.array([-1]) if basis is None else np.tile(np.arange(basis.size), basis.pieces)
        degrees.append(degree.repeat(count))
        channels.append(np.tile(first + np.arange(count), len(degree)))
        first += count
    return np.concatenate(degrees), np.concatenate(channels)


class Trial(NamedTuple):
    """One solve at one basis size. P is the value that `answer` rests on, and is void unless `stable`."""

    answer: Any
    P: Float[Array, "d d"]
    stable: Bool[Array, ""]


def refine(
    solve: Callable[[Lifting], Trial],
    plant: DelaySystem,
    controller: Controller | None,
    integral: tuple[int, ...],
    basis_size: int | None,
) -> tuple[Any, Any, Any]:
    """(answer, its estimated relative error, whether that is too large) at `basis_size` or converged."""
    if basis_size is not None:
        return solve(given_lifting(plant, controller, integral, basis_size)).answer, np.nan, False
    before = None
    for rung, lifting in enumerate(_ladder(plant, controller, integral)):
        trial = solve(lifting)
        P, stable = known((trial.P, trial.stable))
        error, before = _error(P, stable, lifting, before)
        if is_traced(P):
            # A compiled program cannot grow its arrays, so it compares two sizes.
            if rung:
                break
        elif not stable and _has_unstable_root(*known((plant, controller, lifting))):
            return trial.answer, 0.0, False
        # Where more digits would take seconds, fewer will do.
        elif error <= np.clip(_CONVERGED * (len(lifting.live) / 100) ** 4, _CONVERGED, _ACCEPTABLE):
            break
    unresolved = ~(error <= _ACCEPTABLE)
    return trial.answer, error, unresolved & stable if is_traced(P) else unresolved


def given_lifting(
    plant: DelaySystem, controller: Controller | None, integral: tuple[int, ...], basis_size: int
) -> Lifting:
    size = checks.count("basis_size", basis_size, _LARGEST_SIZE)
    return _affordable(lifting_for(plant, controller, size, integral))


def largest_size(lifting: Lifting) -> int:
    """The largest basis size that keeps this lifting within the limits, or zero if it has no history."""
    fixed = lifting.n + len(lifting.integral)
    if not lifting.size:
        return 0
    return min((LARGEST_DIMENSION - fixed) * lifting.size // (lifting.dimension - fixed), _LARGEST_SIZE)


def _affordable(lifting: Lifting) -> Lifting:
    if lifting.dimension > LARGEST_DIMENSION:
        raise JaxdelayError(
            f"The lifted state would have {lifting.dimension:,} entries (states × pieces × basis size), and "
            f"the limit is {LARGEST_DIMENSION:,}. Pass a smaller basis_size, or use fewer states or delays."
        )
    return lifting


def _ladder(
    plant: DelaySystem, controller: Controller | None, integral: tuple[int, ...]
) -> Iterator[Lifting]:
    """Liftings of growing size. Each costs a compilation, so small models take long strides."""
    unit = lifting_for(plant, controller, 1, integral, cut=True)
    if unit.dimension > 50:
        unit = lifting_for(plant, controller, 1, integral)
    largest = largest_size(unit)
    size = 16 if largest >= 80 else 8 if largest >= 16 else 4
    if controller is not None:
        # A smaller basis would drop part of the controller's kernels unnoticed.
        size = max(size, min(max(controller.K1.basis.size, controller.Ku.basis.size), largest))
    while size < largest * 0.8:
        lifting = resized(unit, size)
        yield lifting
        size = 2 * size if len(lifting.live) < 300 else 3 * size // 2
    yield _affordable(resized(unit, max(largest, 1)))


def _error(P: Float[Array, "d d"], stable: Any, lifting: Lifting, before: Any) -> tuple[Any, Any]:
    """P's relative error, and the block of lowest degree that the next size is compared with.

    The last Legendre coefficients of P1 bound the error at once. Kinks keep them large long after the cost
    has converged, which then shows in the change from one size to the next.
    """
    xp = checks.namespace(P)
    P = xp.where(xp.asarray(stable), xp.asarray(P), np.nan)
    degree, channel = layout(lifting)
    size = (channel[:, None] == channel) @ abs(xp.diag(P))
    # Scaling each channel takes out its unit. A channel that holds only rounding errors is left out.
    scale = xp.where(size <= 1e-12 * size.max(), np.inf, size) ** -0.5
    low = np.flatnonzero(degree <= 0)
    last = np.flatnonzero(degree >= max(degree.max() - 1, 0))
    tail = abs(P[: lifting.n, last] * scale[: lifting.n, None] * scale[last]).max(initial=0)
    block = P[np.ix_(low, low)]
    change = np.nan if before is None else abs((block - before) * scale[low, None] * scale[low]).max()
    return xp.fmin(tail, change), block


def live_model(
    plant: DelaySystem, lifting: Lifting
) -> tuple[Float[Array, "live live"], Float[Array, "live m"]]:
    F, G = lift(plant, lifting)
    return lifting.restrict(F), G[lifting.live]


@jax.jit
def closed_loop(
    plant: DelaySystem, controller: Controller | None, lifting: Lifting
) -> Float[Array, "live live"]:
    F, G = live_model(plant, lifting)
    return F if controller is None else F - G @ lifting.gain(controller)[:, lifting.live]


def _has_unstable_root(plant: DelaySystem, controller: Controller | None, lifting: Lifting) -> bool:
    """Whether the model has an unstable eigenvalue slow enough to be a true root and no artefact of it."""
    roots = np.linalg.eigvals(np.asarray(closed_loop(plant, controller, lifting)))
    roots = roots[roots.real >= -1e-12 * abs(roots).max()]
    bases = [basis for basis in (lifting.x_basis, lifting.u_basis) if basis.size]
    reach = min((0.75 * basis.size / basis.widths.max() for basis in bases), default=np.inf)
    return not bases or bool((abs(roots.imag) <= reach).any())
