"""Fit a model with a point delay to one or more logs."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_log_arguments(parser)
    arguments.add_plot_argument(parser, "fit.png")


def run(args: argparse.Namespace) -> None:
    from ..learning.identify import identify

    arguments.check_outputs([args.plot], args.logs)
    runs = arguments.read_runs(args)
    fit = identify(
        runs,
        args.tau,
        max_tau=args.max_tau,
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
