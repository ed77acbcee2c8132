"""State-space forms of transfer functions, computed from the coefficients in any unit of time."""

import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..results import JaxdelayError

# (A, B, C)
Form = tuple[Float[np.ndarray, "n n"], Float[np.ndarray, "n m"], Float[np.ndarray, "p n"]]

PASSES_THROUGH = (
    "The system passes an input straight through to an output (D is not zero), which a DelaySystem cannot "
    "hold. Add the lag of the sensor or the actuator, however short."
)


def markov_form(numerator: np.ndarray, denominator: np.ndarray) -> Form:
    """The states are the output and its derivatives, less any part that is due to the input."""
    numerator, denominator = (np.trim_zeros(np.asarray(one, float), "f") for one in (numerator, denominator))
    n = len(denominator) - 1
    if len(numerator) > n + 1:
        raise JaxdelayError("The transfer function has more zeros than poles, so it has no state-space form.")
    if len(numerator) > n:
        raise JaxdelayError(PASSES_THROUGH)
    if not len(numerator):
        return np.zeros((0, 0)), np.zeros((0, 1)), np.zeros((1, 0))
    A = np.vstack([np.eye(n - 1, n, 1), -denominator[:0:-1] / denominator[0]])
    product = scipy.linalg.toeplitz(denominator[:n], np.zeros(n))
    B = scipy.linalg.solve_triangular(product, np.pad(numerator, (n - len(numerator), 0)), lower=True)
    return A, B[:, None], np.eye(1, n)


def joined(elements: list[Form], inputs: list[int], outputs: list[int], p: int) -> Form:
    """A minimal form of scalar systems, each from one of `inputs` to one of `outputs`.

    A mode that several of them share must be one state. Twice over, an unstable one could not be stabilised.
    """
    A, B, C = (scipy.linalg.block_diag(*parts) for parts in zip(*map(_balanced, elements), strict=True))
    B, C = B @ np.eye(max(inputs) + 1)[inputs], np.eye(p)[outputs].T @ C
    for _ in "reachable", "observable":
        if (basis := _reachable(A, B)).shape[1] < len(A):
            A, B, C = basis.T @ A @ basis, basis.T @ B, C @ basis
        A, B, C = A.T, C.T, B.T
    return A, B, C


def _balanced(form: Form) -> Form:
    A, B, C = form
    if not len(A):
        return form
    _, (units, _) = scipy.linalg.matrix_balance(A, permute=False, separate=True)
    B, C = B / units[:, None], C * units
    gain = (np.abs(B).max() / np.abs(C).max()) ** 0.5 if B.any() and C.any() else 1
    return A * units / units[:, None], B / gain, C * gain


def _reachable(A: np.ndarray, B: np.ndarray) -> Float[np.ndarray, "n reachable"]:
    """An orthonormal basis of the Krylov space, by Arnoldi's method."""
    basis, pending = np.zeros((len(A), 0)), [(column, np.linalg.norm(column)) for column in B.T]
    while pending:
        column, size = pending.pop(0)
        for _ in range(2):
            column = column - basis @ (basis.T @ column)
        if (length := np.linalg.norm(column)) > 1e-10 * size:
            basis = np.column_stack([basis, column / length])
            pending.append((A @ basis[:, -1], np.linalg.norm(A)))
    return basis
