"""Controllers as versioned JSON. docs/deployment.md describes the format."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ..linear.basis import Kernel, Legendre
from ..linear.controller import Controller
from ..linear.design import Design
from ..linear.plant import DelaySystem
from ..results import JaxdelayError, is_traced
from .atomic import replacing

FORMAT = "jaxdelay-controller"
VERSION = 1
MOST_BYTES = 2**29

_ARRAYS = "K0", "Ki", "x_op", "u_op"
_LISTS = "integral", "state_names", "input_names"
_KERNELS = "K1", "Ku"
_PLANT = "A", "B", "tau", "Ad", "Bd", "x_op", "u_op"


def save(path: str | os.PathLike, controller: Controller | Design) -> None:
    """Write a controller, or a design's controller, so that `load` returns it to the last bit.

    The file is replaced whole, or not at all.
    """
    if isinstance(controller, Design):
        controller = controller.result.raise_if_failed(controller.controller)
    if not isinstance(controller, Controller):
        raise JaxdelayError(
            f"save(path, controller) takes a Controller or a Design, but got a {type(controller).__name__}. "
            "Wrap a static gain as Controller(K), and save a sampled controller's continuous original."
        )
    if is_traced(controller):
        raise JaxdelayError("A controller cannot be saved under jit, vmap or grad. Return it first.")
    document = _encode(controller)
    try:
        _decode(document)
    except ValueError as error:
        raise JaxdelayError(
            f"This controller is a batch or is not valid, so it was not saved: {error}"
        ) from None
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    with replacing(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def load(path: str | os.PathLike) -> Controller:
    """Read a controller that `save` wrote."""
    document = _read(Path(path))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise JaxdelayError(
            f"{path} is not a jaxdelay controller. Give a file from `save` or `jaxdelay learn`."
        )
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise JaxdelayError(
            f"{path} has format version {version}, and this jaxdelay reads {VERSION}. Upgrade jaxdelay."
        )
    try:
        if version != VERSION:
            raise ValueError(f"its version is {version!r}.")
        return _decode(document)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"it has no {error}." if isinstance(error, KeyError) else error
        raise JaxdelayError(f"{path} is damaged, so save the controller again: {cause}") from None


def _read(path: Path) -> Any:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise JaxdelayError(
                f"{path} is over {MOST_BYTES:,} bytes long, so it is not a jaxdelay controller."
            )
        content = path.read_bytes()
    except OSError as error:
        raise JaxdelayError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() not in content:
            return None
        raise JaxdelayError(
            f"{path} is damaged or cut short, so save the controller again: {error}."
        ) from None


def _lists(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: np.asarray(getattr(owner, name)).tolist() for name in names}


def _encode(controller: Controller) -> dict[str, Any]:
    document = {"format": FORMAT, "version": VERSION} | {name: getattr(controller, name) for name in _LISTS}
    document |= _lists(controller, _ARRAYS)
    for name in _KERNELS:
        kernel = getattr(controller, name)
        document[name] = _lists(kernel.basis, ("ends", "size")) | _lists(kernel, ("weights",))
    plant = controller.plant
    document["plant"] = plant and _lists(plant, _PLANT) | ({} if plant.delayed_input else {"Bd": None})
    return document


def _decode(document: dict[str, Any]) -> Controller:
    fields = {name: document[name] for name in _ARRAYS + _LISTS}
    if any(fields[name] is None for name in _ARRAYS):
        raise ValueError(f"each of {', '.join(_ARRAYS)} must be an array.")
    for name in _KERNELS:
        kernel = document[name]
        fields[name] = Kernel(Legendre(kernel["ends"], kernel["size"]), kernel["weights"])
    plant = document["plant"]
    return Controller(**fields, plant=plant and DelaySystem(**{name: plant[name] for name in _PLANT}))
