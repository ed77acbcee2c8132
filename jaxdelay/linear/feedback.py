"""A controller in the terms of `solve`, so that it can drive a nonlinear or saturating plant."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError
from .controller import Controller

# Far more than the kernel needs, since the state has a kink or a jump at the start.
NODES = 64


class Feedback(eqx.Module):
    """A controller whose integral over the past is a sum over the delays `tau`. Make one with `feedback`."""

    controller: Controller
    tau: Float[Array, " delays"]
    gains: Float[Array, "delays m n"]

    def __call__(
        self, x: Float[Array, " n"], lagged: Float[Array, "all_delays n"], integrals: Any = None
    ) -> Float[Array, " m"]:
        """The input. The last rows of `lagged` are those of `tau`, so the plant's own delays go first.

        Further states of the equation may follow the controller's n. With integral action, `integrals` are
        states whose derivative is `integrands(x)`.
        """
        law, (delays, _, n) = self.controller, self.gains.shape
        if lagged.ndim != 2 or len(lagged) < delays or min(len(x), lagged.shape[1]) < n:
            raise JaxdelayError(
                f"The controller needs {n} states at its {delays} delays, but lagged has shape "
                f"{lagged.shape}. Pass its tau to solve, after the plant's own delays."
            )
        past = jnp.einsum("kmn,kn->m", self.gains, lagged[-delays:, :n] - law.x_op)
        u = law.u_op - law.K0 @ (x[:n] - law.x_op) - past
        if law.integral and integrals is None:
            raise JaxdelayError(
                "This controller has integral action. Add states whose derivative is law.integrands(x), and "
                "call law(x, lagged, those states)."
            )
        return u - law.Ki @ integrals if law.integral else u

    def integrands(self, x: Float[Array, " n"]) -> Float[Array, " integrators"]:
        """The deviations that the controller integrates."""
        law = self.controller
        return (x[: len(law.x_op)] - law.x_op)[np.array(law.integral, int)]


def feedback(controller: Any, nodes: int | None = None) -> Feedback:
    """A `Controller`, a design or a static gain as delays `tau` and a function of (x, lagged) that gives u.

    `nodes` is the number of Gauss-Legendre nodes on each piece of the kernel K1. By default there are 64 in
    all, and on each piece at least four more than its basis has functions.
    """
    controller = getattr(controller, "controller", controller)
    if not isinstance(controller, Controller):
        controller = Controller(controller)
    if controller.Ku.basis.size or controller.observer is not None or controller.load_op is not None:
        raise JaxdelayError(
            "This controller feeds back its own past inputs (Ku, or an observer), which solve does not keep. "
            "Use simulate for a linear plant, or step controller.sample(dt) in a loop of your own."
        )
    basis = controller.K1.basis
    if not basis.size:
        none: Any = np.zeros(1)
        return Feedback(controller, none, none[:, None, None] * controller.K0)
    nodes = (
        max(NODES // basis.pieces, basis.size + 4) if nodes is None else checks.count("nodes", nodes, 1_000)
    )
    theta, weights = basis.quadrature(nodes)
    return Feedback(controller, -theta, weights[:, None, None] * controller.K1(theta))
