"""The linear time-delay plant."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .. import checks
from ..results import JaxdelayError, is_traced


class DelaySystem(eqx.Module):
    """x' = A x + B u + Σ_k Ad[k] x(t - tau[k]) + Bd[k] u(t - tau[k]), in deviations from (x_op, u_op).

    One delay needs no leading axis on `Ad` and `Bd`, and None is zero. Delays may be in any order, repeated
    or zero.
    """

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    tau: Float[Array, " delays"]
    Ad: Float[Array, "delays n n"]
    Bd: Float[Array, "delays n m"]
    x_op: Float[Array, " n"]
    u_op: Float[Array, " m"]
    # Whether Bd was given. It is static, so that traced code lifts the input's history only where needed.
    delayed_input: bool = eqx.field(static=True)

    def __init__(
        self,
        A: Any,
        B: Any = None,
        *,
        tau: Any,
        Ad: Any = None,
        Bd: Any = None,
        x_op: Any = None,
        u_op: Any = None,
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

    @property
    def n(self) -> int:
        """The number of states."""
        return self.B.shape[-2]

    @property
    def m(self) -> int:
        """The number of inputs."""
        return self.B.shape[-1]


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
