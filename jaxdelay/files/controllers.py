"""Controllers as versioned JSON. docs/deployment.md describes the format."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..linear.basis import Kernel, Legendre
from ..linear.controller import Compensator, Controller, Observer, unwrapped
from ..linear.design import Design
from ..linear.evidence import from_lists
from ..linear.plant import DelaySystem, Disturbance
from ..results import JaxdelayError, is_traced
from .atomic import replacing

FORMAT = "jaxdelay-controller"
VERSION = 4
MOST_BYTES = 2**29

_ARRAYS = "K0", "Ki", "x_op", "u_op"
_LISTS = "integral", "state_names", "input_names"
_KERNELS = "K1", "Ku"
_PLANT = "A", "B", "tau", "Ad", "Bd", "x_op", "u_op"
# What version 2 added. Each is left out where it is None, and a file that has none of them is of version 1.
_OUTPUTS = "C", "E", "Ed", "load_op"
_DISTURBANCE = tuple(field.name for field in dataclasses.fields(Disturbance))
_OBSERVER = "head_start", "Q", "R", "integral_weight"


def save(path: str | os.PathLike, controller: object) -> None:
    """Write a controller, a design's or a python-control system, so that `load` returns it to the last bit.

    The file is replaced whole, or not at all.
    """
    if isinstance(controller, Design):
        controller = controller.result.raise_if_failed(controller.controller)
    if not isinstance(controller := unwrapped(controller), Controller):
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
    if not isinstance(path, str | os.PathLike):
        raise JaxdelayError(f"path must be a file's path, but is of type {type(path).__name__}.")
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
        if type(version) is not int or version < 1:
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
    values = {name: getattr(owner, name) for name in names}
    return {name: np.asarray(value).tolist() for name, value in values.items() if value is not None}


def _encode(controller: Controller) -> dict[str, Any]:
    document = {name: getattr(controller, name) for name in _LISTS} | _lists(controller, _ARRAYS)
    document |= {name: _encode_kernel(getattr(controller, name)) for name in _KERNELS}
    document["plant"] = plant = controller.plant and _encode_plant(controller.plant)
    added = _lists(controller, ("load_op", "load_names"))
    if controller.classical:
        added["classical"] = {"system": controller.observer and _encode_plant(controller.observer.system)}
    elif (observer := controller.observer) is not None:
        added["observer"] = {"system": _encode_plant(observer.system)} | _lists(observer, _OBSERVER)
    version = 3 if "distributed" in (plant or ()) else 2 if added or len(plant or ()) > len(_PLANT) else 1
    if controller.plant is not None and controller.plant.evidence is not None:
        version, added["evidence"] = (
            3,
            jax.tree.map(
                lambda leaf: np.asarray(leaf).tolist(), dataclasses.asdict(controller.plant.evidence)
            ),
        )
    return {"format": FORMAT, "version": 4 if controller.classical else version} | document | added


def _encode_kernel(kernel: Kernel) -> dict[str, Any]:
    return _lists(kernel.basis, ("ends", "size")) | _lists(kernel, ("weights",))


def _decode_kernel(document: dict[str, Any]) -> Kernel:
    return Kernel(Legendre(document["ends"], document["size"]), document["weights"])


def _encode_plant(plant: DelaySystem) -> dict[str, Any]:
    document = _lists(plant, _PLANT + _OUTPUTS) | ({} if plant.delayed_input else {"Bd": None})
    if plant.distributed is not None:
        document["distributed"] = _encode_kernel(plant.distributed)
    if plant.disturbance is not None:
        # JSON has no infinity.
        endless = {"band": None} if np.all(np.isinf(plant.disturbance.band)) else {}
        document["disturbance"] = _lists(plant.disturbance, _DISTURBANCE) | endless
    return document


def _decode(document: dict[str, Any]) -> Controller:
    fields = {name: document[name] for name in _ARRAYS + _LISTS}
    if any(fields[name] is None for name in _ARRAYS):
        raise ValueError(f"each of {', '.join(_ARRAYS)} must be an array.")
    fields |= {name: _decode_kernel(document[name]) for name in _KERNELS}
    fields |= {name: document.get(name) for name in ("load_op", "load_names")}
    if (observer := document.get("observer")) is not None:
        fields["observer"] = Observer(
            _decode_plant(observer["system"]), *(observer[name] for name in _OBSERVER)
        )
    if (classical := document.get("classical")) is not None:
        system, fields["classical"] = classical["system"], True
        fields["observer"] = (
            None if system is None else Compensator(_decode_plant(system), len(fields["integral"]))
        )
    plant = document["plant"] and _decode_plant(document["plant"])
    if plant and (evidence := document.get("evidence")) is not None:
        plant = plant.replaced(evidence=from_lists(evidence, plant.p, plant.m))
    return Controller(**fields, plant=plant)


def _decode_plant(document: dict[str, Any]) -> DelaySystem:
    fields = {name: document[name] for name in _PLANT} | {name: document.get(name) for name in _OUTPUTS}
    if (disturbance := document.get("disturbance")) is not None:
        endless = {"band": np.inf} if disturbance["band"] is None else {}
        fields["disturbance"] = Disturbance(*((disturbance | endless)[name] for name in _DISTURBANCE))
    if (kernel := document.get("distributed")) is not None:
        fields["distributed"] = _decode_kernel(kernel)
    return DelaySystem(**fields)
