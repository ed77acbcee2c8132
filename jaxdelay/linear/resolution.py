"""Where to cut a model's history into pieces, and how large its lifted state may be."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Legendre
from .controller import Controller
from .lifting import SAME_LAG, Lifting
from .plant import DelaySystem, known, require_plant

LARGEST_DIMENSION = 1600
_LARGEST_SIZE = 512
_MOST_LAGS_TO_CUT = 6
_EMPTY = Legendre.empty()


def require_liftable(plant: Any) -> None:
    """Refuse what is no plant, or too large for any basis, before work that grows with its size."""
    if max(require_plant(plant).n, len(plant.tau)) > LARGEST_DIMENSION:
        raise JaxdelayError(
            f"The plant is too large (states: {plant.n:,}, delays: {len(plant.tau):,}). The limit for design "
            f"and analysis is {LARGEST_DIMENSION:,} of either. Reduce the model."
        )


def given_lifting(
    plant: DelaySystem, controller: Controller | None, integral: tuple[int, ...], basis_size: int
) -> Lifting:
    """The lifting at a user's `basis_size`, if that is within the limits."""
    lifting = lifting_for(plant, controller, checks.count("basis_size", basis_size, _LARGEST_SIZE), integral)
    if lifting.dimension > LARGEST_DIMENSION and basis_size > largest_size(lifting):
        raise JaxdelayError(
            f"The lifted state would have {lifting.dimension:,} entries (states × pieces × basis size), and "
            f"the limit is {LARGEST_DIMENSION:,}. Pass a smaller basis_size, or use fewer states or delays."
        )
    return lifting


def largest_size(lifting: Lifting) -> int:
    """The largest basis size that keeps this lifting within the limits, or zero if it has no history."""
    fixed = lifting.n + len(lifting.integral)
    if not lifting.size:
        return 0
    # The histories that nothing reads, such as an observer's, take room but no part in the solving.
    unread = len(lifting.unread) * lifting.x_basis.dimension
    rooms = (LARGEST_DIMENSION, lifting.dimension - unread), (3 * LARGEST_DIMENSION, lifting.dimension)
    return min(
        *((room - fixed) * lifting.size // max(used - fixed, 1) for room, used in rooms), _LARGEST_SIZE
    )


def lifting_for(
    plant: DelaySystem, controller: Controller | None, size: int, integral: tuple[int, ...], cut: bool = False
) -> Lifting:
    """A lifting with a piece ending at each delay and at each end of the controller's pieces.

    With `cut`, pieces also end where the kernels have kinks or boundary layers.
    """
    require_liftable(plant)
    Bd: Any = plant.Bd if plant.delayed_input else np.zeros(plant.Bd.shape)
    x_lags = _lags(plant.tau, plant.Ad, plant.distributed, controller and controller.K1)
    u_lags = _lags(plant.tau, Bd, controller and controller.Ku)
    # The derivative with respect to a delay of zero needs some history too.
    if is_traced(known((x_lags, u_lags))) or (is_traced(plant.tau) and not known(plant.tau).any()):
        ends = _distinct(x_lags, plant), _distinct(u_lags, plant)
    else:
        cuts = [_kinks(x_lags, u_lags), _layers(plant)] if cut else []
        ends = _ends(x_lags, u_lags, *cuts), _ends(u_lags, x_lags, *cuts)
    x_basis, u_basis = (Legendre(own, size) if len(own) else _EMPTY for own in ends)
    return Lifting(x_basis, u_basis, plant.n, plant.m, integral, _unread(plant, controller))


def _unread(plant: DelaySystem, controller: Controller | None) -> tuple[int, ...]:
    kernels = plant.distributed, None if controller is None else controller.K1
    readers = [plant.Ad, *(kernel.weights for kernel in kernels if kernel is not None)]
    if is_traced(readers):
        return ()
    return tuple(np.flatnonzero(sum(np.asarray(reader).any((0, 1)) for reader in readers) == 0).tolist())


def _lags(tau: Float[Array, " delays"], matrices: Float[Array, "delays n _"], *kernels: Any) -> Any:
    """The lags at which one channel's history is read, the plant's first."""
    lags = tau if is_traced(matrices) else tau[np.asarray(matrices).any((1, 2))]
    ends = [kernel.basis.ends for kernel in kernels if kernel is not None and kernel.basis.size]
    return checks.namespace(lags, ends).concatenate([lags, *ends]) if ends else lags


def _new(lags: Float[Array | np.ndarray, " lags"], span: Float[Array, ""]) -> Bool[Any, " lags"]:
    """Which lags lie in the window, and differ from zero and from all that come before them."""
    repeats = (abs(lags[:, None] - lags) <= SAME_LAG * span) & np.tri(len(lags), k=-1, dtype=bool)
    return (lags > SAME_LAG * span) & (lags <= span) & ~repeats.any(1)


def _kinks(x_lags: Float[Array, " x"], u_lags: Float[Array, " u"]) -> Float[Array, " cuts"]:
    """The differences of the lags, unless they are too many."""
    lags = checks.namespace(x_lags, u_lags).concatenate([x_lags, u_lags])
    pairs = np.tri(len(lags), k=-1, dtype=bool) & (len(lags) <= _MOST_LAGS_TO_CUT)
    return abs(lags[:, None] - lags)[pairs]


def _layers(plant: DelaySystem) -> Float[Any, " cuts"]:
    """The lags, next to zero and to each delay, within which a far faster mode of A dies out."""
    A, tau = known((plant.A, plant.tau))
    if is_traced(A, tau):
        return np.zeros(0)
    rates = -np.linalg.eigvals(A).real
    rates = rates[rates * tau.max() > 500]
    if not len(rates):
        return rates
    # One layer serves rates that lie within a factor of 30.
    depths = 25 / rates.max() * 30.0 ** np.unique(np.log(rates.max() / rates) // np.log(30))
    return checks.namespace(plant.tau).concatenate([depths, (plant.tau[:, None] - depths).reshape(-1)])


def _ends(own: Float[Array, " own"], *others: Float[Array, " _"]) -> Float[Array, " ends"]:
    """Increasing ends at one channel's own lags and, within its window, at the others."""
    if not len(own):
        return own
    lags = checks.namespace(own, others).concatenate([own, *others])
    values = known(lags)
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
