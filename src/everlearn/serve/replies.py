"""OpenAI's responses, whole and in chunks."""

import json
import time
import uuid
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from everlearn.metrics.tool_calls import Call


class Piece(NamedTuple):
    """Of a streamed answer."""

    choice: int
    text: str


class Token(NamedTuple):
    text: str
    logprob: float
    likeliest: list[tuple[str, float]]


@dataclass(frozen=True, kw_only=True)
class Choice:
    text: str = ""
    """What has not been sent yet: all of the answer, unless it is streamed."""
    finish_reason: str = "stop"
    calls: list[Call] = field(default_factory=list)
    refusal: str | None = None
    logprobs: list[Token] | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    choices: list[Choice] = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    facts: dict[str, Any]
    """A response's `everlearn` object."""


class Reply:
    """The response to one request."""

    def __init__(self, chat: bool, model: str) -> None:
        self.chat = chat
        self.head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()

    def whole(self, result: Result) -> dict[str, Any]:
        choices = [
            self._choice(index, "message", {"role": "assistant"} | _message(one), one)
            for index, one in enumerate(result.choices)
        ]
        return self._body("chat.completion", choices) | {"usage": _usage(result), "everlearn": result.facts}

    def chunk(self, index: int, delta: dict[str, Any], ending: Choice | None = None) -> dict[str, Any]:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return self._body("chat.completion.chunk", [self._choice(index, "delta", role | delta, ending)])

    def last_chunks(self, result: Result, with_usage: bool) -> list[dict[str, Any]]:
        chunks = []
        for index, one in enumerate(result.choices):
            delta = _message(one)
            for place, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = place
            # Some clients read nothing but the reason from the chunk that finishes.
            chunks += [self.chunk(index, delta)] if any(delta.values()) else []
            chunks.append(self.chunk(index, {"content": ""}, one) | {"everlearn": result.facts})
        return [*chunks, chunks[-1] | {"choices": [], "usage": _usage(result)}] if with_usage else chunks

    def _choice(self, index: int, key: str, message: dict[str, Any], ending: Choice | None) -> dict[str, Any]:
        said = {key: message} if self.chat else {"text": message["content"]}
        tokens = ending.logprobs if ending else None
        logprobs = None if tokens is None else _chat_logprobs(tokens) if self.chat else _text_logprobs(tokens)
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": ending and ending.finish_reason}

    def _body(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self.head | {"object": chat_kind if self.chat else "text_completion", "choices": choices}


def _message(choice: Choice) -> dict[str, Any]:
    calls = [
        {
            "id": f"call_{uuid.uuid4().hex}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
        }
        for call in choice.calls
    ]
    more = {key: value for key, value in (("tool_calls", calls), ("refusal", choice.refusal)) if value}
    return {"content": choice.text or (None if more else "")} | more


def _chat_logprobs(tokens: list[Token]) -> dict[str, Any]:
    def entry(text: str, logprob: float) -> dict[str, Any]:
        whole = text and "\ufffd" not in text
        return {"token": text, "logprob": logprob, "bytes": [*text.encode()] if whole else None}

    return {
        "content": [
            entry(one.text, one.logprob) | {"top_logprobs": [entry(*other) for other in one.likeliest]}
            for one in tokens
        ]
    }


def _text_logprobs(tokens: list[Token]) -> dict[str, Any]:
    return {
        "tokens": [one.text for one in tokens],
        "token_logprobs": [one.logprob for one in tokens],
        "top_logprobs": [dict(reversed(one.likeliest)) for one in tokens],  # of two that read alike, the likelier
        "text_offset": [*accumulate((len(one.text) for one in tokens), initial=0)][:-1],
    }


def _usage(result: Result) -> dict[str, int]:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": result.completion_tokens,
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
