"""OpenAI's requests, responses and errors."""

import logging
import time
import traceback
import uuid
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from everlearn.data.chat import example_from_messages
from everlearn.data.table import as_text
from everlearn.data.task import Example
from everlearn.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T", bound=BaseModel)
MOST_MESSAGES, MOST_INPUTS = 128, 256
# Parameters that are not implemented, and the value of each that asks for nothing. Many clients send those.
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "echo": False,
    "suffix": "",
    "store": False,
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}


class Refusal(Exception):
    """An HTTP error. Its message may quote the request, so it goes to the client and never to a log."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return cls(400, "invalid_input", str(error))
        name, frame = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1]
        # Not the error's own message, which may quote the request.
        log.error("A request failed with %s at %s, line %s.", name, frame.filename, frame.lineno)
        return cls(500, "internal_error", f"The server failed on this request with {name}.")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Ask(_Strict):
    """What the two kinds of completion share."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=4)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None
    """A caller's own tag. It has no bearing on the answer, and is not kept."""


class Classify(Ask):
    top: int | None = Field(None, ge=1)


def parse_classify(body: bytes) -> tuple[Classify, list[Example]]:
    given = {name: value for name, value in _object(body).items() if value is not None}
    texts = given.pop("input", None)
    texts = [texts] if isinstance(texts, str) else texts
    if not (isinstance(texts, list) and 1 <= len(texts) <= MOST_INPUTS and all(isinstance(one, str) for one in texts)):
        raise _invalid("input", f"Give a text, or a list of 1 to {MOST_INPUTS} texts.")
    if others := [name for name in given if name not in ("model", "top", "user")]:
        raise _unsupported(others[0])
    return _validated(Classify, given), [Example(as_text(text)) for text in texts]


def _object(body: bytes) -> dict[str, Any]:
    try:
        given = from_json(body)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise Refusal(400, "invalid_json", "The body must be one JSON object, in UTF-8.")
    return given


def _validated(kind: type[T], given: dict[str, Any]) -> T:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise _unsupported(name) from None
        raise _invalid(name, f"{problem['msg']}.") from None


def parse(body: bytes, chat: bool, most_tokens: int) -> tuple[Ask, list[Example]]:
    given = {name: value for name, value in _object(body).items() if not _asks_nothing(name, value)}
    example = _chat(given.pop("messages", None)) if chat else _prompt(given.pop("prompt", None))
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if (newer := given.pop("max_completion_tokens", None)) is not None:
        given.setdefault("max_tokens", newer)
        if given["max_tokens"] != newer:
            raise _invalid("max_tokens", "It differs from max_completion_tokens. Give only one of them.")
    ask = _validated(Ask, given)
    if ask.max_tokens and ask.max_tokens > most_tokens:
        raise _invalid("max_tokens", f"This server allows at most {most_tokens}.")
    return ask, [example]


def _asks_nothing(name: str, value: Any) -> bool:
    if name == "logprobs":  # 0 equals False, but asks for the chosen tokens' own
        return value is None or value is False
    return value is None or value == _NEUTRAL.get(name)


def _chat(messages: Any) -> Example:
    if not isinstance(messages, list) or not 1 <= len(messages) <= MOST_MESSAGES:
        raise _invalid("messages", f"Give a list of 1 to {MOST_MESSAGES} messages.")
    example = example_from_messages(messages, need_answer=False)
    for index, message in enumerate(messages):
        if others := [key for key, value in message.items() if value and key not in ("role", "content")]:
            raise _unsupported(f"messages.{index}.{others[0]}")
    if str(messages[-1].get("role")).strip().lower() != "user":  # in a data file, a closing reply is the answer
        raise _invalid("messages", "The last must be a user's: the server cannot continue a reply.")
    return example


def _prompt(prompt: Any) -> Example:
    text = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if not isinstance(text, str):
        raise _invalid("prompt", "Give one text. Requests that arrive together are batched.")
    return Example(as_text(text))


def _invalid(name: str, problem: str) -> Refusal:
    return Refusal(400, "invalid_value", f"Invalid {name}. {problem}", name)


def _unsupported(name: str) -> Refusal:
    return Refusal(400, "unsupported_parameter", f"This server cannot honour {name}. Leave it out.", name)


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    """What has not been sent yet: all of the answer, unless it is streamed."""
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    facts: dict[str, Any]
    """A response's `everlearn` object."""


class Reply:
    """The response to one request, whole or in chunks."""

    def __init__(self, chat: bool, model: str) -> None:
        self.chat = chat
        self.head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._role = {"role": "assistant"}

    def whole(self, result: Result) -> dict[str, Any]:
        said = {"message": self._role | {"content": result.text}} if self.chat else {"text": result.text}
        body = self._body("chat.completion", said, result.finish_reason)
        return body | {"usage": _usage(result), "everlearn": result.facts}

    def chunk(self, text: str, finish_reason: str | None = None) -> dict[str, Any]:
        said = {"delta": self._role | {"content": text}} if self.chat else {"text": text}
        self._role = {}  # only the first chunk has it
        return self._body("chat.completion.chunk", said, finish_reason)

    def last_chunks(self, result: Result, with_usage: bool) -> list[dict[str, Any]]:
        # Some clients read no text from the chunk that finishes.
        chunks = [self.chunk(result.text)] if result.text else []
        chunks.append(self.chunk("", result.finish_reason) | {"everlearn": result.facts})
        return [*chunks, chunks[-1] | {"choices": [], "usage": _usage(result)}] if with_usage else chunks

    def _body(self, chat_kind: str, said: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}
        return self.head | {"object": chat_kind if self.chat else "text_completion", "choices": [choice]}


def _usage(result: Result) -> dict[str, int]:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": result.completion_tokens,
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
