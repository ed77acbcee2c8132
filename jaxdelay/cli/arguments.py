"""Arguments that several subcommands share."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_READER_OPTIONS = {
    "time": "the time column (default: found by its name)",
    "time_unit": "the time column's unit, where its header does not give it",
    "blanks": "what a blank cell means: drop (the row) or hold (the last value)",
    "sheet": "the sheet of a workbook",
    "separator": "the separator of a text file",
    "encoding": "the encoding of a text file that is neither Unicode nor Windows-1252",
}


def allow_negative_numbers(parser: argparse.ArgumentParser) -> None:
    """Before Python 3.14, argparse would take "-5,5" for an option."""
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def numbers(text: str) -> Any:
    """A number, a list such as 1,2 or a matrix such as "1,0;0,2"."""
    rows = [[float(number) for number in row.split(",")] for row in text.split(";")]
    return rows if len(rows) > 1 else rows[0] if len(rows[0]) > 1 else rows[0][0]


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    allow_negative_numbers(parser)
    parser.add_argument(
        "logs", nargs="+", type=Path, metavar="LOG", help="CSV, text, xlsx, .mat or .npz; one run each"
    )
    for flags, kind in (["--states", "--outputs"], "measured"), (["--inputs"], "inputs'"):
        parser.add_argument(
            *flags,
            type=names,
            required=True,
            metavar="A,B",
            help=f"the {kind} columns, by name or by position from 0",
        )
    parser.add_argument(
        "--loads",
        type=names,
        metavar="A,B",
        help="the columns of measured disturbances, which are fed forward",
    )
    parser.add_argument(
        "--order", type=int, help="the plant's number of states (default: found from the log)"
    )
    delay = parser.add_mutually_exclusive_group()
    delay.add_argument("--tau", type=numbers, help="the delay or delays (default: found from the log)")
    delay.add_argument("--max-tau", type=float, help="look for unknown delays up to this")
    parser.add_argument("--setpoint", type=numbers, metavar="X1,X2", help="the values to regulate to")
    parser.add_argument(
        "--hold", action=argparse.BooleanOptionalAction, help="whether the input is held between samples"
    )
    parser.add_argument(
        "--delayed-input",
        action=argparse.BooleanOptionalAction,
        help="whether the input acts through a delay",
    )
    parser.add_argument(
        "--open-loop",
        action=argparse.BooleanOptionalAction,
        help="whether the log was taken without feedback",
    )
    reading = parser.add_argument_group("reading the log")
    reading.add_argument("--dt", type=float, help="the sampling interval, for a log without a time column")
    for name, text in _READER_OPTIONS.items():
        reading.add_argument(f"--{name.replace('_', '-')}", help=text)


def add_plot_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--plot",
        nargs="?",
        type=Path,
        const=Path(default),
        metavar="FILE",
        help=f"draw the report (default: {default})",
    )


def read_runs(args: argparse.Namespace) -> list[Any]:
    from ..files.logs import read_log

    options: Any = {
        name: value for name in ("dt", *_READER_OPTIONS) if (value := getattr(args, name)) is not None
    }
    runs = [
        read_log(path, states=args.states, inputs=args.inputs, loads=args.loads, **options)
        for path in args.logs
    ]
    return [dataclasses.replace(run, hold=args.hold) for run in runs]


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path] = ()) -> None:
    """Refuse, before any work is done, a file that cannot be written or that would replace another."""
    from ..results import JaxdelayError

    taken = list(inputs)
    for path in filter(None, outputs):
        if any(
            path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other))
            for other in taken
        ):
            raise JaxdelayError(
                f"Writing {path} would replace another file of this command. Choose another name."
            )
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise JaxdelayError(f"Cannot write {path}: name a file in a folder that exists.")
        taken.append(path)
