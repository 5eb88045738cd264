"""Answers that a program reads: JSON, and calls of tools."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

NOT_JSON = object()
Call = dict[str, Any]
"""Its `name`, and its `arguments` as an object."""

_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>\n(\{.*?\})\n</tool_call>")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_DEEPEST_SCHEMA = 4  # references and unions that are followed, since a schema may refer to itself
_OPENS = re.compile(r'\{\s*"')


def parsed(text: str) -> Any:
    """The value of a text that is JSON and nothing else, but perhaps a code fence."""
    try:
        return json.loads(fenced[1] if (fenced := _FENCE.fullmatch(text.strip())) else text)
    except (ValueError, RecursionError):
        return NOT_JSON


def _fields(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each leaf with its path. 1 equals 1.0, and neither equals true or "1"."""
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(inner, (*path, key))
    else:
        yield path, value if type(value) in (int, float) else repr(value)


def same_json(prediction: str, answer: str) -> bool:
    return field_f1(prediction, answer) == 1


def field_f1(prediction: str, answer: str) -> float:
    values = parsed(prediction), parsed(answer)
    if values[1] is NOT_JSON:  # such as a refusal in words
        return float(prediction.strip() == answer.strip())
    if values[0] is NOT_JSON:
        return 0.0
    ours, theirs = (set(_fields(value)) for value in values)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def with_calls(content: str, calls: Sequence[Call]) -> str:
    """The one text that stands for a reply with calls, whatever its file's format."""
    tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [content, *tagged]))


def without_calls(reply: str) -> tuple[str, list[Call]]:
    """The reverse of `with_calls`."""
    calls = [call for text in _TAGGED.findall(reply) if (call := as_call(parsed(text)))]
    content = _TAGGED.sub("", reply).strip()
    return (content, calls) if calls and with_calls(content, calls) == reply else (reply, [])


def as_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    arguments = parsed(arguments) if isinstance(arguments, str) else arguments
    return {"name": value["name"], "arguments": arguments} if isinstance(arguments, dict) else None


def _types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """The names of the JSON types that a parameter's schema allows. Empty if it does not say."""
    if not isinstance(schema, Mapping) or depth > _DEEPEST_SCHEMA:
        return set()
    if declared := schema.get("type"):
        return {*map(str, declared if isinstance(declared, list) else [declared])}
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return {"string" if isinstance(value, str) else "null" if value is None else "other" for value in values}
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return _types(target, root, depth + 1)
    choices = (
        choice for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for choice in schema[key]
    )
    return {name for choice in choices for name in _types(choice, root, depth + 1)}


def _typed(text: str, name: str, parameters: Any) -> Any:
    """The value of an argument in XML, where a string has no quotes and a template may spell true as `True`."""
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    types = _types(properties.get(name), parameters) if isinstance(properties, Mapping) else set()
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    if (value := parsed(text)) is not NOT_JSON:
        return value
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    return text


def calls_in(text: str, schemas: Mapping[str, Any] = {}) -> list[Call]:
    """As models write them: JSON with a name and arguments, in any wrapping, or Qwen's XML.

    XML has no types, so they come from `schemas`, which holds each tool's `parameters` by its name.
    """
    calls: list[Call] = [
        {"name": name, "arguments": {key: _typed(raw, key, schemas.get(name)) for key, raw in _PARAMETER.findall(body)}}
        for name, body in _FUNCTION.findall(text)
    ]
    text = _FUNCTION.sub("", text)  # an argument that looks like a call is not one
    start, decoder = 0, json.JSONDecoder()
    while found := _OPENS.search(text, start):
        start = found.end()
        with suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, found.start())
            if call := as_call(value):
                calls, start = [*calls, call], end
    return calls


def _schemas_of(calls: Sequence[Call]) -> dict[str, Any]:
    """Schemas that allow just the arguments of these calls. A right answer has the types that its tool asks for."""
    schemas: dict[str, Any] = {call["name"]: {"properties": {}} for call in calls}
    for call in calls:
        for key, value in call["arguments"].items():
            schemas[call["name"]]["properties"].setdefault(key, {"enum": []})["enum"].append(value)
    return schemas


def same_calls(prediction: str, answer: str, arguments: bool = True) -> bool:
    """In any order. Where the answer has no call, any reply in words is right."""
    expected = calls_in(answer)
    ours, theirs = (
        Counter(frozenset(_fields(call if arguments else call["name"])) for call in calls)
        for calls in (calls_in(prediction, _schemas_of(expected)), expected)
    )
    return ours == theirs and (bool(theirs) or bool(prediction.strip()) and "<tool_call>" not in prediction)


def metric_for(answers: Sequence[str]) -> str | None:
    if 20 * sum("<tool_call>" in answer and bool(calls_in(answer)) for answer in answers) >= len(answers):
        return "tool_call"
    structured = sum(answer.startswith(("{", "[", "```")) and parsed(answer) is not NOT_JSON for answer in answers)
    return "json" if structured >= 0.8 * len(answers) else None


def details(metric: str, predictions: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
    """The parts of a score, each from 0 to 100."""
    parts: dict[str, dict[str, Any]] = {
        "json": {"parses": lambda ours, _: parsed(ours) is not NOT_JSON, "field_f1": field_f1, "exact": same_json},
        "tool_call": {"name": lambda ours, theirs: same_calls(ours, theirs, False), "exact": same_calls},
    }
    return {name: 100 * fmean(map(score, predictions, answers)) for name, score in parts.get(metric, {}).items()}
