"""Tool calls in text: everlearn's canonical form, the forms that models write, and the metric that compares them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from everlearn.metrics.structured import NOT_JSON, leaf_fields, parse_json

Call = dict[str, Any]
"""A tool call: `{"name": str, "arguments": dict}`."""

_CANONICAL_CALL = re.compile(r"<tool_call>\n(\{.*?\})\n</tool_call>")
_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_JSON_OBJECT_START = re.compile(r'\{\s*"')
_MAX_SCHEMA_DEPTH = 4  # limits the references and unions that are followed, since a schema may refer to itself


def with_calls(content: str, calls: Sequence[Call]) -> str:
    """Return the canonical text of a reply: its content, then each call as JSON between `<tool_call>` tags."""
    tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    return "\n".join([content, *tagged] if content else tagged)


def split_calls(reply: str) -> tuple[str, list[Call]]:
    """Invert `with_calls`. A reply that is not exactly in the canonical form is returned whole, with no calls."""
    calls = [call for text in _CANONICAL_CALL.findall(reply) if (call := as_call(parse_json(text)))]
    content = _CANONICAL_CALL.sub("", reply).strip()
    if calls and with_calls(content, calls) == reply:
        return content, calls
    return reply, []


def as_call(value: Any) -> Call | None:
    """Convert a JSON value to a call, or return None. Its arguments may be named `parameters`, or be a JSON string."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def calls_in(text: str, schemas: Mapping[str, Any] = {}) -> list[Call]:
    """Find the calls in a model's output: JSON objects with a name and arguments, in any markup, and Qwen's XML.

    XML arguments have no types, so these come from `schemas`, which maps a tool's name to its `parameters` schema.
    """
    calls: list[Call] = []
    for name, body in _XML_FUNCTION.findall(text):
        arguments = {key: _parse_xml_argument(raw, key, schemas.get(name)) for key, raw in _XML_PARAMETER.findall(body)}
        calls.append({"name": name, "arguments": arguments})
    text = _XML_FUNCTION.sub("", text)  # an XML argument may hold JSON that looks like a call
    position, decoder = 0, json.JSONDecoder()
    while match := _JSON_OBJECT_START.search(text, position):
        position = match.end()
        with suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, match.start())
            if call := as_call(value):
                calls.append(call)
                position = end
    return calls


def same_calls(prediction: str, reference: str, compare_arguments: bool = True) -> bool:
    """Return whether both texts make the same calls, in any order.

    If the reference makes no call, then any plain-text reply is correct, but an empty reply or a broken call is not.
    """
    expected = calls_in(reference)
    predicted = calls_in(prediction, _infer_schemas(expected))
    if not expected:
        return not predicted and bool(prediction.strip()) and "<tool_call>" not in prediction

    def multiset(calls: list[Call]) -> Counter[frozenset[Any]]:
        return Counter(frozenset(leaf_fields(call if compare_arguments else call["name"])) for call in calls)

    return multiset(predicted) == multiset(expected)


def _infer_schemas(calls: Sequence[Call]) -> dict[str, Any]:
    """Build schemas that allow only the arguments of these calls, so that a prediction is read with the same types."""
    schemas: dict[str, Any] = {call["name"]: {"properties": {}} for call in calls}
    for call in calls:
        for key, value in call["arguments"].items():
            schemas[call["name"]]["properties"].setdefault(key, {"enum": []})["enum"].append(value)
    return schemas


def _parse_xml_argument(text: str, name: str, parameters: Any) -> Any:
    """Parse an argument from XML, where a string has no quotes and a chat template may write Python's `True`."""
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    types = _allowed_types(properties.get(name), parameters) if isinstance(properties, Mapping) else set()
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    if (value := parse_json(text)) is not NOT_JSON:
        return value
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    return text


def _allowed_types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """Return the names of the JSON types that a schema allows, or an empty set if it does not say."""
    if not isinstance(schema, Mapping) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    if declared := schema.get("type"):
        return set(map(str, declared if isinstance(declared, list) else [declared]))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return {"string" if isinstance(value, str) else "null" if value is None else "other" for value in values}
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return _allowed_types(target, root, depth + 1)
    choices = (
        choice for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for choice in schema[key]
    )
    return {name for choice in choices for name in _allowed_types(choice, root, depth + 1)}
