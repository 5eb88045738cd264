"""What the worker produces for a request, and its conversion to OpenAI's responses and streamed chunks."""

import json
import time
import uuid
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from everlearn.metrics.tool_calls import Call
from everlearn.results import Prediction
from everlearn.serve.errors import APIError


class TextDelta(NamedTuple):
    """The next piece of one choice's text in a stream."""

    choice_index: int
    text: str


class TokenLogprob(NamedTuple):
    text: str
    logprob: float
    top_logprobs: list[tuple[str, float]]
    """The most likely tokens at this position, best first."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One of the `n` finished answers to a completion request."""

    text: str = ""
    """The text that has not been sent yet. That is the whole answer, unless it was streamed."""
    finish_reason: str = "stop"
    tool_calls: list[Call] = field(default_factory=list)
    refusal: str | None = None
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """The result of a request that succeeded. /v1/classify fills in `predictions`, and a completion the rest."""

    stage: int
    """The number of the stage that answered."""
    predictions: list[Prediction] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    """The response's `everlearn` object, except for its `stage`. It always has `task` and `abstained`."""


class ResponseBuilder:
    """Builds the response to one completion request, or all of its chunks, which share an id."""

    def __init__(self, is_chat: bool, model: str, include_usage: bool = False) -> None:
        self._is_chat, self._include_usage = is_chat, include_usage
        self._shared_fields = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._started_choices: set[int] = set()

    def response(self, output: RequestOutput) -> dict[str, Any]:
        choices = [
            self._choice(index, "message", {"role": "assistant"} | _message(choice), choice)
            for index, choice in enumerate(output.choices)
        ]
        return self._body("chat.completion", choices) | _usage(output) | _everlearn_object(output)

    def events(self, event: TextDelta | RequestOutput | APIError) -> str:
        """Return the part of the stream that tells of a job's event. An error is sent as the last chunk."""
        if isinstance(event, TextDelta):
            return f"data: {json.dumps(self.chunk(event.choice_index, {'content': event.text}))}\n\n"
        chunks = [event.body] if isinstance(event, APIError) else self.final_chunks(event)
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"

    def chunk(self, index: int, delta: dict[str, Any], finished: Choice | None = None) -> dict[str, Any]:
        """Return the next chunk of choice `index`. Its first chunk names the role, and its last one has `finished`."""
        role = {} if index in self._started_choices else {"role": "assistant"}
        self._started_choices.add(index)
        return self._body("chat.completion.chunk", [self._choice(index, "delta", role | delta, finished)])

    def final_chunks(self, output: RequestOutput) -> list[dict[str, Any]]:
        """Return the chunks that end a stream: whatever has not been sent yet, and each choice's finish reason."""
        chunks = []
        for index, choice in enumerate(output.choices):
            delta = _message(choice)
            for call_index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = call_index
            # The content gets its own chunk, since some clients read nothing but the finish reason from the last one.
            if any(delta.values()):
                chunks.append(self.chunk(index, delta))
            chunks.append(self.chunk(index, {"content": ""}, choice) | _everlearn_object(output))
        if self._include_usage:
            chunks.append(chunks[-1] | {"choices": []} | _usage(output))
        return chunks

    def _choice(self, index: int, chat_key: str, message: dict[str, Any], finished: Choice | None) -> dict[str, Any]:
        content = {chat_key: message} if self._is_chat else {"text": message["content"]}
        logprobs = None
        if finished and finished.logprobs is not None:
            logprobs = _chat_logprobs(finished.logprobs) if self._is_chat else _text_logprobs(finished.logprobs)
        finish_reason = finished.finish_reason if finished else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _body(self, chat_object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._shared_fields | {"object": chat_object if self._is_chat else "text_completion", "choices": choices}


def _message(choice: Choice) -> dict[str, Any]:
    message: dict[str, Any] = {"content": choice.text}
    if choice.tool_calls:
        message["tool_calls"] = [_tool_call(call) for call in choice.tool_calls]
    if choice.refusal:
        message["refusal"] = choice.refusal
    if not choice.text and (choice.tool_calls or choice.refusal):
        message["content"] = None
    return message


def _tool_call(call: Call) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}


def _chat_logprobs(tokens: list[TokenLogprob]) -> dict[str, Any]:
    def entry(text: str, logprob: float) -> dict[str, Any]:
        has_whole_characters = text != "" and "\ufffd" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if has_whole_characters else None}

    return {
        "content": [
            entry(token.text, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}
            for token in tokens
        ]
    }


def _text_logprobs(tokens: list[TokenLogprob]) -> dict[str, Any]:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        # Reversed, so that where two tokens have the same text, the more likely one is kept.
        "top_logprobs": [dict(reversed(token.top_logprobs)) for token in tokens],
        "text_offset": list(accumulate((len(token.text) for token in tokens), initial=0))[:-1],
    }


def _usage(output: RequestOutput) -> dict[str, Any]:
    counts = {"prompt_tokens": output.prompt_tokens, "completion_tokens": output.completion_tokens}
    return {"usage": counts | {"total_tokens": sum(counts.values())}}


def _everlearn_object(output: RequestOutput) -> dict[str, Any]:
    return {"everlearn": output.details | {"stage": output.stage}}
