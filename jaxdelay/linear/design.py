"""What `lqr`, `lqg`, `learn` and `tune` return."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from ..results import Result, is_traced
from .controller import Controller
from .lifting import Lifting
from .value import Value


class Iterates(eqx.Module):
    """The controllers of a policy iteration as a sequence: the first gain, then each improvement.

    `K[i]` is the i-th gain on the lifted state and `P[i]` its value. Rows from `count` on repeat the last
    one, and under a transformation the sequence includes them.
    """

    K: Float[Array, "rows m d"]
    P: Float[Array, "rows d d"]
    count: Int[Array, ""]
    lifting: Lifting
    x_op: Float[Array, " n"]
    u_op: Float[Array, " m"]

    def __len__(self) -> int:
        return len(self.K) if is_traced(self.count) else int(self.count)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        K = self.K[range(len(self))[operator.index(index)]]
        return self.lifting.controller(K, x_op=self.x_op, u_op=self.u_op)

    def __iter__(self) -> Iterator[Controller]:
        return (self[i] for i in range(len(self)))

    @property
    def values(self) -> list[Value]:
        """The value functional of each iterate."""
        return [Value(self.P[i], self.lifting, self.x_op) for i in range(len(self))]


def in_words(array: Any, digits: int = 4) -> str:
    """An array on one line."""
    formatter: Any = {"float": f"{{:.{digits}g}}".format}
    text = np.array2string(np.asarray(array) + 0.0, separator=", ", formatter=formatter)
    return " ".join(text.split())


class Report(eqx.Module):
    """Base of the reports, which are pytrees of numbers that print as a table."""

    def rows(self) -> list[tuple[str, str]]:
        """(label, text) for each line of the table."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_table(self)


def as_table(report: Any) -> str:
    """The `rows` of a dataclass, in two columns."""
    try:
        rows = report.rows()
    except TypeError, ValueError:
        # Traced or batched numbers cannot be put into sentences.
        rows = [(field.name, str(getattr(report, field.name))) for field in dataclasses.fields(report)]
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


class Design(eqx.Module):
    """A controller with its value functional, the iterates that led to it, and how it was chosen."""

    controller: Controller
    value: Value
    iterates: Iterates
    result: Result
    report: Report
