"""Parsing tool calls that a model marks with special tokens, using Transformers' response parser.

Calls that are JSON or Qwen's XML can be read from plain text, by `metrics.tool_calls.calls_in`.
"""

import json
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response

from everlearn.metrics.tool_calls import as_call, with_calls

ResponseTemplate = dict[str, Any]
"""Transformers' description of the parts of a reply. Few tokenizers ship one, so common ones are defined here."""

_NAME = r"(?P<name>[\w.-]+)"
_CALL = {
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


def _response_template(**fields: dict[str, Any]) -> ResponseTemplate:
    return {"start_anchor_pattern": r"\Z", "fields": fields}  # no part of the prompt belongs to the reply


RESPONSE_TEMPLATES = {
    "mistral": _response_template(
        reasoning_content={"open": "[THINK]", "close": "[/THINK]"},
        tool_calls=_CALL
        | {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
        },
        content={},
    ),
    "gemma4": _response_template(
        reasoning_content={"open": "<|channel>", "close": "<channel|>"},
        tool_calls=_CALL
        | {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        content={"close": "<|tool_response>"},
    ),
    # gpt-oss. A reply is a series of messages, each with a header that names its channel and any tool.
    "harmony": _response_template(
        reasoning_content={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        tool_calls=_CALL
        | {
            "open_pattern": rf"(?:<\|channel\|>\w+)? to=functions\.{_NAME}.*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
        },
        content={"close_pattern": r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>"},
    ),
}
PART_SEPARATORS = {"mistral": "", "gemma4": "", "harmony": "<|end|><|start|>assistant"}
"""What goes between a reply's text and each call, if the template writes one per turn. The default is a newline."""


def read_reply(text: str, template: ResponseTemplate, prompt: str, tools: str, finished: bool) -> str:
    """Convert a reply to the format of `with_calls`. If it is not `finished`, return only its text so far."""
    # First split the reply into regions without parsing the calls, which may be incomplete or malformed.
    fields = template["fields"]
    unparsed = {"content": "text", "content_args": {}, "transform": "{content}", "transform_each": False}
    parser = ResponseParser(template | {"fields": fields | {"tool_calls": fields["tool_calls"] | unparsed}}, prompt)
    events = parser.feed(text) + (parser.finalize()[1] if finished else [])
    content, raw_calls = (
        "".join(event["text"] for event in events if event["type"] == "region_chunk" and event["field"] == field)
        for field in ("content", "tool_calls")
    )
    if not (finished and raw_calls):
        return content
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        message = parse_response(text, template, prefix=prompt, tools=json.loads(tools))
        calls = [as_call(call["function"]) for call in message["tool_calls"]]
        if all(calls):
            return with_calls(content.rstrip(), [*filter(None, calls)])
    # A malformed call is shown under an unclosed tag, so that it is never mistaken for an ordinary answer.
    return f"{content}\n<tool_call>\n{raw_calls}"
