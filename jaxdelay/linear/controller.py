"""Feedback on the present state and on the histories of the state and the input."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Kernel, Legendre
from .plant import DelaySystem, on_host, optional, require_plant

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
        self.K1, self.Ku = _kernel("K1", K1, m, n), _kernel("Ku", Ku, m, m)
        self.integral = tuple(checks.count("Each entry of integral", i, n - 1, least=0) for i in integral)
        self.Ki = optional("Ki", Ki, (m, len(integral)))
        self.x_op, self.u_op = optional("x_op", x_op, (n,)), optional("u_op", u_op, (m,))
        if plant is not None:
            require_fit((m, n), require_plant(plant))
        self.plant = plant
        self.state_names = checks.names("state_names", state_names, n)
        self.input_names = checks.names("input_names", input_names, m)

    @property
    def feedforward(self) -> Float[Array, "m n"]:
        """From a change of set point to the change of input that holds `plant` there. Zero without a plant.

        Where no input can hold the set point, it is the least-squares answer.
        """
        xp, plant = checks.namespace(self.plant), on_host(self.plant)
        if plant is None:
            return xp.zeros(self.K0.shape)
        A, B = plant.A + plant.Ad.sum(0), plant.B + plant.Bd.sum(0)
        # Scaled columns keep the rank from depending on the inputs' units.
        scale = xp.abs(B).max(0) + ~B.any(0)
        return -xp.linalg.pinv(B / scale) @ A / scale[:, None]

    def sample(self, dt: float, limits: Any = None) -> "SampledController":
        """The law for a computer that runs every `dt`, with the actuator's `limits` as (low, high).

        Each limit is a number, a list with one for each input, or None.
        """
        from .sampled import sample

        return sample(self, dt, limits)


def _kernel(name: str, kernel: Kernel | None, rows: int, columns: int) -> Kernel:
    if kernel is None:
        return Kernel.zero(rows, columns)
    if not isinstance(kernel, Kernel):
        raise JaxdelayError(f"{name} must be a Kernel(Legendre(ends, size), weights), but is {kernel!r}.")
    ends = checks.real_array(f"The ends of {name}", kernel.basis.ends).reshape(-1)
    if kernel.basis.size and not is_traced(ends) and not (np.diff(ends, prepend=0.0) > 0).all():
        raise JaxdelayError(f"The ends of {name} must be positive lags in increasing order, but are {ends}.")
    basis = Legendre(ends, checks.count(f"The size of {name}", kernel.basis.size, 100_000, least=0))
    shape = basis.dimension, rows, columns
    return Kernel(
        basis,
        checks.shaped(f"The weights of {name}", kernel.weights, shape) if basis.size else np.zeros(shape),
    )


def require_fit(shape: tuple[int, ...], plant: DelaySystem) -> None:
    if shape != (plant.m, plant.n):
        raise JaxdelayError(
            f"The controller's gain has shape {shape}, but the plant has {plant.m} inputs and "
            f"{plant.n} states."
        )


def as_controller(controller: Any, plant: DelaySystem) -> Controller:
    """A `Controller`, a design, a static gain or None as a controller that fits `plant`.

    A bare gain acts about the plant's operating point.
    """
    shape = require_plant(plant).m, plant.n
    controller = getattr(controller, "controller", controller)
    if not isinstance(controller, Controller):
        gain = np.zeros(shape) if controller is None else checks.shaped("The gain", controller, shape)
        return Controller(gain, x_op=plant.x_op, u_op=plant.u_op)
    require_fit(controller.K0.shape, plant)
    return controller
