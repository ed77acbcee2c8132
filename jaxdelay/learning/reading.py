"""How to read a log's inputs, and how noisy its states are, for the methods that use no model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..linear.basis import Legendre
from ..linear.matrix_equations import solve
from .algebra import masked
from .log.cells import Cells
from .log.moments import Sums, over_log, window_sums
from .log.record import Record
from .log.windows import Windows
from .taps import lifted_taps

_SIZE = 10


class Reading(NamedTuple):
    """What the integrals need to know of a log.

    Attributes:
        past_inputs: Whether the past of the inputs belongs in the lifted state.
        noise: The variance of a cell's sensor noise.
        unexplained: The share of the derivatives' variance that is not a function of the lifted state.
    """

    hold: Bool[Array, ""]
    past_inputs: Bool[Array, ""]
    noise: Float[Array, " n"]
    unexplained: Float[Array, ""]


def model_free(cells: Cells, record: Record, hold: bool | None) -> Reading:
    """From how much of the derivatives each reading leaves over. `hold` is what the user said."""
    sums = over_log(_sums, *jax.lax.stop_gradient((cells, Windows.quiet(record))))
    return _reading(jax.lax.stop_gradient(record), sums, np.bool_(hold is not None), np.bool_(bool(hold)))


@jax.jit
def _sums(cells: Cells, windows: Windows) -> Sums:
    return window_sums(
        cells, windows, lifted_taps(windows, Legendre(np.ones(1), _SIZE), "gauss")[:, : _SIZE + 2]
    )


@jax.jit
def _reading(record: Record, sums: Sums, given: Array, said: Array) -> Reading:
    moments, n, channels = sums.moments(record), record.n, record.n + record.m
    size, past = (_SIZE + 1) * channels, np.arange(_SIZE + 1).repeat(channels) > 0
    state, gain = np.tile(np.arange(channels) < n, _SIZE + 1), moments.noise[-1, -1]
    # Large weights on the past could differentiate any smooth signal, so they pay for the noise they pass.
    ridge = 1e-11 + past * state * jnp.diag(moments.noise)[:-1].repeat(channels) * 100 * record.noise.mean()

    def left(choice: Any) -> Float[Array, " n"]:
        hold, mask = choice
        gram = moments.reading(hold, n).covariance[: size + n, : size + n]
        weights = solve(masked(gram[:size, :size], mask, ridge), mask[:, None] * gram[:size, size:])
        return jnp.diag(gram)[size:] - (weights * gram[:size, size:]).sum(0)

    # With the past of the states, with that of the inputs, and with both.
    masks = np.array([state | ~past, ~state | ~past, past | ~past])
    errors = jnp.maximum(jax.lax.map(left, (np.repeat([False, True], 3), np.tile(masks, (2, 1)))), 0).reshape(
        2, 3, n
    )
    signal = jnp.diag(moments.reading(False, n).covariance)[size : size + n] + 1e-30
    shares = (errors / signal).mean(2)
    states, inputs, both = shares.min(0) + 1e-5
    past_inputs = (2 * inputs < states) | (100 * both < states)
    chosen = jnp.where(past_inputs, jnp.where(inputs < 2 * both, 1, 2), 0)
    hold = jnp.where(given, said, record.steps | (shares[1, chosen] < shares[0, chosen]))
    # Kinks and disturbances inflate the differences, but the noise can be no more than is left over.
    return Reading(
        hold, past_inputs, jnp.minimum(record.noise, errors[1 * hold, 2] / gain), shares[1 * hold, 2]
    )
