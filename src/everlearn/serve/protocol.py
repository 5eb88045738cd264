"""OpenAI's requests and errors."""

import logging
import traceback
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from everlearn.data.examples.chat import example_from_messages
from everlearn.data.indents import as_input
from everlearn.data.task import Example
from everlearn.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T", bound=BaseModel)
MOST_MESSAGES, MOST_INPUTS = 128, 256
# Parameters that are not implemented, and the value of each that asks for nothing. Many clients send those.
_NEUTRAL = {"best_of": 1, "logit_bias": {}, "echo": False, "suffix": "", "store": False}
# Clients send a reply back as they got it, with what they parsed from it.
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "parsed", "refusal")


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
    n: int = Field(1, ge=1, le=16)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    # A caller's own tags. They have no bearing on the answer, and are not kept.
    user: str | None = None
    metadata: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        """How many to give beside each token's log probability. None asks for no log probabilities."""
        return None


class Completion(Ask):
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class _Named(_Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    strict: bool | None = None


class Function(_Named):
    parameters: dict[str, Any] = {"type": "object", "properties": {}}

    def as_prompted(self) -> dict[str, Any]:
        return self.model_dump(exclude={"strict"}, exclude_unset=True, exclude_none=True)


class _Tool(_Strict):
    type: Literal["function"]
    function: Function


class _Schema(_Named):
    rules: dict[str, Any] = Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class Chat(Ask):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: _Format = _Format()
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("response_format")
    @classmethod
    def _has_its_schema(cls, given: _Format) -> _Format:
        if (given.type == "json_schema") != bool(given.json_schema):
            raise ValueError("give json_schema with the type of that name, and with no other")
        return given

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        given = self.response_format
        return None if given.type == "text" else given.json_schema.rules if given.json_schema else {"type": "object"}

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def offered(self) -> dict[str, Function]:
        """The tools that may be called, by name."""
        named = self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        return {one.name: one for one in functions if named in (None, one.name)}


class Classify(Ask):
    top: int | None = Field(None, ge=1)


def parse_classify(body: bytes) -> tuple[Classify, list[Example]]:
    given = {name: value for name, value in _object(body).items() if value is not None}
    texts = given.pop("input", None)
    texts = [texts] if isinstance(texts, str) else texts
    if not (isinstance(texts, list) and 1 <= len(texts) <= MOST_INPUTS and all(isinstance(one, str) for one in texts)):
        raise invalid("input", f"Give a text, or a list of 1 to {MOST_INPUTS} texts.")
    if others := [name for name in given if name not in ("model", "top", "user")]:
        raise _unsupported(others[0])
    return _validated(Classify, given), [Example(as_input(text)) for text in texts]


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
        name = ".".join(map(str, problem["loc"][:1] if problem["loc"][0] == "tool_choice" else problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise _unsupported(name) from None
        raise invalid(name, f"{problem['msg']}.") from None


def parse(body: bytes, chat: bool, most_tokens: int) -> tuple[Ask, list[Example]]:
    given = {name: value for name, value in _object(body).items() if value not in (None, _NEUTRAL.get(name))}
    said = given.pop("messages" if chat else "prompt", None)
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if (newer := given.pop("max_completion_tokens", None)) is not None:
        given.setdefault("max_tokens", newer)
        if given["max_tokens"] != newer:
            raise invalid("max_tokens", "It differs from max_completion_tokens. Give only one of them.")
    if not chat and given.get("logprobs") is False:
        del given["logprobs"]
    ask: Ask = _validated(Chat if chat else Completion, given)
    ask.max_tokens = ask.max_tokens and min(ask.max_tokens, most_tokens)
    return ask, [_chat(said, ask) if isinstance(ask, Chat) else _prompt(said)]


def _chat(messages: Any, ask: Chat) -> Example:
    if not isinstance(messages, list) or not 1 <= len(messages) <= MOST_MESSAGES:
        raise invalid("messages", f"Give a list of 1 to {MOST_MESSAGES} messages.")
    if ask.top_logprobs and not ask.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")
    if ask.must_call and not ask.offered:
        raise invalid("tool_choice", "It asks for a tool that is not among tools.")
    tools = [] if ask.tool_choice == "none" else [tool.function.as_prompted() for tool in ask.tools]
    example = example_from_messages(messages, need_answer=False, tools=tools)
    for index, message in enumerate(messages):
        if others := [key for key, value in message.items() if value and key not in _MESSAGE_KEYS]:
            raise _unsupported(f"messages.{index}.{others[0]}")
    # In a data file, a closing reply is the answer.
    if str(messages[-1].get("role")).strip().lower() not in ("user", "tool"):
        raise invalid("messages", "The last must be a user's or a tool's: the server cannot continue a reply.")
    return example


def _prompt(prompt: Any) -> Example:
    text = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if not isinstance(text, str):
        raise invalid("prompt", "Give one text. Requests that arrive together are batched.")
    return Example(as_input(text))


def invalid(name: str, problem: str) -> Refusal:
    return Refusal(400, "invalid_value", f"Invalid {name}. {problem}", name)


def _unsupported(name: str) -> Refusal:
    return Refusal(400, "unsupported_parameter", f"This server cannot honour {name}. Leave it out.", name)
