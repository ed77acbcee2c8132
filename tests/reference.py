"""Reference data that is kept outside the repository. Tests that need it skip where it is absent."""

import json
from pathlib import Path

import pytest

import jaxdelay as jd

SHARED = Path(__file__).parents[2] / "shared"
PLANTS = ["cutting", "chatter", "platoon", "scalar", "wind_tunnel", "two_delays", "dead_time"]


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not beside the checkout")
    return SHARED / name


def reference(name):
    """A plant, and the dict of its weights and its independently computed optimum."""
    case = json.loads(shared("plants.json").read_text())[name]
    return jd.DelaySystem(case["A"], case["B"], tau=case["tau"], Ad=case["Ad"], Bd=case.get("Bd")), case
