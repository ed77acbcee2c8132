"""A controller for a computer that reads the state at fixed intervals and holds its output between them."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError
from .controller import count_loads
from .plant import DelaySystem, on_host
from .robustness import Response, Robustness, SampledPlant

MOST_TAPS = 200_000


class SampledState(NamedTuple):
    """What the controller remembers: past readings and applied inputs, newest first, its integral term, and
    its observer's last estimate."""

    xs: Float[Array, "x_taps-1 n"]
    us: Float[Array, "u_taps m"]
    bias: Float[Array, " m"]
    estimate: Float[Any, " states"] = np.zeros(0)


class SampledObserver(eqx.Module):
    """estimate[k] = A estimate[k-1] + Σ_j B[:, j] z[k - 1 - ages[j], channels[j]], where z = [x, loads, u].

    All are deviations from the operating point. The set point r adds steer (r - x_op) to the estimate, which
    is how a classical controller's states follow the errors. The law adds
    reference (r - x_op) - C estimate[k] to u.

    Attributes:
        rest: From a constant z to the estimate and then the `bias` that belong to it.
    """

    A: Float[Array, "states states"]
    B: Float[Array, "states entries"]
    C: Float[Array, "m states"]
    reference: Float[Array, "m n"]
    steer: Float[Array, "states n"]
    rest: Float[Array, "states+m signals"]
    ages: tuple[int, ...] = eqx.field(static=True)
    channels: tuple[int, ...] = eqx.field(static=True)

    def advance(self, estimate: Any, xs: Any, us: Any) -> Float[Array, " states"]:
        """From the readings and the inputs before this tick, newest first."""
        xp, ages, channels = (
            checks.namespace(self, estimate, xs, us),
            np.array(self.ages),
            np.array(self.channels),
        )
        own = channels - xs.shape[1]
        places = np.where(own < 0, ages * xs.shape[1] + channels, xs.size + ages * us.shape[1] + own)
        return self.A @ estimate + self.B @ xp.concatenate([xs.reshape(-1), us.reshape(-1)])[places]


