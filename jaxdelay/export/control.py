"""To and from python-control, which is an optional dependency."""

from typing import Any

import numpy as np

from .. import checks
from ..linear.plant import DelaySystem
from ..linear.sampled import SampledController, require_sampled
from ..results import JaxdelayError

MOST_STATES = 10_000


def _control() -> Any:
    try:
        import control
    except ImportError as error:
        raise JaxdelayError("This needs python-control. Install it with `pip install control`.") from error
    return control


def to_control(sampled: SampledController) -> Any:
    """The law as a discrete `control.StateSpace` from x - x_op to u - u_op, minus sign included.

    Close the loop with positive feedback. The limits are left out, since the system is linear.
    """
    law = require_sampled(sampled)
    (m, n), count = law.feedforward.shape, len(law.integral)
    delays = max(len(law.x_taps) - 1, len(law.u_taps))
    size = delays * m
    if size > MOST_STATES:
        raise JaxdelayError(
            f"The state-space model would have {size:,} states, and the limit is {MOST_STATES:,}. Sample "
            "more slowly, or use the taps directly."
        )
    # State j sums what past samples will add to u after j more ticks, which needs m states for each tap.
    on_x, on_u = (
        -np.pad(taps, [(0, delays - len(taps)), (0, 0), (0, 0)]).reshape(size, taps.shape[-1])
        for taps in (law.x_taps[1:], law.u_taps)
    )
    C, D = np.hstack([np.eye(m, size), -law.Ki]), -law.x_taps[0]
    # Filled in place, since A may take most of a gigabyte.
    A = np.zeros((size + count, size + count))
    np.fill_diagonal(A[:size, m:size], 1)
    np.fill_diagonal(A[size:, size:], 1)
    read = C.any(axis=0)
    A[:size, read] += on_u @ C[:, read]
    B = np.vstack([on_x + on_u @ D, law.dt * np.eye(n)[list(law.integral)]])
    states, inputs = map(_labels, law.names)
    return _control().ss(A, B, C, D, law.dt, inputs=states, outputs=inputs)


def _labels(names: tuple[str, ...]) -> list[str] | None:
    # python-control reserves the dot, and needs each name once.
    labels = [name.replace(".", "_") for name in names]
    return labels if len(set(labels)) == len(labels) else None


def from_control(system: Any, dead_time: Any) -> DelaySystem:
    """A continuous python-control system whose inputs act after `dead_time`, one number or one for each.

    A `StateSpace` keeps its states. A transfer function gets states of which the first are its outputs.
    """
    control = _control()
    if not isinstance(system, control.StateSpace | control.TransferFunction):
        raise JaxdelayError(
            f"system must be a StateSpace or a TransferFunction, but is a {type(system).__name__}."
        )
    if system.isdtime(strict=True):
        raise JaxdelayError("system is in discrete time. Pass the continuous model that it was sampled from.")
    A, B = (system.A, system.B) if isinstance(system, control.StateSpace) else _realise(control, system)
    tau, m = checks.delays(dead_time, "dead_time"), B.shape[1]
    if len(tau) not in (1, m):
        raise JaxdelayError(f"dead_time must be one number, or {m} for the {m} inputs, but has {len(tau)}.")
    return DelaySystem(A, np.zeros(B.shape), tau=tau, Bd=B[None] if len(tau) == 1 else B * np.eye(m)[:, None])


def _realise(control: Any, system: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        A, B, C, D = control.ssdata(system)
    except (ValueError, NotImplementedError) as error:
        raise JaxdelayError(
            f"The transfer function has no state-space form ({error}). Pass a StateSpace."
        ) from None
    if D.any() or np.linalg.matrix_rank(C) < len(C):
        raise JaxdelayError(
            "The transfer function's outputs cannot be states: it passes its input straight through, or its "
            "outputs depend on each other. Pass a StateSpace."
        )
    # Outputs first, then as many of their derivatives as are independent, which are states one can measure.
    rows = np.zeros((0, len(A)))
    for row in np.vstack([*(C @ np.linalg.matrix_power(A, k) for k in range(len(A))), np.eye(len(A))]):
        trial = np.vstack([rows, row])
        scaled = trial / (np.abs(trial).max(1, keepdims=True) + 1e-300)
        rows = trial if np.linalg.matrix_rank(scaled, 1e-9) > len(rows) else rows
    return np.linalg.solve(rows.T, (rows @ A).T).T, rows @ B
