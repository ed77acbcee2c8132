"""The structures next to a fitted one that are worth a fit of their own, the likeliest first.

Each comes with a name, so that a search need not try it twice. Wald's and Rao's tests, which cost no fit,
only propose. The information criterion decides.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from . import edits
from .estimation import Estimate, Problem, at_a_bound, likelihood_of, regularised, slopes_of
from .model import NONE, WITH_INPUT, Kind, Model, Parameter
from .regressions import line_size


class Proposal(NamedTuple):
    """A `distant` model is no small change of the present one, so its first guess is rough."""

    name: Hashable
    model: Model
    distant: bool = False


Proposals = Iterator[Proposal]

MOST_LINE = 32
MOST_FILTER_STATES = 4  # for each output
# Wald's statistic can overstate what a parameter is worth, where the likelihood is far from quadratic.
_DOUBT = 6


def simpler(fit: Estimate, problem: Problem) -> Proposals:
    """Without a disturbance or a pole, or with two delays as one."""
    model, free = fit.model, fit.model.free
    theta = np.array([model.values[key] for key in free])
    variance = dict(zip(free, fit.covariance.diagonal(), strict=True))

    for size in model.of(Kind.SIZE):
        if 1 / variance[size] < _DOUBT**2 * problem.price:
            yield Proposal(("quiet", size), model.edited(without=[size]))
        rate = Parameter(Kind.RATE, signal=size.signal)
        if size.block != NONE and rate in model.values and model.values[rate] + 3 * variance[rate] ** 0.5 > 1:
            yield Proposal(
                ("white", size),
                edits.with_disturbance_moved(model, size, Parameter(Kind.SIZE, size.block), 0.0),
            )
    for b, block in model.blocks.items():
        zeros = any(key.power for key in model.of(Kind.INPUT, block=b))
        poles = sorted(np.roots(model.denominator(b)), key=abs, reverse=True)
        groups = [
            [pole, pole.conjugate()] if pole.imag else [pole] for pole in poles if pole.imag >= 0 and pole
        ]
        for k, group in enumerate(groups if zeros else groups[:1]):
            for cancel in (False, True)[bool(k) : 1 + zeros] if len(group) < block.order else ():
                yield Proposal(
                    ("lower", b, block.order, k, cancel), edits.without_poles(model, b, group, cancel)
                )
    delays = sorted((key for key in free if key.kind == Kind.DELAY), key=model.values.__getitem__)
    for one, other in itertools.pairwise(delays):
        apart = np.equal(range(len(free)), free.index(one)) * 1.0 - np.equal(
            range(len(free)), free.index(other)
        )
        if (apart @ theta) ** 2 < problem.price * (apart @ fit.covariance @ apart):
            vague, sharp = sorted((one, other), key=variance.__getitem__, reverse=True)
            yield Proposal(("tied", one, other), edits.with_delay_replaced(model, vague.signal, sharp.signal))


def unconnected(fit: Estimate, problem: Problem) -> Proposals:
    """Without a path and its delay. This comes last, since no other change brings an input back."""
    model, free = fit.model, fit.model.free
    for path in edits.paths(model, kinds=(Kind.INPUT, Kind.OUTPUT)):
        terms = edits.terms(model, path)
        k, theta = [free.index(key) for key in terms], np.array([model.values[key] for key in terms])
        if theta @ np.linalg.solve(fit.covariance[np.ix_(k, k)], theta) < _DOUBT * problem.price and (
            path.kind == Kind.INPUT or path.delay != NONE
        ):
            # A block that was there for this path alone takes its disturbances with it.
            if (
                edits.paths(model, path.block, (Kind.INPUT, Kind.OUTPUT)) == [path]
                and len(model.blocks) > model.p
            ):
                sizes = model.of(Kind.SIZE, block=path.block)
                yield Proposal(("idle", path), model.edited(without=[*terms, *sizes]))
            yield Proposal(("unconnected", path), model.edited(without=terms))


def stepwise(fit: Estimate, problem: Problem, add: bool = True) -> Proposals:
    """Stepwise regression on the linearised errors: terms enter by Rao's test, and leave by Wald's."""
    model = fit.model
    absent = _absent_terms(model) if add else []
    wider = likelihood_of(_with_zeros(model, absent), problem.log) if absent else None
    keys, gradient, information = model.free, fit.gradient, fit.information
    if wider and (slopes := slopes_of(wider)):
        keys, (gradient, information) = wider.model.free, slopes
    information, theta = regularised(information), np.array([model.values.get(key, 0.0) for key in keys])
    optional = np.array(
        [key.kind <= Kind.DELAY and (key.kind != Kind.DENOMINATOR or not key.power) for key in keys]
    )
    inside, sequence = np.array([key in model.values for key in keys]), []
    signals = [key.signal if key.kind == Kind.INPUT else None for key in keys]
    inputs = np.array([-1 if signal is None else signals.index(signal) for signal in signals])
    # A parameter that a bound holds must not promise the gain of crossing it.
    bound = set(itertools.compress(model.free, at_a_bound(model, problem)))
    gradient = gradient * [key not in bound for key in keys]
    while True:
        covariance = np.linalg.inv(information[inside][:, inside])
        step = -theta * ~inside
        step[inside] = -covariance @ (gradient + information @ step)[inside]
        gains = np.empty(len(keys))
        gains[inside] = problem.price - (theta + step)[inside] ** 2 / covariance.diagonal()
        cross = information[~inside][:, inside]
        unexplained = information.diagonal()[~inside] - ((cross @ covariance) * cross).sum(1)
        unexplained = np.maximum(unexplained, 0) + 1e-7 * information.diagonal()[~inside]
        gains[~inside] = (gradient + information @ step)[~inside] ** 2 / unexplained - problem.price
        sequence.append(inside.copy())
        # An input's last term is left to `unconnected`.
        last = (
            inside
            & (inputs >= 0)
            & (np.bincount(inputs[inside] + 1, minlength=len(keys) + 1)[inputs + 1] == 1)
        )
        if (gains := np.where(optional & ~last, gains, 0)).max() <= 0:
            break
        inside[gains.argmax()] ^= True
        optional[gains.argmax()] = False

    def changed(old: np.ndarray, new: np.ndarray) -> Proposal:
        added, dropped = ([keys[k] for k in np.flatnonzero(one)] for one in (new & ~old, old & ~new))
        edited = model.edited(dict.fromkeys(added, 0.0), [key for key in dropped if key.kind != Kind.DELAY])
        for key in dropped:
            edited = edits.with_delay_replaced(edited, key.signal, NONE) if key.kind == Kind.DELAY else edited
        return Proposal((*added, *dropped), edited)

    # All the changes at once, then fewer and fewer, then each by itself.
    count = len(sequence) - 1
    while count > 1:
        yield changed(sequence[0], sequence[count])
        count //= 2
    yield from itertools.starmap(changed, itertools.pairwise(sequence))


def with_dropped_terms(fit: Estimate, undelayed: tuple[int, ...]) -> Estimate:
    """The same fit, with the information on each pole and dead time that it holds at zero.

    The log only failed to show those, so they are as uncertain as the rest.
    """
    model, first = fit.model, fit.model.unused(Kind.DELAY)
    prompt = [key for key in model.of(Kind.INPUT) if key.delay == NONE and key.signal not in undelayed]
    values = {
        key._replace(delay=first + key.signal) if key in prompt else key: value
        for key, value in model.values.items()
    }
    absent = [key for key in _absent_terms(model) if key.kind == Kind.DENOMINATOR]
    absent += [Parameter(Kind.DELAY, signal=first + key.signal) for key in prompt]
    model = _with_zeros(dataclasses.replace(model, values=values), absent)
    wide = likelihood_of(model, fit.likelihood.log) if absent else None
    return Estimate(wide, *slopes, fit.criterion) if wide and (slopes := slopes_of(wide)) else fit


def with_shared_disturbances(model: Model) -> Model:
    """With a term of zero for each disturbance in each block."""
    return _with_zeros(
        model, [key for key in _absent_terms(model) if key.kind == Kind.ENTRY and not key.power]
    )


def _with_zeros(model: Model, keys: list[Parameter]) -> Model:
    return dataclasses.replace(model, values=model.values | dict.fromkeys(keys, 0.0))


def _absent_terms(model: Model) -> list[Parameter]:
    """The coefficients that the model could have with its present states and delays."""
    shared = len(model.blocks) == model.p
    orders = {block.output: block.order for block in model.blocks.values()}
    lines = {(key.signal, key.delay) for key in model.of(Kind.OUTPUT) if key.delay != NONE}
    keys = []
    for b, (output, order) in model.blocks.items():
        own = edits.paths(model, b) + [Parameter(Kind.OUTPUT, b, k, 0, delay) for k, delay in sorted(lines)]
        own += [Parameter(Kind.ENTRY, b, size.signal) for size in model.of(Kind.SIZE) if size.block != NONE]
        keys += [
            Parameter(Kind.DENOMINATOR, b),
            *(path._replace(power=k) for path in own for k in range(order)),
        ]
        # The degrees of the echelon form, which has no redundant terms.
        others = [k for k in orders if k != output and shared]
        keys += [
            Parameter(Kind.OUTPUT, b, k, power) for k in others for power in range(min(order + 1, orders[k]))
        ]
    sizes = {Parameter(Kind.ENTRY, key.block, key.signal) for key in model.of(Kind.SIZE)}
    return [key for key in keys if key not in model.values and key not in sizes]


def richer(fit: Estimate, problem: Problem) -> Proposals:
    """With part of a delay as a lag, a zero or both, or with a disturbance in another place.

    To first order a lag or a zero is a delay, so no test at the present estimate could propose these.
    """
    model, step = fit.model, problem.log.step
    for size in model.of(Kind.SIZE):
        rate, damping = (Parameter(kind, signal=size.signal) for kind in (Kind.RATE, Kind.DAMPING))
        if rate not in model.values and _has_room(model, 1):
            yield Proposal(("coloured", size), edits.with_disturbance_moved(model, size, size, 1.0))
        elif rate in model.values and damping not in model.values:
            output = size.power if size.block == NONE else model.blocks[size.block].output
            loads = {
                Parameter(Kind.SIZE, key.block, NONE, key.signal, WITH_INPUT)
                for key in model.of(Kind.INPUT)
                if key.power and model.blocks[key.block].output == output
            }
            for place in [*sorted(loads), *_places(model, output)]:
                if place != size._replace(signal=NONE):
                    yield Proposal(
                        ("moved", size.signal, place),
                        edits.with_disturbance_moved(model, size, place, math.exp(model.values[rate])),
                    )
    for b, block in model.blocks.items():
        if not (paths := edits.paths(model, b)):
            continue
        delay = min(model.delay(path.delay) for path in paths)
        fastest = 1 / max(np.abs(np.roots(model.denominator(b))).max(), 0.3)
        if block.order < problem.most_order:
            yield Proposal(
                ("lag", b, block.order), edits.with_lag(model, b, max(min(delay, fastest) / 3, step / 2))
            )
        for path in paths:
            if (degree := len(edits.numerator(model, path)) - 1) < block.order - 1:
                time = max(min(model.delay(path.delay), fastest) / 2, step / 2)
                for sign in -1, 1:
                    edited = edits.with_factor(model, path, np.array([sign * time, 1]), sign * time)
                    yield Proposal(("zero", path, block.order, degree, sign), edited)
        if 1 < block.order < problem.most_order and delay > 4 * step:
            yield Proposal(("all-pass", b, block.order), edits.with_lag(model, b, delay / 4, zero=-delay / 4))


def with_a_state_delay(fit: Estimate, problem: Problem) -> Proposals:
    """With zero terms on the outputs' past at a grid of lags, for a delay too weak for a regression."""
    model, step = fit.model, problem.log.step
    orders = {block.output: block.order for block in model.blocks.values()}
    delay = Parameter(Kind.DELAY, signal=model.unused(Kind.DELAY))
    pairs = itertools.product(model.blocks.items(), orders)
    terms = [
        Parameter(Kind.OUTPUT, b, k, power, delay.signal)
        for (b, block), k in pairs
        for power in range(min(block.order, orders[k]))
    ]
    for lag in 1.5 ** np.arange(6) if not model.state_delays and len(model.blocks) == model.p else ():
        if 3 * step < lag < min(problem.longest, problem.longest_memory):
            skip = model.skip and max(model.skip, math.ceil(lag / step))
            yield Proposal(
                ("state delay", lag),
                model.edited(dict.fromkeys(terms, 0.0) | {delay: lag}, line=line_size(lag), skip=skip),
            )


