"""First guesses, by linear regression on state-variable filters, at every whole-sample delay at once.

The likelihood has many local minima in a delay, so this scan is what makes the search global. The filter
1 / (δ + rate)ⁿ, with δ the forward difference, is strictly causal. So each regression is itself a predictor:
an ARMAX model whose observer poles all lie at `rate`, and its residual ranks it fairly under feedback.
"""

import copy
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.signal
from jaxtyping import Float

from ..data.samples import Samples
from .model import NONE, Block, Kind, Model, Parameter


class Term(NamedTuple):
    """An input or an output in a regression, times each power of δ up to `degree`, `lag` samples late."""

    kind: Kind
    signal: int
    degree: int
    lag: int = 0


class Equation(NamedTuple):
    """One output's regression. With `drift` both sides are differenced, as a random-walk load calls for."""

    output: int
    order: int
    rate: float
    drift: bool
    terms: tuple[Term, ...]
    weights: Float[np.ndarray, " regressors"] = np.zeros(0)
    criterion: float = math.inf


class Regressions:
    """The regressions of one log, with delays of up to `most` samples, without each run's first `skip`."""

    def __init__(self, log: Samples, most: int, skip: int, undelayed: tuple[int, ...]):
        self.log, self.most, self.skip, self.undelayed = log, most, skip, undelayed
        lengths = [run.y.shape[1] for run in log.runs]
        self.mask = np.concatenate([np.arange(-most, length) >= skip for length in lengths]) * 1.0
        self.length = scipy.fft.next_fast_len(len(self.mask), real=True)
        self.mask_spectrum = scipy.fft.rfft(self.mask, self.length)
        self.nuisance = self.mask[None]
        self.chains: dict[tuple[int, float], list[np.ndarray]] = {}

    def with_sinusoid(self, omega: float) -> Regressions:
        """Regressions that allow for a sinusoid of this frequency in the outputs."""
        other, phase = copy.copy(self), omega * self.log.step * np.arange(len(self.mask))
        other.nuisance = np.vstack([self.mask, np.cos(phase), np.sin(phase)])
        return other

    @property
    def rates(self) -> list[float]:
        """The filters' poles, per sample, from the outputs' own rate to a dead-beat observer's."""
        return sorted({min(self.log.step * 3.0**k, 1.0) for k in range(4)})

    def _chain(self, channel: int, rate: float, length: int) -> np.ndarray:
        """The channel after 0, 1, ... `length` equal lags. `most` copies of a run's first value lead it."""
        p = self.log.p
        rows = [run.y[channel] if channel < p else run.u[channel - p] for run in self.log.runs]
        if (channel, rate) not in self.chains:
            self.chains[channel, rate] = [
                np.concatenate([np.r_[np.full(self.most, row[0]), row] for row in rows])
            ]
        chain, ends = self.chains[channel, rate], np.cumsum([self.most + len(row) for row in rows])
        while len(chain) <= length:
            parts = [chain[-1][end - self.most - len(row) : end] for row, end in zip(rows, ends, strict=True)]
            lagged = [scipy.signal.lfilter([0, rate], [1, rate - 1], part, zi=part[:1])[0] for part in parts]
            chain.append(np.concatenate(lagged))
        return np.array(chain[: length + 1])

    def _filtered(self, equation: Equation, term: Term) -> Float[np.ndarray, "powers samples"]:
        """(δ / rate)ᵏ through the filter. It is advanced as far as stays causal."""
        length = equation.order + equation.drift
        chain = self._chain(term.signal + self.log.p * (term.kind == Kind.INPUT), equation.rate, length)
        rows = _binomials(length)[equation.drift : equation.drift + term.degree + 1] @ chain
        return _shifted(rows, term.lag - _lead(equation, term))

    def _columns(self, equation: Equation) -> list[np.ndarray]:
        """The regressors of the output's own past, of each term and of the offsets, and then the target."""
        own = self._filtered(equation, Term(Kind.OUTPUT, equation.output, equation.order))
        return [
            -own[:-1],
            *(self._filtered(equation, term) for term in equation.terms),
            self.nuisance,
            own[-1],
        ]

    def gains(self, equation: Equation, terms: tuple[Term, ...]) -> Float[np.ndarray, " lags"]:
        """The share of the equation's residual that these further terms explain, at each common lag."""
        moving = np.vstack([self._filtered(equation, term._replace(lag=0)) for term in terms])
        return self._gains(np.vstack(self._columns(equation)) * self.mask, moving)

    def solve(self, equation: Equation) -> Equation:
        rows = np.vstack(self._columns(equation)) * self.mask
        gram = _ridged(rows @ rows.T)
        weights = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        left, count = max(gram[-1, -1] - gram[-1, :-1] @ weights, 1e-300), self.mask.sum()
        criterion = count * math.log(left / count) + len(weights) * math.log(count)
        return equation._replace(weights=weights[: -len(self.nuisance)], criterion=criterion)

    def _gains(self, fixed: np.ndarray, moving: np.ndarray) -> Float[np.ndarray, " lags"]:
        """How much of the last of `fixed` the rows `moving` explain beyond the others, at each lag."""
        orthonormal = np.linalg.inv(np.linalg.cholesky(_ridged(fixed @ fixed.T))) @ fixed
        i, j = np.triu_indices(len(moving))
        spectra = scipy.fft.rfft(np.vstack([orthonormal, moving, moving[i] * moving[j]]), self.length)
        left, right, squares = np.split(spectra, [len(fixed), len(fixed) + len(moving)])
        products = np.vstack([*(left[:, None] * right.conj()), self.mask_spectrum * squares.conj()])
        lagged = scipy.fft.irfft(products, self.length)[:, : self.most + 1].T
        cross = lagged[:, : -len(i)].reshape(-1, len(fixed), len(moving))
        gram = np.empty((len(cross), len(moving), len(moving)))
        gram[:, i, j] = gram[:, j, i] = lagged[:, -len(i) :]
        gram += np.diag(1e-9 * (moving**2).sum(1) + 1e-30) - cross[:, :-1].mT @ cross[:, :-1]
        return (cross[:, -1:] @ np.linalg.solve(gram, cross[:, -1:].mT))[:, 0, 0]

    def scanned(self, equation: Equation) -> Equation:
        """With the best lag for each input in turn."""
        terms = list(equation.terms)
        for k, term in enumerate(terms):
            if term.kind == Kind.INPUT and term.signal not in self.undelayed:
                others = equation._replace(terms=(*terms[:k], *terms[k + 1 :]))
                terms[k] = term._replace(lag=int(self.gains(others, (term,)).argmax()))
        return self.solve(equation._replace(terms=tuple(terms)))

    def state_lags(self, equations: list[Equation], past: tuple[Term, ...]) -> dict[int, float]:
        """Lags at which the outputs' `past` explains much, each with the deviance that it saves.

        The shortest lags always seem to, since they average the sensors' noise. So what counts are the peaks.
        """
        found: dict[int, float] = {}
        for rate, drift in itertools.product(self.rates[:3], (False, True)):
            shares = [self.gains(one._replace(rate=rate, drift=drift), past) for one in equations]
            saved = -self.mask.sum() * np.log(np.clip(1 - np.array(shares), 1e-12, 1)).sum(0)
            peaks, sizes = scipy.signal.find_peaks(saved, prominence=0)
            clear = np.where(peaks > max(3, 0.3 / self.log.step), sizes["prominences"], 0)
            for k in np.argsort(-clear)[:2]:
                if clear[k] > 0:
                    near = next(
                        (lag for lag in found if abs(lag - peaks[k]) < 0.3 / self.log.step), int(peaks[k])
                    )
                    found[near] = max(found.get(near, 0), clear[k])
        return found

    def best_filter(self, equation: Equation) -> Equation:
        """The best rate and kind of noise. The delays are scanned for every rate, from the last one's."""
        found = []
        for rate in self.rates:
            equation = self.scanned(equation._replace(rate=rate, drift=True))
            found += [equation, self.solve(equation._replace(drift=False))]
        return self.scanned(min(found, key=lambda one: one.criterion))


