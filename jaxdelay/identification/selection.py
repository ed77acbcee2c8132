"""The best model of a log, from both families: a transfer matrix, and a plant whose outputs share states."""

import itertools

import numpy as np

from ..data.samples import Samples
from . import edits
from .estimation import Budget, Estimate, Problem, estimate
from .model import NONE, Kind, Model, side_by_side
from .neighbours import unknown_past, with_shared_disturbances
from .search import WORK, Search

# The structure is chosen on at most this many samples, and its parameters are fitted on this many.
_SEARCHED, MOST_SAMPLES = 2**15, 2**20


def search_for(problem: Problem) -> Search:
    """The search among models with shared states, on the part of the log that chooses the structure."""
    return Search(problem._replace(log=problem.log.liveliest(_SEARCHED)), separate=False)


def select(problem: Problem, search: Search, start: Model | None, dense: Estimate | None) -> Estimate | None:
    """The model with the best criterion.

    `start` has shared states, and is worth going on from. `dense` is a model of the whole state that
    explains the log, and only needs pruning.
    """
    best = (
        _better_family(search, start)
        if dense is None
        else search.descend(dense, order=dense.model.order, fresh=False)
    )
    if best is None:
        return None
    best = search.finished(best)
    return _beyond_the_bound(best, search.problem) or _refined(
        best, problem._replace(log=problem.log.liveliest(MOST_SAMPLES))
    )


def _better_family(shared: Search, start: Model | None) -> Estimate | None:
    """The likelier family goes first, and the other is tried only if that leaves a doubt."""
    problem, likely = shared.problem, shared.guesses.dead_times_differ()
    matrix, suffices = _transfer_matrix(problem) if likely else (None, False)
    if suffices:
        return matrix
    fit = shared.best([start] if start else [], shared.first())
    white = fit.model if fit and not fit.unexplained else None
    if not likely and problem.log.p * problem.log.m > 1 and not (white and white.state_delays):
        # No element is of much higher order than a model that explains the whole log.
        most = white.order + 1 if white and not problem.order else problem.most_order
        matrix, suffices = _transfer_matrix(problem._replace(most_order=most))
    if fit and (white or not suffices):
        fit = _as_given(shared, shared.with_a_delay_for_roots(fit, shared.descend(fit)))
        # Where the log can hardly tell, a transfer matrix is the likelier plant and the easier to read.
        if fit and (matrix is None or fit.criterion < matrix.criterion - 2 * problem.price):
            return fit
    return matrix


def _transfer_matrix(problem: Problem) -> tuple[Estimate | None, bool]:
    """Each output is fitted by itself. The result is None unless a controller could stabilise the whole.

    It suffices if each row leaves white errors and no pole is shared. That the rows' errors foretell each
    other shows only that the disturbances are related, as when a load comes in with an input.
    """
    log, rows = problem.log, []
    for i in range(log.p):
        search = Search(problem._replace(log=log.output(i), order=None), separate=True, work=WORK / 2 / log.p)
        row = search.first()
        if (row := row and _as_given(search, search.descend(row))) is None:
            return None, False
        rows.append(row)
    model = side_by_side([row.model for row in rows], [row.likelihood.variance for row in rows])
    fit = estimate(model, problem, tolerance=3)
    if fit and fit.unexplained and log.p > 1:
        fit = estimate(with_shared_disturbances(fit.model), problem, fit.criterion + 4 * problem.price) or fit
    if problem.order is not None:
        fit = Search(problem, separate=True).resized(fit, problem.order)
    if fit is None or not _lasting_modes_apart(fit.model, log):
        return None, False
    white = not fit.unexplained or (problem.order is None and not any(row.unexplained for row in rows))
    return fit, white and not _shares_a_pole(fit.model)


def _as_given(search: Search, fit: Estimate) -> Estimate | None:
    """With the user's delays, unless the log plainly contradicts them, and with the user's order."""
    problem = search.problem
    if problem.given is not None and (
        held := estimate(edits.with_given_delays(fit.model, problem.given), problem)
    ):
        held = search.descend(held, fresh=False)
        # Delays that no term takes were a bound, and no reason to drop those that the log shows.
        near = held.model.longest_delay > 0 and held.likelihood.variance < 1.1 * fit.likelihood.variance
        fit = held if near else fit
    return fit if problem.order is None else search.resized(fit, problem.order)


def _lasting_modes_apart(model: Model, log: Samples) -> bool:
    """Whether each input moves, and each output shows, at most one block that does not come to rest.

    Two such blocks are one mode seen twice. Were they two, no controller could hold both.
    """
    lasting = [b for b in model.blocks if np.roots(model.denominator(b)).real.max() * log.duration > -3]
    inputs = [path.signal for b in lasting for path in edits.paths(model, b)]
    outputs = [model.blocks[b].output for b in lasting]
    return len(inputs) == len(set(inputs)) and len(outputs) == len(set(outputs))


def _shares_a_pole(matrix: Model) -> bool:
    """Whether a block of higher order has a pole that another might have too."""
    poles = [np.roots(matrix.denominator(b)) for b in matrix.blocks]
    pairs = (pair for pair in itertools.combinations(poles, 2) if max(map(len, pair)) > 1)
    return any((np.abs(one[:, None] - other) <= 0.1 * np.abs(other)).any() for one, other in pairs)


def _beyond_the_bound(best: Estimate, problem: Problem) -> Estimate | None:
    """A far better model with a longer delay than the user allowed, so that the refusal can say so."""
    if problem.longest >= problem.log.duration / 5 or problem.given is not None or not best.unexplained:
        return None
    wider = Search(problem._replace(longest=problem.log.duration / 2), separate=False, work=WORK / 2)
    rival = wider.first()
    far = (
        rival
        and rival.model.longest_delay > problem.ceiling
        and rival.criterion < best.criterion - 3 * problem.price
    )
    return rival if far and problem.order in (None, problem.log.p) else None


def _refined(best: Estimate, whole: Problem) -> Estimate:
    """Fitted to the whole log, and to the last digit."""
    if whole.log.size > best.likelihood.log.size and best.model.skip is None:
        # That the part which was searched starts at rest says nothing of the whole.
        models = best.model, best.model.edited(skip=unknown_past(best.model, whole))
        best = min(filter(None, (estimate(model, whole) for model in models)), default=best)
    best = estimate(best.model, whole, tolerance=1e-6, budget=Budget(WORK / 4)) or best
    # A delay that has just run into its bound of zero is no delay.
    for key in best.model.free:
        if key.kind == Kind.DELAY and best.model.values[key] < 1e-3 * whole.log.step:
            best = (
                estimate(edits.with_delay_replaced(best.model, key.signal, NONE), whole, tolerance=1e-6)
                or best
            )
    return best
