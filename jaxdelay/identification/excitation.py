"""Whether a log's inputs can tell anything of its plant."""

import numpy as np
import scipy.fft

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


def _follows(log: Samples, j: int) -> bool:
    """Whether the other channels leave nothing of input j to explain, at once or as a PID law would.

    A smooth signal is predictable from its own past, so the measure is what that past alone leaves over.
    """
    part = log.liveliest(2**14)
    for depth in 0, 2:
        rows = []
        for y, u in part.runs:
            channels = np.pad(np.vstack([u[j], np.delete(u, j, 0), y]), ((0, 0), (depth, 0)), "edge")
            lagged = np.stack([channels[:, depth - k :][:, : y.shape[1]] for k in range(depth + 1)], 1)
            rows.append(np.vstack([lagged[0, 1:], np.ones(y.shape[1]), *lagged[1:], u[j]]))
        table = np.hstack(rows)
        gram = table @ table.T / table.shape[1]
        explained = np.linalg.cholesky(gram + 1e-12 * np.eye(len(gram)))[-1] ** 2
        # The outputs' own noise floor passes through the law's gains.
        gains = np.linalg.solve(gram[:-1, :-1] + 1e-12 * np.eye(len(gram) - 1), gram[:-1, -1])
        floor = 4 * log.floor**2 * (gains[-log.p * (depth + 1) :] ** 2).sum() + 1e-10
        if explained[-1] < min(floor, 1e-2 * explained[depth + 1 :].sum()):
            return True
    return False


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
    """The frequencies of the few sinusoids that u consists of, else NaN. The window hides a run's transient."""
    window, length = np.hanning(len(u)), scipy.fft.next_fast_len(16 * len(u), real=True)
    left = window * (u - u @ window / window.sum())
    power = np.sort(np.abs(scipy.fft.rfft(left)) ** 2)
    if not power[: -6 * MANY].sum() < _LEFT * power.sum():
        return [np.nan]
    omegas, total = [], left @ left
    while len(omegas) < MANY and left @ left > _LEFT * total:
        omegas.append(2 * np.pi / length * np.abs(scipy.fft.rfft(left * window, length)).argmax())
        phases = np.outer(np.arange(len(u)), omegas)
        basis = window[:, None] * np.c_[np.ones(len(u)), np.cos(phases), np.sin(phases)]
        left = window * u - basis @ np.linalg.lstsq(basis, window * u)[0]
    # Less than a period and a half is no sinusoid, but a step or a ramp.
    return omegas if left @ left <= _LEFT * total and min(omegas) * len(u) > 3 * np.pi else [np.nan]
