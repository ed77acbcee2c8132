"""Whether a fitted model is evidence enough to design on.

The hard question is whether it could lack an unstable mode that the experiment's feedback held down. Without
feedback a bounded log rules that out. Feedback from the log's own columns can hold only what those columns
show, so it is enough that the model explains them. Feedback from other signals can hold a mode that the
columns hardly show, and it passes disturbances on to the input in a way that biases any fit.
"""

import numpy as np

from ..data.samples import Samples
from ..identification import excitation
from ..identification.estimation import Estimate, Problem, significance
from ..identification.model import Kind
from ..identification.residuals import whiteness
from ..identification.state_space import modes
from ..refusals import LearnStatus

# The share of a rejected model's errors that the inputs may predict.
_MOST_SHARE = 0.1
# An input's effect, in standard errors. Unless it is steps, a resonance can find a few of them by chance.
_LEAST_SIGNIFICANCE = 7


def refusal(fit: Estimate, problem: Problem, m: int, sinusoids: int, open_loop: bool) -> LearnStatus:
    """For a log with m inputs, of which the poorest consists of this many sinusoids."""
    model = fit.model
    if min(significance(fit, j) for j in range(m)) <= _LEAST_SIGNIFICANCE * (not open_loop):
        return LearnStatus.INEFFECTIVE_INPUT
    if model.longest_delay >= 0.999 * problem.ceiling:
        return LearnStatus.DELAY_NOT_FOUND
    # A model must leave some of the log's numbers over, to be tested by.
    unknowns = len(set(model.of(Kind.DENOMINATOR, Kind.INPUT, Kind.OUTPUT, Kind.DELAY)) - model.fixed)
    if sinusoids < excitation.MANY and 2 * sinusoids < unknowns / (model.p * m) + 3:
        return LearnStatus.ONE_SINUSOID
    return LearnStatus.SUCCESS if open_loop else _hidden_mode(fit, problem.unseen_feedback)


def _hidden_mode(fit: Estimate, unseen_feedback: bool) -> LearnStatus:
    model, log = fit.model, fit.likelihood.log
    reached, growth = model.reaches().any(1), modes(model)[0].real.max() * log.duration
    # Over the length of the log, a mode with a growth between these neither dies away nor runs away.
    lasting, unstable = growth > -3, growth > 3
    if (rejected := fit.whiteness.rejected & reached).any():
        by_inputs = fit.whiteness.share - whiteness(fit.likelihood, inputs=False).share
        if unstable or (unseen_feedback and lasting) or by_inputs[rejected].max() > _MOST_SHARE:
            return LearnStatus.UNEXPLAINED
    fastest = max(np.abs(np.roots(model.denominator(b))).max() for b in model.blocks)
    # An input that acts within a sample is the feedback law, read backwards.
    if model.imitates and fastest * log.step > np.pi and model.longest_delay < log.step:
        return LearnStatus.UNSEEN_FEEDBACK
    if not unseen_feedback:
        return LearnStatus.SUCCESS
    # A rational approximation can be right on the imaginary axis and wrong about the poles to its right.
    if lasting and not model.is_plain:
        return LearnStatus.UNSEEN_FEEDBACK
    # Below its pole, an unstable lag looks like a lead.
    if model.imitates and fastest > 3 * _bandwidth(log):
        return LearnStatus.UNSEEN_FEEDBACK
    # Sims's test: errors that foretell the input were fed back, or are a mode that runs backwards in time.
    if model.of(Kind.RATE) and (
        unstable or whiteness(fit.likelihood, ahead=True).p_value[reached].min() < 1e-3
    ):
        return LearnStatus.UNSEEN_FEEDBACK
    return LearnStatus.SUCCESS


def _bandwidth(log: Samples) -> float:
    """The angular frequency below which the inputs have 99% of their power."""
    u = max((run.u for run in log.runs), key=np.size)
    power = (
        (np.abs(np.fft.rfft((u - u.mean(1, keepdims=True)) * np.hanning(u.shape[1]))) ** 2).sum(0).cumsum()
    )
    return 2 * np.pi * (1 + np.searchsorted(power, 0.99 * power[-1])) / (u.shape[1] * log.step)