def noisier(fit: Estimate, problem: Problem) -> Proposals:
    """With a finer delay line, or one more disturbance on an unexplained output: slow, fast or periodic."""
    model, step = fit.model, problem.log.step
    if model.line < MOST_LINE and model.state_delays:
        yield Proposal(("line", model.line), model.edited(line=min(2 * model.line, MOST_LINE)))
    count, add = len(model.of(Kind.SIZE)), edits.with_disturbance
    for i in fit.unexplained if _has_room(model, 1) else ():
        for place in _places(model, i):
            yield Proposal(("slow", place, count), add(model, step, place, at=0.1, rate=0.03))
            rate = 0.0 if place.block != NONE else 0.3 / step
            yield Proposal(("fast", place, count), add(model, step, place, at=min(3, 1 / step), rate=rate))
        yield from humming(model, step, i, hum(fit, i))


def hum(fit: Estimate, output: int) -> float:
    """The frequency of a peak in an output's errors, by Fisher's test at the level of 1%, or else zero."""
    errors = max((errors[output] for _, errors in fit.likelihood.errors()), key=len)
    power = np.abs(np.fft.rfft(errors, 8 * len(errors))[16:]) ** 2
    found = power.max() > power.mean() * math.log(100 * len(errors))
    return found * np.pi / 4 * (16 + power.argmax()) / len(errors) / fit.likelihood.log.step


