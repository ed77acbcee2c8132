"""Feedback on the present state and on the histories of the state and the input."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError
from .basis import Kernel, checked_kernel
from .plant import DelaySystem, equilibria, on_host, optional, require_plant

if TYPE_CHECKING:
    from .sampled import SampledController


class Observer(eqx.Module):
    """The Kalman filter of an `lqg` controller, and the weights that it was designed for.

    Attributes:
        system: Its inputs are the outputs, the loads and u, in that order, and its output is taken from u.
        head_start: From a change of set point to where the integrators settle, which spares the outputs the
            overshoot that would bring them back to zero.
    """

    system: DelaySystem
    head_start: Float[Array, "integrators p"]
    Q: Float[Array, "p p"]
    R: Float[Array, "m m"]
    integral_weight: Float[Array, "integrators integrators"]

    @property
    def rest(self) -> Float[Any, "states signals"]:
        """From constant inputs to the state that they lead to."""
        system = on_host(self.system)
        return -checks.namespace(system).linalg.solve(*system.static)


class Controller(eqx.Module):
    """u = -K0 x - ∫ K1(θ) x(t+θ) dθ - ∫ Ku(θ) u(t+θ) dθ - Ki ∫ x[integral] dt, about (x_op, u_op).

    x is what is measured: the whole state, or a plant's outputs. Any measured loads follow x
    in the columns of K0 and K1. The output of an `observer` is taken from u as well. `plant` is the model or
    fit that the controller was designed or checked on, where there is one.
    """

    K0: Float[Array, "m n"]
    K1: Kernel
    Ku: Kernel
    Ki: Float[Array, "m integrators"]
    x_op: Float[Array, " n"]
    u_op: Float[Array, " m"]
    plant: DelaySystem | None
    load_op: Float[Array, " loads"] | None
    observer: Observer | None
    load_names: tuple[str, ...] | None = eqx.field(static=True)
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
        load_op: Any = None,
        load_names: tuple[str, ...] | None = None,
        observer: Observer | None = None,
    ):
        K0 = checks.real_array("K0", K0)
        if K0.ndim > 2:
            raise JaxdelayError(f"K0 must have shape (inputs, states), but has shape {K0.shape}.")
        self.K0 = checks.namespace(K0).atleast_2d(K0)
        m, n = self.K0.shape
        self.K1, self.Ku = checked_kernel("K1", K1, m, n), checked_kernel("Ku", Ku, m, m)
        self.load_op = None if load_op is None else checks.real_array("load_op", load_op).reshape(-1)
        self.load_names = checks.names("load_names", load_names, count_loads(self))
        n -= count_loads(self)
        self.observer = observer and _observer(observer, n, m, count_loads(self), len(integral))
        self.integral = tuple(checks.count("Each entry of integral", i, n - 1, least=0) for i in integral)
        self.Ki = optional("Ki", Ki, (m, len(integral)))
        self.x_op, self.u_op = optional("x_op", x_op, (n,)), optional("u_op", u_op, (m,))
        if plant is not None:
            reads_outputs(self, require_plant(plant))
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
            return xp.zeros((len(self.u_op), len(self.x_op)))
        if reads_outputs(self, plant):
            return equilibria(
                plant, 1.0 if self.observer is None else priorities(self.observer.Q, self.integral)
            )[1]
        A, B = plant.static
        # Scaled columns keep the rank from depending on the inputs' units.
        scale = xp.abs(B).max(0) + ~B.any(0)
        return -xp.linalg.pinv(B / scale) @ A / scale[:, None]

    def sample(self, dt: float, limits: Any = None, *, back_off: bool = True) -> "SampledController":
        """The law for a computer that runs every `dt`, with the actuator's `limits` as (low, high).

        Each limit is a number, a list with one for each input, or None. A controller with an observer is
        designed again for dt. With `back_off`, it is then as gentle as a fitted plant's evidence demands.
        """
        from .sampling import sample

        return sample(self, dt, limits, back_off)


def _observer(observer: Observer, p: int, m: int, loads: int, integrators: int) -> Observer:
    if (observer.system.p, observer.system.m) != (m, p + loads + m):
        raise JaxdelayError(f"The observer must have {p + loads + m} inputs and {m} outputs, to suit K0.")
    shapes = {"head_start": (integrators, p), "Q": (p, p), "R": (m, m), "integral_weight": (integrators,) * 2}
    return Observer(
        observer.system, *(checks.shaped(name, getattr(observer, name), shapes[name]) for name in shapes)
    )


def count_loads(law: "Controller | SampledController") -> int:
    return 0 if law.load_op is None else law.load_op.shape[-1]


def priorities(Q: Float[Array, "p p"], integral: tuple[int, ...]) -> Float[Array, " p"]:
    """Weights on the outputs' errors, for a set point that cannot be held. Integrated outputs are exact."""
    return Q.diagonal() ** 0.5 * (1 + 1e4 * np.isin(np.arange(len(Q)), integral))


def require_fit(shape: tuple[int, ...], plant: DelaySystem) -> None:
    if shape not in ((plant.m, plant.n), (plant.m, plant.p)):
        outputs = "" if plant.C is None else f", with {plant.p} outputs"
        raise JaxdelayError(
            f"The controller's gain has shape {shape}, but the plant has {plant.m} inputs and "
            f"{plant.n} states{outputs}."
        )


def reads_outputs(law: "Controller | SampledController", plant: DelaySystem) -> bool:
    """Whether the law reads C x and not x. Where either would fit, only one with an observer does."""
    shape = law.u_op.shape[-1], law.x_op.shape[-1]
    require_fit(shape, plant)
    if plant.loads and count_loads(law) not in (0, plant.loads):
        raise JaxdelayError(
            f"The controller reads {count_loads(law)} loads, but the plant has {plant.loads}."
        )
    return plant.C is not None and shape[1] == plant.p and (plant.p != plant.n or law.observer is not None)


def sensors(law: "Controller | SampledController", plant: DelaySystem) -> Float[Any, "measured n"]:
    """From the plant's state to what the law reads."""
    return plant.output_matrix if reads_outputs(law, plant) else np.eye(plant.n)


def as_controller(controller: Any, plant: DelaySystem) -> Controller:
    """A `Controller`, a design, a static gain or None as a controller that fits `plant`.

    A bare gain acts about the plant's operating point, on its states or else on its outputs.
    """
    m, n = require_plant(plant).m, plant.n
    controller = getattr(controller, "controller", controller)
    if isinstance(controller, Controller):
        reads_outputs(controller, plant)
        return controller
    gain = np.zeros((m, n)) if controller is None else checks.real_array("The gain", controller)
    x_op = plant.y_op if gain.size == m * plant.p != m * n else plant.x_op
    return Controller(checks.shaped("The gain", gain, (m, len(x_op))), x_op=x_op, u_op=plant.u_op)
