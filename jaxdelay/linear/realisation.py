"""State-space forms of transfer functions, computed from the coefficients in any unit of time."""

import sys
from typing import Any, NamedTuple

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


class Parts(NamedTuple):
    """A controller as D + Ki / s + C (s I - A)⁻¹ B, where `rest` is (A, B, C)."""

    D: Float[Any, "m p"]
    Ki: Float[Any, "m p"]
    rest: Form


def is_control_system(value: object) -> bool:
    """Whoever holds one has imported python-control, so this need not."""
    return "control" in sys.modules and isinstance(value, sys.modules["control"].InputOutputSystem)


def require_continuous(name: str, system: Any) -> None:
    control = sys.modules["control"]
    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise JaxdelayError(
            f"{name} must be a StateSpace or a TransferFunction, but is a {type(system).__name__}."
        )
    if system.isdtime(strict=True):
        raise JaxdelayError(
            f"{name} is in discrete time. Pass the continuous model that it was sampled from."
        )


def parts_of(system: Any) -> Parts:
    """Of a python-control system. Its integrators are set apart, so that they can be kept from winding up."""
    require_continuous("The controller", system)
    if hasattr(system, "A"):
        return _split(system.D, _equilibrated((system.A, system.B, system.C)))
    places = list(np.ndindex(shape := (system.noutputs, system.ninputs)))
    D, Ki, elements = zip(*(_divided(system.num[i][j], system.den[i][j]) for i, j in places), strict=True)
    rest = joined(list(elements), [j for _, j in places], [i for i, _ in places], shape[0])
    return Parts(np.reshape(D, shape), np.reshape(Ki, shape), rest)


def _equilibrated(form: Form) -> Form:
    """Balanced together with B and C, since A alone gives an integrator's state no scale."""
    A, B, C = form
    if not (rate := abs(np.linalg.eigvals(A)).max(initial=0)):
        return form
    gain = abs(C @ np.linalg.solve(2j * rate * np.eye(len(A)) - A, B)).max() + 1e-300
    whole = np.block([[abs(A), abs(B).sum(1)[:, None]], [abs(C).sum(0) * rate / gain, 0]])
    # matrix_balance warns of factors beyond 2⁶³, which a companion form in slow or fast units needs.
    units = scipy.linalg.lapack.dgebal(whole, scale=True)[3]
    units = units[:-1] / units[-1]
    return A * units / units[:, None], B / units[:, None], C * units


def _split(D: np.ndarray, form: Form) -> Parts:
    """By the spectral projection onto the poles at the origin."""
    A, B, C = form
    right, left = (scipy.linalg.null_space(one, 1e-13) for one in (A, A.T))
    # A chain of integrators has no such projection, and stays among the other states.
    if not right.size or right.shape != left.shape or scipy.linalg.svdvals(left.T @ right).min() < 1e-6:
        return Parts(D, 0 * D, form)
    projection, others = right @ np.linalg.solve(left.T @ right, left.T), scipy.linalg.null_space(left.T)
    Ki = C @ projection @ B
    Ki[abs(Ki) <= 1e-13 * abs(Ki).max()] = 0
    return Parts(D, Ki, (others.T @ A @ others, others.T @ (B - projection @ B), C @ others))


def _divided(numerator: np.ndarray, denominator: np.ndarray) -> tuple[float, float, Form]:
    """The direct term, the gain of a single integrator, and the form of what is left."""
    numerator, denominator = (np.trim_zeros(np.asarray(one, float), "f") for one in (numerator, denominator))
    if len(numerator) > len(denominator):
        raise JaxdelayError(
            "The controller has more zeros than poles, so its gain grows without bound and no device can run "
            "it. Give its derivative a filter, as pid(kp, ki, kd) does."
        )
    numerator, integral = np.pad(numerator, (len(denominator) - len(numerator), 0)), 0.0
    direct = numerator[0] / denominator[0]
    numerator = (numerator - direct * denominator)[1:]
    while not denominator[-1] and not numerator[-1]:
        numerator, denominator = numerator[:-1], denominator[:-1]
    if not denominator[-1] and denominator[-2]:
        integral = numerator[-1] / denominator[-2]
        numerator, denominator = (numerator - integral * denominator[:-1])[:-1], denominator[:-1]
    # In the element's own unit of time its states are alike in size, so that none passes for rounding error.
    ends = next((one for one in map(np.trim_zeros, (denominator, numerator)) if len(one) > 1), np.ones(2))
    rate = abs(ends[-1] / ends[0]) ** (1 / (len(ends) - 1))
    powers = rate ** -np.arange(len(denominator))
    A, B, C = markov_form(numerator * powers[1:], denominator * powers)
    return direct, integral, (rate * A, rate * B, C)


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
