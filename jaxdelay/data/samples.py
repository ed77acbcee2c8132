"""A log as a likelihood reads it: evenly spaced, in standard units, and no denser than its noise warrants."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .resampling import Stretch

# No sensor is taken to be better than this share of its channel's spread. A clean log would otherwise reward
# ever larger models for fitting its rounding and interpolation errors.
NOISE_FLOOR = 1e-4
# A longer log is averaged towards this many samples, as far as that loses nothing.
_AMPLE = 3000


class Run(NamedTuple):
    """One stretch of outputs `y` and inputs `u`. The measured loads follow the inputs."""

    y: Float[np.ndarray, "p samples"]
    u: Float[np.ndarray, "m samples"]


class Samples(NamedTuple):
    """Each channel is in units of its standard deviation, and time is in units of `time_unit`.

    Attributes:
        step: The interval between samples. The outputs move at rates near 1.
        holds: The readings that the log allows, the likelier first: whether each input is held.
        mean, scale: Of the outputs and then the inputs, in the log's units.
        factor: How many of the log's samples each sample averages.
        held: The likelier reading of the inputs before they were averaged.
        floor: The standard deviation of the seeded noise that was added to the outputs.
    """

    runs: list[Run]
    step: float
    holds: list[tuple[bool, ...]]
    mean: Float[np.ndarray, " channels"]
    scale: Float[np.ndarray, " channels"]
    time_unit: float
    factor: int
    held: tuple[bool, ...]
    floor: float

    @property
    def p(self) -> int:
        return len(self.runs[0].y)

    @property
    def m(self) -> int:
        return len(self.runs[0].u)

    @property
    def size(self) -> int:
        return sum(run.y.shape[1] for run in self.runs)

    @property
    def duration(self) -> float:
        """Of the longest run."""
        return self.step * max(run.y.shape[1] for run in self.runs)

    def output(self, i: int) -> Samples:
        """With only this output."""
        kept = np.r_[i, self.p : len(self.mean)]
        runs = [Run(run.y[i : i + 1], run.u) for run in self.runs]
        return self._replace(runs=runs, mean=self.mean[kept], scale=self.scale[kept])

    def liveliest(self, most: int) -> Samples:
        """At most this many samples, from where the inputs change most."""
        if self.size <= most:
            return self
        length = most // min(len(self.runs), 4)
        parts = [
            Run(y[:, k : k + length], u[:, k : k + length]) for y, u in self.runs for k in _cuts(y, length)
        ]
        parts.sort(key=lambda part: -np.abs(np.diff(part.u)).sum())
        kept = np.cumsum([part.y.shape[1] for part in parts]) <= most
        return self._replace(runs=parts[: kept.sum()])


def _cuts(y: np.ndarray, length: int) -> range:
    return range(0, max(y.shape[1] - length, 0) + 1, length)


def prepare(stretches: list[Stretch], dt: float, hold: bool | None, loads: int) -> Samples:
    """`hold` is what the user said of the inputs, of which the last `loads` are measured disturbances."""
    # A signal that jumps from sample to sample has 20 times the power in its fourth differences as in its
    # first.
    inputs = [np.pad(one.us.T, ((0, 0), (3, 0)), "edge") for one in stretches]
    rough = _power(inputs, 4) > 5 * _power(inputs, 1)
    m = len(rough) - loads
    readings = [hold] if hold is not None else [True, False] if rough[:m].any() else [False, True]
    holds = [(*[reading] * m, *rough[m:].tolist()) for reading in readings]
    runs = [Run(np.asarray(one.xs).T, np.where(holds[0], one.held, one.us).T) for one in stretches]
    factor, held = _harmless_factor([run.y for run in runs]), holds[0]
    if factor > 1:
        runs = [_averaged(run, factor, holds[0]) for run in runs if run.y.shape[1] >= 16 * factor]
        holds = [(True,) * len(rough)]

    channels = np.hstack([np.vstack(run) for run in runs])
    mean, scale, p = channels.mean(1), channels.std(1), len(runs[0].y)
    scale = np.where(scale > 1e-13 * np.abs(mean), scale, 1)
    rng = np.random.default_rng(0)
    runs = [Run(*np.split((np.vstack(run) - mean[:, None]) / scale[:, None], [p])) for run in runs]
    # Nor is a smooth input known better than the error of interpolating it.
    smooth = _power([run.u for run in runs], 4)[~np.array(holds[0])]
    floor = np.clip(0.02 * smooth.max(initial=0) ** 0.5, NOISE_FLOOR, 10 * NOISE_FLOOR)
    runs = [Run(y + floor * rng.standard_normal(y.shape), u) for y, u in runs]
    step = _typical_rate([run.y for run in runs])
    return Samples(runs, step, holds, mean, scale, factor * dt / step, factor, held, floor)


def _power(signals: list[np.ndarray], order: int) -> Float[np.ndarray, " channels"]:
    """The mean square of each channel's differences of this order."""
    differences = [np.diff(signal, order) for signal in signals]
    squares = np.sum([np.einsum("ct,ct->c", one, one) for one in differences], 0)
    return squares / sum(one.shape[1] for one in differences)


