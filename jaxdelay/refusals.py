"""Why a log can be refused: each cause with its remedy, and each test with its level."""

import enum
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, Int

from . import checks
from .results import Result, Status


class Outcome(NamedTuple):
    """Whether a log fails for one cause. Where a `Test` decides that, it has the figure and the level."""

    failed: Any
    status: int
    test: int = 0
    value: Any = 0.0
    level: Any = 0.0


class LearnStatus(Status):
    def when(self, failed: Any) -> Outcome:
        return Outcome(failed, int(self))

    SUCCESS = 0, "The log supports the result."
    UNEVEN_TRACED = (
        1,
        "The time stamps are uneven, and they are traced. Close over `ts` instead of passing it through jit "
        "or vmap, so that the log can be resampled.",
    )
    TOO_SHORT = (
        2,
        "The log is too short: each run, and each stretch between gaps, loses its first `tau`, and too "
        "little is left for the unknowns. Record for at least ten delays and several of the plant's slowest "
        "time constants, or check that tau is in the log's unit of time.",
    )
    CONSTANT_INPUT = (
        3,
        "The log has no excitation: an input never changes. Add a probing signal to every input, such as "
        "`multisine` or random steps.",
    )
    IDLE_STATE = (
        4,
        "The log has too little excitation: a state does not move above its sensor noise. Probe harder, or "
        "leave that state out.",
    )
    ONE_SINUSOID = (
        5,
        "The log has too little excitation: an input is a single sinusoid, or too few. Probe with many "
        "frequencies, such as `multisine` or random steps.",
    )
    FEEDBACK_ONLY = (
        6,
        "The log has too little excitation: an input only follows the states or the other inputs. Add an "
        "independent probing signal to each input.",
    )
    INEFFECTIVE_INPUT = (
        7,
        "An input has no measurable effect on the states: there is too little excitation above the noise, or "
        "the column is the wrong one or from another run, or tau is shorter than its dead time. Check the "
        "columns and tau, then probe harder or for longer.",
    )
    UNEXPLAINED = (
        8,
        "No linear plant with delays up to tau explains the log, so a controller from it could be unstable. "
        "Likely causes: tau is too small, a state is not measured, an input column is wrong, or the plant is "
        "nonlinear at this amplitude. Raise tau (an upper bound will do) or log more states. If the log was "
        "taken without feedback, pass open_loop=True, which tolerates more.",
    )
    DELAY_NOT_FOUND = (
        9,
        "The log does not determine a delay up to max_tau. Raise max_tau if the delay may be longer, probe "
        "harder and with faster changes, or give tau.",
    )
    BASIS_TOO_SMALL = (
        10,
        "The plant oscillates too many times within tau for this basis. Raise basis_size or leave it out, "
        "and lower tau if it is a loose upper bound.",
    )
    NOT_STABILISABLE = (
        11,
        "The plant that the log shows cannot be stabilised: an unstable mode is out of the inputs' reach, or "
        "Q does not weigh a mode on the imaginary axis. Check the inputs and `integral`, weigh every state, "
        "or add excitation so that the inputs' effect shows.",
    )
    UNSTABLE_INITIAL = (
        12,
        "The first gain (`initial`) does not stabilise the plant that the log shows. Pass a stabilising one, "
        "with u = -K x, or leave it out.",
    )
    RANK_DEFICIENT = (
        13,
        "The log has too little excitation for Algorithm 1: its least squares do not have full rank. Record "
        'for longer, probe with more frequencies, lower basis_size, or use method="paired".',
    )
    NOT_CONVERGED = (
        14,
        "Policy iteration did not converge to a stabilising controller, for lack of excitation or of a "
        'suitable basis. Record for longer, leave basis_size to the library, or use method="paired".',
    )
    UNCERTAIN = (
        15,
        "The log leaves the plant too uncertain to be sure that this controller stabilises it at the log's "
        "tick: there is too little excitation or too slow a tick for these weights, or tau is too small. "
        "Probe harder, with faster changes and for longer, check tau, or raise R.",
    )
    NO_EQUILIBRIUM = (
        16,
        "No constant input holds the plant that the log shows at this setpoint. Choose one at which it "
        "can rest (a velocity must be zero, for example), or leave setpoint out.",
    )
    FAR_FROM_OPTIMAL = (
        17,
        "The controller would cost over twice the optimum of the plant that the log shows: the log is too "
        'weak for it, or tau is too small. Probe harder or for longer, check tau, and use method="paired".',
    )
    WRONG_ORDER = (
        18,
        "No model of this order fits the log. A plant has at least one state for each output, and a dead "
        "time needs none. Leave `order` out, so that the log decides.",
    )
    UNSEEN_FEEDBACK = (
        19,
        "If the log was taken under feedback from signals that it does not hold, the plant may have an "
        "unstable mode that the log hides. If there was no feedback, pass open_loop=True. Otherwise log "
        "every signal that the feedback read, and probe over more frequencies.",
    )


