"""Feedback on the present state and on the histories of the state and the input."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Kernel, checked_kernel
from .plant import DelaySystem, equilibria, on_host, optional, require_plant
from .realisation import Parts, is_control_system, parts_of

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


class Compensator(Observer):
    """The states of a classical controller, such as the filter of a PID's derivative.

    Its `system` reads the outputs' errors in place of the outputs. It estimates nothing, so it starts from
    zero, and it has no weights.
    """

    def __init__(self, system: DelaySystem, integrators: int):
        none: Any = np.zeros((0, 0))
        self.system, self.Q, self.R, self.integral_weight = system, none, none, none
        self.head_start = optional("head_start", None, (integrators, system.m - system.p))

    @property
    def rest(self) -> Float[Any, "states signals"]:
        return np.zeros(self.system.B.shape)


class Controller(eqx.Module):
    """u = -K0 x - ∫ K1(θ) x(t+θ) dθ - ∫ Ku(θ) u(t+θ) dθ - Ki ∫ x[integral] dt, about (x_op, u_op).

    x is what is measured: the whole state, or a plant's outputs. Any measured loads follow x
    in the columns of K0 and K1. The output of an `observer` is taken from u as well. `plant` is the model or
    fit that the controller was designed or checked on, where there is one.

    A `classical` controller, such as `pid` makes, is u = C(s) (r - y). It reads the outputs, acts on their
    errors alone, and without an operating point takes that of the plant that it meets.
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
    classical: bool = eqx.field(static=True)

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
        classical: bool = False,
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
        self.classical = bool(classical)
        if observer is not None and self.classical != isinstance(observer, Compensator):
            raise JaxdelayError(
                "A classical controller's observer must be a Compensator, and no other's may."
            )
        self.observer = observer and _observer(observer, n, m, count_loads(self), len(integral))
        self.integral = tuple(checks.count("Each entry of integral", i, n - 1, least=0) for i in integral)
        self.Ki = optional("Ki", Ki, (m, len(integral)))
        self.x_op, self.u_op = optional("x_op", x_op, (n,)), optional("u_op", u_op, (m,))
        if plant is not None:
            reads_outputs(self, require_plant(plant))
        self.plant = plant
        self.state_names = checks.names("state_names", state_names, n)
        self.input_names = checks.names("input_names", input_names, m)

    @classmethod
    def of(cls, system: Any, plant: DelaySystem | None = None) -> Controller:
        """u = C(s) (r - y) for a continuous python-control system C. `plant` is as in `pid`."""
        if not is_control_system(system):
            raise JaxdelayError(
                f"Controller.of takes a python-control system, but got a {type(system).__name__}."
            )
        return classical_controller(parts_of(system), plant)

    @property
    def feedforward(self) -> Float[Array, "m n"]:
        """From a change of set point to the change of input that holds `plant` there. Zero without a plant.

        Where no input can hold the set point, it is the least-squares answer. It is zero if `classical`.
        """
        xp, plant = checks.namespace(self.plant), on_host(self.plant)
        if plant is None or self.classical:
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

        Each limit is a number, a list with one for each input, or None. An `lqg` controller is
        designed again for dt. With `back_off`, it is then as gentle as a fitted plant's evidence demands.
        """
        from .sampling import sample

        return sample(self, dt, limits, back_off)


def _observer(observer: Observer, p: int, m: int, loads: int, integrators: int) -> Observer:
    if (observer.system.p, observer.system.m) != (m, p + loads + m):
        raise JaxdelayError(f"The observer must have {p + loads + m} inputs and {m} outputs, to suit K0.")
    if isinstance(observer, Compensator):
        return Compensator(observer.system, integrators)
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
    """Whether the law reads C x and not x. Where either would fit, a classical one or an observer does."""
    shape, classical = (law.u_op.shape[-1], law.x_op.shape[-1]), getattr(law, "classical", False)
    if classical and shape != (plant.m, plant.p):
        raise JaxdelayError(
            f"The controller takes {shape[1]} outputs to {shape[0]} inputs, but the plant has {plant.p} "
            f"outputs and {plant.m} inputs. Give a gain for each loop, or choose the outputs with "
            "plant.replaced(C=...)."
        )
    require_fit(shape, plant)
    if plant.loads and count_loads(law) not in (0, plant.loads):
        raise JaxdelayError(
            f"The controller reads {count_loads(law)} loads, but the plant has {plant.loads}."
        )
    either = plant.p == plant.n and law.observer is None and not classical
    return plant.C is not None and shape[1] == plant.p and not either


def sensors(law: "Controller | SampledController", plant: DelaySystem) -> Float[Any, "measured n"]:
    """From the plant's state to what the law reads."""
    return plant.output_matrix if reads_outputs(law, plant) else np.eye(plant.n)


def classical_controller(parts: Parts, plant: DelaySystem | None = None) -> Controller:
    """u = C(s) (r - y), about the operating point of any `plant` or fit."""
    (D, Ki, (A, B, C)), xp = parts, checks.namespace(parts)
    plant = None if plant is None else require_plant(getattr(plant, "plant", plant))
    integral = np.arange(D.shape[1]) if is_traced(Ki) else np.flatnonzero(Ki.any(0))
    if not is_traced(Ki) and len(integral) > 1:
        # More integrators than Ki has rank would leave some that nothing brings to rest.
        scaled = Ki[:, integral] / abs(Ki[:, integral]).max(0)
        rank = np.linalg.matrix_rank(scaled / (abs(scaled).max(1, keepdims=True) + 1e-300))
        if rank < len(integral):
            reach = np.linalg.svd(Ki)[0][:, :rank]
            A, B, C = xp.pad(A, (0, rank)), xp.vstack([B, reach.T @ Ki]), xp.hstack([C, reach])
            integral = integral[:0]
    states = (
        Compensator(DelaySystem(A, xp.pad(B, ((0, 0), (0, len(D)))), C=C), len(integral)) if len(A) else None
    )
    law = Controller(
        D, Ki=Ki[:, integral], integral=tuple(integral.tolist()), plant=plant, observer=states, classical=True
    )
    return law if plant is None else _about(law, plant)


def _about(law: Controller, plant: DelaySystem) -> Controller:
    """With the plant's operating point, unless it has its own."""
    xp = checks.namespace(law.x_op, law.u_op, point := on_host((plant.x_op, plant.u_op, plant.C)))
    if xp is np and not (point[0].any() or point[1].any()):
        return law
    own = xp.any(law.x_op) | xp.any(law.u_op)
    return replace(law, x_op=xp.where(own, law.x_op, plant.y_op), u_op=xp.where(own, law.u_op, plant.u_op))


def unwrapped(controller: Any) -> Any:
    """The `Controller` of a design or of a python-control system. Anything else is left as it is."""
    return (
        Controller.of(controller)
        if is_control_system(controller)
        else getattr(controller, "controller", controller)
    )


def as_controller(controller: Any, plant: DelaySystem) -> Controller:
    """A `Controller`, a design, a python-control system, a static gain or None, made to fit `plant`.

    A bare gain acts about the plant's operating point, on its states or else on its outputs.
    """
    m, n = require_plant(plant).m, plant.n
    if isinstance(controller := unwrapped(controller), Controller):
        reads_outputs(controller, plant)
        return _about(controller, plant) if controller.classical and controller.plant is None else controller
    gain = np.zeros((m, n)) if controller is None else checks.real_array("The gain", controller)
    x_op = plant.y_op if gain.size == m * plant.p != m * n else plant.x_op
    return Controller(checks.shaped("The gain", gain, (m, len(x_op))), x_op=x_op, u_op=plant.u_op)
