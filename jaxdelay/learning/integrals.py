"""The first half of `learn`: the integrals of the log that no iteration changes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import checks
from ..data.resampling import as_runs
from ..results import JaxdelayError, is_traced
from .layout import MOST_SIZE, choose_layout, distinct_delays, require_room
from .literal import BoxIntegrals
from .options import Safeguards, Settings, Shape, box
from .safeguarded import Integrals, Options, safeguarded
from .sizes import LEAST_SIZE

# Without a noise floor, a larger basis soon loses the rank condition.
_PAPER_SIZE = 3


def integrals(
    data: Any,
    tau: Any,
    *,
    method: str = "paired",
    basis_size: int | None = None,
    basis: Callable[[Any], Any] | None = None,
    window: Shape | str | None = None,
    width: Any = None,
    rule: str | None = None,
    delayed_input: bool | None = None,
    open_loop: bool | None = None,
    safeguards: Safeguards | None = Safeguards(),
) -> Integrals | BoxIntegrals:
    """Integrate a log against windows in time and a basis of the history.

    Args:
        data: A `Trajectory` or a list of them.
        tau: The plant's delay or delays, or an upper bound on them.
        method: "paired" keeps the moments of the windowed states. "paper" and "value" keep the window
            integrals of z⊗z and u⊗z, for Algorithm 1 and for value iteration, and take nothing from a model.
        basis_size: Legendre functions per piece of history. The pieces end at the delays.
        basis: A function from θ to the values of N basis functions, in place of the Legendre functions.
        window: "box", or a function that gives the window's shape on -1 <= s <= 1.
        width: A window's length, in the log's unit of time.
        rule: The quadrature rule: "gauss", "midpoint", "trapezoid" or "simpson". By default it is the first,
            or without safeguards the third.
        delayed_input: Whether the controller gets a term on past inputs.
        open_loop: Whether the log was taken without feedback. It is assumed for step inputs only.
        safeguards: Which safeguards are on. None is Algorithm 1 to the letter: box windows lie end to end
            over the raw samples, and nothing is filtered, scaled, centred, dropped or checked.
    """
    checks.require_doubles("learn")
    if isinstance(window, str) and window != "box":
        raise JaxdelayError(f'window must be "box" or a function, but is {window!r}.')
    literal, guards = safeguards is None, safeguards or Safeguards()
    fills = method == "paired" and guards.fill and basis is None
    shape = box if isinstance(window, str) else window
    settings = Settings(method, rule or ("trapezoid" if literal else "gauss"), shape, guards, fills)
    runs, delays = as_runs(data), distinct_delays(tau)
    n, m = runs[0].xs.shape[1], runs[0].us.shape[1]
    if not m:
        raise JaxdelayError("The log has no inputs, so there is nothing to control. Pass us to Trajectory.")
    if runs[0].loads is not None:
        raise JaxdelayError(
            "Policy iteration on the log's integrals has no feedforward from loads. Call learn without "
            "method, basis_size, initial or safeguards, or leave the loads out."
        )
    least = LEAST_SIZE[method] if basis_size is None else checks.count("basis_size", basis_size, MOST_SIZE)
    require_room(n, m, least * len(delays) if basis is None else 1, bool(delayed_input), method)

    if not literal:
        return safeguarded(
            runs, delays, width, Options(settings, basis_size, basis, delayed_input, open_loop)
        )
    printed = settings.model_free and shape in (None, box) and settings.rule != "gauss"
    if not (printed and (is_traced(delays) or delays[-1])):
        raise JaxdelayError(
            'safeguards=None is the paper to the letter. It needs method="paper" or "value", box windows, a '
            "delay above zero, and the midpoint, trapezoid or Simpson rule."
        )
    layout = choose_layout(
        (n, m), delays, 1.0, method, basis_size or _PAPER_SIZE, basis, np.True_, np.bool_(delayed_input)
    )
    return BoxIntegrals.of(runs, layout, width, method, settings.rule)
