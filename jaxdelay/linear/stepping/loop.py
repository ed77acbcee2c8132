"""A plant under feedback, written as one equation in y, as `wiring` lays it out."""

from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ... import checks
from ...compiled.records import STATIC, record
from ..controller import Controller
from ..plant import DelaySystem
from ..wiring import Wiring


@record
class Loop:
    """The right side Σ_k A[k] y(t - lags[k]) + ∫ K(θ) y(t+θ) dθ + offset, about the plant's operating point.

    It is the derivative of the states, and the value of the loads and of u. K acts on the last rows: those of
    u, or all if the plant has a distributed delay. `lags` holds zero, the delays, and then the far end of
    each piece of K. Piece j starts at the lag with index `near[j]`, and `K[j]` are its weights on the
    Legendre functions of the unit interval.
    """

    lags: Float[Array, " lags"]
    A: Float[Array, "1+delays d d"]
    K: Float[Array, "pieces size rows d"]
    offset: Float[Array, " d"]
    near: tuple[int, ...] = field(metadata=STATIC)
    loads: int = field(metadata=STATIC)
    m: int = field(metadata=STATIC)

    @property
    def d(self) -> int:
        return len(self.offset)

    @property
    def differential(self) -> Bool[np.ndarray, " d"]:
        """The rows of the states, the controller's included."""
        return np.arange(self.d) < self.d - self.m - self.loads

    @property
    def sides(self) -> np.ndarray:
        """The indices in `lags` of each piece's far end (row 0) and near end (row 1)."""
        return np.array([len(self.A) + np.arange(len(self.near)), self.near], dtype=int)

    @property
    def widths(self) -> Float[Array, " pieces"]:
        far, near = self.lags[self.sides]
        return far - near

    def on_last(self, values: Float[Array, "times rows"]) -> Float[Array, "times d"]:
        """Values of the last rows, such as the inputs, as values of y."""
        return jnp.pad(values, [(0, 0), (self.d - values.shape[1], 0)])

    def rate(self) -> float:
        """About how fast the loop can move, in any units. The arrays must be concrete."""
        gains, rest = np.abs(self.A).sum(0), self.d - self.m
        closed = gains[:rest, :rest] + gains[:rest, rest:] @ gains[rest:, :rest]
        return float(np.abs(np.linalg.eigvals(closed)).max())


class Entries(NamedTuple):
    """How a loop's surroundings enter it, each as a deviation from the controller's operating point.

    `memory` takes the end of the history and a one to the controller's first states.
    """

    setpoint: Float[Array, "d measured"] | None
    memory: Float[Array, "d n+1"] | None


def close_loop(plant: DelaySystem, controller: Controller, tracking: bool) -> tuple[Loop, Entries]:
    xp, wiring = checks.namespace(plant, controller), Wiring.of(plant, controller)
    (m, d), u, A = wiring.u.shape, wiring.u, wiring.A
    # Each kernel, with how it enters the last rows and what it reads.
    rows = m if plant.distributed is None else d
    kernels = [(controller.K1, -u.T[d - rows :], wiring.measured), (controller.Ku, -u.T[d - rows :], u)]
    kernels += (
        [] if plant.distributed is None else [(plant.distributed, np.eye(d, plant.n), np.eye(plant.n, d))]
    )
    size = max(kernel.basis.size for kernel, _, _ in kernels)
    near: list[int] = []
    lags, K = [np.zeros(1), wiring.tau], [np.zeros((0, size, rows, d))]
    for kernel, into, channels in kernels:
        basis, first = kernel.basis, len(A) + len(near)
        if basis.size:
            near += [0, *range(first, first + basis.pieces - 1)]
            lags.append(basis.ends)
            weights = (into @ kernel.weights @ channels).reshape(basis.pieces, basis.size, rows, d)
            weights = weights / xp.sqrt(basis.widths)[:, None, None, None]
            K.append(xp.pad(weights, [(0, 0), (0, size - basis.size), (0, 0), (0, 0)]))
    # The controller measures from its own operating point.
    steady, shift, p = wiring.steady(controller), wiring.shift, len(controller.x_op)
    reference = memory = None
    if tracking:
        held = xp.vstack([np.eye(len(shift) - m, p), controller.feedforward])
        reference = -steady @ held
    if (observer := controller.observer) is not None:
        start = xp.hstack([xp.pad(wiring.measured[:, : plant.n], ((0, m), (0, 0))), shift[:, None]])
        memory = wiring.estimates.T @ observer.rest @ start + wiring.e.T @ observer.head_start @ start[:p]
        if tracking:
            # The observer goes on estimating the state itself, so only its target moves.
            target = observer.system.C @ observer.rest @ held + controller.Ki @ observer.head_start
            reference += u.T @ target - wiring.estimates.T @ wiring.estimates @ reference
    loop = Loop(xp.concatenate(lags), A, xp.concatenate(K), steady @ shift, tuple(near), len(wiring.w), m)
    return loop, Entries(reference, memory)
