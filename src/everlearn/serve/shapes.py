"""Answers in the shape that a request asks for: JSON, or calls of its tools."""

import json
import re
from typing import Any

from everlearn.data.task import label_set
from everlearn.errors import InputError
from everlearn.lm.requests import Request
from everlearn.metrics.tool_calls import Call, calls_in
from everlearn.models.decoding.schema import Grammar, Schema, matches_schema
from everlearn.models.tokens import ExampleTokenizer
from everlearn.serve.protocol import Ask, Chat, invalid
from everlearn.serve.replies import Choice

_MAY_OPEN_A_CALL = re.compile(r"[<{\[`]")
_OUT_OF_SCOPE = "The input is unlike every task that this learner was taught."


def grammar_for(ask: Ask, request: Request, tokens: ExampleTokenizer) -> Grammar | None:
    if not isinstance(ask, Chat) or request.decoding.labels or not (ask.must_call or ask.answer_schema is not None):
        return None
    name = "tool_choice" if ask.must_call else "response_format"
    if request.row.thinks:
        raise invalid(name, "This task reasons before it answers, which cannot be held to a schema. Leave it out.")
    tools = {name: tool.parameters for name, tool in ask.offered.items()}
    try:
        return Grammar(tokens, None if ask.must_call else ask.answer_schema, tools)
    except InputError as error:
        raise invalid(name, str(error)) from None


def before_calls(ask: Ask, text: str) -> str:
    """The words that are sure to be no part of a call."""
    return _MAY_OPEN_A_CALL.split(text, maxsplit=1)[0].rstrip() if isinstance(ask, Chat) and ask.offered else text


def words_of(ask: Ask, text: str) -> str:
    """The words before the calls of a finished answer. Where a tag opens the first call, they may hold brackets."""
    words, tag, _ = text.partition("<tool_call>")
    return words.rstrip() if tag and not calls_in(words) else before_calls(ask, text)


def calls_of(ask: Ask, text: str) -> list[Call]:
    """Of tools that were offered. A strict tool's arguments must follow its schema, or the text stays text."""
    if not (isinstance(ask, Chat) and (offered := ask.offered)):
        return []
    calls = calls_in(text, {name: tool.parameters for name, tool in offered.items()})
    for call in calls:
        if (tool := offered.get(call["name"])) is None:
            return []
        in_order = dict.fromkeys(key for key in tool.parameters.get("properties", ()) if key in call["arguments"])
        if tool.strict and not matches_schema(in_order | call["arguments"], tool.parameters):
            return []
    return calls if ask.parallel_tool_calls else calls[:1]


def as_text(label: str | list[str]) -> str:
    return label_set(label) if isinstance(label, list) else label


def labelled(ask: Ask, label: str | list[str], confidence: float | None, abstained: bool) -> Choice:
    """A label, or several, which is put into the JSON or the call that is asked for."""
    if not isinstance(ask, Chat) or not (ask.must_call or ask.answer_schema is not None):
        return Choice(text="?" if abstained else as_text(label))
    if abstained:
        return Choice(refusal=_OUT_OF_SCOPE)
    name = "tool_choice" if ask.must_call else "response_format"
    schemas = {key: tool.parameters for key, tool in ask.offered.items()} if ask.must_call else {"": ask.answer_schema}
    for tool, schema in schemas.items():
        try:
            value = _filled(schema or {}, label, confidence)
        except InputError as error:
            raise invalid(name, str(error)) from None
        if value is not None and tool:
            return Choice(calls=[{"name": tool, "arguments": value}], finish_reason="tool_calls")
        if value is not None:
            return Choice(text=json.dumps(value, ensure_ascii=False))
    raise invalid(
        name,
        f"The answer is the label {label!r}, which does not fit the schema. Give an object with one property that "
        "takes every label, and perhaps a number called confidence.",
    )


def _filled(schema: Schema, label: str | list[str], confidence: float | None) -> dict[str, Any] | None:
    properties = schema.get("properties")
    keys = [*properties] if isinstance(properties, dict) and properties else ["label"]
    for own in (key for key in keys if key != "confidence"):
        for given in [label, *label[:1] * (len(label) == 1)] if isinstance(label, list) else [label, [label]]:
            value = {
                key: given if key == own else round(confidence or 0, 4) for key in keys if key in (own, "confidence")
            }
            if matches_schema(value, schema):
                return value
    return None
