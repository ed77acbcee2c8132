"""Changes of structure that keep a model's response nearly as it was, so that a fit can go on from there."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from .model import NONE, WITH_INPUT, Block, Kind, Model, Parameter
from .state_space import StateSpace

Polynomial = Float[np.ndarray, " degree+1"]
# The terms of one block that share a signal and a delay, named by their lowest power.
Path = Parameter


def paths(model: Model, block: int | None = None, kinds: Iterable[Kind] = (Kind.INPUT,)) -> list[Path]:
    return list(dict.fromkeys(key._replace(power=0) for key in model.of(*kinds, block=block)))


def terms(model: Model, path: Path) -> list[Parameter]:
    return [key for key in model.values if key._replace(power=0) == path]


def numerator(model: Model, path: Path) -> Polynomial:
    degree = max(key.power for key in terms(model, path))
    return np.array([model.values.get(path._replace(power=k), 0.0) for k in range(degree, -1, -1)])


def with_factor(model: Model, path: Path, zeros: Polynomial, shift: float) -> Model:
    """With a numerator times `zeros`, and its delay longer by `shift`, unless that is shared or given."""
    product = np.convolve(numerator(model, path), zeros)[::-1][: model.blocks[path.block].order]
    changes = {path._replace(power=k): value for k, value in enumerate(product) if value}
    delay = Parameter(Kind.DELAY, signal=path.delay)
    own = all(key._replace(power=0) == path for key in model.values if key.delay == path.delay)
    if path.delay != NONE and own and delay not in model.fixed:
        changes[delay] = max(model.values[delay] + shift, 0.0)
    return model.edited(changes, terms(model, path))


def with_denominator(model: Model, block: int, denominator: Polynomial, gain: float) -> Model:
    """With all that enters the block multiplied by `gain`. Powers beyond its order are dropped."""
    order, own = len(denominator) - 1, model.of(*Kind, block=block)
    changes = {
        Parameter(Kind.DENOMINATOR, block, power=k): value for k, value in enumerate(denominator[:0:-1])
    }
    if Parameter(Kind.DENOMINATOR, block) not in model.values:
        del changes[Parameter(Kind.DENOMINATOR, block)]
    for key in own:
        if key.kind == Kind.SIZE:
            changes[key] = model.values[key] + math.log(abs(gain)) * (key.delay != WITH_INPUT)
        elif key.kind != Kind.DENOMINATOR and key.power < order:
            relative = key.kind == Kind.ENTRY and Parameter(Kind.RATE, signal=key.signal) in model.values
            changes[key] = model.values[key] * gain
            if relative and Parameter(Kind.SIZE, block, key.signal) in model.values:
                changes[key] = model.values[key]
    return model.edited(changes, own, blocks=model.blocks | {block: Block(model.blocks[block].output, order)})


def with_lag(model: Model, block: int, time: float, *, zero: float = 0.0) -> Model:
    """With the inputs' paths times (1 + zero s) / (1 + time s), at the expense of their delays."""
    model = with_denominator(model, block, np.convolve(model.denominator(block), [1, 1 / time]), 1 / time)
    for path in paths(model, block):
        model = with_factor(model, path, np.array([zero, 1.0]), zero - time)
    return model


def without_poles(model: Model, block: int, poles: list[complex], zeros: bool) -> Model:
    """Without these poles and, if `zeros`, without each input's nearest zeros. The delays make up for it."""
    factor = np.poly(poles).real
    for path in paths(model, block):
        old = numerator(model, path)
        shift, roots = factor[-2] / factor[-1], np.roots(old)
        lost = roots[
            np.argsort(np.abs(np.log(np.abs(roots) + 1e-30) - np.log(abs(poles[0]))))[: len(poles) * zeros]
        ]
        if len(lost) and np.isrealobj(cancelled := np.poly(lost)) and cancelled[-1]:
            shift -= cancelled[-2] / cancelled[-1]
            new = np.polydiv(old, cancelled / cancelled[-1])[0]
            model = model.edited(
                {path._replace(power=k): c for k, c in enumerate(new[::-1])}, terms(model, path)
            )
        model = with_factor(model, path, np.ones(1), shift)
    return with_denominator(model, block, np.polydiv(model.denominator(block), factor)[0], 1 / factor[-1])


def with_delay_replaced(model: Model, old: int, new: int) -> Model:
    """The terms with the delay number `old` take the one numbered `new`, which may be NONE."""
    moved = [key for key in model.values if key.delay == old]
    changes = {}
    for key in moved:
        target = key._replace(delay=new)
        if new == NONE and key.kind == Kind.OUTPUT and key.signal == model.blocks[key.block].output:
            target = Parameter(Kind.DENOMINATOR, key.block, power=key.power)
            changes[target] = model.values.get(target, 0.0) - model.values[key]
        else:
            changes[target] = model.values.get(target, 0.0) + model.values[key]
    return model.edited(changes, moved)


def with_given_delays(model: Model, given: Float[np.ndarray, " delays"]) -> Model:
    """With each delay moved to the nearest of `given` or to zero, and no longer free."""
    first, choices = model.unused(Kind.DELAY), np.append(given, 0.0)
    keys = [Parameter(Kind.DELAY, signal=first + k) for k in range(len(given))]
    for key in model.of(Kind.DELAY):
        k = int(np.abs(choices - model.values[key]).argmin())
        values = model.values | ({keys[k]: choices[k]} if choices[k] else {})
        model = dataclasses.replace(model, values=values, fixed=frozenset(keys))
        model = with_delay_replaced(model, key.signal, first + k if choices[k] else NONE)
    return model


def with_disturbance(
    model: Model, step: float, place: Parameter, *, at: float, rate: float, damping: float = 0.0
) -> Model:
    """With a new disturbance, which at the frequency `at` doubles the most affected output's spectrum."""
    model, size = _with_unit_disturbance(model, place, rate, damping)
    spectra = _spectra(model, at)
    own = spectra.pop(size)
    sensors = np.exp([model.values.get(Parameter(Kind.SENSOR, signal=i), 0) for i in range(model.p)])
    return model.edited({size: -math.log((own / (sum(spectra.values()) + step * sensors)).max()) / 2})


def with_disturbance_moved(model: Model, old: Parameter, place: Parameter, rate: float) -> Model:
    """With a disturbance in another place or at another rate, and as strong just above the plant's band."""
    moved, size = _with_unit_disturbance(model.edited(without=[old]), place, rate, 0.0)
    if size not in moved.values:
        return moved
    return moved.edited({size: math.log(_spectra(model, 2)[old].sum() / _spectra(moved, 2)[size].sum()) / 2})


def _with_unit_disturbance(
    model: Model, place: Parameter, rate: float, damping: float
) -> tuple[Model, Parameter]:
    size, shape = place._replace(signal=model.unused(Kind.SIZE)), {Kind.RATE: rate, Kind.DAMPING: damping}
    new = {Parameter(kind, signal=size.signal): math.log(value) for kind, value in shape.items() if value}
    return model.edited(new | {size: 0.0}), size


def _spectra(model: Model, omega: float) -> dict[Parameter, Float[np.ndarray, " p"]]:
    """What each disturbance adds to each output's spectrum."""
    A, _, E, C, _, _ = StateSpace(model)()
    response = C[0] @ np.linalg.solve(1j * omega * np.eye(A.shape[1]) - A[0], E[0])
    return dict(zip(model.of(Kind.SIZE), np.abs(response.T) ** 2 + 1e-100, strict=True))
