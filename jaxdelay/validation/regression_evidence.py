"""The evidence of a log of the whole state about the point-delay model that was regressed on it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..learning.log.record import Record
from ..learning.log.windows import Windows
from ..learning.models.plants import unscaled
from ..learning.models.point_delays import Model
from ..learning.models.survey import Survey
from ..linear.evidence import BANDS, Evidence, Terms
from ..linear.robustness import STANDARD_ERRORS
from ..refusals import Test
from . import parasitics
from .terms import few_changes


def evidence(record: Record, found: Survey, model: Model, lag_error: ArrayLike = 0.0) -> Evidence:
    """`model` is the survey's, or that less its insignificant terms. `lag_error` is its free lag's."""
    record, found, model, lag_error = jax.lax.stop_gradient((record, found, model, lag_error))
    span = record.units.span
    # A log without feedback shows that the plant's own poles do not grow.
    growth = jnp.where(found.open_loop, 3 / record.duration, 2 * record.rates.max()) / span
    tick, duration, step = (span * one for one in (record.interval, record.duration, record.cell))
    unsure = 1.0 * ~(found.model.fits | found.open_loop)
    return Evidence(
        tick,
        duration,
        step,
        _parasitics(record, found),
        growth,
        unsure,
        _terms(record, found.model, model, lag_error),
    )


def _parasitics(record: Record, found: Survey) -> Float[Array, "bands m"]:
    """A rival must stand out from the noise, and from whatever the regression leaves unexplained."""
    model, n, omega = found.model, record.n, BANDS / record.cell
    table = jnp.tensordot(jnp.exp(-1j * omega[:, None] * model.lags), model.regression.theta, (1, 1))
    characteristic = 1j * omega[:, None, None] * np.eye(n) - table[..., :n]
    noise = abs(characteristic) ** 2 @ record.noise + found.intensity
    # The misfit shows through the windows, which are nearly Gaussian with a variance of width² / 76.
    passed = jnp.exp(-jnp.minimum((omega * Windows.quiet(record).width) ** 2 / 76, 200))[:, None]
    misfit = model.bias * record.cells / parasitics.DETECTED / passed
    shown = (abs(table[..., n:]) ** 2 / (noise + misfit + 1e-20)[..., None]).sum(1)
    return parasitics.bound(record.powers, record.powers * shown)


def _terms(record: Record, regressed: Model, model: Model, lag_error: ArrayLike) -> Terms:
    """Terms that the model dropped are as uncertain as the rest, and the misfit counts as an error."""
    theta, n = model.regression.theta, record.n
    variance = regressed.variance + regressed.bias / (Test.MISFIT_GAIN.limit * STANDARD_ERRORS) ** 2
    root = jnp.linalg.inv(jnp.linalg.cholesky(regressed.possible_gram)) * regressed.possible.reshape(-1)
    changes = few_changes(theta.size, spare=1).reshape(-1, n, theta[0].size) * variance[:, None] ** 0.5 @ root
    stack = jnp.concatenate([theta[None], changes.reshape(-1, *theta.shape), 0 * theta[None]])
    stack = jax.vmap(unscaled, (0, None))(stack, record.units).swapaxes(1, 2)
    tau = jnp.zeros(stack.shape[:2]).at[0].set(model.lags).at[-1, -1].set(lag_error) * record.units.span
    return Terms(tau, stack[..., :n], stack[..., n:], jnp.zeros((len(stack), n, n)).at[0].set(np.eye(n)))
