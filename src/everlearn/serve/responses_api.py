"""OpenAI's Responses API, as a translation to and from a chat completion. Nothing is stored between requests."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from everlearn.data.task import Example
from everlearn.serve.errors import APIError, invalid_value, unsupported_parameter
from everlearn.serve.protocol import IGNORED_PARAMETERS, BaseRequest, parse_completion_fields, parse_json_object
from everlearn.serve.responses import RequestOutput, TextDelta

Json = dict[str, Any]

_SAME_NAMES = ("model", "temperature", "top_p", "stream", "stream_options", "parallel_tool_calls", "user", "metadata")
# Parameters that are not implemented, each with the values that ask for nothing.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "top_logprobs": (0,),
    "reasoning": ({}, {"effort": "none"}),
    "include": ([], ["reasoning.encrypted_content"]),
    "truncation": ("auto", "disabled"),
}
_NAMES_IN_CHAT = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


def parse_response_request(body: bytes, max_new_tokens: int) -> tuple[BaseRequest, list[Example]]:
    fields = {
        name: value
        for name, value in parse_json_object(body).items()
        if value is not None and value not in _NO_OP_VALUES.get(name, ()) and name not in IGNORED_PARAMETERS
    }
    if "previous_response_id" in fields:
        message = "This server stores no responses. Send the whole conversation as input."
        raise APIError(400, "unsupported_parameter", message, "previous_response_id")
    chat = {name: fields.pop(name) for name in _SAME_NAMES if name in fields}
    chat["max_tokens"] = fields.pop("max_output_tokens", None)
    instructions = [{"role": "system", "content": fields.pop("instructions")}] if "instructions" in fields else []
    for name, translate in (("input", _messages), ("tools", _tools), ("tool_choice", _tool_choice), ("text", _format)):
        if name in fields:
            try:
                chat |= translate(fields.pop(name))
            except (KeyError, TypeError, AttributeError):
                raise invalid_value(name, "It lacks a field, or has one of the wrong type.") from None
    for name in fields:
        raise unsupported_parameter(name)
    chat["messages"] = [*instructions, *chat.get("messages", ())]
    try:
        return parse_completion_fields(chat, is_chat=True, max_new_tokens=max_new_tokens)
    except APIError as error:
        raise error.renamed(_NAMES_IN_CHAT) from None


def _messages(items: Any) -> Json:
    messages: list[Json] = []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type", "message"):
            case "message":
                messages.append({"role": item["role"], "content": _text(item["content"])})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": None})
                function = {"name": item["name"], "arguments": item["arguments"]}
                call = {"id": item["call_id"], "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _text(item["output"])})
            case _:
                raise invalid_value("input", "Give only messages, function calls and their outputs.")
    return {"messages": messages}


def _text(content: Any) -> Any:
    """Rename the parts of text. The chat reader rejects any other part, such as an image."""
    if not isinstance(content, list):
        return content
    return [
        {"type": "text", "text": part["text"]} if part["type"] in ("input_text", "output_text") else part
        for part in content
    ]


def _function(tool: Json) -> Json:
    if tool["type"] != "function":
        raise invalid_value("tools", "This server runs no tools of its own. Give only functions.")
    return {
        "type": "function",
        "function": {key: value for key, value in tool.items() if key != "type" and value is not None},
    }


def _tools(tools: Any) -> Json:
    return {"tools": list(map(_function, tools))}


def _tool_choice(choice: Any) -> Json:
    if isinstance(choice, str):
        return {"tool_choice": choice}
    if choice["type"] != "allowed_tools":
        return {"tool_choice": _function(choice)}
    return {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": choice["mode"], **_tools(choice["tools"])}}
    }


def _format(text: Any) -> Json:
    definition = dict(text.get("format") or {"type": "text"})
    kind = definition.pop("type")
    response_format = {"type": kind, "json_schema": definition} if kind == "json_schema" else {"type": kind}
    return {"response_format": response_format, "verbosity": text.get("verbosity")}


class ResponseObjectBuilder:
    """Builds the response to one request, or the server-sent events that lead up to it."""

    def __init__(self, model: str) -> None:
        self._header = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }
        self._message_id, self._sequence_numbers = f"msg_{uuid.uuid4().hex}", itertools.count()
        self._has_begun, self._streamed = False, ""

    def response(self, output: RequestOutput) -> Json:
        [choice] = output.choices
        text, is_cut = self._streamed + choice.text, choice.finish_reason == "length"
        items = []
        if text or not choice.tool_calls:
            part = {"type": "refusal", "refusal": choice.refusal} if choice.refusal else _text_part(text)
            items.append(self._message("incomplete" if is_cut else "completed", [part]))
        for call in choice.tool_calls:
            ids = {"id": f"fc_{uuid.uuid4().hex}", "call_id": f"call_{uuid.uuid4().hex}"}
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
            items.append({"type": "function_call", "status": "completed", **ids, **function})
        return self._header | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": items,
            "usage": {
                "input_tokens": output.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": output.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": output.prompt_tokens + output.completion_tokens,
            },
            "everlearn": output.details | {"stage": output.stage},
        }

    def events(self, event: TextDelta | RequestOutput | APIError) -> str:
        """Return the part of the stream that tells of a job's event."""
        lines = []
        for kind, fields in self._events(event):
            body = {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
            lines.append(f"event: {kind}\ndata: {json.dumps(body)}\n\n")
        return "".join(lines)

    def _events(self, event: TextDelta | RequestOutput | APIError) -> Iterator[tuple[str, Json]]:
        if not self._has_begun:
            self._has_begun, empty = True, {"response": self._header | {"status": "in_progress", "output": []}}
            yield from (("response.created", empty), ("response.in_progress", empty))
        if isinstance(event, APIError):
            yield "error", {key: event.body["error"][key] for key in ("code", "message", "param")} | event.body
        elif isinstance(event, TextDelta):
            yield from self._text_events(event.text)
        else:
            response = self.response(event)
            for index, item in enumerate(response["output"]):
                is_message = item["type"] == "message"
                yield from (
                    self._end_of_message(item, event.choices[0].text) if is_message else _call_events(item, index)
                )
                yield "response.output_item.done", {"output_index": index, "item": item}
            yield f"response.{response['status']}", {"response": response}

    def _text_events(self, text: str) -> Iterator[tuple[str, Json]]:
        if text and not self._streamed:
            yield from self._start_of_message(_text_part(""))
        if text:
            self._streamed += text
            yield "response.output_text.delta", self._place | {"delta": text, "logprobs": []}

    def _start_of_message(self, part: Json) -> Iterator[tuple[str, Json]]:
        yield "response.output_item.added", {"output_index": 0, "item": self._message("in_progress", [])}
        yield "response.content_part.added", self._place | {"part": part}

    def _end_of_message(self, item: Json, unsent_text: str) -> Iterator[tuple[str, Json]]:
        [part] = item["content"]
        if part.get("text"):
            yield from self._text_events(unsent_text)
        else:
            yield from self._start_of_message(part)
        if "refusal" in part:
            yield "response.refusal.done", self._place | {"refusal": part["refusal"]}
        else:
            yield "response.output_text.done", self._place | {"text": part["text"], "logprobs": []}
        yield "response.content_part.done", self._place | {"part": part}

    @property
    def _place(self) -> Json:
        return {"item_id": self._message_id, "output_index": 0, "content_index": 0}

    def _message(self, status: str, content: list[Json]) -> Json:
        return {"id": self._message_id, "type": "message", "role": "assistant", "status": status, "content": content}


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _call_events(item: Json, index: int) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"], "output_index": index}
    yield (
        "response.output_item.added",
        {"output_index": index, "item": item | {"arguments": "", "status": "in_progress"}},
    )
    yield "response.function_call_arguments.delta", place | {"delta": item["arguments"]}
    yield "response.function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