def humming(model: Model, step: float, output: int, omega: float) -> Proposals:
    """With a periodic disturbance on an output or, where others could see it, in that output's equation."""
    for place in _places(model, output)[-1 - (model.p > 1) :] if omega and _has_room(model, 2) else ():
        edited = edits.with_disturbance(model, step, place, at=omega, rate=omega, damping=omega / 20)
        yield Proposal(("periodic", place, len(model.of(Kind.SIZE))), edited)


def _has_room(model: Model, states: int) -> bool:
    return len(model.of(Kind.RATE, Kind.DAMPING)) + states <= MOST_FILTER_STATES * model.p


def _places(model: Model, output: int) -> list[Parameter]:
    """Where a disturbance of this output can enter: each of its blocks, or the output itself."""
    blocks = [Parameter(Kind.SIZE, b) for b, block in model.blocks.items() if block.output == output]
    return [*blocks, Parameter(Kind.SIZE, power=output)]


def other_pasts(fit: Estimate, problem: Problem) -> Proposals:
    """With the other assumption on how the runs start."""
    model, log = fit.model, problem.log
    skip = unknown_past(model, problem)
    if model.skip is not None:
        yield Proposal("at rest", model.edited(skip=None))
    elif any(np.ptp(run.u[:, 2:], axis=1).any() for run in log.runs):
        yield Proposal("moving", model.edited(skip=skip))


