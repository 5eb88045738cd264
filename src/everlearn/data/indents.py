"""The white space around a text is removed, except where it is part of the text, as in source code."""

import re
from typing import Any

from everlearn.data.cells import as_text, unix_lines

# One space is no indent: completions start with one by convention, and one often follows a separator.
_INDENT = re.compile(r"(\t| [ \t])[ \t]*")
_CODE_LINE = re.compile(
    r"""
    ^[ \t]*(def|class|if|elif|else|for|while|try|except|finally|with|async|struct|impl|fn|func)\b.*[:{][ \t]*$
    | \)[ ]?[;{][ \t]*$                          # a call or a signature in C and its relatives
    | ^[ \t]*[a-z_][\w.\[\]]*[ ][-+*/:]?=[ ]\S    # an assignment
    | ^(\t|[ ]{4})[ \t]*return\b
    | ^(import[ ][\w.]+([ ]as[ ]\w+)?;?$ | from[ ][\w.]+[ ]import[ ] | \#include\b)
    """,
    re.VERBOSE | re.MULTILINE,
)
_SEARCHED = 2000  # characters at each end of a text


def as_input(cell: Any) -> str:
    """As `as_text`, but code keeps its first line's indent and its final line end, from which an answer continues.

    The rule depends on the input alone, so that a model is asked just as it was trained.
    """
    text = as_text(cell)
    if not (text and isinstance(cell, str) and (cell[0].isspace() or cell[-1].isspace()) and _is_code(cell)):
        return text
    _, line_end, after = unix_lines(cell[len(cell.rstrip()) :]).partition("\n")
    return _indent(cell).lstrip("\n") + text + line_end + ("" if after == " " else after)


def answer_indent(cell: Any, prompt: str) -> str:
    """The white space that a free-text answer keeps before its trimmed text."""
    if not (isinstance(cell, str) and cell[:1].isspace() and (indent := _indent(cell))):
        return ""
    if _is_code(prompt):
        return indent
    indent = indent.lstrip("\n")
    is_padding = "\n" not in cell.strip() and (cell.endswith((" ", "\t")) or len(indent.expandtabs(4)) < 4)
    return "" if is_padding else indent


def _indent(text: str) -> str:
    """The indent of the first line that is not blank, with the line end before it if there is one."""
    body = text.lstrip()
    _, line_end, indent = unix_lines(text[: len(text) - len(body)]).rpartition("\n")
    second_line = unix_lines(body).partition("\n")[2]
    if indent == " " + second_line[: len(second_line) - len(second_line.lstrip(" \t"))]:  # one space, then the indent
        indent = indent[1:]
    return line_end + indent if _INDENT.fullmatch(indent) else ""


def _is_code(text: str) -> bool:
    return any(_CODE_LINE.search(unix_lines(part)) for part in {text[:_SEARCHED], text[-_SEARCHED:]})
