"""From the integrals of a log of the whole state to the optimal controller."""

from typing import Any

import numpy as np

from ..linear.design import Design
from ..results import is_traced
from .integrals import Integrals
from .iteration import policy_iteration


def best_design(built: Integrals, Q: Any, R: Any, **options: Any) -> Design:
    """`policy_iteration`, which for Algorithm 1 also chooses the basis size unless that was given."""

    def solve(built: Integrals) -> Design:
        return policy_iteration(built, Q, R, throw=False, **options)

    design = solve(built)
    if built.summary.settings.method == "paper" and not is_traced(design) and not built.summary.given[0]:
        # Algorithm 1's unknowns grow so fast with the size that a smaller one often does better.
        smaller = [solve(built.resized(size)) for size in range(1, built.summary.layout.size)]
        design = min([*smaller, design], key=_rank)
    return design


def _rank(design: Any) -> tuple[bool, float]:
    """Accepted designs first, and among them the nearest to the point-delay model's optimum."""
    return not design.result.ok, np.nan_to_num(design.report.kick, nan=np.inf)
