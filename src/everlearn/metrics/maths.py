"""Extraction and comparison of the final answer of a worked solution: a number (GSM8K) or an expression (MATH)."""

import re
from decimal import Decimal

MARKER = "####"  # precedes the final answer, as in GSM8K

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|\.\d+)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
# Applied in order, these follow the normalisation of Hendrycks et al. 2021.
_REWRITES = [
    (r"(?<=\S)\s*\\text\{ .*", ""),  # a unit
    (r"\\\\", r"\\"),
    (r"\s|\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\?[$%]", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"^[^=]{0,2}=([^=]+)$", r"\1"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"\\sqrt(\w)", r"\\sqrt{\1}"),
    (r"\\frac(\w)", r"\\frac{\1}"),
    (r"(\\frac\{\w+\})(\w)", r"\1{\2}"),
    (r"^0\.5$", "1/2"),
    (r"^(-?\d+)/(\d+)$", r"\\frac{\1}{\2}"),
]


def same_number(prediction: str, reference: str) -> bool:
    predicted = _final_number(prediction)
    return predicted is not None and predicted == _final_number(reference)


def same_expression(prediction: str, reference: str) -> bool:
    predicted = _final_expression(prediction)
    return bool(predicted) and predicted == _final_expression(reference)


def last_boxed(solution: str) -> str | None:
    r"""Return the content of the last `\boxed{...}` or `\boxed 2`, or None if it is missing or never closed."""
    _, *after_boxes = _BOX.split(solution)
    if not after_boxes:
        return None
    rest = after_boxes[-1]
    if not rest.startswith("{"):
        return rest.partition("$")[0]
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):  # matching escapes too skips escaped braces
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[1 : token.start()]
    return None


def _after_marker(solution: str) -> str:
    """Return the rest of the line after the first marker. Later ones may answer questions that the model made up."""
    return solution.partition(MARKER)[2].strip().partition("\n")[0]


def _final_number(solution: str) -> Decimal | None:
    """Return the first number after the marker, or else the last number, since a base model writes no marker."""
    plain = re.sub(r"\$|(?<=\d),(?=\d{3})", "", solution)
    if marked := _NUMBER.search(_after_marker(plain)):
        return Decimal(marked[0])
    numbers = _NUMBER.findall(plain)
    return Decimal(numbers[-1]) if numbers else None


def _final_expression(solution: str) -> str:
    answer = _after_marker(solution) or last_boxed(solution) or solution
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return answer
