"""The command line: parsing and printing only.

A command is a module here with `add_arguments(parser)` and `main(args)`. It imports torch, and anything that
does, inside `main`, so that `--help` and the commands that need no model answer at once.
"""

# PYTHON_ARGCOMPLETE_OK
import argparse
import logging
import os
import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, NoReturn

from everlearn import __version__, caller
from everlearn.cli.flags import refuse_repeats
from everlearn.cli.keys import KEYS, key_names
from everlearn.console import printable
from everlearn.errors import EverlearnError, ForgettingError, InputError, UnknownNameError

GROUPS = {
    "to begin": {
        "demo": "learn three months of labels in under a minute, or see a LoRA forget",
        "check": "show how a data file is read",
        "learn": "add one task to a learner; the first call creates it",
        "predict": "answer a text, a file or standard input",
        "status": "show the stages, the score matrix and what is kept of the data",
    },
    "to check and ship": {
        "evaluate": "score a labelled file, or general ability",
        "report": "write a page, a table or figures from runs",
        "rollback": "return to the stage that learned a task",
        "forget": "remove a task, a label or some rows",
        "export": "write a PEFT adapter, a merged model or an ONNX classifier",
        "serve": "serve a learner through an OpenAI-compatible API",
    },
    "for research": {
        "run": "learn a whole stream and score it after each task",
        "compare": "run a grid of streams, methods, options and seeds",
        "analyze": "look inside a learner: ranks, subspaces, routers",
        "methods": "list the methods, or one method's options",
        "streams": "list the built-in streams",
    },
    "for your shell": {"completion": "print the script that completes commands in a shell"},
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}
EXIT_STATUSES = {
    0: "Done, or there was nothing to do",
    EverlearnError.exit_status: "Any other failure, such as a full disk. Finished stages are safe",
    InputError.exit_status: "The input is at fault. Nothing was changed",
    ForgettingError.exit_status: "A gate refused: `--max-forget`, `--max-drift` or `--min-score`",
    130: "Interrupted by Ctrl-C. The same command resumes",
    143: "Stopped by SIGTERM. The same command resumes",
}


class _Help(argparse.RawDescriptionHelpFormatter):
    def add_usage(self, usage: str | None, actions: Iterable[argparse.Action], *rest: Any, **named: Any) -> None:
        """Only what must be given: sixty flags in brackets would fill the first screen."""
        needed = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, needed, *rest, **named)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


@caller.command_line()
def main(argv: Sequence[str] | None = None) -> int:
    log, handler = logging.getLogger("everlearn"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
    first_process = os.environ.get("RANK", "0") == "0"
    log.setLevel(logging.INFO if first_process else logging.ERROR)
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        import_module(f"everlearn.cli.{args.command}").main(args)
    except EverlearnError as error:
        return _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        return _fail("Interrupted. Finished stages are safe, and the same command resumes.", 130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        return _fail(f"{error}. Finished stages are safe; mend the cause and run the same command.", 1)
    finally:
        log.removeHandler(handler)
    return 0


def _fail(message: str, status: int) -> int:
    print("error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return status


def parsers(filled: Collection[str]) -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The program's and each command's. Only the commands in `filled` are imported, and have their flags."""
    listing = [
        f"{title}:\n" + "\n".join(f"  {name:<12}{summary}" for name, summary in group.items())
        for title, group in GROUPS.items()
    ]
    description = "\n\n".join(["Teach a language model new tasks without forgetting.", *listing])
    parser = _Parser(
        prog="everlearn", usage="everlearn COMMAND [--help]", description=description, formatter_class=_Help
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", prog="everlearn", help=argparse.SUPPRESS)
    for name, summary in COMMANDS.items():
        keys = textwrap.fill(f"keys of --json: {', '.join(key_names(name))}") if name in KEYS else None
        command = commands.add_parser(name, description=summary, epilog=keys, allow_abbrev=False, formatter_class=_Help)
        if name in filled:
            import_module(f"everlearn.cli.{name}").add_arguments(command)
    return parser, commands.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    completing = "_ARGCOMPLETE" in os.environ
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise UnknownNameError("command", argv[0], COMMANDS)
    parser, commands = parsers(COMMANDS if completing else argv[:1])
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
    args, extra = parser.parse_known_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    if extra and extra[0].startswith("--"):
        flags = [flag for action in parser._actions for flag in action.option_strings]
        raise UnknownNameError("flag", extra[0].split("=")[0], flags)
    if extra:
        parser.error(f"unexpected argument {extra[0]!r}; put quotes around a text that has spaces")
    refuse_repeats(parser, argv[1:], args)
    return args
