"""Names for use in messages, spelled as the caller would type them: flags in a shell, and keywords in Python.

Call these functions when the message is built, not at import time, since the spelling depends on who is calling.
"""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

# One item for each `command_line` block that is open. Not a ContextVar, because the server's threads must see it too,
# and not a saved and restored flag, because blocks in different threads may end in any order.
_open_blocks: list[None] = []


@contextmanager
def command_line() -> Iterator[None]:
    """Within this block, messages name flags and commands."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


def argument(name: str, value: object = None, *, flag: str | None = None) -> str:
    """Spell a keyword argument, with or without a value. Pass `flag` if it is not named after the keyword.

    `argument("answers", "labels")` is `--answers labels` on the command line and `answers="labels"` in Python.
    """
    if not _open_blocks:
        return f"`{name}`" if value is None else f"{name}={_literal(value)}"
    flag = flag or f"--{name.replace('_', '-')}"
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def method_option(name: str, value: object = None) -> str:
    """Spell one of a method's own options: `--set rank=8` on the command line, and `options={"rank": 8}` in Python."""
    if _open_blocks:
        return f"--set {name}" if value is None else f"--set {name}={value}"
    return f"the option `{name}`" if value is None else f'options={{"{name}": {_literal(value)}}}'


def command(name: str) -> str:
    """Spell a command that is also a method of `Learner`: `everlearn learn`, or `learn()` in Python."""
    return f"`everlearn {name}`" if _open_blocks else f"`{name}()`"


def either(*, shell: str, python: str) -> str:
    """Choose between two wordings, for advice that differs by more than a name."""
    return shell if _open_blocks else python


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
