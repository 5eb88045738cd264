"""The command line, which only parses arguments and prints results.

Each command is a module with `add_arguments(parser)` and `main(args)`. Whatever needs torch is imported inside `main`,
so that `--help` and the commands that load no model start quickly.
"""

import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from everlearn import __version__, caller
from everlearn.cli.flags import reject_repeated_flags
from everlearn.cli.keys import KEYS, key_names
from everlearn.console import printable
from everlearn.errors import EverlearnError, ForgettingError, InputError, UnknownNameError

GROUPS = {
    "getting started": {
        "demo": "train an example classifier in under a minute, or watch LoRA forget",
        "check": "show how a data file is read",
        "learn": "add a task to a learner, creating the learner if needed",
        "predict": "answer a text, a file or standard input",
        "status": "show the stages, the score matrix and what is kept of the data",
    },
    "checking and shipping": {
        "evaluate": "score a labelled file, or general ability",
        "report": "write an HTML report, a table or a figure of results",
        "rollback": "return to the stage that learned a task",
        "forget": "remove a task, a label or some rows",
        "relabel": "rename, merge or split a label",
        "discover": "group the inputs that fit no label",
        "export": "write a PEFT adapter, a merged model or an ONNX classifier",
        "serve": "serve a learner through an OpenAI-compatible API",
    },
    "research": {
        "run": "learn a whole stream and score it after each task",
        "compare": "run a grid of streams, methods, options and seeds",
        "reproduce": "regenerate a table or figure of the SPARTA or CP-Rank paper",
        "analyze": "measure a learner's ranks, subspaces and routers",
        "methods": "list the methods, or one method's options",
        "streams": "list the built-in streams",
    },
    "shell": {"completion": "print a script for tab completion"},
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}
EXIT_STATUSES = {
    0: "Done, or there was nothing to do",
    EverlearnError.exit_status: "Any other failure, such as a full disk. Finished stages are safe",
    InputError.exit_status: "The input is invalid. Nothing was changed",
    ForgettingError.exit_status: "A check failed: `--max-forget`, `--max-drift` or `--min-score`",
    130: "Interrupted by Ctrl-C. The same command resumes",
    143: "Stopped by SIGTERM. The same command resumes",
}


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def add_usage(self, usage: str | None, actions: Iterable[argparse.Action], *args: Any, **kwargs: Any) -> None:
        """Leave optional flags out of the usage line, since sixty of them would fill the first screen."""
        shown = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, shown, *args, **kwargs)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise instead of exiting, so that a usage error is reported like any other invalid input."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(record.getMessage())


class _WarnOnce(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        is_new = record.getMessage() not in self._shown
        self._shown.add(record.getMessage())
        return is_new


@caller.command_line()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    log, handler = logging.getLogger("everlearn"), logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    log.addHandler(handler)
    is_first_process = os.environ.get("RANK", "0") == "0"
    log.setLevel(logging.INFO if is_first_process else logging.ERROR)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        # PyTorch then puts large tensors in huge pages. Without them, page faults take most of a loss's time on a CPU.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        if args.command != "serve":  # a server's warning that comes again is about a new event
            handler.addFilter(_WarnOnce())
        import_module(f"everlearn.cli.{args.command}").main(args)
    except EverlearnError as error:
        return _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        return _fail("Interrupted. Finished stages are safe, and the same command resumes.", 130)
    except BrokenPipeError:  # a reader such as `head` closed the pipe, which is not a failure
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        return _fail(f"{error}. Finished stages are safe; fix the cause and run the same command.", 1)
    finally:
        log.removeHandler(handler)
    return 0


def _fail(message: str, status: int) -> int:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status


def build_parsers(loaded: Collection[str]) -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """Return the top-level parser and each command's. Only the `loaded` commands are imported and get their flags."""
    listing = [
        f"{title}:\n" + "\n".join(f"  {name:<12}{summary}" for name, summary in group.items())
        for title, group in GROUPS.items()
    ]
    description = "\n\n".join(["Teach a language model new tasks without forgetting.", *listing])
    parser = _Parser(
        prog="everlearn", usage="everlearn COMMAND [--help]", description=description, formatter_class=_HelpFormatter
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", prog="everlearn", help=argparse.SUPPRESS)
    for name, summary in COMMANDS.items():
        keys = textwrap.fill(f"keys of --json: {', '.join(key_names(name))}") if name in KEYS else None
        command = commands.add_parser(
            name, description=summary, epilog=keys, allow_abbrev=False, formatter_class=_HelpFormatter
        )
        if name in loaded:
            import_module(f"everlearn.cli.{name}").add_arguments(command)
    return parser, commands.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    """Return a command's arguments. If no command is named, print the help or the version and exit."""
    completing = "_ARGCOMPLETE" in os.environ
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise UnknownNameError("command", argv[0], COMMANDS)
    parser, commands = build_parsers(COMMANDS if completing else argv[:1])
    if completing:
        import_module("argcomplete").autocomplete(parser)
    if argv and argv[0] in COMMANDS:
        return _parse_command(commands[argv[0]], argv)
    if parser.parse_args(argv).version:
        print(__version__)
    else:
        parser.print_help()
    raise SystemExit(0)


def _parse_command(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    # Intermixed, so that an optional positional may follow a flag: `predict DIR --json TEXT`.
    args, unknown = parser.parse_known_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    if unknown and unknown[0].startswith("--"):
        flags = [flag for action in parser._actions for flag in action.option_strings]
        raise UnknownNameError("flag", unknown[0].split("=")[0], flags)
    if unknown:
        advice = "give one text at a time" if " " in unknown[0] else "put quotes around a text that has spaces"
        parser.error(f"unexpected argument {unknown[0]!r}; {advice}")
    reject_repeated_flags(parser, argv[1:], args)
    return args
