"""How a computation reports failure, inside and outside JAX transformations."""

import enum
from typing import Any, Self

import equinox as eqx
import jax
import jax.extend  # for the reason in __init__.py
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int


class JaxdelayError(ValueError):
    """Bad input, or a computation that failed on it. The message names the cause and the remedy."""


class Status(enum.IntEnum):
    """Base of the ways a computation can end. Members are `name = code, message`, and code 0 is success."""

    message: str

    def __new__(cls, code: int, message: str = "") -> Self:
        member = int.__new__(cls, code)
        member._value_ = code
        member.message = message
        return member


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is abstract, so that its value cannot be checked on the host."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


class Result(eqx.Module):
    """How a computation ended, with one code per batch member."""

    code: Int[Array, "*batch"]
    statuses: type[Status] = eqx.field(static=True)

    @classmethod
    def first(cls, *failures: tuple[Bool[ArrayLike, ""], Status]) -> Result:
        """The first status whose condition holds, or success."""
        code = jnp.zeros((), jnp.int32)
        for failed, status in reversed(failures):
            code = jnp.where(failed, int(status), code)
        return cls(code, type(failures[0][1]))

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        return self.code == 0

    @property
    def name(self) -> Any:
        """The status's name, or an array of names for a batch."""
        return self._lookup("name")

    @property
    def message(self) -> Any:
        """The cause and the remedy, or an array of them for a batch."""
        return self._lookup("message")

    def _lookup(self, attribute: str) -> Any:
        texts = {int(status): getattr(status, attribute) for status in self.statuses}
        return np.vectorize(texts.get, otypes=[object])(np.asarray(self.code))[()]

    def raise_if_failed[T](self, value: T) -> T:
        """Return `value`, or raise. Under a transformation the check runs when `value` is computed."""
        if is_traced(self.code):
            messages = [status.message for status in sorted(self.statuses)]
            return eqx.branched_error_if(value, self.code != 0, self.code, messages)
        # On the host, because `error_if` keeps a program out of the persistent compilation cache.
        codes = np.asarray(self.code)
        if codes.any():
            raise JaxdelayError(np.ravel(self.message)[np.flatnonzero(codes)[0]])
        return value

    def __repr__(self) -> str:
        return f"Result({'traced' if is_traced(self.code) else self.name})"
