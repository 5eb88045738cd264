"""The command line: parsing and printing only.

A command is a module here with `add_arguments(parser)` and `main(args)`. It imports torch, and anything that
does, inside `main`, so that `--help` and the commands that need no model answer at once.
"""

# PYTHON_ARGCOMPLETE_OK
import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from everlearn.cli.flags import refuse_repeats
from everlearn.console import printable
from everlearn.errors import EverlearnError, InputError, unknown

COMMANDS = {
    "demo": "learn three months of labels in under a minute, or see a LoRA forget",
    "learn": "add one task to a learner; the first call creates it",
    "predict": "answer a text, a file or standard input",
    "evaluate": "score a labelled file, or general ability",
    "status": "show the stages, the score matrix and what is kept of the data",
    "check": "show how a data file is read",
    "rollback": "return to the stage that learned a task",
    "forget": "remove a task, a label or some rows",
    "run": "learn a whole stream and score it after each task",
    "compare": "run a grid of streams, methods, options and seeds",
    "report": "write a page, a table or figures from runs",
    "analyze": "look inside a learner: ranks, subspaces, routers",
    "export": "write a PEFT adapter, a merged model or an ONNX classifier",
    "serve": "serve a learner through an OpenAI-compatible API",
    "methods": "list the methods, or one method's options",
    "streams": "list the built-in streams",
    "completion": "print the script that completes commands in a shell",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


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


def _parse(argv: list[str]) -> argparse.Namespace:
    completing = "_ARGCOMPLETE" in os.environ
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise unknown("command", argv[0], COMMANDS)
    parser = _Parser(prog="everlearn", description="Teach a language model new tasks without forgetting.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if completing or argv[:1] == [name]:
            import_module(f"everlearn.cli.{name}").add_arguments(command)
    if completing:
        import_module("argcomplete").autocomplete(parser)
    if argv and argv[0] in COMMANDS:
        return _parse_command(commands.choices[argv[0]], argv)
    if parser.parse_args(argv).version:
        print(import_module("importlib.metadata").version("everlearn"))
    else:
        parser.print_help()
    raise SystemExit(0)


def _parse_command(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    # Intermixed, so that an optional positional may follow a flag: `predict DIR --json TEXT`.
    args, extra = parser.parse_known_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    if extra and extra[0].startswith("--"):
        flags = [flag for action in parser._actions for flag in action.option_strings]
        raise unknown("flag", extra[0].split("=")[0], flags)
    if extra:
        parser.error(f"unexpected argument {extra[0]!r}; put quotes around a text that has spaces")
    refuse_repeats(parser, argv[1:], args)
    return args
