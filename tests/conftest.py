import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

import jaxdelay  # noqa: F401  (turns on double precision before any test makes an array)

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("seeded")

MAPS = Path("/proc/self/maps")


def pytest_configure(config):
    """The workers, the notebooks and the commands share one run's compiled programs.

    Compiling is most of the run, and takes half as long without XLA's optimiser. To test with it, set
    JAX_DISABLE_MOST_OPTIMIZATIONS=0.
    """
    plain = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
    jax.config.update("jax_disable_most_optimizations", plain)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        # With a limit on its size, JAX locks the cache while it writes.
        os.environ |= {
            "JAX_COMPILATION_CACHE_DIR": folder.name,
            "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**31),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
        }


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of a folder share compiled programs, so they go to one worker."""
    for item in items:
        if item.path.parent.name != "tests":
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(autouse=True)
def one_step_formula(request, monkeypatch):
    """Under jit `solve` compiles the stiff formula too, which doubles the time. Few tests need it."""
    if request.path.name != "test_stiff.py":
        monkeypatch.setattr("jaxdelay.solver.limits.FEW_STATES", 0)


@pytest.fixture
def compiled():
    """The names of the programs that are compiled during a test, or fetched from the cache on disk."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(autouse=True)
def room_to_compile():
    """Each compiled kernel takes memory mappings, and XLA aborts at Linux's limit of 65,530."""
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()
