"""A second copy of the state that keeps the steps short enough for the gradients.

Steps chosen for the solution alone can be far too long for its derivatives: at an equilibrium, or where a
parameter of zero hides a fast input. So a solve that is being differentiated also integrates the response to
one arbitrary change in the history and the parameters, and controls the error of that too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..compiled.fusion import operations
from ..signals import Segment, Signal
from .problem import Problem


def with_probe(varied: Problem, fixed: Problem) -> Problem:
    """The problem with the probe. `varied` is None at the leaves that the derivative holds fixed."""
    problem = eqx.combine(varied, fixed)
    equation, moves = problem.equation, varied.equation
    change, history = arbitrary(equation.x0), equation.history
    history = _History(history, change) if callable(history) else jnp.concatenate([history, change])
    changes = jax.tree.map(lambda y, v: v if v is None else arbitrary(y), equation.rhs, moves.rhs)
    signals = [
        _with_change(signal, v.values is not None)
        for signal, v in zip(equation.signals, moves.signals, strict=True)
    ]
    rhs, x0 = _Rhs(equation.rhs, changes), jnp.concatenate([equation.x0, change])
    return problem._replace(equation=replace(equation, rhs=rhs, history=history, x0=x0, signals=signals))


def _with_change(signal: Signal, varied: bool) -> Signal:
    """A signal that carries the change in its values along a last axis."""
    return Signal(signal.ts, jnp.stack([signal.values, varied * arbitrary(signal.values)], -1), signal.hold)


class _History(eqx.Module):
    history: Callable[[Array], Array]
    change: Array

    def __call__(self, t: Array) -> Array:
        return jnp.concatenate([self.history(t), self.change])


class _Rhs(eqx.Module):
    rhs: Any
    change: Any

    def __call__(self, t: Array, x: Array, lagged: Array, segments: list[Segment]) -> Array:
        def copy(k: int) -> tuple[Array, Array, list[Segment]]:
            return (
                x[k : k + 1],
                lagged[:, k : k + 1],
                [Segment(s.ts * (1 - k), s.values[..., k]) for s in segments],
            )

        value = self.rhs(t, *copy(0))
        if any(op.primitive.name == "custom_vjp_call" for op in operations(self.rhs.program.jaxpr)):
            return jnp.concatenate([value, jnp.zeros_like(value)])  # Probing needs forward mode.
        # The probe itself is never differentiated.
        rhs, time, point, change = lax.stop_gradient((self.rhs, t, copy(0), copy(1)))
        varied = jax.tree.map(lambda y, change: None if change is None else y, rhs, self.change)
        _, response = jax.jvp(
            lambda varied, point: eqx.combine(varied, rhs)(time, *point),
            (varied, point),
            (self.change, change),
        )
        # Nor may it fail the solve, by growing without bound or where f has no derivative.
        response = jnp.where(jnp.abs(response) < np.finfo(x.dtype).max ** 0.75, response, 0)
        return jnp.concatenate([value, response])


def arbitrary(value: Array) -> Array:
    """A change of about the size of `value`, in no special direction."""
    size = lax.stop_gradient(jnp.abs(value))
    # A reduction over a long array would keep the loop from compiling as one function.
    typical = size.ravel()[:1000].max(initial=0)
    size = jnp.where(size > 0, size, jnp.where(typical > 0, typical, 1))
    return size * jnp.sin(1 + 2.4 * jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
