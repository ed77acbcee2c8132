"""Sample a saved controller, check the sampled loop, and write it as C or as a table of taps."""

import argparse
import sys
from pathlib import Path
from typing import Any

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.allow_negative_numbers(parser)
    parser.add_argument(
        "controller", type=Path, help="a controller saved by `jaxdelay learn` or jaxdelay.save"
    )
    parser.add_argument(
        "--dt", type=float, required=True, help="the sampling interval, in the log's unit of time"
    )
    parser.add_argument(
        "--out", type=Path, help="the file to write: .c, .h or .csv (default: standard output)"
    )
    parser.add_argument("--format", choices=["c", "csv"], help="default: csv if --out ends in .csv, else c")
    parser.add_argument(
        "--limits",
        nargs="+",
        metavar="LOW,HIGH",
        help="the actuator's range, such as 0,100: once for all inputs, or once for each",
    )
    parser.add_argument(
        "--name", default="controller", help="the prefix of the C names (default: controller)"
    )
    parser.add_argument("--force", action="store_true", help="write even if the sampled loop is not safe")


def run(args: argparse.Namespace) -> None:
    from ..export.c import to_c
    from ..export.taps import to_table
    from ..files.atomic import replacing
    from ..files.controllers import load

    controller = load(args.controller)
    arguments.check_outputs([args.out], [args.controller])
    sampled = controller.sample(args.dt, _limits(args.limits))
    as_table = args.format == "csv" if args.format else args.out and args.out.suffix.lower() == ".csv"
    text = to_table(sampled) if as_table else to_c(sampled, args.name)
    verdict = _verdict(controller, sampled, args.force)
    if args.out:
        with replacing(args.out) as file:
            file.write(text.encode())
        taps = f"{len(sampled.x_taps):,} on the states and {len(sampled.u_taps):,} on the inputs"
        print(f"{verdict}\nWrote {args.out}. Taps: {taps}.")
    else:
        print(verdict, file=sys.stderr)
        sys.stdout.write(text)


def _limits(words: list[str] | None) -> tuple[list[float], list[float]] | None:
    from ..results import JaxdelayError

    if words is None:
        return None
    try:
        numbers = [float(number) for number in ",".join(words).split(",")]
    except ValueError:
        numbers = []
    if not numbers or len(numbers) % 2:
        raise JaxdelayError(f"--limits needs pairs of numbers, such as 0,100, but got {' '.join(words)}.")
    return numbers[::2], numbers[1::2]


def _verdict(controller: Any, sampled: Any, force: bool) -> str:
    from ..results import JaxdelayError

    if controller.plant is None:
        return "The file holds no plant, so the sampled loop's stability was NOT checked."
    rate, loop = sampled.decay_rate(), sampled.robustness()
    if loop.safe:
        evidence = "" if controller.plant.evidence is None else f" On the log's evidence it is {loop}."
        return (
            f"The sampled loop is stable on the saved plant (slowest time constant {1 / rate:.3g}).{evidence}"
        )
    problem = f"At dt = {sampled.dt:g} the sampled loop " + (
        f"may be unstable: on the log's evidence it has {loop}."
        if rate > 0
        else "is unstable on the saved plant."
    )
    if not force:
        raise JaxdelayError(
            f"{problem} Nothing was written. Use a smaller --dt, or design again with a larger R."
        )
    return problem
