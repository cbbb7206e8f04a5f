"""The command line. Commands import their dependencies in `run`, so that `--help` is fast."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from ebpo.errors import InterruptError, UserError
from ebpo.plugins import load_plugins
from ebpo.processes import isolate_child_imports

# Each module here is a command, with a docstring, `add_arguments(parser)` and `run(arguments)`.
COMMANDS = [module.name for module in iter_modules(__path__)]


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run_command(_parse_arguments(sys.argv[1:] if argv is None else argv))
        finally:
            if sys.stdout:  # None if the descriptor is closed
                sys.stdout.flush()
    except BrokenPipeError:  # the reader has exited, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes again at exit
        return 128 + signal.SIGPIPE


def _run_command(arguments: argparse.Namespace) -> int:
    try:
        with isolate_child_imports():
            load_plugins(arguments.plugin)
            return arguments.run(arguments) or 0
    except UserError as error:
        print(f"ebpo: {error}", file=sys.stderr)
        return 128 + error.signal if isinstance(error, InterruptError) else 1
    except KeyboardInterrupt:
        print("ebpo: interrupted", file=sys.stderr)
        return 130


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ebpo", description="Learn a controller from offline data.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"ebpo.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            type=Path,
            metavar="FILE",
            help="run this Python file first, to register your own algorithms or tasks",
        )
        command.set_defaults(run=module.run)
    if argv and argv[0] in COMMANDS:  # allows options between key=value pairs
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
