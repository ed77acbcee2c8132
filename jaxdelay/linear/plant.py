"""The linear time-delay plant."""

import copy
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced
from .basis import Kernel, checked_kernel
from .evidence import Evidence


class Disturbance(eqx.Module):
    """What moves a plant and its sensors at random. `identify` estimates it, and `lqg` designs for it.

    A shaping filter d' = A d + w_d adds B d + w_x to x', and C d + v to the outputs. The white noises
    [w_x, w_d] and v have the intensities W and V. A sensor whose samples have the variance σ² at the interval
    dt has V = σ² dt.

    Attributes:
        load_rates: The rate at which each measured load forgets its value.
        band: The angular frequency up to which `lqg` may assume a further load: a disturbed log's typical
            frequency, or inf.
    """

    A: Float[Array, "k k"]
    B: Float[Array, "n k"]
    C: Float[Array, "p k"]
    W: Float[Array, "n+k n+k"]
    V: Float[Array, "p p"]
    load_rates: Float[Array, " loads"]
    band: Float[Array, ""]


class DelaySystem(eqx.Module):
    """x' = A x + B u + Σ_k Ad[k] x(t - tau[k]) + Bd[k] u(t - tau[k]), in deviations from (x_op, u_op).

    One delay needs no leading axis on `Ad` and `Bd`, and None is zero. Delays may be in any order, repeated
    or zero.

    The outputs are y = C x, or the whole state if C is None. Measured disturbances w, the loads, add
    E w + Σ_k Ed[k] w(t - tau[k]) to x', in deviations from `load_op`.

    A `distributed` delay Γ adds ∫ Γ(θ) x(t + θ) dθ to x'. Make one with `Kernel.of(function, window)`.

    A fitted plant has the `evidence` of its log, which `lqr`, `lqg` and sampled controllers are held to.
    """

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    tau: Float[Array, " delays"]
    Ad: Float[Array, "delays n n"]
    Bd: Float[Array, "delays n m"]
    x_op: Float[Array, " n"]
    u_op: Float[Array, " m"]
    C: Float[Array, "p n"] | None
    E: Float[Array, "n loads"] | None
    Ed: Float[Array, "delays n loads"] | None
    load_op: Float[Array, " loads"] | None
    disturbance: Disturbance | None
    evidence: Evidence | None
    distributed: Kernel | None
    # Whether Bd was given. It is static, so that traced code lifts the input's history only where needed.
    delayed_input: bool = eqx.field(static=True)

    def __init__(
        self,
        A: Any,
        B: Any = None,
        *,
        tau: Any = 0.0,
        Ad: Any = None,
        Bd: Any = None,
        distributed: Kernel | None = None,
        C: Any = None,
        E: Any = None,
        Ed: Any = None,
        x_op: Any = None,
        u_op: Any = None,
        load_op: Any = None,
        disturbance: Disturbance | None = None,
        evidence: Evidence | None = None,
    ):
        A = checks.real_array("A", A)
        n = A.shape[0] if A.ndim else 1
        if n == 0 or (A.shape != (n, n) and A.size != 1):
            raise JaxdelayError(f"A must be a square matrix, but has shape {A.shape}.")
        self.A = A.reshape(n, n)
        self.tau = checks.delays(tau)
        count = len(self.tau)
        m = _inputs("B", B, n) if B is not None else _inputs("Bd", Bd, count * n) if Bd is not None else 0
        self.B = optional("B", B, (n, m))
        self.Ad = optional("Ad", Ad, (count, n, n))
        self.Bd = optional("Bd", Bd, (count, n, m))
        self.x_op = optional("x_op", x_op, (n,))
        self.u_op = optional("u_op", u_op, (m,))
        self.delayed_input = Bd is not None
        self.C = (
            None if C is None else checks.shaped("C", C, (max(checks.real_array("C", C).size // n, 1), n))
        )
        loads = _inputs("E", E, n) if E is not None else _inputs("Ed", Ed, count * n) if Ed is not None else 0
        self.E = optional("E", E, (n, loads)) if loads else None
        self.Ed = optional("Ed", Ed, (count, n, loads)) if loads else None
        self.load_op = optional("load_op", load_op, (loads,)) if loads or load_op is not None else None
        self.disturbance = disturbance and _fitting(disturbance, n, self.p, loads)
        self.evidence = evidence
        self.distributed = None if distributed is None else checked_kernel("distributed", distributed, n, n)

    @property
    def n(self) -> int:
        """The number of states."""
        return self.B.shape[-2]

    @property
    def m(self) -> int:
        """The number of inputs."""
        return self.B.shape[-1]

    @property
    def p(self) -> int:
        """The number of outputs."""
        return self.n if self.C is None else self.C.shape[-2]

    @property
    def loads(self) -> int:
        """The number of measured disturbances."""
        return 0 if self.E is None else self.E.shape[-1]

    @property
    def output_matrix(self) -> Float[Any, "p n"]:
        """C, or the identity where that is None."""
        return np.eye(self.n) if self.C is None else self.C

    @property
    def memory(self) -> Float[Array, ""]:
        """How far the plant looks back."""
        spread = 0.0 if self.distributed is None else self.distributed.basis.span
        return checks.namespace(self).maximum(self.tau.max(), spread)

    @property
    def static(self) -> tuple[Float[Array, "n n"], Float[Array, "n m"]]:
        """What a constant state and a constant input add to x'."""
        A, B, kernel = self.A + self.Ad.sum(0), self.B + self.Bd.sum(0), self.distributed
        return A if kernel is None else A + (kernel.basis.integrals[:, None, None] * kernel.weights).sum(0), B

    @property
    def y_op(self) -> Float[Array, " p"]:
        """The outputs at the operating point."""
        return self.x_op if self.C is None else (self.C * self.x_op[..., None, :]).sum(-1)

    def replaced(self, **changes: Any) -> DelaySystem:
        """The plant with some of its arguments changed. With other dynamics it no longer has its evidence."""
        given = {name: getattr(self, name) for name in ARGUMENTS}
        given["evidence"] = (
            None if changes.keys() & {"A", "B", "tau", "Ad", "Bd", "C", "distributed"} else self.evidence
        )
        return DelaySystem(**given | ({} if self.delayed_input else {"Bd": None}) | changes)


ARGUMENTS = (
    "A",
    "B",
    "tau",
    "Ad",
    "Bd",
    "x_op",
    "u_op",
    "C",
    "E",
    "Ed",
    "load_op",
    "disturbance",
    "distributed",
)


def with_evidence(plant: DelaySystem, evidence: Evidence | None) -> DelaySystem:
    """`replaced` without its checks, which would fetch every array from the device."""
    object.__setattr__(plant := copy.copy(plant), "evidence", evidence)
    return plant


def _fitting(disturbance: Disturbance, n: int, p: int, loads: int) -> Disturbance:
    if not isinstance(disturbance, Disturbance):
        raise JaxdelayError(f"disturbance must be a Disturbance, but is a {type(disturbance).__name__}.")
    k = len(disturbance.A)
    shapes = {"A": (k, k), "B": (n, k), "C": (p, k), "W": (n + k,) * 2, "V": (p, p), "load_rates": (loads,)}
    arrays = {
        name: checks.shaped(f"The disturbance's {name}", getattr(disturbance, name), shape)
        for name, shape in shapes.items()
    }
    return Disturbance(**arrays, band=checks.real_array("band", disturbance.band, finite=False).reshape(()))


def equilibria(plant: DelaySystem, weights: Any = 1.0) -> tuple[Float[Any, "n p"], Float[Any, "m p"]]:
    """From a change of the outputs to the changes of the state and the input that hold them there.

    Where there are none, the outputs come as near as they can, with these `weights` on their errors.
    """
    xp, plant = checks.namespace(plant, weights), on_host(plant)
    rest = xp.hstack(plant.static)
    seen = xp.hstack([plant.output_matrix, np.zeros((plant.p, plant.m))])
    weights = weights * np.ones(plant.p)
    # Equilibration keeps the ranks from depending on any unit.
    columns = np.ones(plant.n + plant.m)
    for _ in range(8):
        table = xp.abs(xp.vstack([rest, weights[:, None] * seen])) * columns
        table = table / (table.max(1, keepdims=True) + 1e-300)
        columns = columns / xp.sqrt(table.max(0) + ~table.any(0))
    rest = rest * columns / (xp.abs(rest * columns).max(1, keepdims=True) + 1e-300)
    resting = np.eye(len(columns)) - xp.linalg.pinv(rest, 1e-12) @ rest
    reach = weights[:, None] * seen * columns
    both = columns[:, None] * (resting @ xp.linalg.pinv(reach @ resting, 1e-12)) * weights
    return both[: plant.n], both[plant.n :]


def require_plant(plant: Any) -> DelaySystem:
    if not isinstance(plant, DelaySystem):
        raise JaxdelayError(
            f"plant must be a DelaySystem, but is a {type(plant).__name__}. Take `.plant` from a fit or an "
            "example, and convert a python-control system with from_control."
        )
    return plant


def on_host(tree: Any) -> Any:
    """`tree` with its concrete arrays in NumPy, where small operations need no dispatch or compilation."""
    return jax.tree.map(lambda y: np.asarray(y) if isinstance(y, jax.Array) and not is_traced(y) else y, tree)


def known(tree: Any) -> Any:
    """`tree` without its derivatives, which leaves values on the host under `grad` though not under `jit`."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        return tree
    return on_host(jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree))


def _inputs(name: str, matrix: Any, rows: int) -> int:
    array = checks.real_array(name, matrix)
    return array.shape[-1] if array.ndim > 1 and array.size != rows else max(array.size // rows, 1)


def optional(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    return np.zeros(shape) if value is None else checks.shaped(name, value, shape)
