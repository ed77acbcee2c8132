"""Arguments that several subcommands share."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..trajectory import Trajectory

_READER_OPTIONS = {
    "time_unit": "the time column's unit, where its header does not give it",
    "timezone": "the zone of local times, such as Europe/Berlin, if the clocks change during the log",
    "blanks": "what a blank cell means: drop (the row) or hold (the last value)",
    "sheet": "the sheet of a workbook, or the file in a zip archive",
    "separator": "the separator of a text file",
    "decimal": "the decimal mark, . or , where no number shows it",
    "encoding": "the encoding of a text file that is neither Unicode nor Windows-1252",
}


# Users' quoted text, or else a keyword as messages write it: `order`, dt=, open_loop=True, max_tau or tau.
_KEYWORD = re.compile(
    r"""(?<![\w=])(['"]).*?\1(?!\w)|(?<![\w/\\.=-])(?:`(?P<quoted>\w+)`"""
    r"""|(?P<given>\w+)=(?P<value>'[^']*'|"[^"]*"|\w*)"""
    r"""|(?P<plain>\w+_\w+|tau|setpoint|(?<=raise )R|^\w+(?= must))(?![\w/]|\.\w))"""
)


def in_flags(message: str, args: argparse.Namespace) -> str:
    """A message of the library, with the command's flags in place of the keywords that they stand for."""

    def flag(match: re.Match[str]) -> str:
        name, value = match["quoted"] or match["given"] or match["plain"], match["value"] or "True"
        if name not in vars(args):
            return match[0]
        name, value = name.replace("_", "-"), value.strip("'\"") if value[1:-1].isalnum() else value
        return {"True": f"--{name}", "False": f"--no-{name}"}.get(value, f"--{name} {value}")

    return _KEYWORD.sub(flag, message)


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
        "logs",
        nargs="+",
        type=Path,
        metavar="LOG",
        help="text, xlsx, .mat, .npz, HDF5, Parquet or JSON; one run each",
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
    reading.add_argument(
        "--time", type=names, metavar="T", help="the time column or columns (default: found)"
    )
    reading.add_argument(
        "--dt", type=numbers, help="the sampling interval, or one for each column, for a log without times"
    )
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


def read_runs(args: argparse.Namespace) -> list[Trajectory]:
    """The logs, after printing what was skipped, held or assumed in each."""
    from ..files.logs import read_log

    options = {
        name: getattr(args, name) for name in ("states", "inputs", "loads", "time", "dt", *_READER_OPTIONS)
    }
    runs = []
    for path in args.logs:
        run = read_log(path, **options)
        for note in run.notes:
            print(f"{path.name}: {in_flags(note, args)}")
        runs.append(dataclasses.replace(run, hold=args.hold))
    return runs


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path] = ()) -> None:
    """Refuse, before any work is done, a file that cannot be written or that would replace another."""
    from ..files.atomic import require_writable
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
        require_writable(path)
        taken.append(path)
