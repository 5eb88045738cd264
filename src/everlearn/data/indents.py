"""Trims the white space around a text, except where it is part of the text, as in source code."""

import re
from typing import Any

from everlearn.data.cells import as_text, unix_lines

# One space is not an indent: completions start with one by convention, and one often follows a separator.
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
_SEARCH_LENGTH = 2000  # characters at each end of a text that are searched for code


def as_input(cell: Any) -> str:
    """Clean an input as `as_text` does, but let code keep its first indent and its final line end.

    An answer continues from that line end. The rule depends only on the input, so that it gives the same prompt in
    training and at prediction time.
    """
    text = as_text(cell)
    if not (text and isinstance(cell, str) and (cell[0].isspace() or cell[-1].isspace()) and _is_code(cell)):
        return text
    trailing_space = unix_lines(cell[len(cell.rstrip()) :])
    _, line_end, next_indent = trailing_space.partition("\n")
    if next_indent == " ":
        next_indent = ""
    return _indent(cell).lstrip("\n") + text + line_end + next_indent


def answer_indent(cell: Any, prompt: str) -> str:
    """Return the leading white space that a free-text answer should keep."""
    if not (isinstance(cell, str) and cell[:1].isspace()):
        return ""
    indent = _indent(cell)
    if not indent or _is_code(prompt):
        return indent
    indent = indent.lstrip("\n")
    # Spaces before a single line are just padding if there are spaces after it too, or if there are only a few.
    is_padding = "\n" not in cell.strip() and (cell.endswith((" ", "\t")) or len(indent.expandtabs(4)) < 4)
    return "" if is_padding else indent


def _indent(text: str) -> str:
    """Return the indent of the first line that is not blank, with the line end before it if there is one."""
    body = text.lstrip()
    _, line_end, indent = unix_lines(text[: len(text) - len(body)]).rpartition("\n")
    second_line = unix_lines(body).partition("\n")[2]
    second_indent = second_line.removesuffix(second_line.lstrip(" \t"))
    if indent == " " + second_indent:  # a completion's conventional space, and then the real indent
        indent = indent[1:]
    return line_end + indent if _INDENT.fullmatch(indent) else ""


def _is_code(text: str) -> bool:
    return any(_CODE_LINE.search(unix_lines(part)) for part in {text[:_SEARCH_LENGTH], text[-_SEARCH_LENGTH:]})
