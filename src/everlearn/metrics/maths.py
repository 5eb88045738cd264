"""The final answers of worked solutions: GSM8K's numbers and MATH's expressions."""

import re
from decimal import Decimal

MARKER = "####"

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|\.\d+)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
# In this order. Together they follow the normalisation of Hendrycks et al. 2021.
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
    r"""What the last `\boxed{...}` holds, or `\boxed 2`. None if there is none, or it never closes."""
    _, *after_boxes = _BOX.split(solution)
    if not after_boxes:
        return None
    rest = after_boxes[-1]
    if not rest.startswith("{"):
        return rest.partition("$")[0]
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is no bracket
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[1 : token.start()]
    return None


def _marked(solution: str) -> str:
    """The rest of the line after the first marker: a model may run on into a question of its own."""
    return solution.partition(MARKER)[2].strip().partition("\n")[0]


def _final_number(solution: str) -> Decimal | None:
    """The marked number. An untuned model writes no marker, so failing that the last one."""
    plain = re.sub(r"\$|(?<=\d),(?=\d{3})", "", solution)
    numbers = _NUMBER.findall(_marked(plain))[:1] or _NUMBER.findall(plain)
    return Decimal(numbers[-1]) if numbers else None


def _final_expression(solution: str) -> str:
    answer = _marked(solution) or last_boxed(solution) or solution
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return answer
