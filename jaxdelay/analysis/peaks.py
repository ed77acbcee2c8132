"""The peak of a frequency response over all frequencies, which is its H-infinity norm."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import checks
from ..linear.controller import Controller
from ..linear.lifting import Lifting
from ..linear.model import closed_loop
from ..linear.plant import DelaySystem, known, on_host, require_plant
from ..linear.wiring import state_feedback
from ..results import JaxdelayError, is_traced
from .characteristic import Matrices
from .control_flow import largest, scan
from .counting import roots_beyond
from .frequency import Frequencies, complementary, frequency_grid, in_blocks, transfer
from .roots import first_lifting, rightmost

_CANDIDATES = 6
_ZOOMS = 5
_STEPS = np.linspace(-1, 1, 9)

Response = Callable[[DelaySystem, Controller, Frequencies], Matrices]


def peak_gain(
    plant: DelaySystem, controller: Any = None, *, basis_size: int | None = None, throw: bool = True
) -> Float[Array, ""]:
    """The H-infinity norm from u to y: the largest singular value of `frequency_response` at any frequency.

    It is inf for a loop that is not stable. `basis_size` and `throw` are those of `roots`.
    """
    if not require_plant(plant).m:
        raise JaxdelayError("The plant has no inputs, so it has no gain. Give it B or Bd.")
    return _norm(transfer, *state_feedback(plant, controller), basis_size, throw)[0]


def sensitivity(plant: DelaySystem, controller: Any) -> tuple[float, float]:
    """Ms as `margins` has it, and its frequency, with nothing to compile. The arrays must be concrete."""
    peak, omega = _norm(_sensitivity, *state_feedback(plant, controller), None, False)
    return max(float(np.nan_to_num(peak, nan=np.inf, posinf=np.inf)), 1.0), float(omega)


def _sensitivity(plant: DelaySystem, law: Controller, omega: Frequencies) -> Matrices:
    return np.eye(plant.m) - complementary(plant, law, omega)


def _norm(
    response: Response, plant: DelaySystem, law: Controller, basis_size: int | None, throw: bool
) -> tuple[Float[Any, ""], Float[Any, ""]]:
    """The peak and its frequency. By the envelope theorem, the peak's derivative needs none of that."""
    checks.require_doubles("The analysis of a loop")
    fixed: tuple[DelaySystem, Controller] = known((plant, law))
    if (surveyed := survey(*fixed, basis_size)) is not None:
        stable, grid = surveyed
        if not stable:
            return np.float64(np.inf), np.float64(np.nan)
        omega = _peak_on(response, *fixed, grid)
        plant, law = on_host((plant, law))
        return largest_gain(response(plant, law, omega))[()], omega
    first, lifting = rightmost(*fixed, 1, basis_size, throw)
    return _compiled_norm(response, plant, law, lifting, first[0].real)


def survey(
    plant: DelaySystem, law: Controller, basis_size: int | None
) -> tuple[np.bool_, Float[np.ndarray, " points"]] | None:
    """Whether the loop is stable, by the argument principle, and a grid that follows its responses.

    However sharp a resonance is, it turns the phase of det Δ by half a turn, so the count's points find it.
    The result is None for a loop that is traced, or has a root too near the axis to count.
    """
    if is_traced(plant, law):
        return None
    lifting = first_lifting(plant, law, 1, basis_size)
    poles = np.linalg.eigvals(closed_loop(plant, law, lifting)).astype(complex)
    # A root on the axis must not pass as stable through rounding.
    edge = -1e-13 * abs(poles).max()
    if (abs(poles.real) <= -edge).any():
        return None
    if not lifting.size:
        return poles.real.max() < 0, frequency_grid(poles, 0.0)
    if (count := roots_beyond(plant, law, edge, poles, lifting)) is None:
        return None
    return np.bool_(not count.roots), np.union1d(count.omega[1:], frequency_grid(poles, lifting.span))


def compiled_grid(plant: DelaySystem, law: Controller, lifting: Lifting) -> Float[Array, " points"]:
    """What a compiled program has in place of `survey`, given a lifting that resolves the rightmost root."""
    plant, law, lifting = jax.lax.stop_gradient((plant, law, lifting))
    return frequency_grid(jnp.linalg.eigvals(closed_loop(plant, law, lifting)), lifting.span)


