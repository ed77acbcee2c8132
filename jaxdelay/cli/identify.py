"""Fit a model, with its order and its delays, to one or more logs."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_log_arguments(parser)
    parser.add_argument(
        "--method",
        choices=["state", "outputs"],
        help="whether the columns are the whole state (default: the log decides)",
    )
    arguments.add_plot_argument(parser, "fit.png")


def run(args: argparse.Namespace) -> None:
    from ..routes.identify import identify

    arguments.check_outputs([args.plot], args.logs)
    runs = arguments.read_runs(args)
    fit = identify(
        runs,
        args.tau,
        max_tau=args.max_tau,
        order=args.order,
        method=args.method,
        delayed_input=args.delayed_input,
        setpoint=args.setpoint,
        open_loop=args.open_loop,
    )
    print(fit)
    if args.plot:
        from .. import plots
        from .figures import figure

        with figure(args.plot, 1, 1) as (ax,):
            plots.fit(*fit.replay()[0], ax)
