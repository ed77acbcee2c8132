"""Whether a fitted model is evidence enough to design on.

The hard question is whether it could lack an unstable mode that the experiment's feedback held down. Without
feedback a bounded log rules that out. Feedback from the log's own columns can hold only what those columns
show, so it is enough that the model explains them. Feedback from other signals can hold a mode that the
columns hardly show, and it passes disturbances on to the input in a way that biases any fit.
"""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from ..data.samples import Samples
from ..identification import excitation
from ..identification.estimation import Estimate, Problem, significance
from ..identification.model import Kind
from ..identification.residuals import whiteness
from ..identification.state_space import modes
from ..linear.evidence import Terms
from ..linear.robustness import Robustness, response_changes
from ..refusals import LearnStatus, Outcome, Test

# An input's effect, in standard errors. Unless it is steps, a resonance can find a few of them by chance.
_LEAST_SIGNIFICANCE = 7


def fit_tests(
    fit: Estimate, terms: Terms, problem: Problem, sinusoids: int, open_loop: bool
) -> list[Outcome]:
    """The poorest of the log's inputs consists of this many sinusoids."""
    model, unit, m = fit.model, problem.log.time_unit, terms.B.shape[-1]
    # A model must leave some of the log's numbers over, to be tested by.
    unknowns = len(set(model.of(Kind.DENOMINATOR, Kind.INPUT, Kind.OUTPUT, Kind.DELAY)) - model.fixed)
    return [
        Test.WALD.at_least(_clearest_gains(terms, fit.likelihood.log).min()),
        Test.WALD.at_least(min(significance(fit, j) for j in range(m)), _LEAST_SIGNIFICANCE, not open_loop),
        Test.DELAY_BOUND.at_most(model.longest_delay * unit, 0.999 * problem.ceiling * unit),
        Test.PERSISTENCE.at_least(
            sinusoids, math.ceil((unknowns / (model.p * m) + 3) / 2), sinusoids < excitation.MANY
        ),
        *([] if open_loop else _hidden_mode(fit, problem.unseen_feedback)),
    ]


def _clearest_gains(terms: Terms, log: Samples) -> Float[np.ndarray, " m"]:
    """Each input's gain in standard errors, at the output and the frequency where it is best known."""
    G, changes = response_changes(terms, np.geomspace(1 / log.duration, 1 / log.step, 32) / log.time_unit)
    return (abs(G) ** 2 / (np.linalg.norm((G.conj() * changes).real, axis=0) + 1e-300)).max((0, 1))


def loop_tests(loop: Robustness) -> list[Outcome]:
    return [Test.MARGIN.at_least(loop.margin), Test.SMALL_GAIN.at_most(loop.parasitic_gain)]


def _hidden_mode(fit: Estimate, unseen_feedback: bool) -> Iterator[Outcome]:
    model, log, hidden = fit.model, fit.likelihood.log, LearnStatus.UNSEEN_FEEDBACK
    reached, growth = model.reaches().any(1), modes(model)[0].real.max() * log.duration
    # Over the length of the log, a mode with a growth between these neither dies away nor runs away.
    lasting, unstable = growth > -3, growth > 3
    if (rejected := fit.whiteness.rejected & reached).any():
        yield Test.BREUSCH_GODFREY.at_most(
            fit.whiteness.share[rejected].max(), 0, unseen_feedback and lasting
        )
        by_inputs = fit.whiteness.share - whiteness(fit.likelihood, inputs=False).share
        yield Test.BREUSCH_GODFREY.at_most(by_inputs[rejected].max(), where=unseen_feedback or unstable)
    fastest = max(np.abs(np.roots(model.denominator(b))).max() for b in model.blocks)
    # An input that acts within a sample is the feedback law, read backwards.
    yield hidden.when(model.imitates and fastest * log.step > np.pi and model.longest_delay < log.step)
    if unseen_feedback:
        # A rational approximation can be right on the imaginary axis and wrong about the poles to its right.
        yield hidden.when(lasting and not model.is_plain)
        # Below its pole, an unstable lag looks like a lead.
        yield hidden.when(model.imitates and fastest > 3 * _bandwidth(log))
        # Errors that foretell the input were fed back, or are a mode that runs backwards in time.
        if model.of(Kind.RATE):
            yield Test.SIMS.at_least(whiteness(fit.likelihood, ahead=True).p_value[reached].min(initial=1))
            yield hidden.when(unstable)


def _bandwidth(log: Samples) -> float:
    """The angular frequency below which the inputs have 99% of their power."""
    u = max((run.u for run in log.runs), key=np.size)
    power = (
        (np.abs(np.fft.rfft((u - u.mean(1, keepdims=True)) * np.hanning(u.shape[1]))) ** 2).sum(0).cumsum()
    )
    return 2 * np.pi * (1 + np.searchsorted(power, 0.99 * power[-1])) / (u.shape[1] * log.step)
