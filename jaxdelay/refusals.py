"""Why a log can be refused, and what to change in the experiment."""

from .results import Status


class LearnStatus(Status):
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
        "The log leaves the plant too uncertain to be sure that a controller from it stabilises it: there is "
        "too little excitation, or tau is too small. Probe harder, over more frequencies or for longer, and "
        "check tau. With learn, a larger R gives a gentler controller that needs less certainty.",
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
