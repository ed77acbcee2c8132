"""Learn the optimal controller from one or more logs, and save it."""

import argparse
from pathlib import Path

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_log_arguments(parser)
    for name, kind in ("Q", "measured columns"), ("R", "inputs"):
        text = f'the weight on the {kind}: a number, a diagonal (1,2) or a matrix ("1,0;0,2"); default 1'
        parser.add_argument(f"--{name}", type=arguments.numbers, default=1.0, help=text)
    parser.add_argument("--out", type=Path, help="the JSON file to save the controller in")
    parser.add_argument(
        "--method",
        choices=["paired", "paper", "value", "outputs"],
        help="paper (Algorithm 1) and value use no model, and need the whole state like paired",
    )
    parser.add_argument("--basis-size", type=int, help="Legendre functions per piece of history")
    parser.add_argument(
        "--initial", type=arguments.numbers, metavar="K", help="a stabilising gain to iterate from"
    )
    parser.add_argument(
        "--integral",
        type=arguments.names,
        default=[],
        metavar="A,B",
        help="the columns that get integral action, as written in --states",
    )
    parser.add_argument(
        "--max-sensitivity",
        type=float,
        metavar="MS",
        help="a bound on Ms, the peak of the sensitivity, such as 1.6",
    )
    arguments.add_plot_argument(parser, "report.png")


def run(args: argparse.Namespace) -> None:
    from ..files.controllers import save
    from ..linear.design import in_words
    from ..results import JaxdelayError
    from ..routes.learn import learn

    arguments.check_outputs([args.out, args.plot], args.logs)
    runs, states = arguments.read_runs(args), [name.casefold() for name in args.states]
    if unknown := [name for name in args.integral if name.casefold() not in states]:
        raise JaxdelayError(
            f"--integral names {unknown[0]!r}, which is not among --states ({', '.join(args.states)})."
        )
    integral = [states.index(name.casefold()) for name in args.integral]
    design = learn(
        runs,
        args.tau,
        args.Q,
        args.R,
        max_tau=args.max_tau,
        order=args.order,
        method=args.method,
        basis_size=args.basis_size,
        initial=args.initial,
        integral=integral,
        max_sensitivity=args.max_sensitivity,
        delayed_input=args.delayed_input,
        open_loop=args.open_loop,
        setpoint=args.setpoint,
    )
    law = design.controller
    if args.out:
        save(args.out, law)
    if args.tau is None and law.plant is not None:
        delays = ", ".join(f"{tau:.5g}" for tau in law.plant.tau if tau)
        print(
            f"Found the delay{'s' * (',' in delays)} {delays} in the log.\n"
            if delays
            else "Found no delay.\n"
        )
    print(arguments.in_flags(str(design.report), args))
    print(f"\nstates {', '.join(law.state_names or ())}; inputs {', '.join(law.input_names or ())}")
    if law.observer is None:
        print(f"K0 = {in_words(law.K0)}" + (f", Ki = {in_words(law.Ki)}" if integral else ""))
    print(f"about x = {in_words(law.x_op)}, u = {in_words(law.u_op)}")
    print(f"Wrote {args.out}." if args.out else "Nothing was saved: add --out controller.json for that.")
    if args.plot:
        from .figures import learning_report

        learning_report(args.plot, runs, design)
