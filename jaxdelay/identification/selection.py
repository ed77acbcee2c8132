"""The best model of a log, from both families: a transfer matrix, and a plant whose outputs share states."""

import functools
import itertools

import numpy as np
import threadpoolctl

from ..data.samples import Samples
from . import edits
from .estimation import Estimate, Problem, estimate
from .model import NONE, Kind, Model, side_by_side
from .neighbours import about_the_origin, unknown_past
from .search import WORK, Search

# The structure is chosen on at most this many samples, and its parameters are fitted on this many.
_SEARCHED, MOST_SAMPLES = 2**15, 2**20
_threads = functools.cache(threadpoolctl.ThreadpoolController)


def one_thread() -> object:
    """A context for many small products, which BLAS's threads would slow down."""
    return _threads().limit(limits=1, user_api="blas")


def search_for(problem: Problem) -> Search:
    """The search among models with shared states, on the part of the log that chooses the structure."""
    return Search(problem._replace(log=problem.log.liveliest(_SEARCHED)), separate=False)


def select(problem: Problem, search: Search, start: Model | None = None) -> Estimate | None:
    """The model with the best criterion. `start` is one with shared states that is worth going on from."""
    whole = problem._replace(log=problem.log.liveliest(MOST_SAMPLES))
    problem = search.problem
    if (best := _better_family(search, start)) is None:
        return None
    search.budget.left = WORK / 4
    best = search.tidied(search.best(about_the_origin(best.model, problem), best) or best)
    if problem.longest < problem.log.duration / 5 and problem.given is None and search.unexplained(best):
        # A model that does far better beyond the user's bound is returned, for the refusal to name its delay.
        wider = Search(problem._replace(longest=problem.log.duration / 2), separate=False, work=WORK / 2)
        rival = wider.first()
        if (
            rival
            and rival.model.longest_delay > problem.ceiling
            and rival.criterion < best.criterion - 3 * problem.price
        ):
            return rival
    if whole.log.size > problem.log.size:
        model = best.model.edited(skip=best.model.skip or unknown_past(best.model, problem))
        best = min(filter(None, (estimate(one, whole) for one in (model, best.model))), default=best)
    final = estimate(best.model, whole, tolerance=1e-6) or best
    # A delay that has just run into its bound of zero is no delay.
    for key in final.model.free:
        if key.kind == Kind.DELAY and final.model.values[key] < 1e-3 * problem.log.step:
            final = (
                estimate(edits.with_delay_replaced(final.model, key.signal, NONE), whole, tolerance=1e-6)
                or final
            )
    return final


def _better_family(shared: Search, start: Model | None) -> Estimate | None:
    problem = shared.problem
    matrix = _transfer_matrix(problem) if (likely := shared.dead_times_differ()) else None
    if matrix and not shared.unexplained(matrix) and not _repeats_a_pole(matrix):
        return matrix
    fit = shared.best([start] if start else [], shared.first())
    white = fit is not None and not shared.unexplained(fit)
    if not likely and problem.log.p * problem.log.m > 1 and not (fit and white and fit.model.state_delays):
        # No element is of much higher order than a model that explains the whole log.
        bounded = fit and white and not problem.order and problem._replace(most_order=fit.model.order + 1)
        matrix = _transfer_matrix(bounded or problem)
    if fit and (matrix is None or white or shared.unexplained(matrix) or _repeats_a_pole(matrix)):
        fit = _as_given(shared, shared.descend(fit))
        # Where the log can hardly tell, a transfer matrix is the likelier plant and the easier to read.
        if fit and (matrix is None or fit.criterion < matrix.criterion - 2 * problem.price):
            return fit
    return matrix


def _transfer_matrix(problem: Problem) -> Estimate | None:
    """Each output is fitted by itself. The result is None unless a controller could stabilise the whole."""
    log, rows = problem.log, []
    for i in range(log.p):
        search = Search(problem._replace(log=log.output(i), order=None), separate=True, work=WORK / 2 / log.p)
        if (fit := search.first()) is None:
            return None
        rows.append(_as_given(search, search.descend(fit)))
    fit = estimate(
        side_by_side([row.model for row in rows], [row.likelihood.variance for row in rows]),
        problem,
        tolerance=3,
    )
    if fit is not None and problem.order is not None:
        fit = Search(problem, separate=True).resized(fit, problem.order)
    return fit if fit is None or _lasting_modes_apart(fit.model, log) else None


def _as_given(search: Search, fit: Estimate) -> Estimate | None:
    """With the user's delays, unless the log plainly contradicts them, and with the user's order."""
    problem = search.problem
    if problem.given is not None and (
        held := estimate(edits.with_given_delays(fit.model, problem.given), problem)
    ):
        held = search.descend(held, fresh=False)
        fit = held if held.likelihood.variance < 1.1 * fit.likelihood.variance else fit
    return fit if problem.order is None else search.resized(fit, problem.order)


def _lasting_modes_apart(model: Model, log: Samples) -> bool:
    """Whether each input moves, and each output shows, at most one block that does not come to rest by itself.

    Two such blocks are one mode seen twice. Were they two, no controller could hold both.
    """
    lasting = [b for b in model.blocks if np.roots(model.denominator(b)).real.max() * log.duration > -3]
    inputs = [path.signal for b in lasting for path in edits.paths(model, b)]
    outputs = [model.blocks[b].output for b in lasting]
    return len(inputs) == len(set(inputs)) and len(outputs) == len(set(outputs))


def _repeats_a_pole(fit: Estimate) -> bool:
    """Whether a block of higher order has a pole within a tenth of another block's, so that they may share it."""
    poles = [np.roots(fit.model.denominator(b)) for b in fit.model.blocks]
    pairs = (pair for pair in itertools.combinations(poles, 2) if max(map(len, pair)) > 1)
    return any((np.abs(one[:, None] - other) <= 0.1 * np.abs(other)).any() for one, other in pairs)
