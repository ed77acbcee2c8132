"""Conversion and validation of users' arrays.

Concrete input stays in NumPy, where a check costs microseconds. Traced input is checked for shape alone.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .results import JaxdelayError, is_traced


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is traced, else `numpy`, which has nothing to compile or dispatch."""
    return jnp if is_traced(*trees) else np


def require_doubles(function: str) -> None:
    if not jax.config.read("jax_enable_x64"):
        raise JaxdelayError(
            f"{function} needs double precision, which is switched off. Unset JAX_ENABLE_X64, or call "
            "jax.config.update('jax_enable_x64', True)."
        )


def real_array(name: str, value: Any, *, finite: bool = True) -> Any:
    """`value` as an array of doubles, which later changes to `value` do not reach."""
    if not isinstance(value, np.ndarray) and is_traced(value):
        return jnp.asarray(value, dtype=float)
    try:
        array = np.asarray(value)
        if value is None or array.dtype.kind in "cSUMm":
            raise TypeError(f"it holds {'None' if value is None else array.dtype}")
        array = array.astype(float, copy=not isinstance(value, jax.Array | list | tuple | float | int))
    except (TypeError, ValueError) as error:
        raise JaxdelayError(f"{name} must be a rectangular array of real numbers: {error}.") from None
    if finite and not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        where = f" at index {index}" if index else ""
        raise JaxdelayError(f"{name} contains NaN or infinity{where}. Every entry must be finite.")
    return array


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """`value` with exactly this shape. Axes of length one may be left out."""
    array = real_array(name, value)
    if array.size == 0 in shape:
        return array.reshape(shape)
    if array.ndim > len(shape) or [k for k in array.shape if k != 1] != [k for k in shape if k != 1]:
        raise JaxdelayError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return array.reshape(shape)


def delays(value: Any, name: str = "tau") -> Any:
    """One or more delays as a vector."""
    tau = real_array(name, value)
    if tau.ndim > 1 or tau.size == 0:
        raise JaxdelayError(f"{name} must be a number or a list of delays, but has shape {tau.shape}.")
    if not is_traced(tau) and (tau < 0).any():
        raise JaxdelayError(f"{name} holds a negative delay ({tau.min():g}). Delays must be zero or more.")
    return tau.reshape(-1)


def count(name: str, value: Any, most: int, least: int = 1) -> int:
    """A whole number that fixes an array's shape."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise JaxdelayError(f"{name} must be a whole number from {least} to {most:,}, but is {value!r}.")
    return int(value)


def weight(name: str, value: Any, size: int, *, definite: bool) -> Any:
    """A cost weight, given as a number, a diagonal or a matrix, as a symmetric matrix."""
    array = real_array(name, value)
    xp = namespace(array)
    if array.shape in ((), (size,)):
        array = array * xp.eye(size)
    if array.shape != (size, size):
        raise JaxdelayError(
            f"{name} must be a number, {size} diagonal entries or a matrix of shape {(size, size)}, but has "
            f"shape {array.shape}."
        )
    if xp is np and np.ndim(value) < 2 and (array.diagonal() > 0).all():
        return array
    symmetric = (array + array.T) / 2
    if xp is np and size:
        # Scaled to a unit diagonal, so that the verdict does not depend on the channels' units.
        scale = np.sqrt(np.abs(np.diag(array)))
        scale = np.where(scale > 0, scale, scale.max() or 1.0)
        scale = np.outer(scale, scale)
        if np.abs((array - symmetric) / scale).max() > 1e-6:
            raise JaxdelayError(f"{name} is not symmetric. Pass ({name} + {name}.T) / 2 if that is meant.")
        lowest = np.linalg.eigvalsh(symmetric / scale)[0]
        if lowest < (1e-14 if definite else -1e-10):
            raise JaxdelayError(
                f"{name} must be positive {'definite' if definite else 'semidefinite'}, but has the "
                f"eigenvalue {np.linalg.eigvalsh(symmetric)[0]:.3g}. Use positive weights."
            )
    return symmetric


def weights(Q: Any, R: Any, n: int, m: int) -> tuple[Any, Any]:
    """The state and input weights of the quadratic cost."""
    return weight("Q", Q, n, definite=False), weight("R", R, m, definite=True)


def times(value: Any, name: str = "ts") -> Any:
    """Time stamps as a vector that never decreases."""
    ts = real_array(name, value)
    if ts.ndim != 1 or ts.size == 0:
        raise JaxdelayError(f"{name} must be a vector of times, but has shape {ts.shape}.")
    if not is_traced(ts) and (back := ts[1:] < ts[:-1]).any():
        k = int(back.argmax())
        raise JaxdelayError(
            f"{name} must not decrease, but goes from {ts[k]:.12g} to {ts[k + 1]:.12g} at index {k + 1}. "
            "Sort the samples, or split them into separate runs."
        )
    return ts


def names(name: str, value: Sequence[str] | None, channels: int) -> tuple[str, ...] | None:
    """One name for each channel, or None."""
    if value is not None and (isinstance(value, str) or len(value) != channels):
        raise JaxdelayError(f"{name} must be a list of {channels} names, but is {value!r}.")
    return None if value is None else tuple(map(str, value))
