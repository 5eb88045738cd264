"""Answers that have a structure: JSON for `response_format`, and tool calls."""

import json
import re
from typing import Any

from everlearn.data.task import label_set
from everlearn.errors import InputError
from everlearn.lm.requests import Request
from everlearn.metrics.tool_calls import Call, calls_in
from everlearn.models.decoding.schema import Grammar, Schema, matches_schema
from everlearn.models.tokens import ExampleTokenizer
from everlearn.serve.errors import invalid_value
from everlearn.serve.protocol import BaseRequest, ChatCompletionRequest
from everlearn.serve.responses import Choice

_POSSIBLE_CALL_START = re.compile(r"[<{\[`]")
_OUT_OF_SCOPE = "The input is unlike every task that this learner was taught."


def build_grammar(request: BaseRequest, prompt: Request, tokenizer: ExampleTokenizer) -> Grammar | None:
    """Return the grammar that free text must follow, if any. A label needs none, since `label_choice` wraps it.

    `request` is the client's body, and `prompt` is its input as encoded for the model.
    """
    if not isinstance(request, ChatCompletionRequest) or request.constraint_param is None or prompt.decoding.labels:
        return None
    if prompt.row.thinks:
        problem = "This task reasons before it answers, and reasoning cannot follow a schema. Leave it out."
        raise invalid_value(request.constraint_param, problem)
    schema = None if request.requires_tool_call else request.response_schema
    try:
        return Grammar(tokenizer, schema, _tool_schemas(request))
    except InputError as error:
        raise invalid_value(request.constraint_param, str(error)) from None


def text_before_possible_call(request: BaseRequest, text: str) -> str:
    """Return the start of an unfinished answer, up to the first character that could open a tool call."""
    if isinstance(request, ChatCompletionRequest) and request.allowed_tools:
        return _POSSIBLE_CALL_START.split(text, maxsplit=1)[0].rstrip()
    return text


def text_before_calls(request: BaseRequest, text: str) -> str:
    """Return the text before a finished answer's calls. Brackets before a `<tool_call>` tag count as text."""
    before_tag, tag, _ = text.partition("<tool_call>")
    if tag and not calls_in(before_tag):
        return before_tag.rstrip()
    return text_before_possible_call(request, text)


def parse_tool_calls(request: BaseRequest, text: str) -> list[Call]:
    """Return the tool calls in an answer.

    If any call names a tool that is not allowed, or breaks a strict tool's schema, return none: the answer stays text.
    """
    if not isinstance(request, ChatCompletionRequest) or not request.allowed_tools:
        return []
    calls, tools = calls_in(text, _tool_schemas(request)), request.allowed_tools
    for call in calls:
        if (tool := tools.get(call["name"])) is None:
            return []
        # `matches_schema` accepts properties only in the schema's order.
        key_order = dict.fromkeys(key for key in tool.parameters.get("properties", ()) if key in call["arguments"])
        if tool.strict and not matches_schema(key_order | call["arguments"], tool.parameters):
            return []
    return calls if request.parallel_tool_calls else calls[:1]


def label_text(label: str | list[str]) -> str:
    """Return a label as a completion's text. A multilabel prediction becomes a JSON list."""
    return label_set(label) if isinstance(label, list) else label


def label_choice(request: BaseRequest, label: str | list[str], confidence: float | None, abstained: bool) -> Choice:
    """Return a predicted label as plain text, or inside the JSON object or tool call that the request asks for."""
    if not isinstance(request, ChatCompletionRequest) or request.constraint_param is None:
        return Choice(text="?" if abstained else label_text(label))
    if abstained:
        return Choice(refusal=_OUT_OF_SCOPE)
    try:
        if request.requires_tool_call:
            for name, schema in _tool_schemas(request).items():
                if arguments := _label_as_object(schema, label, confidence):
                    return Choice(tool_calls=[{"name": name, "arguments": arguments}], finish_reason="tool_calls")
        elif value := _label_as_object(request.response_schema or {}, label, confidence):
            return Choice(text=json.dumps(value, ensure_ascii=False))
    except InputError as error:
        raise invalid_value(request.constraint_param, str(error)) from None
    raise invalid_value(
        request.constraint_param,
        f"The answer is the label {label!r}, which does not fit the schema. Give an object with one property that "
        "takes every label, and perhaps a number called confidence.",
    )


def _tool_schemas(request: ChatCompletionRequest) -> dict[str, Schema]:
    return {name: tool.parameters for name, tool in request.allowed_tools.items()}


def _label_as_object(schema: Schema, label: str | list[str], confidence: float | None) -> dict[str, Any] | None:
    """Put the label in the first property that accepts it, and fill in any `confidence`. Return None if none fits."""
    properties = schema.get("properties")
    keys = list(properties) if isinstance(properties, dict) and properties else ["label"]
    # A single label may fill either a string or a list.
    forms: list[str | list[str]] = [label]
    if isinstance(label, str):
        forms.append([label])
    elif len(label) == 1:
        forms.append(label[0])
    for label_key in keys:
        if label_key == "confidence":
            continue
        for form in forms:
            values = {label_key: form, "confidence": round(confidence or 0, 4)}
            candidate = {key: values[key] for key in keys if key in values}
            if matches_schema(candidate, schema):
                return candidate
    return None