@functools.partial(jax.jit, static_argnames="response")
def _compiled_norm(
    response: Response, plant: DelaySystem, law: Controller, lifting: Lifting, abscissa: Float[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    omega = _peak_on(response, *jax.lax.stop_gradient((plant, law)), compiled_grid(plant, law, lifting))
    peak = largest_gain(response(plant, law, omega))
    return jnp.select([abscissa < 0, abscissa >= 0], [peak, np.inf], np.nan), omega


def _peak_on(
    response: Response, plant: DelaySystem, law: Controller, grid: Float[Any, " points"]
) -> Frequencies:
    def size(omega: Frequencies) -> Float[Any, "*omega"]:
        return largest_gain(response(plant, law, omega))

    return peak_frequency(size, grid, in_blocks(size, grid, plant))


def largest_gain(matrices: Matrices) -> Float[Any, "*points"]:
    """The largest singular value."""
    xp, (rows, columns) = checks.namespace(matrices), matrices.shape[-2:]
    if min(rows, columns) == 1:
        squared = (matrices.real**2 + matrices.imag**2).sum((-2, -1))
    else:
        tall = matrices if rows >= columns else matrices.mT
        gram = (
            (tall.conj()[..., None] * tall[..., None, :]).sum(-3)
            if rows * columns < 20
            else tall.conj().mT @ tall
        )
        if gram.shape[-1] == 2:
            first, second = gram[..., 0, 0].real, gram[..., 1, 1].real
            gap = (first - second) ** 2 / 4 + (gram[..., 0, 1] * gram[..., 1, 0]).real
            squared = (first + second) / 2 + _root(gap)
        else:
            squared = xp.linalg.eigvalsh(gram)[..., -1]
    return _root(squared)


def _root(square: Float[Any, "*points"]) -> Float[Any, "*points"]:
    """The square root, whose derivative at zero is taken as zero."""
    zero: Bool[Any, "*points"] = square <= 0
    return (square + zero) ** 0.5 * ~zero


def peak_frequency(
    size: Callable[[Frequencies], Float[Any, "*omega"]],
    grid: Float[Any, " points"],
    values: Float[Any, "*curves points"],
) -> Float[Any, "*curves"]:
    """Where each curve is highest, given its `values` on a grid. `size` takes (*curves, points)."""
    xp, curves = checks.namespace(grid, values), values.shape[:-1]
    around = xp.pad(values, [(0, 0)] * len(curves) + [(1, 1)])
    rank = xp.where((values >= around[..., :-2]) & (values >= around[..., 2:]), values, -1)
    chosen = largest(rank, _CANDIDATES)
    # The size is even in the frequency, so a peak at zero lies between the first point and its mirror image.
    ends = xp.concatenate([-grid[1:2], grid, grid[-1:]])
    low, high = ends[chosen], ends[chosen + 2]

    def zoom(carry: Any, _: Any) -> Any:
        centre, reach = carry
        omega = centre[..., None] + reach[..., None] * _STEPS
        sizes = size(omega.reshape(*curves, -1)).reshape(omega.shape)
        best = xp.clip(sizes.argmax(-1), 1, len(_STEPS) - 2)
        # Near a resonance the inverse square of the size is a parabola.
        three = xp.take_along_axis(sizes, best[..., None] + np.arange(-1, 2), -1)
        top = sizes.max(-1)
        left, middle, right = xp.moveaxis(
            (top[..., None] / (three + 1e-150 * top[..., None] + 1e-300)) ** 2, -1, 0
        )
        bend, step = left - 2 * middle + right, reach * (_STEPS[1] - _STEPS[0])
        centre = centre + reach * xp.asarray(_STEPS)[best]
        vertex = centre + step * xp.clip((left - right) / xp.where(bend > 0, 2 * bend, np.inf), -1, 1)
        return (centre, step), xp.stack([vertex, top])

    _, rounds = scan(zoom, ((low + high) / 2, (high - low) / 2), np.arange(_ZOOMS))
    vertex, top = rounds[-1]
    return abs(xp.take_along_axis(vertex, top.argmax(-1)[..., None], -1)[..., 0])