def _lead(equation: Equation, term: Term) -> int:
    return equation.order - 1 - term.degree if term.kind == Kind.INPUT else 0


def _shifted(rows: np.ndarray, lag: int) -> np.ndarray:
    return np.concatenate([rows[:, -lag:], rows[:, :-lag]], 1) if lag else rows


def _ridged(gram: np.ndarray) -> np.ndarray:
    return gram + np.diag(1e-13 * gram.diagonal() + 1e-30)


@functools.cache
def _binomials(length: int) -> np.ndarray:
    """Row k holds the coefficients of (1 - L)ᵏ L^(length - k) in the powers of a lag L."""
    rows = range(length + 1)
    return np.array(
        [[0] * (length - k) + [(-1) ** i * math.comb(k, i) for i in range(k + 1)] for k in rows], float
    )


def as_model(
    equations: list[Equation], regressions: Regressions, *, separate: bool, at_sensor: bool = False
) -> Model:
    """The continuous model of a regression for each output.

    With `separate`, each input has its own block. With `at_sensor`, the disturbance is coloured sensor noise.
    """
    log, blocks = regressions.log, dict[int, Block]()
    values = {Parameter(Kind.SENSOR, signal=i): 0.0 for i in range(1, len(equations))}
    state_lags = sorted(
        {0, *(term.lag for one in equations for term in one.terms if term.kind == Kind.OUTPUT)}
    )
    for i, equation in enumerate(equations):
        order, rate, first = equation.order, equation.rate / log.step, len(blocks)
        denominator, weights = _denominator(equation, log.step), list(equation.weights[order:])
        # The regression's gain is kept in the middle of the log's band.
        s = 0.3j * min(rate, 1)
        sampled = np.polyval([1, *equation.weights[:order][::-1]], np.expm1(s * log.step) / equation.rate)
        gain = abs(np.polyval(denominator, s) / sampled)
        for k, term in enumerate(equation.terms):
            blocks[b := first + k * separate] = Block(i, order)
            values |= {Parameter(Kind.DENOMINATOR, b, power=j): denominator[-1 - j] for j in range(order)}
            lag = float(term.lag)
            if term.kind == Kind.OUTPUT:
                delay = Parameter(Kind.DELAY, signal=log.p * log.m + state_lags.index(term.lag))
            else:
                delay = Parameter(Kind.DELAY, signal=i * log.m + term.signal)
                lag += (1 - log.holds[0][term.signal] - _lead(equation, term)) / 2
            delayed = term.signal not in regressions.undelayed if term.kind == Kind.INPUT else term.lag
            values |= {delay: max(lag, 0) * log.step} if delayed else {}
            for power in range(term.degree + 1):
                key = Parameter(term.kind, b, term.signal, power, delay.signal if delayed else NONE)
                values[key] = gain * weights.pop(0) / rate**power
        if at_sensor:
            corner = log.step**-0.5
            values[Parameter(Kind.SIZE, NONE, i, i)] = math.log(3 * corner**0.5)
            values[Parameter(Kind.RATE, signal=i)] = math.log(corner)
            continue
        # A load whose effect meets the sensor's noise at the filter's rate.
        size = abs(np.polyval(denominator, 1j * rate)) * rate**equation.drift * log.step**0.5
        values[Parameter(Kind.SIZE, first, i)] = math.log(size / 2)
        if equation.drift:
            values[Parameter(Kind.RATE, signal=i)] = math.log(0.1)
    return Model(blocks, values, log.holds[0], None, line_size(state_lags[-1] * log.step))


def line_size(delay: float) -> int:
    """Legendre functions that follow a delay up to several times the outputs' typical rate."""
    return min(math.ceil(4 + 1.2 * delay), 16)


def _denominator(equation: Equation, step: float) -> Float[np.ndarray, " order+1"]:
    """A sampled pole with no continuous counterpart becomes a fast lag."""
    poles = 1 + equation.rate * np.roots([1, *equation.weights[: equation.order][::-1]]).astype(complex)
    lost = (np.abs(poles) < 0.05) | ((poles.imag == 0) & (poles.real < 0))
    return np.poly(np.log(np.where(lost, 0.05, poles)) / step).real
