"""To and from python-control, which is an optional dependency."""

from typing import Any

import numpy as np

from .. import checks
from ..linear.plant import DelaySystem
from ..linear.realisation import PASSES_THROUGH, joined, markov_form, require_continuous
from ..linear.sampled import SampledController, SampledObserver, require_sampled
from ..results import JaxdelayError, is_traced

MOST_STATES = 10_000


def _control() -> Any:
    try:
        import control
    except ImportError as error:
        raise JaxdelayError("This needs python-control. Install it with `pip install control`.") from error
    return control


def to_control(sampled: SampledController) -> Any:
    """The law as a discrete `control.StateSpace` to u, minus sign included, about the operating point.

    Its inputs are the measured columns and then the loads. Close the loop with positive feedback. The limits
    are left out, since the system is linear.
    """
    law = require_sampled(sampled)
    (_, m, n), count, observer = law.x_taps.shape, len(law.integral), law.observer
    # What [x, u] of each earlier tick adds to u.
    past = np.zeros((max(len(law.x_taps) - 1, len(law.u_taps)), m, n + m))
    past[: len(law.x_taps) - 1, :, :n], past[: len(law.u_taps), :, n:] = -law.x_taps[1:], -law.u_taps
    if observer is None:
        # State j sums what past samples will add to u after j more ticks, which needs m states for each tap.
        size = len(past) * m
        A = _square(size + count)
        np.fill_diagonal(A[:size, m:size], 1)
        entry, C = np.pad(past.reshape(size, n + m), ((0, count), (0, 0))), np.eye(m, size)
    else:
        A, entry, C = _with_observer(past, observer, count)
    C, D, size = np.hstack([C, -law.Ki]), -law.x_taps[0], len(A) - count
    np.fill_diagonal(A[size:, size:], 1)
    read = C.any(axis=0)
    A[:, read] += entry[:, n:] @ C[:, read]
    B = entry[:, :n] + entry[:, n:] @ D
    B[size:] = law.dt * np.eye(n)[list(law.integral)]
    states, inputs = map(_labels, law.names)
    return _control().ss(A, B, C, D, law.dt, inputs=states, outputs=inputs)


def _square(size: int) -> np.ndarray:
    """Zeros to be filled in place, since they may take most of a gigabyte."""
    if size > MOST_STATES:
        raise JaxdelayError(
            f"The state-space model would have {size:,} states, and the limit is {MOST_STATES:,}. Sample "
            "more slowly, or use the taps directly."
        )
    return np.zeros((size, size))


def _with_observer(past: np.ndarray, observer: SampledObserver, spare: int) -> tuple[np.ndarray, ...]:
    """(A, B, C) from [x, u], whose states are the estimate, each signal's past, and `spare` more."""
    d, (_, m, signals) = len(observer.A), past.shape
    lengths = [len(np.trim_zeros(column, "b")) for column in np.transpose(past.any(1))]
    np.maximum.at(depths := np.array(lengths), list(observer.channels), observer.ages)
    first = d + np.cumsum([0, *depths])
    A, B, C = _square(first[-1] + spare), np.zeros((first[-1] + spare, signals)), np.zeros((m, first[-1]))
    A[:d, :d], C[:, :d] = observer.A, -observer.C
    for j in np.flatnonzero(depths):
        own = slice(first[j], first[j + 1])
        np.fill_diagonal(A[own, own][1:], 1)
        B[first[j], j], C[:, own] = 1, past[: depths[j], :, j].T
    for column, age, signal in zip(observer.B.T, observer.ages, observer.channels, strict=True):
        (A[:d, first[signal] + age - 1] if age else B[:d, signal])[:] += column
    return A, B, C


def _labels(names: tuple[str, ...]) -> list[str] | None:
    # python-control reserves the dot, and needs each name once.
    labels = [name.replace(".", "_") for name in names]
    return labels if len(set(labels)) == len(labels) else None


def from_control(system: Any, dead_time: Any) -> DelaySystem:
    """A continuous python-control system whose inputs act after `dead_time`. Its outputs are kept, as C.

    Args:
        system: A `StateSpace` keeps its states, unless an input's dead time differs between the outputs. A
            scalar transfer function's states are its output and that output's derivatives.
        dead_time: One number, one for each input, or a matrix with one for each output and input.
    """
    control = _control()
    require_continuous("system", system)
    p, m, given = system.noutputs, system.ninputs, checks.real_array("dead_time", dead_time)
    if given.shape not in ((), (1,), (m,), (1, m), (p, m)):
        raise JaxdelayError(
            f"dead_time must be one number, {m} for the {m} inputs, or a matrix of shape {(p, m)}, but has "
            f"shape {given.shape}."
        )
    tau, places = checks.delays(given.reshape(-1), "dead_time"), list(np.ndindex(p, m))
    if isinstance(system, control.StateSpace):
        if system.D.any():
            raise JaxdelayError(PASSES_THROUGH)
        whole: Any = system.A, system.B, system.C
        elements = [(system.A, system.B[:, [j]], system.C[[i]]) for i, j in places]
    else:
        elements = [markov_form(system.num[i][j], system.den[i][j]) for i, j in places]
        whole = elements[0] if p == m == 1 else None
    if len(tau) > m and (is_traced(tau) or (given != given[0]).any()):
        # Each input is as many inputs as it has dead times.
        keys = places if is_traced(tau) else [(given[i, j], j) for i, j in places]
        firsts = np.array([keys.index(key) for key in dict.fromkeys(keys)])
        tau, sources = tau[firsts], firsts % m
        A, B, C = joined(
            elements, [firsts.tolist().index(keys.index(key)) for key in keys], [i for i, _ in places], p
        )
    else:
        tau, sources = tau[:m], np.arange(m)
        A, B, C = whole or joined(elements, [j for _, j in places], [i for i, _ in places], p)
    if not len(A):
        raise JaxdelayError("The system has no states: it is zero, or a static gain. Add a lag.")
    Bd = B[None] if len(tau) == 1 else B.T[:, :, None] * np.eye(m)[sources][:, None]
    return DelaySystem(
        A, np.zeros((len(A), m)), tau=tau, Bd=Bd, C=None if np.array_equal(C, np.eye(len(A))) else C
    )
