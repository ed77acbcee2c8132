"""How much gain, phase and delay a stable loop tolerates."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from .. import checks
from ..linear.controller import Controller
from ..linear.design import as_table
from ..linear.lifting import Lifting
from ..linear.plant import DelaySystem, known, on_host, require_plant
from ..linear.wiring import own_part, state_feedback
from ..results import JaxdelayError, Result, Status
from .characteristic import derivative, moving_root
from .crossing import first_crossing
from .crossovers import classical_margins
from .frequency import complementary, in_blocks
from .peaks import compiled_grid, largest_gain, peak_frequency, survey
from .roots import rightmost


class MarginStatus(Status):
    SUCCESS = 0, "The loop is stable."
    UNSTABLE = (
        1,
        "The loop is unstable already, so it has no margin. Look at its roots, and start from a shorter "
        "delay or a stabilising controller. With allow_unstable=True, margins gives negative ones.",
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Margins(Sequence):
    """Changes at the plant's input at which the loop first loses stability. It unpacks as its first five.

    Attributes:
        gain_down, gain_up: The loop is stable for gain factors between these, the same in every channel.
        phase: And for a lag or lead below this many degrees.
        delay: And for an extra delay below this.
        crossover: The angular frequency that sets `phase`.
        sensitivity, complementary: Ms and Mt, the peaks of the largest singular values of S and T = I - S.
        disk: The disk margin, 1 / max |S - I/2|. It holds for changes that differ between the channels too.
    """

    gain_down: Float[Array, ""]
    gain_up: Float[Array, ""]
    phase: Float[Array, ""]
    delay: Float[Array, ""]
    crossover: Float[Array, ""]
    sensitivity: Float[Array, ""]
    complementary: Float[Array, ""]
    disk: Float[Array, ""]

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: Any) -> Any:
        return (self.gain_down, self.gain_up, self.phase, self.delay, self.crossover)[index]

    def rows(self) -> list[tuple[str, str]]:
        """(label, text) for each line of the table."""
        down, up, phase, delay, crossover, Ms, Mt, disk = map(float, vars(self).values())
        limits = [
            f"{name} × {k:.4g} ({20 * np.log10(k):+.1f} dB)"
            for name, k in (("above", down), ("below", up))
            if 0 < k < np.inf
        ]
        # The disk holds the gain factors between this and its inverse.
        factor = (2 + disk) / (2 - disk) if disk < 2 else np.inf
        together = (
            f"any gain within × {factor:.3g}, or any phase within {2 * np.degrees(np.arctan(disk / 2)):.1f}°"
        )
        return [
            *[("loop", "unstable")] * (disk == 0),
            ("gain margin", " and ".join(limits) or f"{up:g}"),
            (
                "phase margin",
                f"{phase:.2f}° at {crossover:.4g} rad per unit of time" if crossover > 0 else f"{phase:g}",
            ),
            ("delay margin", f"{delay:.4g}"),
            ("Ms", f"{Ms:.4g}"),
            ("Mt", f"{Mt:.4g}"),
            ("disk margin", f"{disk:.4g}: {together}" if disk > 0 else f"{disk:g}"),
        ]

    def __repr__(self) -> str:
        return as_table(self)


def margins(
    plant: DelaySystem,
    controller: Any,
    *,
    allow_unstable: bool = False,
    basis_size: int | None = None,
    throw: bool = True,
) -> Margins:
    """The gain, phase, delay and disk margins of a loop, and Ms and Mt. Those that never bind are 0 or inf.

    Args:
        allow_unstable: Whether an unstable loop gets negative margins. Otherwise it raises, or gives NaN
            without `throw`.
        basis_size: That of `roots`.
    """
    require_plant(plant)
    if not plant.m:
        raise JaxdelayError("The plant has no inputs, so there is no loop to break. Use critical_delay.")
    checks.require_doubles("The analysis of a loop")
    plant, law = on_host(state_feedback(plant, controller))
    if (surveyed := survey(plant, law, basis_size)) is None:
        return _of_stable_loop(_compiled_margins, plant, law, basis_size, throw, allow_unstable)
    stable, grid = surveyed
    return _answer(lambda _: _margins(plant, law, grid, stable), None, stable | allow_unstable, throw)


def critical_delay(
    plant: DelaySystem, controller: Any = None, *, basis_size: int | None = None, throw: bool = True
) -> Float[Array, ""]:
    """The longest delay at the first loss of stability, as all the plant's delays grow in proportion.

    The controller stays as it is. The result is inf if stability is never lost. A loop that is unstable
    already raises, or gives NaN without `throw`. `basis_size` is that of `roots`.
    """
    if require_plant(plant).distributed is not None:
        raise JaxdelayError(
            "critical_delay stretches point delays only. Use stability_chart over the kernel's window."
        )
    return _of_stable_loop(_critical_delay, *state_feedback(plant, controller), basis_size, throw)


def _of_stable_loop[T](
    kernel: Callable[..., T],
    plant: DelaySystem,
    law: Controller,
    basis_size: int | None,
    throw: bool,
    allow_unstable: bool = False,
) -> T:
    first, lifting = rightmost(known(plant), known(law), 1, basis_size, throw)
    stable = first[0].real < 0
    answered = first[0].real < np.inf if allow_unstable else stable
    return _answer(lambda lifting: kernel(plant, law, lifting, stable), lifting, answered, throw)


def _answer[T](compute: Callable[[Any], T], lifting: Lifting | None, answered: Any, throw: bool) -> T:
    """`compute(lifting)` where the loop has an answer, and otherwise an error or NaN."""
    answer = compute(Result(~answered * 1, MarginStatus).raise_if_failed(lifting) if throw else lifting)
    xp = checks.namespace(answer, answered)
    return jax.tree.map(lambda value: xp.where(answered, value, np.nan)[()], answer)


@jax.jit
def _critical_delay(plant: DelaySystem, law: Controller, lifting: Lifting, _: Any) -> Float[Array, ""]:
    own = plant.tau[: own_part(plant)[1]]
    longest = own.max()
    shares = jnp.where(longest > 0, own / jnp.where(longest > 0, longest, 1), 1)
    fixed_plant, fixed_law, fixed_shares, lifting = jax.lax.stop_gradient((plant, law, shares, lifting))
    delay, omega = first_crossing(fixed_plant, fixed_law, fixed_shares, lifting)

    def growth(plant: DelaySystem, law: Controller, tau: Array) -> Float[Array, ""]:
        tau = jnp.append(tau, plant.tau[len(tau) :])
        return moving_root(eqx.tree_at(lambda p: p.tau, plant, tau), law, 1j * omega).real

    # The crossing root must stay on the axis. This Newton step has length zero, but the right derivative.
    at = jnp.where(jnp.isfinite(delay), delay, longest)
    _, speed = derivative(lambda delay: growth(fixed_plant, fixed_law, delay * fixed_shares), at)
    return delay - growth(plant, law, at * shares) / jnp.where(
        jnp.isfinite(delay) & (speed != 0), speed, np.inf
    )


@jax.jit
def _compiled_margins(
    plant: DelaySystem, law: Controller, lifting: Lifting, stable: Bool[Array, ""]
) -> Margins:
    return _margins(plant, law, compiled_grid(plant, law, lifting), stable)


def _margins(
    plant: DelaySystem, law: Controller, grid: Float[Any, " points"], stable: Bool[Any, ""]
) -> Margins:
    xp, fixed = checks.namespace(grid), known((plant, law))
    T = in_blocks(functools.partial(complementary, *fixed), grid, plant)
    # T, T - I/2 and T - I have the sizes of T, S - I/2 and S, and at high frequency T vanishes.
    shifts = np.array([0, 0.5, 1])

    def sizes(T: Complex[Any, "#3 points m m"]) -> Float[Any, "3 points"]:
        return largest_gain(T - shifts[:, None, None, None] * np.eye(plant.m))

    omega = peak_frequency(lambda omega: sizes(complementary(fixed[0], fixed[1], omega)), grid, sizes(T))
    peaks = sizes(complementary(plant, law, omega[:, None]))[:, 0]
    Mt, centred, Ms = xp.where(stable, xp.maximum(peaks, shifts), np.inf)
    return Margins(*classical_margins(plant, law, grid, T, stable), Ms, Mt, 1 / centred)  # type: ignore[call-arg]
