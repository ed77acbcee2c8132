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
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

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

    @property
    def of_the_plant(self) -> bool:
        """Whether it belongs to the plant itself, and not to the noises."""
        return self.kind < Kind.SENSOR and self.kind != Kind.ENTRY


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
        simulated: Whether that line carries the whole delayed output. Otherwise the measured one is read,
            which is more accurate in a clean log, but in a noisy one its noise passes for information.
    """

    blocks: dict[int, Block]
    values: dict[Parameter, float]
    hold: tuple[bool, ...]
    skip: int | None
    line: int = 0
    fixed: frozenset[Parameter] = frozenset()
    origin: bool = False
    simulated: bool = False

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
        """The fewest integrations from an input to its block's signal, counting poles below `rate`."""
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
    ) -> Model:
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
