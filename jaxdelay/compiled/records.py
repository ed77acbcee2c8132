"""Frozen pytrees that are several times cheaper to build than equinox modules, which a short call feels."""

import dataclasses
from typing import dataclass_transform

import jax

STATIC = {"static": True}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
