"""Sample a saved controller, check the sampled loop, and write it as C or as a table of taps."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from . import arguments

if TYPE_CHECKING:
    from ..linear.sampled import SampledController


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
    parser.add_argument(
        "--precision", choices=["double", "float"], default="double", help="the C type of the numbers"
    )
    parser.add_argument(
        "--header", action="store_true", help="also write a header, named like --out but with .h"
    )
    parser.add_argument(
        "--order",
        type=lambda text: int(text) if text.isdigit() else text,
        metavar="N|auto",
        help="replace the long taps by a filter of this order, which needs less memory",
    )
    parser.add_argument("--force", action="store_true", help="write even if the sampled loop is not safe")


def run(args: argparse.Namespace) -> None:
    from ..export.c import size_in_words, to_c
    from ..export.reduction import reduced
    from ..export.taps import to_table
    from ..files.atomic import replacing
    from ..files.controllers import load
    from ..results import JaxdelayError

    controller = load(args.controller)
    as_table = args.format == "csv" if args.format else args.out and args.out.suffix.lower() == ".csv"
    if args.header and (as_table or not args.out):
        raise JaxdelayError("--header goes with a C file. Name that with --out, such as --out heater.c.")
    header = args.out.with_suffix(".h") if args.header else None
    arguments.check_outputs([args.out, header], [args.controller])
    sampled = controller.sample(args.dt, _limits(args.limits))
    sampled = sampled if args.order is None else reduced(sampled, args.order)
    report = [_verdict(sampled, args.force)]
    if args.limits:
        ranges = zip(sampled.names[1], sampled.low, sampled.high, strict=True)
        report.append(
            "Limits: " + "; ".join(f"{name} from {low:g} to {high:g}" for name, low, high in ranges) + "."
        )
    if as_table:
        files = {args.out: to_table(sampled)}
    else:
        source = to_c(sampled, args.name, precision=args.precision, header=header and header.name)
        files = {args.out: source} | ({header: source.header} if header else {})
        report.append(size_in_words(source.ram, source.flash))
    if not args.out:
        print(*report, sep="\n", file=sys.stderr)
        sys.stdout.write(files[None])
        return
    # Neither file is replaced until both drafts are written.
    with contextlib.ExitStack() as drafts:
        for path, text in files.items():
            drafts.enter_context(replacing(path)).write(text.encode())
    taps = f"{len(sampled.x_taps):,} on the states and {len(sampled.u_taps):,} on the inputs"
    states = "" if sampled.observer is None else f" Filter states: {len(sampled.observer.A)}."
    print(*report, f"Wrote {' and '.join(map(str, files))}. Taps: {taps}.{states}", sep="\n")


def _limits(words: list[str] | None) -> tuple[list[float], list[float]] | None:
    from ..results import JaxdelayError

    if words is None:
        return None
    try:
        numbers = [float(number) for number in ",".join(words).split(",")]
    except ValueError:
        numbers = []
    lows, highs = numbers[::2], numbers[1::2]
    if not numbers or len(numbers) % 2 or any(low >= high for low, high in zip(lows, highs, strict=True)):
        raise JaxdelayError(
            f"--limits needs pairs of numbers, the lower first, such as 0,100, but got {' '.join(words)}."
        )
    return lows, highs


def _verdict(sampled: SampledController, force: bool) -> str:
    from ..results import JaxdelayError

    if sampled.plant is None:
        return "The file holds no plant, so the sampled loop's stability was NOT checked."
    rate, loop = sampled.decay_rate(), sampled.robustness()
    if loop.safe:
        evidence = "" if sampled.plant.evidence is None else f" On the log's evidence it is {loop}."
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
