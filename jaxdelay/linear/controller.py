"""Feedback on the present state and on the histories of the state and the input."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError
from .basis import Kernel
from .plant import DelaySystem

if TYPE_CHECKING:
    from .sampled import SampledController


class Controller(eqx.Module):
    """u = -K0 x - ∫ K1(θ) x(t+θ) dθ - ∫ Ku(θ) u(t+θ) dθ - Ki ∫ x[integral] dt, about (x_op, u_op).

    `plant` is the model or fit that the controller was designed or checked on, where there is one.
    """

    K0: Float[Array, "m n"]
    K1: Kernel
    Ku: Kernel
    Ki: Float[Array, "m integrators"]
    x_op: Float[Array, " n"]
    u_op: Float[Array, " m"]
    plant: DelaySystem | None
    integral: tuple[int, ...] = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    input_names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        K0: Any,
        K1: Kernel | None = None,
        Ku: Kernel | None = None,
        *,
        Ki: Any = None,
        integral: tuple[int, ...] = (),
        x_op: Any = None,
        u_op: Any = None,
        plant: DelaySystem | None = None,
        state_names: tuple[str, ...] | None = None,
        input_names: tuple[str, ...] | None = None,
    ):
        K0 = checks.real_array("K0", K0)
        if K0.ndim > 2:
            raise JaxdelayError(f"K0 must have shape (inputs, states), but has shape {K0.shape}.")
        self.K0 = checks.namespace(K0).atleast_2d(K0)
        m, n = self.K0.shape
        self.K1 = Kernel.zero(m, n) if K1 is None else K1
        self.Ku = Kernel.zero(m, m) if Ku is None else Ku
        self.Ki = np.zeros((m, len(integral))) if Ki is None else checks.shaped("Ki", Ki, (m, len(integral)))
        self.x_op = np.zeros(n) if x_op is None else checks.shaped("x_op", x_op, (n,))
        self.u_op = np.zeros(m) if u_op is None else checks.shaped("u_op", u_op, (m,))
        self.plant = plant
        self.integral = tuple(integral)
        self.state_names = state_names
        self.input_names = input_names

    def sample(self, dt: float, limits: Any = None) -> "SampledController":
        """The law for a computer that runs every `dt`, with the actuator's `limits` as (low, high)."""
        from .sampled import sample

        return sample(self, dt, limits)


def as_controller(controller: Any, plant: DelaySystem) -> Controller:
    """A `Controller`, a static gain or None as a controller that fits `plant`.

    A bare gain acts about the plant's operating point.
    """
    shape = plant.m, plant.n
    if not isinstance(controller, Controller):
        gain = np.zeros(shape) if controller is None else checks.shaped("The gain", controller, shape)
        return Controller(gain, x_op=plant.x_op, u_op=plant.u_op)
    if controller.K0.shape != shape:
        raise JaxdelayError(
            f"The controller's gain has shape {controller.K0.shape}, but the plant has {plant.m} inputs and "
            f"{plant.n} states."
        )
    return controller
