"""A faint resonance behind an input, such as a ringing actuator's.

It barely shows in a slow plant's output, and so passes a test of whiteness, but a sharp controller would
excite it. The errors are correlated with the input's steps through a bank of resonators (Rao's test).
"""

import math

import numpy as np
import scipy.fft
from jaxtyping import Float

from . import edits
from .estimation import Estimate, Problem
from .neighbours import Proposal, Proposals

# The resonators ring for these numbers of samples.
_MEMORIES = np.array([[8], [32]])
_LAGS, _FREQUENCIES = 128, 256
# The chance that white errors show a resonance.
_LEVEL = 0.01


def resonant(fit: Estimate, problem: Problem) -> Proposals:
    """With a lightly damped pair of poles in each block whose errors ring after its input's steps."""
    model, step = fit.model, problem.log.step
    for path in edits.paths(model):
        block = model.blocks[path.block]
        scores = _scores(fit, block.output, path.signal, round(model.delay(path.delay) / step))
        if block.order + 2 <= problem.most_order and scores.max() > math.log(_LAGS / _LEVEL):
            memory, k = np.unravel_index(scores.argmax(), scores.shape)
            omega, decay = np.pi * (k + 1) / _FREQUENCIES / step, 1 / _MEMORIES[memory, 0] / step
            poles = np.convolve(model.denominator(path.block), [1, 2 * decay, omega**2 + decay**2])
            rung = edits.with_denominator(model, path.block, poles, omega**2 + decay**2)
            yield Proposal(("resonance", path, block.order), rung, distant=True)


def _scores(fit: Estimate, output: int, signal: int, age: int) -> Float[np.ndarray, "memories frequencies"]:
    """What each resonator explains of the errors. For white ones it is exponential, with a mean of one."""
    sums = np.zeros((2, _LAGS))
    for run, errors in fit.likelihood.errors():
        steps = np.diff(run.u[signal], prepend=run.u[signal, 0])
        own = np.pad(errors[output], (len(steps) - errors.shape[1], 0))
        length = scipy.fft.next_fast_len(len(steps) + age + _LAGS + 1, real=True)
        spectra = scipy.fft.rfft([own, steps], length)
        cross, auto = scipy.fft.irfft(spectra * spectra[1].conj(), length)
        sums += cross[age + 1 : age + 1 + _LAGS], auto[:_LAGS]
    fading = np.exp(-np.arange(_LAGS) / _MEMORIES)
    cross, auto = scipy.fft.rfft(sums[:, None] * fading, 2 * _FREQUENCIES)[..., 1:-1]
    power = np.maximum(2 * auto.real - sums[1, 0], 0.05 * sums[1, 0]) / (1 - fading[:, 1:2] ** 2)
    return np.abs(cross) ** 2 / (fit.likelihood.variance * power + 1e-300)
