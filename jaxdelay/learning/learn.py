"""From a log to the optimal controller."""

from typing import Any

import numpy as np

from ..linear.design import Design
from ..results import is_traced
from .integrals import Integrals, integrals
from .iteration import policy_iteration
from .options import Safeguards


def learn(
    data: Any,
    tau: Any,
    Q: Any,
    R: Any,
    *,
    initial: Any = None,
    basis_size: int | None = None,
    method: str = "paired",
    delayed_input: bool | None = None,
    setpoint: Any = None,
    integral: Any = (),
    integral_weight: Any = None,
    open_loop: bool | None = None,
    safeguards: Safeguards = Safeguards(),
    throw: bool = True,
) -> Design:
    """The controller that minimises ∫ x'Q x + u'R u dt for the linear time-delay plant behind a log.

    It is `policy_iteration` on the log's `integrals`, which have further options. A log that does not show
    the controller to be stabilising is refused, with the cause.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The plant's delay or delays, or an upper bound on them, in the log's unit of time.
        Q, R: Each a number, a diagonal or a matrix.
        initial: A stabilising gain or `Controller` to iterate from. Every iterate is kept.
        basis_size: Legendre functions per piece of history. By default it follows from the log.
        method: "paired", or "paper" for Algorithm 1 of Cui, Pang and Jiang.
        delayed_input: Whether the controller gets a term on past inputs. By default it does if the log shows
            an input delay.
        setpoint: The state to regulate to. By default it is the origin if the log shows no offset, and
            otherwise the equilibrium nearest the log's mean.
        integral, integral_weight: Integral action, as in `lqr`.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        safeguards: Which safeguards are on.
        throw: Whether a refusal raises. Otherwise it shows in `design.result`.
    """
    built = integrals(
        data,
        tau,
        method=method,
        basis_size=basis_size,
        delayed_input=delayed_input,
        open_loop=open_loop,
        safeguards=safeguards,
    )

    def solve(built: Integrals) -> Design:
        action = {"integral": integral, "integral_weight": integral_weight}
        return policy_iteration(built, Q, R, initial=initial, setpoint=setpoint, throw=False, **action)

    design = solve(built)
    if method == "paper" and basis_size is None and not is_traced(design):
        # Algorithm 1's unknowns grow so fast with the size that a smaller one often does better.
        smaller = [solve(built.resized(size)) for size in range(1, built.summary.layout.size)]
        design = min([*smaller, design], key=_rank)
    return design.result.raise_if_failed(design) if throw else design


def _rank(design: Any) -> tuple[bool, float]:
    """Accepted designs first, and among them the nearest to the point-delay model's optimum."""
    return not design.result.ok, np.nan_to_num(design.report.kick, nan=np.inf)
