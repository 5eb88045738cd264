"""Scores for answers that are JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any

NOT_JSON = object()  # None cannot mark a failure, because it is the value of `null`

_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def parse_json(text: str) -> Any:
    """Parse a text that holds only JSON, with or without a Markdown code fence. Return `NOT_JSON` for other text."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return NOT_JSON


def is_json(text: str) -> bool:
    return parse_json(text) is not NOT_JSON


def leaf_fields(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield a hashable (path, value) for each leaf of a JSON value. 1 equals 1.0, but neither equals true or "1"."""
    if isinstance(value, dict | list) and value:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaf_fields(child, (*path, key))
    else:
        yield path, value if type(value) in (int, float) else repr(value)


def same_json(prediction: str, reference: str) -> bool:
    return field_f1(prediction, reference) == 1


def field_f1(prediction: str, reference: str) -> float:
    """Return the F1 of the leaf fields, from 0 to 1. A reference that is not JSON, such as a refusal, must match."""
    predicted, expected = parse_json(prediction), parse_json(reference)
    if expected is NOT_JSON:
        return float(prediction.strip() == reference.strip())
    if predicted is NOT_JSON:
        return 0.0
    predicted_fields, expected_fields = set(leaf_fields(predicted)), set(leaf_fields(expected))
    return 2 * len(predicted_fields & expected_fields) / (len(predicted_fields) + len(expected_fields))