def _block_means(signal: np.ndarray, factor: int) -> np.ndarray:
    blocks = signal.shape[1] // factor
    return signal[:, : blocks * factor].reshape(len(signal), blocks, factor) @ np.full(factor, 1 / factor)


def _harmless_factor(ys: list[np.ndarray]) -> int:
    """The longest average over which no output bends by more than the noise that is left in it."""
    factor = 1
    if sum(y.shape[1] for y in ys) < 2 * _AMPLE:
        return factor
    noise, floor = _power(ys, 6) / math.comb(12, 6), (NOISE_FLOOR * np.hstack(ys).std(1)) ** 2
    while sum(y.shape[1] for y in ys) >= 2 * _AMPLE and (ys := [y for y in ys if y.shape[1] >= 64]):
        ys, noise = [_block_means(y, 2) for y in ys], noise / 2
        # White noise has six times its variance in the second differences.
        if (_power(ys, 2) - 6 * noise > noise + floor).any():
            break
        factor *= 2
    return factor


def _averaged(run: Run, factor: int, hold: tuple[bool, ...]) -> Run:
    """The outputs' means over blocks, and the inputs' means from the middle of one block to the next.

    A block is added in front, so that an input which steps on the second row keeps its first value.
    """
    y = _block_means(run.y, factor)
    u = np.pad(run.u, ((0, 0), (factor // 2 + 1, factor)), "edge")
    u = np.where(np.array(hold)[:, None], (u[:, 1:] + u[:, :-1]) / 2, u[:, 1:])
    u = np.hstack([run.u[:, :1], _block_means(u, factor)[:, : y.shape[1] + 1]])
    return Run(np.hstack([y[:, :1], y[:, :1], y]), u)


def pull_back(log: Samples, gradients: list[Run], stretches: list[Stretch]) -> list[Run]:
    """Derivatives in the log's samples as derivatives in those of the stretches that `prepare` was given."""
    pulled, remaining, factor = [], iter(gradients), log.factor
    for stretch in stretches:
        y, u = np.zeros(stretch.xs.T.shape), np.zeros(stretch.us.T.shape)
        if factor == 1:
            y, u = next(remaining)
        elif y.shape[1] >= 16 * factor:
            by_y, by_u = next(remaining)
            spread = np.repeat(by_y[:, 2:], factor, 1) / factor
            y[:, : spread.shape[1]], u[:, 0] = spread, by_u[:, 0]
            y[:, :factor] += by_y[:, :2].sum(1, keepdims=True) / factor
            for row, spread, held in zip(
                u, np.repeat(by_u[:, 1:], factor, 1) / factor, log.held, strict=True
            ):
                for shift in 0, held:
                    times = np.clip(np.arange(len(spread)) - factor // 2 - shift, 0, len(row) - 1)
                    row += np.bincount(times, spread, len(row)) / 2
        pulled.append(Run(y / log.scale[: log.p, None], u / log.scale[log.p :, None]))
    return pulled


def _typical_rate(ys: list[np.ndarray]) -> float:
    """The outputs' root-mean-square frequency, per sample, from averages that suppress their noise."""
    factor = 1
    while (change := _power(ys, 1)).max() < 0.05 or (_power(ys, 2) > change).any():
        if not (ys := [_block_means(y, 2) for y in ys if y.shape[1] >= 32]):
            break
        factor *= 2
        if change.min() > 0.5:
            break
    return min(max(math.sqrt(change.mean()), 0.1) / factor, 1.0)
