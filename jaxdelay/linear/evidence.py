"""What a log leaves uncertain about the plant that was fitted to it. It travels with that plant."""

from typing import Any

import numpy as np
from jaxtyping import Array, Complex, Float

from .. import checks
from ..compiled.records import record
from ..results import JaxdelayError

# Quarter octaves of angular frequency per sample, up to eight times Nyquist's.
BANDS = np.pi * 2 ** (np.arange(-56, 13) / 4)
FREQUENCIES = 512


@record
class Terms:
    """A plant's matrices, and then their changes along independent errors of one standard deviation.

    The first delay is zero.
    """

    tau: Float[Array, "1+changes delays"]
    A: Float[Array, "1+changes delays n n"]
    B: Float[Array, "1+changes delays n m"]
    C: Float[Array, "1+changes p n"]


@record
class ModelError:
    """The plant's error by Ljung's model-error model, at the `frequencies` of its evidence.

    It is `noise` times a matrix of independent Gaussian entries. A last axis of two holds the real and the
    imaginary part.

    Attributes:
        noise: The response of the outputs to the predictor's errors, which are white and of unit variance.
        mean, variance, square: Of each entry. `square` is the mean of its squared deviation, unconjugated.
        phase: That of the model-error model's own denominator, unwrapped.
    """

    noise: Float[Array, "omega p p 2"]
    mean: Float[Array, "omega p m 2"]
    variance: Float[Array, "omega p m"]
    square: Float[Array, "omega p m 2"]
    phase: Float[Array, " omega"]


@record
class Evidence:
    """The plants that a log cannot tell from its fit. A safe controller stabilises them all.

    Attributes:
        tick, duration: The log's interval between samples, and its length.
        step: The interval that `BANDS` refer to, which is longer than `tick` if the log was averaged.
        parasitics: In each of `BANDS`, the largest relative error at each input from a lag, a filter or a
            resonance that the log does not rule out.
        growth: The plant's own poles are known to lie to the left of this.
        may_hide_a_mode: One if feedback may have held down an unstable mode that the fit lacks. A gentler
            controller is then no safer.
    """

    tick: Float[Array, ""]
    duration: Float[Array, ""]
    step: Float[Array, ""]
    parasitics: Float[Array, "bands m"]
    growth: Float[Array, ""]
    may_hide_a_mode: Float[Array, ""]
    terms: Terms
    model_error: ModelError | None = None


def shapes(n: int, p: int, m: int, delays: int, changes: int) -> dict[str, Any]:
    """Of the arrays of an `Evidence`, by name."""
    stack, entries = (1 + changes, delays), (FREQUENCIES, p, m)
    return dict.fromkeys(("tick", "duration", "step", "growth", "may_hide_a_mode"), ()) | {
        "parasitics": (len(BANDS), m),
        "terms": {"tau": stack, "A": (*stack, n, n), "B": (*stack, n, m), "C": (1 + changes, p, n)},
        "model_error": {
            "noise": (FREQUENCIES, p, p, 2),
            "mean": (*entries, 2),
            "variance": entries,
            "square": (*entries, 2),
            "phase": (FREQUENCIES,),
        },
    }


def from_lists(lists: dict[str, Any], p: int, m: int) -> Evidence:
    """From nested lists by name, for a plant with p outputs and m inputs."""
    count, delays, n, _ = np.shape(lists["terms"]["A"])

    def arrays(values: Any, shape: Any, name: str = "") -> Any:
        if not isinstance(shape, dict):
            return checks.shaped(f"The evidence's {name}", values, shape)
        return values and {key: arrays(values[key], shape[key], key) for key in shape}

    found = arrays(lists, shapes(n, p, m, delays, count - 1))
    if min(found[name] for name in ("tick", "duration", "step")) <= 0:
        raise JaxdelayError("The evidence's times must be positive.")
    error = found["model_error"]
    return Evidence(
        **found | {"terms": Terms(**found["terms"]), "model_error": error and ModelError(**error)}
    )


def frequencies(duration: Any, step: Any) -> Float[np.ndarray, " omega"]:
    """The angular frequencies at which a loop is judged."""
    return np.geomspace(0.1 / duration, 4 * np.pi / step, FREQUENCIES)


def as_pairs(values: Complex[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape 2"]:
    return np.stack([values.real, values.imag], -1)


def as_complex(pairs: Float[Any, "*shape 2"]) -> Complex[np.ndarray, "*shape"]:
    return pairs[..., 0] + 1j * pairs[..., 1]
