"""A model's continuous state-space matrices, for a stack of parameter vectors at once."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ..linear.basis import Legendre
from ..linear.discrete import Stack
from ..linear.lifting import transport
from .model import NONE, WITH_INPUT, Kind, Model, Parameter


class Matrices(NamedTuple):
    """x' = A x + B v + E w and y = C x + noise, where v holds the signals of `StateSpace.paths`.

    w is white noise of unit intensity, and `sensors` are the variances of the outputs' noise.
    """

    A: Stack
    B: Stack
    E: Stack
    C: Stack
    sensors: Float[np.ndarray, "stack p"]
    delays: Float[np.ndarray, "stack paths"]


class Read(NamedTuple):
    """An input or an output, after the delay with this number."""

    kind: Kind
    signal: int
    delay: int


class StateSpace:
    """The matrices are linear in each parameter, its exponential or its reciprocal: a sum of fixed patterns.

    The states are the blocks' n, then the shaping filters', then the delay lines'. A delayed output is a
    path, like a delayed input. With `lines`, that path carries the measured output, and a delay line adds
    what the output without noise differs by. The line is only an approximation, but so it acts on a small
    signal.
    """

    def __init__(self, model: Model, lines: bool = True):
        self.model, self.keys, self.n, self.p = model, list(model.values), model.order, model.p
        terms = model.of(Kind.INPUT, Kind.OUTPUT)
        reads = list(dict.fromkeys(Read(key.kind, key.signal, key.delay) for key in terms))
        delayed = [read for read in reads if read.kind == Kind.OUTPUT and read.delay != NONE]
        self.lines = delayed if lines else []
        undelayed = dict.fromkeys(read._replace(delay=NONE) for read in self.lines)
        self.paths = [*(read for read in reads if read.kind == Kind.INPUT), *delayed, *undelayed]
        self.sources = [key.signal for key in model.of(Kind.SIZE)]

        poles = [key.signal for key in model.of(Kind.RATE, Kind.DAMPING)]
        self.d = 0
        self.blocks = {b: self._states(block.order) for b, block in model.blocks.items()}
        self.filters = {source: self._states(poles.count(source)) for source in self.sources}
        self.line_states = {read: self._states(model.line) for read in self.lines}

        # A table's rows are [x', y], and its columns [x, y, v, w]. The last pattern is the constant one.
        self.v = self.d + self.p
        self.w = self.v + len(self.paths)
        self.patterns = np.zeros((len(self.keys) + 1, self.v, self.w + len(self.sources)))
        self.loads: list[tuple[range, int, list[int]]] = []
        self._draw()

        index, kinds = {key: k for k, key in enumerate(self.keys)}, np.array([key.kind for key in self.keys])
        self.logarithms, self.lags = np.flatnonzero(kinds >= Kind.SENSOR), np.flatnonzero(kinds == Kind.DELAY)
        self.sensors = [index.get(Parameter(Kind.SENSOR, signal=i), -1) for i in range(self.p)]
        self.delays = [index.get(Parameter(Kind.DELAY, signal=read.delay), -1) for read in self.paths]
        self.passes_through = self.patterns[:, self.d :, self.d : self.v].any()

    def _states(self, count: int) -> range:
        self.d += count
        return range(self.d - count, self.d)

    def _draw(self) -> None:
        constant = self.patterns[-1]
        for b, states in self.blocks.items():
            constant[self.d + self.model.blocks[b].output, states[0]] = 1
            constant[states[:-1], states[1:]] = 1
        for key, pattern in zip(self.keys, self.patterns, strict=False):
            read = Read(key.kind, key.signal, key.delay)
            if key.kind == Kind.DENOMINATOR:
                pattern[self._row(key), self.blocks[key.block][0]] = -1
            elif key.kind == Kind.OUTPUT and key.delay == NONE:
                pattern[self._row(key), self.d + key.signal] = 1
            elif read in self.paths:
                pattern[self._row(key)] = self._line(read)[-1] if read in self.lines else 0
                measured = not (read in self.lines and self.model.simulated)
                pattern[self._row(key), self.v + self.paths.index(read)] = measured
            elif key.kind == Kind.DELAY:
                for read in self.lines:
                    pattern[self.line_states[read]] = self._line(read)[:-1] * (read.delay == key.signal)
            elif key.kind != Kind.SENSOR:
                self._draw_disturbance(key, pattern)

    def _draw_disturbance(self, key: Parameter, pattern: np.ndarray) -> None:
        states, white = self.filters[key.signal], self.w + self.sources.index(key.signal)
        if key.kind == Kind.ENTRY or not states:
            pattern[self._row(key), states[0] if states else white] = 1
        elif key.delay == WITH_INPUT:
            pattern[states[-1], white] = 1
            own = [self.v + k for k, read in enumerate(self.paths) if read[:2] == (Kind.INPUT, key.power)]
            self.loads.append((self.blocks[key.block], states[0], own))
        elif key.kind == Kind.SIZE:
            pattern[states[-1], white] = self.patterns[-1, self._row(key), states[0]] = 1
        elif key.kind == Kind.DAMPING or len(states) == 1:
            pattern[states[-1], states[-1]] = -1
        else:
            pattern[states, states[::-1]] = 1, -1

    def _row(self, key: Parameter) -> int:
        """Where a term enters. One of the block's own degree passes straight to the output."""
        if key.block == NONE:
            return self.d + key.power
        output, order = self.model.blocks[key.block]
        return self.d + output if key.power == order else self.blocks[key.block][-1 - key.power]

    def _line(self, read: Read) -> np.ndarray:
        """The rows that give the flow of a unit delay line, and then its outflow."""
        table = _unit_line(self.model.line)
        rows = np.zeros((len(table), self.patterns.shape[2]))
        rows[:, [self.d + read.signal, *self.line_states[read]]] = table
        rows[:, self.v + self.paths.index(read._replace(delay=NONE))] = -table[:, 0] * (
            not self.model.simulated
        )
        return rows

    def __call__(self, theta: Float[np.ndarray, "stack parameters"] | None = None) -> Matrices:
        """`theta` is in the order of `keys`. By default it holds the model's own values."""
        theta = np.array([list(self.model.values.values())]) if theta is None else theta
        theta, n, d, v, w = np.hstack([theta, np.zeros((len(theta), 1))]), self.n, self.d, self.v, self.w
        factors = theta.copy()
        factors[:, -1], factors[:, self.logarithms] = 1, np.exp(theta[:, self.logarithms])
        factors[:, self.lags] = 1 / np.maximum(theta[:, self.lags], 1e-30)
        table = (factors @ self.patterns.reshape(len(self.patterns), -1)).reshape(len(theta), v, -1)
        A, C = table[:, :d, :d].copy(), table[:, d:, :d]
        # The blocks read each other's outputs, but not a disturbance that adds to those.
        if self.passes_through:
            C[..., :n] = np.linalg.solve(np.eye(self.p) - table[:, d:, d:v], C[..., :n])
        A[..., :n] += table[:, :d, d:v] @ C[..., :n]
        for rows, column, paths in self.loads:
            A[:, rows, column] += table[:, rows][..., paths].sum(-1)
        sensors, delays = factors[:, self.sensors], theta[:, self.delays]
        return Matrices(A, table[:, :d, v:w], table[:, :d, w:], C, sensors, delays)


@functools.cache
def _unit_line(size: int) -> Float[np.ndarray, "size+1 1+size"]:
    """By the Legendre tau method, as rows over [inflow, states]."""
    one: Any = np.ones(1)
    return np.vstack(transport(Legendre(one, size), one))


def modes(model: Model) -> tuple[Complex[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The plant's poles, and the sizes of their residues from the inputs to the outputs."""
    space = StateSpace(model)
    A, B, _, C, _, _ = (stack[0] for stack in space())
    own = [k for states in (range(space.n), *space.line_states.values()) for k in states]
    poles, vectors = np.linalg.eig(A[np.ix_(own, own)])
    inputs = B[own][:, [read.kind == Kind.INPUT for read in space.paths]]
    reach = np.linalg.solve(vectors + 1e-14 * np.eye(len(poles)), inputs)
    return poles, np.linalg.norm(reach, axis=1) * np.linalg.norm(C[:, own] @ vectors, axis=0)
