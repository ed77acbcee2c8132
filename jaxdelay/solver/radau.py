"""Radau IIA collocation, for stiff equations. It is L-stable, and of order 13 at the end of a step.

The delays and the outputs read the collocation polynomial, of degree 7. So the error that is controlled is
that polynomial's, by its defect between two stages.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float
from numpy.polynomial import Legendre

from ..compiled.fusion import product
from .stepper import Field, Step, Stepper

STAGES = 7
# Up to this many states the matrices are inverted within the compiled loop, and beyond by LAPACK.
FEW_STATES = 22
_MOST_ITERATIONS = 20
# The share of the tolerance that Newton's last correction may take.
_NEWTON_TOLERANCE = 0.1
# The sweeps of the same iteration that give a derivative. It starts from zero, and so needs them all.
_DERIVATIVE_SWEEPS = 14

_RADAU = (Legendre.basis(STAGES, (0, 1)) - Legendre.basis(STAGES - 1, (0, 1))).roots().real
_RADAU[-1] = 1
_BETWEEN = STAGES // 2
_NODES = np.insert(_RADAU, _BETWEEN, _RADAU[_BETWEEN - 1 : _BETWEEN + 1].mean())
_STAGE_ROWS = np.delete(np.arange(STAGES + 1), _BETWEEN)
_LAGRANGE = [Legendre.fit(_RADAU, unit, STAGES - 1, (0, 1)) for unit in np.eye(STAGES)]
# From the stages' slopes to the slopes at the nodes, to the states there, and to the polynomial.
_SLOPES = np.array([basis(_NODES) for basis in _LAGRANGE]).T
_STATES = np.array([basis.integ(lbnd=0)(_NODES) for basis in _LAGRANGE]).T
_POLYNOMIAL = np.linalg.inv(np.vander(_RADAU, increasing=True)) / np.arange(1, STAGES + 1)[:, None]


def _diagonalised() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Butcher's matrix by its eigenvalues, the real one first and then one of each conjugate pair."""
    values, vectors = np.linalg.eig(_STATES[_STAGE_ROWS])
    half = np.argsort(values.imag)[STAGES // 2 :]
    return values[half], np.linalg.inv(vectors)[half], vectors[:, half] * np.where(values[half].imag, 2, 1)


_EIGENVALUES, _INTO, _BACK = _diagonalised()


class _Newton(NamedTuple):
    slopes: Float[Array, "stages copies n"]
    defect: Float[Array, "copies n"]
    # The last two corrections, in tolerances.
    size: Float[Array, ""]
    before: Float[Array, ""]
    iterations: Array


def _step(field: Field, x: Float[Array, "copies n"], h: Float[Array, ""]) -> tuple[Step, Any]:
    def polynomial(slopes: Array) -> Array:
        return jnp.concatenate([x[None], _mix(_POLYNOMIAL, slopes)])

    def states(slopes: Array) -> Array:
        return x + h * _mix(_STATES, slopes)

    def defects(slopes: Array) -> tuple[Array, Array]:
        """What the equation's slopes exceed the polynomial's by, at the stages and between two."""
        excess = field.along(states(slopes), polynomial(slopes))[0] - _mix(_SLOPES, slopes)
        return jnp.concatenate([excess[:_BETWEEN], excess[_BETWEEN + 1 :]]), excess[_BETWEEN]

    jacobians = jnp.nan_to_num(field.jacobians(1 / _EIGENVALUES), posinf=0, neginf=0)
    scaled = h * _EIGENVALUES.astype(jacobians.dtype)[:, None, None] * jacobians
    inverses = lax.stop_gradient(_inverted(lax.stop_gradient(np.eye(x.shape[1], dtype=x.dtype) - scaled)))

    def correction(residual: Array) -> Array:
        """The simplified Newton method, which is one small system for each eigenvalue."""
        return _mix(_BACK, product(_mix(_INTO, residual), inverses.mT)).real

    def newton(_: Any, guess: Array) -> tuple[Array, tuple[Array, Array]]:
        def going(last: _Newton) -> Array:
            hopeful = (last.size < last.before) | (last.iterations < 3)
            return (last.size > _NEWTON_TOLERANCE) & hopeful & (last.iterations < _MOST_ITERATIONS)

        def iterate(last: _Newton) -> _Newton:
            residual, defect = defects(last.slopes)
            change = correction(residual)
            scale = field.scale(jnp.maximum(jnp.abs(x), jnp.abs(states(last.slopes + change)[-1])))
            size = (jnp.abs(h * _mix(_STATES, change)) / scale).max()
            return _Newton(last.slopes + change, defect, size, last.size, last.iterations + 1)

        unknown = jnp.array(jnp.inf, x.dtype)
        last = lax.while_loop(
            going, iterate, _Newton(guess, jnp.zeros_like(x), unknown, unknown, jnp.int32(0))
        )
        return last.slopes, (last.defect, last.size)

    def linear(change: Any, wanted: Array) -> Array:
        def sweep(slopes: Array, _: None) -> tuple[Array, None]:
            return slopes + correction(change(slopes) - wanted), None

        return lax.scan(sweep, correction(-wanted), length=_DERIVATIVE_SWEEPS)[0]

    guess = lax.stop_gradient(field.guess())[_STAGE_ROWS]
    slopes, (defect, size) = lax.custom_root(lambda k: defects(k)[0], guess, newton, linear, has_aux=True)
    # A stiff component forgets its defect, so the inverse turns that into the error of interpolation.
    error = h * _EIGENVALUES[0].real.item() * product(defect, inverses[0].real.T)
    step = Step(states(slopes)[-1], slopes[-1], error, polynomial(slopes), size <= 1)
    return step, field.along(states(slopes), step.polynomial)[1]


def _mix(weights: np.ndarray, rows: Array) -> Array:
    """`weights @ rows` along the first axis, in the precision of `rows`."""
    dtype = jnp.result_type(rows, np.complex64) if np.iscomplexobj(weights) else rows.dtype
    return product(weights.astype(dtype), rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:])


def _inverted(matrices: Complex[Array, "count n n"]) -> Complex[Array, "count n n"]:
    """Gauss-Jordan elimination with partial pivoting."""
    n = matrices.shape[-1]
    if n > FEW_STATES:
        return jnp.linalg.inv(matrices)
    rows = np.arange(n)

    def invert(matrix: Array) -> Array:
        def eliminate(k: Array, both: Array) -> Array:
            column = both[:, k]
            best = jnp.where(rows >= k, jnp.abs(column.real) + jnp.abs(column.imag), -1).argmax()
            pivot = both[best] * (1 / column[best])
            both = both.at[best].set(both[k])
            return jnp.where((rows == k)[:, None], pivot, both - both[:, k, None] * pivot)

        return lax.fori_loop(0, n, eliminate, jnp.hstack([matrix, np.eye(n, dtype=matrix.dtype)]))[:, n:]

    return lax.map(invert, matrices)


RADAU = Stepper(_NODES, STAGES, STAGES + 1, _step, implicit=True)