def other_readings(fit: Estimate, problem: Problem) -> Proposals:
    """With the other assumption on the inputs between samples."""
    model, log = fit.model, problem.log
    # Behind a delay, the other reading of a rough input is only half a sample of delay.
    prompt = any(model.delay(key.delay) < log.step for key in model.of(Kind.INPUT))
    for hold in log.holds if prompt or not (log.holds[0][0] and model.hold[0]) else ():
        if hold != model.hold:
            shift = log.step / 2 * (sum(model.hold) - sum(hold)) / abs(sum(model.hold) - sum(hold))
            inputs = {key.delay for key in model.of(Kind.INPUT)}
            delays = [key for key in model.free if key.kind == Kind.DELAY and key.signal in inputs]
            other = model.edited({key: model.values[key] + shift for key in delays}, hold=hold)
            for key in delays:
                other = (
                    edits.with_delay_replaced(other, key.signal, NONE)
                    if other.values[key] < log.step / 10
                    else other
                )
            yield Proposal(hold, other)


def about_the_origin(model: Model, problem: Problem) -> list[Model]:
    """Without offsets, if the origin lies within the log. A known mean sharpens a slow disturbance's rate."""
    log = problem.log
    channels, origin = np.hstack([np.vstack(run) for run in log.runs]), -log.mean / log.scale
    if not ((channels.min(1) <= origin + 0.01) & (origin - 0.01 <= channels.max(1))).all():
        return []
    # Averaging puts copies of a run's first row in front of it, which hides a step on that row.
    stepped = log.factor > 1 and any(np.abs(run.u[:, 0] - origin[log.p :]).max() > 0.01 for run in log.runs)
    skips = [model.skip or unknown_past(model, problem), *[None] * (not stepped)]
    return [model.edited(origin=True, skip=skip) for skip in skips[::-1]]


def unknown_past(model: Model, problem: Problem) -> int:
    """How many samples of a run may depend on inputs before it, with room for the delays to grow."""
    return math.ceil(1.25 * model.longest_delay / problem.log.step) + 3
