"""What the loop asks of a step formula. A new one is a file that fills in a `Stepper`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float


class Field(NamedTuple):
    """The right-hand side during one step. A formula need know nothing of the delays behind it.

    `at` and `along` also give what they read of the past, which the formula hands back.
    """

    # The slope at one stage, from its number and its state. `unroll` says that the number may be static.
    at: Callable[[Any, Array], tuple[Array, Any]]
    unroll: bool
    # The slopes at all stages, from their states and from the step's polynomial, which short delays read.
    along: Callable[[Array, Array], tuple[Array, Any]]
    # For each complex s, the Jacobian that a change which grows as exp(s t / h) meets.
    jacobians: Callable[[np.ndarray], Array]
    # A guess at the slopes at the nodes, and the error that is allowed in states of a given size.
    guess: Callable[[], Array]
    scale: Callable[[Array], Array]


class Step(NamedTuple):
    x: Float[Array, "*state"]
    slope: Float[Array, "*state"]
    error: Float[Array, "*state"]
    # x(t + θh) = polynomial[0] + θh (polynomial[1] + θ polynomial[2] + θ² polynomial[3] + ...)
    polynomial: Float[Array, "degree+1 *state"]
    # Of an implicit formula: whether its equations were solved.
    solved: Bool[Array, ""] | None = None
    # Of an explicit one: a small change of the state, and h times the change of the slope that it causes.
    response: tuple[Float[Array, "*state"], Float[Array, "*state"]] | None = None


@dataclass(frozen=True, eq=False)
class Stepper:
    """`nodes` are the stages' fractions of a step, and the error estimate grows as h to the `power`."""

    nodes: np.ndarray
    degree: int
    power: int
    step: Callable[[Field, Array, Array], tuple[Step, Any]]
    implicit: bool = False
