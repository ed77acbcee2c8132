"""How many cells run together, judged by the operations of one cell and by the machine."""

import contextlib
import functools
import math
import os
import re
from typing import Any, NamedTuple

import jax
from threadpoolctl import ThreadpoolController

from ..compiled.programs import operations

# A CPU gains from a block of cells while its largest array fits a core's cache. An accelerator wants many.
CPU_BLOCK, CPU_ARRAY_BYTES = 256, 2**20
DEVICE_BLOCK, DEVICE_ARRAY_BYTES = 2**17, 2**30
# A small grid is still cut into 16 blocks, so that every core gets some. A large one is cut into 256 or
# so, since each costs the host 0.1 ms.
CPU_BLOCKS = 16, 256
# The working memory of all running blocks together: on the host, and as a share of an accelerator's.
HOST_BYTES, DEVICE_SHARE = 2**30, 0.5

LAPACK = re.compile(
    "cholesky|eigh?|geq..|hessenberg|householder_product|lu|ormqr|qr|schur|svd|tri(angular|diag).*"
)


class Survey(NamedTuple):
    """The size of a cell's largest array, and whether it calls LAPACK."""

    largest: int
    lapack: bool

    @classmethod
    def of(cls, jaxpr: Any) -> Survey:
        steps = list(operations(jaxpr))
        sizes = [math.prod(getattr(var.aval, "shape", ())) for step in steps for var in step.outvars]
        return cls(max([1, *sizes]), any(LAPACK.fullmatch(step.primitive.name) for step in steps))


def default_block(survey: Survey, cells: int) -> int:
    """The cells per block.

    XLA orders a sum by the shapes around it. So that a cell's bits are the same everywhere, the block depends
    on the function and the grid, but not on the number of cores, devices or hosts.
    """
    largest = 8 * survey.largest
    if _on_cpu():
        longest, shortest = (cells // blocks for blocks in CPU_BLOCKS)
        return power_of_two(min(max(CPU_BLOCK, shortest), longest, CPU_ARRAY_BYTES // largest))
    return power_of_two(min(DEVICE_BLOCK, DEVICE_ARRAY_BYTES // largest))


def capacity() -> tuple[int, int]:
    """The bytes that running blocks may take on a device, and the most calls that may run together."""
    devices = jax.local_devices()
    if _on_cpu():
        return HOST_BYTES, max(cores() // len(devices), 1)
    # A second call is queued while the first one's output travels to the host.
    return int(DEVICE_SHARE * devices[0].memory_stats()["bytes_limit"]), 2


def one_blas_thread(survey: Survey) -> Any:
    """LAPACK's own threads would spin against the blocks, which fill the cores already."""
    return _thread_pools().limit(limits=1, user_api="blas") if survey.lapack else contextlib.nullcontext()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """The search takes milliseconds. Compiling the first program that calls LAPACK has loaded it."""
    return ThreadpoolController()


def power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