class SampledController(eqx.Module):
    """At tick k, with the set point r and the input u_r = u_op + feedforward (r - x_op) that holds it,

        u[k] = u_r - Σ_j x_taps[j] (x[k-j] - r) - Σ_j u_taps[j] (u[k-1-j] - u_r) - bias,

    clipped to [low, high]. Then bias grows by dt Ki (x[k] - r)[integral], except where that would drive a
    clipped input further past its limit. Measured loads follow x in the columns of x_taps, with `load_op` in
    place of r, and an `observer` adds its own terms. Make one with `Controller.sample`.
    """

    x_taps: Float[Array, "x_taps m n"]
    u_taps: Float[Array, "u_taps m m"]
    Ki: Float[Array, "m integrators"]
    feedforward: Float[Array, "m n"]
    x_op: Float[Array, " n"]
    u_op: Float[Array, " m"]
    low: Float[Array, " m"]
    high: Float[Array, " m"]
    plant: DelaySystem | None
    dt: float = eqx.field(static=True)
    integral: tuple[int, ...] = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    input_names: tuple[str, ...] | None = eqx.field(static=True)
    load_op: Float[Array, " loads"] | None = None
    load_names: tuple[str, ...] | None = eqx.field(static=True, default=None)
    observer: SampledObserver | None = None

    @property
    def origin(self) -> Float[Array, " n+loads"]:
        """The operating point of all that is measured."""
        return self.x_op if self.load_op is None else checks.namespace(self).append(self.x_op, self.load_op)

    @property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the measured columns and inputs: x[0], w[0], u[0], ... where none were given."""
        m, n = self.feedforward.shape
        counts = {"x": n, "w": count_loads(self), "u": m}
        x, w, u = (tuple(f"{letter}[{i}]" for i in range(count)) for letter, count in counts.items())
        return (self.state_names or x) + (self.load_names or w), self.input_names or u

    def _reading(self, x: Any, loads: Any) -> Float[Array, " n+loads"]:
        """x and the loads, which may come as one array."""
        if loads is None and checks.real_array("x", x).size == len(self.origin):
            return checks.shaped("x", x, self.origin.shape)
        x = checks.shaped("x", x, self.x_op.shape)
        loads = (
            self.origin[len(x) :] if loads is None else checks.shaped("loads", loads, (count_loads(self),))
        )
        return checks.namespace(x, loads).append(x, loads)

    def init(self, x: Any = None, u: Any = None, *, loads: Any = None) -> SampledState:
        """The memory of a past spent at the state `x` under the input `u`, by default the operating point."""
        x = self._reading(self.x_op if x is None else x, loads)
        u = self.u_op if u is None else checks.shaped("u", u, self.u_op.shape)
        xs, us = x + np.zeros((len(self.x_taps) - 1, 1)), u + np.zeros((len(self.u_taps), 1))
        if self.observer is None:
            return SampledState(xs, us, 0 * u)
        rest = self.observer.rest @ checks.namespace(self, x, u).append(x - self.origin, u - self.u_op)
        return SampledState(xs, us, rest[-len(u) :], rest[: -len(u)])

    def step(
        self,
        state: SampledState,
        x: Any,
        setpoint: Any = None,
        *,
        loads: Any = None,
        applied: Any = None,
        probe: Any = None,
    ) -> tuple[Float[Array, " m"], SampledState]:
        """The input to hold until the next tick, and the new state, given the measured state `x`.

        Args:
            setpoint: The state to aim for, by default `x_op`.
            loads: The measured disturbances, unless they follow the state in `x`. By default `load_op`.
            applied: The input that acted since the last tick, if it was not the one returned then.
            probe: Added to the input before it is clipped, to excite the plant.
        """
        xp = checks.namespace(self, state, x, setpoint, loads, applied, probe)
        x, origin = self._reading(x, loads), self.origin
        target = self.x_op if setpoint is None else checks.shaped("setpoint", setpoint, self.x_op.shape)
        xs, us = xp.concatenate([x[None], state.xs]), state.us
        if applied is not None:
            us = xp.concatenate([checks.shaped("applied", applied, self.u_op.shape)[None], us[1:]])[: len(us)]
        steady = self.u_op + self.feedforward @ (target - self.x_op)
        errors, estimate = xs - xp.append(target, origin[len(target) :]), state.estimate
        wanted = steady - _apply(xp, self.x_taps, errors) - _apply(xp, self.u_taps, us - steady) - state.bias
        if self.observer is not None:
            estimate = self.observer.advance(estimate, state.xs - origin, us - self.u_op)
            estimate = estimate + self.observer.steer @ (target - self.x_op)
            wanted = wanted + self.observer.reference @ (target - self.x_op) - self.observer.C @ estimate
        if probe is not None:
            wanted = wanted + checks.shaped("probe", probe, self.u_op.shape)
        u = xp.clip(wanted, self.low, self.high)
        change = self.dt * self.Ki @ errors[0, np.array(self.integral, dtype=int)]
        winding = ((wanted > self.high) & (change < 0)) | ((wanted < self.low) & (change > 0))
        us = xp.concatenate([u[None], us])[: len(us)]
        return u, SampledState(xs[:-1], us, state.bias + xp.where(winding, 0.0, change), estimate)

    def decay_rate(self, plant: DelaySystem | None = None) -> float:
        """The rate at which the slowest mode of the sampled loop dies away. It is negative if it grows.

        The loop is closed around the continuous `plant`, by default the one that the controller came with,
        and the limits play no part.
        """
        from .sampled_loop import decay_rate

        return decay_rate(self, plant)

    def is_stable(self, plant: DelaySystem | None = None) -> bool:
        """Whether `decay_rate` is positive and the loop is safe on any evidence that the plant has."""
        return bool(self.robustness(plant).safe)

    def robustness(self, plant: DelaySystem | None = None) -> Robustness:
        """How the loop does on a fitted plant's evidence. Any other plant is taken to be exact."""
        stable, plant = self.decay_rate(plant) > 0, on_host(self.plant if plant is None else plant)
        if not stable or plant.evidence is None or len(self.x_op) != plant.p:
            return Robustness(np.inf if stable else 0.0, 0.0, np.pi / self.dt)
        sampled = SampledPlant(plant.evidence, self.dt)
        return sampled.robustness(response(self, sampled.omega))

    def cost(
        self, Q: Any, R: Any, history: Any, *, x0: Any = None, plant: DelaySystem | None = None
    ) -> float:
        """∫ x'Q x + u'R u dt of the continuous plant in this loop, limits included; inf if unstable."""
        from .sampled_loop import sampled_cost

        return sampled_cost(self, plant, Q, R, history, x0)


def require_sampled(sampled: Any) -> SampledController:
    if not isinstance(sampled, SampledController):
        raise JaxdelayError(
            f"Pass a sampled controller, controller.sample(dt), and not a {type(sampled).__name__}."
        )
    return on_host(sampled)


def response(law: SampledController, omega: Float[np.ndarray, " omega"]) -> Response:
    """From the outputs to u, at these angular frequencies."""
    law = on_host(law)
    (m, p), columns, back = (
        law.feedforward.shape,
        len(law.origin),
        np.exp(-1j * omega * law.dt)[:, None, None],
    )

    def polynomial(taps: Float[Any, "taps m columns"]) -> Response:
        # Two short tables of powers, in place of one as long as the taps.
        side = int(len(taps) ** 0.5) + 1
        square = np.pad(taps, ((0, side**2 - len(taps)), (0, 0), (0, 0))).reshape(side, side, *taps.shape[1:])
        low, high = (np.vander(back.ravel() ** k, side, increasing=True) for k in (1, side))
        return np.einsum("wk,wk...->w...", low, np.tensordot(high, square, 1))

    integrators = law.dt * back / (1 + 1e-14 - back) * law.Ki @ np.eye(p)[list(law.integral)]
    on_y, on_u = polynomial(law.x_taps[..., :p]) + integrators, np.eye(m) + back * polynomial(law.u_taps)
    if (observer := law.observer) is not None:
        entries = (
            back ** (np.array(observer.ages)[:, None] + 1) * np.eye(columns + m)[list(observer.channels)]
        )
        seen = observer.C @ np.linalg.solve(np.eye(len(observer.A)) - back * observer.A, observer.B @ entries)
        on_y, on_u = on_y + seen[..., :p], on_u + seen[..., columns:]
    return -np.linalg.solve(on_u, on_y)


def _apply(xp: Any, taps: Float[Array, "taps m channels"], values: Float[Array, "taps channels"]) -> Any:
    return xp.einsum("jmc,jc->m", taps, values)
