"""The family of models: linear delay equations in observer form, with their disturbances.

Each output is the sum of some blocks. A block of order n with the signal z is the equation

    (sⁿ + Σ a_k sᵏ) z = Σ b sᵏ u(t - tau) + Σ c sᵏ y(t - tau) + disturbances,

where y is an output without its sensor noise. A block for each input and output makes a transfer matrix with
a dead time in each element. One block for each output, fed by the others, makes a plant with shared states.
A disturbance is white noise, as it is or through a shaping filter of order one or two.

A model is a dict from parameters to numbers, so that a change of structure is an edit of that dict.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float

from ..linear.basis import Legendre
from ..linear.discrete import Stack
from ..linear.lifting import transport

NONE = -1
WITH_INPUT = -2


class Kind(enum.IntEnum):
    """What a parameter is. From SENSOR on, the model holds its logarithm."""

    DENOMINATOR = 0  # a_k
    INPUT = 1  # b
    OUTPUT = 2  # c
    ENTRY = 3  # how a disturbance enters, other than where its SIZE says
    DELAY = 4
    SENSOR = 5  # the variance of an output's noise, relative to the first output's
    SIZE = 6  # a disturbance's amplitude
    RATE = 7  # the pole of its shaping filter, or the natural frequency
    DAMPING = 8  # twice the decay rate of a shaping filter of order two


class Parameter(NamedTuple):
    """`signal` numbers an input, an output, a delay or a disturbance. It enters `block` times s^`power`.

    A disturbance whose SIZE has no block adds to the output with the number `power`. One whose `delay` is
    WITH_INPUT is a load: it enters its block as the input with the number `power` does.
    """

    kind: Kind
    block: int = NONE
    signal: int = NONE
    power: int = 0
    delay: int = NONE


class Block(NamedTuple):
    output: int
    order: int


@dataclasses.dataclass(frozen=True)
class Model:
    """A structure with its parameters.

    Attributes:
        hold: Whether each input is held between samples.
        skip: How many samples of each run are left out, since the inputs before it are unknown. With None
            each run starts at rest, so its past is known.
        origin: Whether the plant can rest with every channel at zero, which is then where a run at rest
            starts. Otherwise each run has offsets of its own.
        line: Legendre functions in the likelihood's delay line for a state delay.
        fixed: Parameters that are given and not estimated.
    """

    blocks: dict[int, Block]
    values: dict[Parameter, float]
    hold: tuple[bool, ...]
    skip: int | None
    line: int = 0
    fixed: frozenset[Parameter] = frozenset()
    origin: bool = False

    @property
    def order(self) -> int:
        return sum(block.order for block in self.blocks.values())

    @property
    def p(self) -> int:
        return 1 + max(block.output for block in self.blocks.values())

    @property
    def free(self) -> list[Parameter]:
        return [key for key in self.values if key not in self.fixed]

    @property
    def whole_state(self) -> bool:
        """Whether the outputs are the states."""
        return self.order == self.p and not any(key.power for key in self.of(Kind.OUTPUT))

    def relative_degree(self, rate: float = np.inf) -> int:
        """The fewest integrations between an input and its block's signal, counting poles slower than `rate`."""
        poles = {b: (np.abs(np.roots(self.denominator(b))) < rate).sum() for b in self.blocks}
        return min((int(poles[key.block]) - key.power for key in self.of(Kind.INPUT)), default=0)

    @property
    def imitates(self) -> bool:
        """Whether an input has as many zeros as it can, as in a rational approximation to something else."""
        return self.relative_degree() == 1 and any(key.power for key in self.of(Kind.INPUT))

    @property
    def state_delays(self) -> set[int]:
        """Their numbers."""
        return {key.delay for key in self.of(Kind.OUTPUT)} - {NONE}

    @property
    def is_plain(self) -> bool:
        """Whether it has at most four poles and zeros for each output. More suggest an approximation."""
        return self.order + max((key.power for key in self.of(Kind.INPUT)), default=0) <= 4 * self.p

    def reaches(self) -> Bool[np.ndarray, "p inputs"]:
        """Which inputs move which outputs, at once or by way of other outputs."""
        direct, among = np.zeros((self.p, len(self.hold)), bool), np.eye(self.p, dtype=bool)
        for key in self.of(Kind.INPUT, Kind.OUTPUT):
            (direct if key.kind == Kind.INPUT else among)[self.blocks[key.block].output, key.signal] = True
        return np.linalg.matrix_power(among, self.p) @ direct

    def of(self, *kinds: Kind, block: int | None = None) -> list[Parameter]:
        return [key for key in self.values if key.kind in kinds and block in (None, key.block)]

    def delay(self, number: int) -> float:
        return 0.0 if number == NONE else self.values[Parameter(Kind.DELAY, signal=number)]

    @property
    def longest_delay(self) -> float:
        return max((self.values[key] for key in self.of(Kind.DELAY)), default=0.0)

    def denominator(self, block: int) -> Float[np.ndarray, " order+1"]:
        """Highest power first, as NumPy has it."""
        powers = range(self.blocks[block].order)[::-1]
        return np.array(
            [1, *(self.values.get(Parameter(Kind.DENOMINATOR, block, power=k), 0) for k in powers)]
        )

    def unused(self, kind: Kind) -> int:
        """A number for a new delay or disturbance."""
        return 1 + max((key.signal for key in self.of(kind)), default=NONE)

    def edited(
        self,
        changes: dict[Parameter, float] | None = None,
        without: Iterable[Parameter] = (),
        **fields: object,
    ) -> "Model":
        """With these changes, less whatever they leave without an effect."""
        gone = set(without)
        values = {key: value for key, value in self.values.items() if key not in gone} | (changes or {})
        inputs = {(key.block, key.signal) for key in values if key.kind == Kind.INPUT}
        values = {
            key: value
            for key, value in values.items()
            if key.delay != WITH_INPUT or (key.block, key.power) in inputs
        }
        model = dataclasses.replace(self, values=values, **fields)  # type: ignore[arg-type]
        driven = {key.block for key in model.of(Kind.INPUT, Kind.OUTPUT, Kind.SIZE)}
        lively = {model.blocks[b].output for b in driven if b in model.blocks}
        blocks = {b: one for b, one in model.blocks.items() if b in driven or one.output not in lively}
        values = {key: value for key, value in values.items() if key.block == NONE or key.block in blocks}
        # An output that nothing moves keeps one state, whose pole the log cannot tell.
        idle = {Parameter(Kind.DENOMINATOR, b) for b in blocks.keys() - driven}
        blocks |= {key.block: Block(blocks[key.block].output, 1) for key in idle}
        values = {
            key: value for key, value in values.items() if key.block == NONE or key.block in driven
        } | dict.fromkeys(sorted(idle), 1.0)
        fixed = frozenset(idle | {key for key in model.fixed if key.kind == Kind.DELAY})
        sources = {key.signal for key in values if key.kind == Kind.SIZE}
        in_use = dict.fromkeys((Kind.ENTRY, Kind.RATE, Kind.DAMPING), sources)
        in_use[Kind.DELAY] = {key.delay for key in values}
        values = {
            key: value for key, value in values.items() if key.signal in in_use.get(key.kind, [key.signal])
        }
        return dataclasses.replace(model, blocks=blocks, values=values, fixed=fixed)


