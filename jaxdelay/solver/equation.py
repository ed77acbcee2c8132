"""The equation as one pytree, whose leaves are all the numbers that it depends on."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Float

from ..signals import Signal
from .breakpoints import Rough

# Under jit, so that the stages share one trace and one derivative.
_evaluate = jax.jit(jax.core.eval_jaxpr, static_argnums=0)


class Traced(eqx.Module):
    """A function of arrays, with whatever it closed over as leaves, and without its dead code."""

    jaxpr: Any = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)
    constants: list[Array]

    def __init__(self, function: Callable[..., Any], *example: Any):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
        self.jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
        self.outputs = jax.tree.structure(shapes)
        self.constants = [jnp.asarray(constant) for constant in closed.consts]

    def __call__(self, *arguments: Any) -> Any:
        return self.outputs.unflatten(_evaluate(self.jaxpr, self.constants, *jax.tree.leaves(arguments)))


class Equation(eqx.Module):
    """x' = rhs(t, x, lagged, segments) from (t0, x0), where `segments` are those of the signals it reads.

    States have the shape (copies, n). The first copy is the solution, and a second may probe its gradients.
    """

    rhs: Callable[..., Array]
    history: Callable[[Array], Array] | Float[Array, "copies n"]
    tau: Callable[[Array, Array], Array] | Float[Array, " delays"]
    t0: Float[Array, ""]
    x0: Float[Array, "copies n"]
    signals: list[Signal]
    # The times at which each signal is read, as a function of t, and how many those are.
    reads: Callable[[Array], list[Array]]
    read_counts: tuple[int, ...] = eqx.field(static=True)
    # Sorted times at which `rhs` or the history may jump, and the marks up to the initial time.
    jumps: Float[Array, " jumps"]
    beginnings: Rough

    @property
    def has_jumps(self) -> bool:
        return len(self.jumps) > 0

    @property
    def stops(self) -> int:
        """About how many steps the samples of signals and the declared jumps will force."""
        return 8 * sum(map(len, [self.jumps, self.beginnings.times, *(signal.ts for signal in self.signals)]))

    def delays(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> Float[Array, " delays"]:
        return self.tau(t, x[0]) if callable(self.tau) else self.tau

    def lists(self) -> list[Rough]:
        """The lists of marks: for t if there are jumps, for each signal, and for the delays."""
        declared = Rough(self.jumps, jnp.zeros(self.jumps.shape, jnp.int32))
        return [declared] * self.has_jumps + [*map(Rough.of, self.signals), self.beginnings]

    def lookups(self, t: Float[Array, ""], x: Float[Array, "copies n"]) -> list[Float[Array, " count"]]:
        """The times looked up on each list of marks."""
        return [t[None]] * self.has_jumps + [*self.reads(t), t - self.delays(t, x)]
