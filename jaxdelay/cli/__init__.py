"""The `jaxdelay` command. Nothing heavy is imported until a subcommand runs, so that --help is quick."""

import argparse
import atexit
import gc
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence

import platformdirs

from . import arguments, demo, export, identify, learn


def main(argv: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # A column's name may have letters that the console's code page lacks.
            stream.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="jaxdelay", description="Optimal controllers for plants with time delay, from logs."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("jaxdelay"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in demo, learn, identify, export:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    if "jax" not in sys.modules:
        _tune_for_one_run()
    from ..results import JaxdelayError

    try:
        args.run(args)
    except (JaxdelayError, OSError) as error:
        print(f"jaxdelay: {arguments.in_flags(str(error), args)}", file=sys.stderr)
        return 1
    return 0


def _tune_for_one_run() -> None:
    """Importing, tracing and compiling take nearly all of a command's time, and computing hardly any."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("jaxdelay"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # Most objects stay to the end. The collector would search them again and again, and once more at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
