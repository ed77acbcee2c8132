"""Optimal control and simulation of systems with time delay. The public API is listed in `__init__.pyi`."""

import importlib
import os
import sys

import lazy_loader

# Single precision ruins the least squares. JAX reads the variable when it is first imported, which lets
# `jaxdelay --help` answer without importing it.
if "JAX_ENABLE_X64" not in os.environ:
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", True)
    else:
        os.environ["JAX_ENABLE_X64"] = "1"

# Importing this makes `jit` forget its programs. Left to the first call of `solve` or `learn`,
# that would compile the caller twice. `results` does the same for those who import JAX later.
if "jax" in sys.modules:
    importlib.import_module("jax.extend")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