class Test(enum.IntEnum):
    """Members are the cause that a failure has, the level, and the words for the figure and the level."""

    status: LearnStatus
    limit: float
    words: str

    def __new__(cls, status: LearnStatus, level: float = np.nan, words: str = "") -> Self:
        member = int.__new__(cls, code := len(cls.__members__) + 1)
        member._value_, member.status, member.limit, member.words = code, status, level, words
        return member

    def at_least(self, value: Any, level: Any = None, where: Any = True) -> Outcome:
        level = self.limit if level is None else level
        return Outcome(where & (value < level), int(self.status), int(self), value, level)

    def at_most(self, value: Any, level: Any = None, where: Any = True) -> Outcome:
        level = self.limit if level is None else level
        return Outcome(where & (value > level), int(self.status), int(self), value, level)

    LENGTH = LearnStatus.TOO_SHORT, 6, "Length: the log has {:.0f} usable windows, where {:.0f} are needed."
    PERSISTENCE = (
        LearnStatus.ONE_SINUSOID,
        2,
        "Persistent excitation: an input has {:.0f} spectral lines, where {:.0f} are needed.",
    )
    WALD = (
        LearnStatus.INEFFECTIVE_INPUT,
        4,
        "Wald's test: an input's effect is {:.2g} standard errors, where {:.2g} are needed.",
    )
    RESIDUAL = (
        LearnStatus.UNEXPLAINED,
        0.03,
        "Residual test: {:.1%} of a derivative is unexplained, where {:.1%} is allowed under feedback.",
    )
    BREUSCH_GODFREY = (
        LearnStatus.UNEXPLAINED,
        0.1,
        "Breusch and Godfrey's test: the past predicts {:.1%} of the errors, where {:.1%} is allowed.",
    )
    SIMS = (
        LearnStatus.UNSEEN_FEEDBACK,
        1e-3,
        "Sims's test: the errors foretell the input, with a p-value of {:.1g} against a level of {:.1g}.",
    )
    DELAY_BOUND = (
        LearnStatus.DELAY_NOT_FOUND,
        np.nan,
        "Bound on the delay: the fit needs {:.3g} or more, where the search ends at {:.3g}.",
    )
    DELAY_ERROR = (
        LearnStatus.DELAY_NOT_FOUND,
        0.25,
        "Standard error of the delay: it is {:.1%} of the delay, where {:.1%} is allowed.",
    )
    MARGIN = (
        LearnStatus.UNCERTAIN,
        3,
        "Robust stability: the loop is {:.2g} standard errors from instability, where {:.2g} are needed.",
    )
    SMALL_GAIN = (
        LearnStatus.UNCERTAIN,
        1,
        "Small-gain test: the loop gain through a lag or resonance that the log may hide is {:.2g}, where "
        "{:.2g} is allowed.",
    )
    HOLD = (
        LearnStatus.UNCERTAIN,
        1,
        "Small-gain test: the loop gain through the hold and a lag that the log may hide is {:.2g}, where "
        "{:.2g} is allowed.",
    )
    MISFIT_GAIN = (
        LearnStatus.UNCERTAIN,
        0.5,
        "Small-gain test: the loop gain through the model's misfit is {:.2g}, where {:.2g} is allowed.",
    )
    RANK = (
        LearnStatus.RANK_DEFICIENT,
        np.nan,
        "Rank condition: M has rank {:.0f} at most, where {:.0f} is needed.",
    )
    RESOLUTION = (
        LearnStatus.BASIS_TOO_SMALL,
        np.nan,
        "Resolution: the basis has {:.0f} functions, and needs {:.0f}.",
    )
    EXCESS = (
        LearnStatus.FAR_FROM_OPTIMAL,
        1,
        "Cost on the fitted model: it is {:.0%} above the optimum, where {:.0%} is allowed.",
    )


class Finding(Result):
    """A `Result` of `learn` or `identify`, with any `Test` that failed, its figure and its level."""

    test: Int[Array, "*batch"]
    value: Float[Array, "*batch"]
    level: Float[Array, "*batch"]

    @classmethod
    def first(cls, *outcomes: Outcome) -> Finding:  # type: ignore[override]
        """The first failure, or success."""
        xp = checks.namespace(outcomes)
        table = xp.array([[xp.asarray(part, float) for part in one] for one in (*outcomes, Outcome(True, 0))])
        _, code, test, value, level = table[table[:, 0].argmax()]
        return cls(xp.asarray(code, np.int32), LearnStatus, xp.asarray(test, np.int32), value, level)

    @property
    def outcome(self) -> Outcome:
        return Outcome(~self.ok, self.code, self.test, self.value, self.level)  # type: ignore[arg-type]

    def then(self, *outcomes: Outcome) -> Finding:
        """This failure, or else the first of those."""
        return Finding.first(self.outcome, *outcomes)

    @property
    def message(self) -> Any:
        """The test that failed, the cause and the remedy, or an array of them for a batch."""

        def told(code: int, test: int, *numbers: float) -> str:
            return (f"{list(Test)[test - 1].words.format(*numbers)} " if test else "") + LearnStatus(
                code
            ).message

        return np.vectorize(told, otypes=[object])(*map(np.asarray, self.outcome[1:]))[()]
