"""A model for several undeclared delays, or a distributed one: the states at many evenly spaced lags.

A log of limited bandwidth cannot tell neighbouring lags apart, so this is ridge regression, and it gives the
smallest kernel that fits. Short lags cost more, since their differences can stand in for the derivative
itself. That is how a hidden state or too short a window would show, and it takes a kernel that is far larger
than a plant with such rates can have.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..layout import MOST_DELAYS
from ..log.cells import Cells
from ..log.moments import Sums, over_log
from ..log.record import Record
from ..log.windows import Windows
from .point_delays import STATE_DELAY, STRUCTURES, assess
from .regression import lag_sums, regressor_gram
from .survey import Survey

_TAPS = MOST_DELAYS + 2
LAGS = np.r_[np.arange(_TAPS + 1) / _TAPS, 1]
_MOST_STATES = 12
# The ridge, in units of the derivative's noise, and the largest kernel, in units of the states' rate.
_RIDGE, _LARGEST = 0.3, 3.0
# Point delays that come near the noise give way only if they leave this many times more.
_BETTER = 1.25


def with_many_lags(
    cells: Cells, record: Record, found: Survey, allowed: Bool[Array, " structures"]
) -> Survey:
    """The survey with this model, if it explains the log better than the point delays."""
    if (found.model.fits and (found.model.plain or found.disturbed)) or record.n > _MOST_STATES:
        return found
    sums = over_log(lag_sums, cells, Windows.quiet(record), LAGS)
    structures = [k for k in (STATE_DELAY, STATE_DELAY + len(STRUCTURES) // 2) if allowed[k]]
    surveys = [_fit(record, sums, found, k) for k in structures]
    return min(
        (one for one in surveys if one.model.fits), key=lambda one: float(one.model.score), default=found
    )


@jax.jit
def _fit(record: Record, sums: Sums, found: Survey, structure: Array) -> Survey:
    moments, n, rate = sums.moments(record), record.n, record.rates.max()
    lags, states = np.r_[LAGS, 0, 0][:, None], np.arange(moments.mean.shape[1]) < n
    # The square of the kernel's size is a weighted sum of the squares of its taps.
    sizes = (lags > 0) * states * (1 + (2 / (lags * rate + 1e-3)) ** 2) * _TAPS / rate**2
    noise = jnp.kron(moments.noise, jnp.diag(jnp.pad(record.noise, (0, len(states) - n))))
    derivative = len(LAGS) * len(states) + np.arange(n)
    ridge = (
        jnp.diag(sizes.reshape(-1)) * _RIDGE * jnp.diag(noise + 1e-9 * moments.covariance)[derivative].mean()
    )
    # Without the noise taken out, the regression would gain by differentiating that too.
    model = assess(record, moments._replace(gram=moments.covariance - noise + ridge), LAGS, structure)
    fit = model.regression
    size = jnp.sqrt((fit.theta[..., :n] ** 2 * sizes[: len(LAGS), :n]).sum() * 2 / n)
    # The errors are those of a Gaussian prior under which the kernel has a size of about one.
    prior = jnp.diag(sizes.reshape(-1)) * model.variance.mean() * 2 * _TAPS * n
    gram = regressor_gram(
        moments._replace(gram=moments.covariance + prior).reading(model.hold, n), model.mask
    )
    before = found.model.regression.residual + 1e-6 * fit.signal
    better = ~found.model.fits | (before > _BETTER * (fit.residual + 1e-6 * fit.signal)).any()
    model = model._replace(
        regression=fit._replace(predicted=fit.residual, gram=gram),
        possible_gram=gram,
        plain=jnp.array(False),
        fits=model.fits & (size < _LARGEST) & better,
        score=jnp.log(fit.residual).sum(),
    )
    return found._replace(
        model=model, disturbed=jnp.array(False), misfit=jnp.zeros(()), unsettled=jnp.array(False)
    )