def side_by_side(rows: list[Model], variances: list[float]) -> Model:
    """One model from a model of each output, whose sensors have these variances."""
    blocks: dict[int, Block] = {}
    values: dict[Parameter, float] = {}
    fixed = set()
    for i, (row, variance) in enumerate(zip(rows, variances, strict=True)):
        first, louder = 1000 * i, np.log(variance / variances[0])
        blocks |= {first + b: Block(i, block.order) for b, block in row.blocks.items()}
        values |= {Parameter(Kind.SENSOR, signal=i): louder} if i else {}
        for key, value in row.values.items():
            white = Parameter(Kind.RATE, signal=key.signal) not in row.values
            if key.kind == Kind.SIZE:
                value += louder / 2
            elif key.kind == Kind.ENTRY and white:
                value *= np.exp(louder / 2)
            shift = {Kind.DENOMINATOR: 0, Kind.INPUT: 0, Kind.OUTPUT: i}.get(key.kind, first)
            block, delay = (k if k < 0 else first + k for k in (key.block, key.delay))
            power = i if key.kind == Kind.SIZE and key.block == NONE else key.power
            moved = Parameter(key.kind, block, key.signal + shift, power, delay)
            values[moved] = value
            fixed |= {moved} if key in row.fixed else set()
    skip = max((row.skip for row in rows if row.skip is not None), default=None)
    return Model(blocks, values, rows[0].hold, skip, max(row.line for row in rows), frozenset(fixed))


