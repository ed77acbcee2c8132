"""Whether a log's inputs can tell anything of its plant."""

import numpy as np
import scipy.fft

from ..data.samples import Samples
from ..refusals import LearnStatus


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


def one_sinusoid(log: Samples, m: int) -> bool:
    """Whether an input is a sinusoid of one frequency, over more than a period, in every run."""

    def frequency(u: np.ndarray) -> float:
        u, length = u - u.mean(), scipy.fft.next_fast_len(8 * len(u), real=True)
        omega = 2 * np.pi / length * np.abs(scipy.fft.rfft(u * np.hanning(len(u)), length)).argmax()
        waves = np.vander(np.exp(1j * omega * np.arange(len(u))), 2)
        basis = np.c_[waves.real, waves[:, 0].imag]
        left = u - basis @ np.linalg.lstsq(basis, u)[0]
        return omega if left @ left < 0.03 * (u @ u) and omega * len(u) > 3 * np.pi else np.nan

    found = np.array([[frequency(u) for u in run.u[:m]] for run in log.liveliest(2**14).runs])
    return bool((np.ptp(found, axis=0) < 0.05 * found[0]).any())
