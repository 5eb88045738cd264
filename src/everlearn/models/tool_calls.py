"""Reading tool calls that a model marks with special tokens, through Transformers' response parser.

Calls that are JSON or Qwen's XML can be read from plain text, by `metrics.tool_calls.calls_in`.
"""

import json
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response

from everlearn.metrics.tool_calls import as_call, with_calls

ResponseTemplate = dict[str, Any]
"""Transformers' description of the parts of a reply. Few tokenizers ship one, so those below stand in."""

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
BETWEEN_PARTS = {"mistral": "", "gemma4": "", "harmony": "<|end|><|start|>assistant"}
"""What separates a reply's words and calls, where a template writes only one at a time. The default is a newline."""


def read_reply(text: str, template: ResponseTemplate, prompt: str, tools: str, finished: bool) -> str:
    """The reply's words and calls as `with_calls` writes them, or only its words so far if it is not `finished`."""
    fields = template["fields"]
    unparsed = {"content": "text", "content_args": {}, "transform": "{content}", "transform_each": False}
    parser = ResponseParser(template | {"fields": fields | {"tool_calls": fields["tool_calls"] | unparsed}}, prompt)
    events = parser.feed(text) + (parser.finalize()[1] if finished else [])
    words, written_calls = (
        "".join(event["text"] for event in events if event["type"] == "region_chunk" and event["field"] == field)
        for field in ("content", "tool_calls")
    )
    if not (finished and written_calls):
        return words
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        message = parse_response(text, template, prefix=prompt, tools=json.loads(tools))
        calls = [as_call(call["function"]) for call in message["tool_calls"]]
        if all(calls):
            return with_calls(words.rstrip(), [*filter(None, calls)])
    return f"{words}\n<tool_call>\n{written_calls}"  # a broken call is shown as text, and never counts as plain words
