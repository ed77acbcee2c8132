"""Plants to try things on, each with its weights and a stabilising first gain."""

from typing import Any, NamedTuple

import numpy as np

from . import checks
from .linear.plant import DelaySystem


class Example(NamedTuple):
    plant: DelaySystem
    Q: np.ndarray
    R: np.ndarray
    initial: np.ndarray


def turning(force: Any, tau: Any = 1.3) -> DelaySystem:
    """A cutting tool, 2 x'' + 0.2 x' + 10 x = force * (x(t - tau) - x) + u, with the state (x, x')."""
    mass, damping, stiffness = 2.0, 0.2, 10.0
    A = [[0.0, 1.0], [-(stiffness + force) / mass, -damping / mass]]
    return DelaySystem(A, [0.0, 1 / mass], tau=tau, Ad=[[0.0, 0.0], [force / mass, 0.0]])


def cutting() -> Example:
    """Metal cutting. The delay, weights and first gain are the paper's; the rest is this project's choice."""
    return Example(turning(1.0), 100 * np.eye(2), np.eye(1), np.array([[1.74, 3.92]]))


def chatter() -> Example:
    """A deeper cut, which is unstable without control."""
    return Example(turning(8.0), 100 * np.eye(2), np.eye(1), np.array([[6.98, 17.91]]))


def platoon(drivers: int = 1) -> Example:
    """An automated car behind human drivers who react after 1.2 s. The numbers are this project's choice.

    Each vehicle has two states, its errors in headway and in speed, and the automated car comes last.
    """
    n = 2 * checks.count("drivers", drivers, 100) + 2
    A = np.kron(np.eye(drivers + 1), [[0, -1], [0, 0]]) + np.kron(np.eye(drivers + 1, k=-1), [[0, 1], [0, 0]])
    Ad = np.zeros((n, n))
    Ad[:-2, :-2] = np.kron(np.eye(drivers), np.array([[0, 0], [0.15708, -0.3]]))
    Ad[:-2, :-2] += np.kron(np.eye(drivers, k=-1), np.diag([0, 0.2]))
    initial = np.zeros((1, n))
    initial[0, -4:] = -0.0897, -0.2772, -0.3, 0.5196
    Q = np.diag([1.0] * (n - 2) + [10.0, 10.0])
    return Example(DelaySystem(A, np.eye(n)[-1], tau=1.2, Ad=Ad), Q, np.eye(1), initial)
