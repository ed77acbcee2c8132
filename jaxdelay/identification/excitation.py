"""Whether a log's inputs can tell anything of its plant."""

import numpy as np
import scipy.fft
from jaxtyping import Float

from ..data.resampling import Stretch
from ..data.samples import Samples
from ..refusals import LearnStatus

MANY = 8
# The share of an input's power that its sinusoids may leave over.
_LEFT = 0.005


def refusal(log: Samples, m: int) -> LearnStatus:
    """Why no model can be fitted, if so. Only the first `m` inputs must move: the others are loads."""
    if not (np.max([np.ptp(run.u[:m], axis=1) for run in log.runs], 0) > 1e-9).all():
        return LearnStatus.CONSTANT_INPUT
    if (np.max([run.y.std(1) for run in log.runs], 0) < 2 * log.floor).any():
        return LearnStatus.IDLE_STATE
    return LearnStatus.FEEDBACK_ONLY if any(_follows(log, j) for j in range(m)) else LearnStatus.SUCCESS


def _lagged(log: Samples, j: int, depth: int) -> Float[np.ndarray, "rows samples"]:
    """Input j's own past and a one; the other inputs and the outputs, now and in the past; and input j."""
    rows = []
    for y, u in log.liveliest(2**14).runs:
        channels = np.pad(np.vstack([u[j], np.delete(u, j, 0), y]), ((0, 0), (depth, 0)), "edge")
        lagged = np.stack([channels[:, depth - k :][:, : y.shape[1]] for k in range(depth + 1)], 1)
        rows.append(np.vstack([lagged[0, 1:], np.ones(y.shape[1]), *lagged[1:], u[j]]))
    return np.hstack(rows)


def _regress(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the residual of the last row on the others."""
    gram = table @ table.T
    weights = np.linalg.solve(gram[:-1, :-1] + 1e-12 * table.shape[1] * np.eye(len(gram) - 1), gram[:-1, -1])
    return weights, table[-1] - weights @ table[:-1]


def _follows(log: Samples, j: int) -> bool:
    """Whether the other channels leave nothing of input j to explain, at once or as a PID law would.

    A smooth signal is predictable from its own past, so the measure is what that past alone leaves over.
    """
    for depth in 0, 2:
        table = _lagged(log, j, depth)
        (gains, left), (_, alone) = _regress(table), _regress(table[[*range(depth + 1), -1]])
        # The outputs' own noise floor passes through the law's gains.
        floor = 4 * log.floor**2 * (gains[-log.p * (depth + 1) :] ** 2).sum() + 1e-10
        if left.var() < min(floor, 1e-2 * alone.var()):
            return True
    return False


def reads_the_outputs(log: Samples, m: int) -> bool:
    """Whether the log's own columns were fed back, so that their noise shows in the inputs.

    Third differences hold little but noise. Their signs ignore the rare steps of a probe or a set point.
    """
    signs = np.hstack([np.sign(np.diff(np.vstack([y, u[:m]]), 3)) for y, u in log.liveliest(2**14).runs])
    y, u, count = signs[: log.p], signs[log.p :], signs.shape[1]
    agreement = max(np.abs(u[:, lag:] @ y[:, : count - lag].T).max() for lag in (0, 1)) / count
    return bool(agreement > 0.3 + 3 / count**0.5)


def are_steps(stretches: list[Stretch], m: int) -> bool:
    """Whether each input mostly stands still or has two levels, which feedback would not let it."""
    us = np.vstack([one.held[:, :m] for one in stretches])
    low, high = us.min(0), us.max(0)
    still = (np.abs(np.diff(us, axis=0)) <= 1e-9 * (high - low)).mean(0) > 0.5
    return bool((still | (np.minimum(us - low, high - us) <= 1e-9 * (high - low)).all(0)).all())


def sinusoids(log: Samples, m: int) -> int:
    """How many spectral lines make up the poorest input. More than `MANY` count as that many.

    A sinusoid shows two numbers of a plant: a gain and a phase. The runs count together.
    """
    counts = []
    for j in range(m):
        lines = [_lines(run.u[j]) for run in log.liveliest(2**14).runs]
        found = np.sort(np.concatenate(lines))
        counts.append(MANY if np.isnan(found).any() else 1 + (np.diff(found) > 0.05 * found[1:]).sum())
    return int(min(*counts, MANY))


def _lines(u: np.ndarray) -> list[float]:
    """The frequencies of u if it is a few sinusoids, else NaN. The window hides a run's transient."""
    window, length = np.hanning(len(u)), scipy.fft.next_fast_len(16 * len(u), real=True)
    left = window * (u - u @ window / window.sum())
    power = np.sort(np.abs(scipy.fft.rfft(left)) ** 2)
    if not power[: -6 * MANY].sum() < _LEFT * power.sum():
        return [np.nan]
    omegas: list[float] = []
    total = left @ left
    while len(omegas) < MANY and left @ left > _LEFT * total:
        omegas.append(2 * np.pi / length * np.abs(scipy.fft.rfft(left * window, length)).argmax())
        phases = np.outer(np.arange(len(u)), omegas)
        basis = window[:, None] * np.c_[np.ones(len(u)), np.cos(phases), np.sin(phases)]
        left = window * u - basis @ np.linalg.lstsq(basis, window * u)[0]
    # Less than a period and a half is no sinusoid, but a step or a ramp.
    return omegas if left @ left <= _LEFT * total and min(omegas) * len(u) > 3 * np.pi else [np.nan]