class Matrices(NamedTuple):
    """x' = A x + B v + E w and y = C x + noise, where v holds the delayed signals of `StateSpace.paths`.

    w is white noise of unit intensity, and `sensors` are the variances of the outputs' noise.
    """

    A: Stack
    B: Stack
    E: Stack
    C: Stack
    sensors: Float[np.ndarray, "stack p"]
    delays: Float[np.ndarray, "stack paths"]


class StateSpace:
    """From a stack of parameter vectors of one structure to their matrices.

    The states are the blocks', then the shaping filters', then the delay lines'. A delayed output is a path,
    like a delayed input. With `lines`, that path carries the measured output, and a delay line adds what the
    output without noise differs by. The line is only an approximation, but so it acts on a small signal.
    """

    def __init__(self, model: Model, lines: bool = True):
        self.keys = keys = list(model.values)
        p, sources = model.p, [key.signal for key in model.of(Kind.SIZE)]
        filters = [key.signal for key in model.of(Kind.RATE, Kind.DAMPING)]
        reads = list(
            dict.fromkeys((key.kind, key.signal, key.delay) for key in model.of(Kind.INPUT, Kind.OUTPUT))
        )
        delayed = [read for read in reads if read[0] == Kind.OUTPUT and read[2] != NONE]
        self.paths = [read for read in reads if read[0] == Kind.INPUT] + delayed
        self.paths += list(dict.fromkeys((kind, signal, NONE) for kind, signal, _ in delayed if lines))
        sizes = {("block", b): block.order for b, block in model.blocks.items()}
        sizes |= {("filter", s): filters.count(s) for s in sources}
        sizes |= {("line", read): model.line for read in delayed if lines}  # type: ignore[misc]
        at = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
        self.d = d = sum(sizes.values())
        self.n = model.order
        # Rows are [x', y], and columns [x, y, v, w]. The last pattern is the constant one.
        self.columns = d + p, d + p + len(self.paths)
        patterns = np.zeros((len(keys) + 1, d + p, self.columns[1] + len(sources)))
        self.loads: list[tuple[slice, int, list[int]]] = []
        index = {key: k for k, key in enumerate(keys)}

        for b, (output, order) in model.blocks.items():
            first = at["block", b]
            patterns[-1, d + output, first] = 1
            patterns[-1, first : first + order - 1, first + 1 : first + order] = np.eye(order - 1)

        def line(read: tuple) -> np.ndarray:
            """The rows over all columns that give the flow of this read's delay line, and then its outflow."""
            rows, table = np.zeros((model.line + 1, patterns.shape[2])), _line(model.line)
            rows[:, d + read[1]], rows[:, at["line", read] + np.arange(model.line)] = (
                table[:, 0],
                table[:, 1:],
            )
            rows[:, d + p + self.paths.index((*read[:2], NONE))] = -table[:, 0]
            return rows

        for read in delayed if lines else []:
            flow = patterns[index[Parameter(Kind.DELAY, signal=read[2])]]
            flow[at["line", read] + np.arange(model.line)] = line(read)[:-1]
        for (kind, b, signal, power, delay), pattern in zip(keys, patterns, strict=False):
            row = d + power
            if b != NONE:
                output, order = model.blocks[b]
                row = d + output if power == order else at["block", b] + order - 1 - power
            if kind == Kind.DENOMINATOR:
                pattern[row, at["block", b]] = -1
            elif kind == Kind.OUTPUT and delay == NONE:
                pattern[row, d + signal] = 1
            elif (read := (kind, signal, delay)) in self.paths:
                pattern[row] = line(read)[-1] if lines and read in delayed else 0
                pattern[row, d + p + self.paths.index(read)] = 1
            elif kind not in (Kind.DELAY, Kind.SENSOR):
                first, order = at["filter", signal], sizes["filter", signal]
                last, white = first + order - 1, self.columns[1] + sources.index(signal)
                if kind == Kind.ENTRY or not order:
                    pattern[row, first if order else white] = 1
                elif delay == WITH_INPUT:
                    pattern[last, white], rows = (
                        1,
                        slice(at["block", b], at["block", b] + model.blocks[b].order),
                    )
                    own = [d + p + k for k, path in enumerate(self.paths) if path[:2] == (Kind.INPUT, power)]
                    self.loads.append((rows, first, own))
                elif kind == Kind.SIZE:
                    pattern[last, white] = patterns[-1, row, first] = 1
                elif kind == Kind.DAMPING or order == 1:
                    pattern[last, last] = -1
                else:
                    pattern[first, last], pattern[last, first] = 1, -1

        self.shape, self.patterns = patterns.shape[1:], patterns.reshape(len(patterns), -1)
        kinds = np.array([key.kind for key in keys])
        self.logarithms = np.flatnonzero(kinds >= Kind.SENSOR)
        self.lags = np.flatnonzero(kinds == Kind.DELAY)
        self.sensors = [index.get(Parameter(Kind.SENSOR, signal=i), -1) for i in range(p)]
        self.delays = [index.get(Parameter(Kind.DELAY, signal=read[2]), -1) for read in self.paths]
        self.passes_through = patterns[:, d:, d : d + p].any()

    def __call__(self, theta: Float[np.ndarray, "stack parameters"]) -> Matrices:
        """`theta` is in the order of `keys`."""
        theta = np.hstack([theta, np.zeros((len(theta), 1))])
        factors, (v, w), d = theta.copy(), self.columns, self.d
        factors[:, -1], factors[:, self.logarithms] = 1, np.exp(theta[:, self.logarithms])
        factors[:, self.lags] = 1 / np.maximum(theta[:, self.lags], 1e-30)
        table = (factors @ self.patterns).reshape(-1, *self.shape)
        # A disturbance that adds to an output is not seen by the blocks.
        C, n = table[:, d:, :d], self.n
        if self.passes_through:
            C[..., :n] = np.linalg.solve(np.eye(v - d) - table[:, d:, d:v], C[..., :n])
        A = table[:, :d, :d].copy()
        A[..., :n] += table[:, :d, d:v] @ C[..., :n]
        for rows, column, paths in self.loads:
            A[:, rows, column] += table[:, rows, paths].sum(-1)
        return Matrices(
            A, table[:, :d, v:w], table[:, :d, w:], C, factors[:, self.sensors], theta[:, self.delays]
        )


@functools.cache
def _line(size: int) -> Float[np.ndarray, "size+1 1+size"]:
    """A unit delay by the Legendre tau method: the rows over [inflow, states] of its flow and its outflow."""
    return np.vstack(transport(Legendre(np.ones(1), size), np.ones(1)))


def modes(model: Model) -> tuple[Complex[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The plant's poles, and the sizes of their residues from the inputs to the outputs."""
    space = StateSpace(model)
    A, B, _, C, _, _ = space(np.array([list(model.values.values())]))
    own = np.r_[: space.n, space.n + len(model.of(Kind.RATE, Kind.DAMPING)) : space.d]
    poles, vectors = np.linalg.eig(A[0][np.ix_(own, own)])
    inputs = B[0][own][:, [kind == Kind.INPUT for kind, _, _ in space.paths]]
    reach = np.linalg.solve(vectors + 1e-14 * np.eye(len(poles)), inputs)
    return poles, np.linalg.norm(reach, axis=1) * np.linalg.norm(C[0][:, own] @ vectors, axis=0)
