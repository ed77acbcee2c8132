"""From a log to the optimal controller."""

from typing import Any

from ..linear.design import Design
from .integrals import integrals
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
    built = integrals(
        data,
        tau,
        method=method,
        basis_size=basis_size,
        delayed_input=delayed_input,
        open_loop=open_loop,
        safeguards=safeguards,
    )
    return policy_iteration(
        built,
        Q,
        R,
        initial=initial,
        setpoint=setpoint,
        integral=integral,
        integral_weight=integral_weight,
        throw=throw,
    )
