"""The request bodies of OpenAI's API and of /v1/classify, and the functions that parse them."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from everlearn.data.examples.chat import example_from_messages
from everlearn.data.indents import as_input
from everlearn.data.task import Example
from everlearn.serve.errors import APIError, invalid_value, unsupported_parameter

T = TypeVar("T", bound=BaseModel)
_MAX_MESSAGES, _MAX_INPUTS = 128, 256
# Parameters that are not implemented, each with the value that turns it off. Many clients send those values.
_NO_OP_VALUES = {
    "best_of": 1,
    "logit_bias": {},
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
    "reasoning_effort": "none",
    "verbosity": "medium",
}
IGNORED_PARAMETERS = frozenset(
    ("store", "service_tier", "safety_identifier", "prediction")
    + ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
)
"""They concern OpenAI's storage, billing, monitoring or speed, and cannot change an answer."""
# The keys allowed in a message. Clients send an earlier reply back whole, with its `parsed` and `refusal`.
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "parsed", "refusal")


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _StreamOptions(_StrictModel):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # ignored: it only pads the events


class BaseRequest(_StrictModel):
    """The parameters that all requests share. The input itself is parsed separately, into `Example`s."""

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
    # The client's own tags. They do not affect the answer, and are not kept.
    user: str | None = None
    metadata: dict[str, Any] = {}

    @property
    def num_logprobs(self) -> int | None:
        """How many alternatives to list beside each token's log probability. None means no log probabilities."""
        return None

    @property
    def num_top_labels(self) -> int | None:
        """How many of the most likely labels a classifier must return. A completion lists them as alternatives."""
        return self.num_logprobs


class CompletionRequest(BaseRequest):
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs


class _Definition(_StrictModel):
    name: str = Field(min_length=1)
    description: str | None = None
    strict: bool | None = None


class FunctionDefinition(_Definition):
    parameters: dict[str, Any] = {"type": "object", "properties": {}}

    def for_prompt(self) -> dict[str, Any]:
        """Return the definition as the model sees it: the fields that the client sent, except for `strict`."""
        return self.model_dump(exclude={"strict"}, exclude_unset=True, exclude_none=True)


class _Tool(_StrictModel):
    type: Literal["function"]
    function: FunctionDefinition


class _AllowedTools(_StrictModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedToolsChoice(_StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _SchemaDefinition(_Definition):
    schema_: dict[str, Any] = Field(alias="schema")  # BaseModel already has a method called `schema`


class _ResponseFormat(_StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _SchemaDefinition | None = None


class ChatCompletionRequest(BaseRequest):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: _ResponseFormat = _ResponseFormat()
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True

    @field_validator("response_format")
    @classmethod
    def _check_response_format(cls, response_format: _ResponseFormat) -> _ResponseFormat:
        if (response_format.type == "json_schema") != bool(response_format.json_schema):
            raise ValueError('give the field json_schema if, and only if, the type is "json_schema"')
        return response_format

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def response_schema(self) -> dict[str, Any] | None:
        """The JSON schema that `response_format` asks for, or None for plain text."""
        if self.response_format.type == "text":
            return None
        definition = self.response_format.json_schema
        return definition.schema_ if definition else {"type": "object"}

    @property
    def requires_tool_call(self) -> bool:
        if isinstance(self.tool_choice, _AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("none", "auto")

    @property
    def constraint_param(self) -> str | None:
        """The name of the parameter that forces a structure on the answer, or None if the answer may be any text."""
        if self.requires_tool_call:
            return "tool_choice"
        return None if self.response_schema is None else "response_format"

    @property
    def allowed_tools(self) -> dict[str, FunctionDefinition]:
        """The tools that `tool_choice` lets the model call, by name."""
        if self.tool_choice == "none":
            return {}
        chosen = [self.tool_choice] if isinstance(self.tool_choice, _Tool) else self.tools
        if isinstance(self.tool_choice, _AllowedToolsChoice):
            chosen = self.tool_choice.allowed_tools.tools
        names = {tool.function.name for tool in chosen}
        return {tool.function.name: tool.function for tool in self.tools if tool.function.name in names}


class ClassifyRequest(BaseRequest):
    top: int | None = Field(None, ge=1)

    @property
    def num_top_labels(self) -> int | None:
        return self.top


def parse_classify(body: bytes) -> tuple[ClassifyRequest, list[Example]]:
    """Parse the body of /v1/classify into its parameters and its inputs."""
    fields = {name: value for name, value in parse_json_object(body).items() if value is not None}
    texts = fields.pop("input", None)
    if isinstance(texts, str):
        texts = [texts]
    is_text_list = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
    if not (is_text_list and 1 <= len(texts) <= _MAX_INPUTS):
        raise invalid_value("input", f"Give a text, or a list of 1 to {_MAX_INPUTS} texts.")
    for name in fields:
        if name not in ("model", "top", "user"):
            raise unsupported_parameter(name)
    return _validate(ClassifyRequest, fields), [Example(as_input(text)) for text in texts]


def parse_completion(body: bytes, is_chat: bool, max_new_tokens: int) -> tuple[BaseRequest, list[Example]]:
    """Parse the body of a chat or text completion into its parameters and its one input.

    `max_tokens` is lowered to `max_new_tokens`, the server's limit.
    """
    return parse_completion_fields(parse_json_object(body), is_chat, max_new_tokens)


def parse_completion_fields(
    fields: dict[str, Any], is_chat: bool, max_new_tokens: int
) -> tuple[BaseRequest, list[Example]]:
    fields = {
        name: value
        for name, value in fields.items()
        if value not in (None, _NO_OP_VALUES.get(name)) and name not in IGNORED_PARAMETERS
    }
    prompt = fields.pop("messages" if is_chat else "prompt", None)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if (max_completion_tokens := fields.pop("max_completion_tokens", None)) is not None:
        fields.setdefault("max_tokens", max_completion_tokens)
        if fields["max_tokens"] != max_completion_tokens:
            raise invalid_value("max_tokens", "It differs from max_completion_tokens. Give only one of them.")
    if not is_chat and fields.get("logprobs") is False:  # here it is a count, but false is accepted as "off"
        del fields["logprobs"]
    request: BaseRequest = _validate(ChatCompletionRequest if is_chat else CompletionRequest, fields)
    if request.max_tokens is not None:
        request.max_tokens = min(request.max_tokens, max_new_tokens)
    if isinstance(request, ChatCompletionRequest):
        return request, [_parse_messages(prompt, request)]
    return request, [_parse_prompt(prompt)]


def parse_json_object(body: bytes) -> dict[str, Any]:
    try:
        value = from_json(body)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise APIError(400, "invalid_json", "The body must be one JSON object, in UTF-8.")
    return value


def _validate(request_class: type[T], fields: dict[str, Any]) -> T:
    try:
        return request_class.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        location = problem["loc"]
        # `tool_choice` is a union, so the rest of its location would name a Python type.
        param = "tool_choice" if location[0] == "tool_choice" else ".".join(map(str, location))
        if problem["type"] == "extra_forbidden":
            raise unsupported_parameter(param) from None
        raise invalid_value(param, f"{problem['msg']}.") from None


def _parse_messages(messages: Any, request: ChatCompletionRequest) -> Example:
    if not isinstance(messages, list) or not 1 <= len(messages) <= _MAX_MESSAGES:
        raise invalid_value("messages", f"Give a list of 1 to {_MAX_MESSAGES} messages.")
    if request.top_logprobs and not request.logprobs:
        raise invalid_value("top_logprobs", "It needs logprobs to be true.")
    if request.requires_tool_call and not request.allowed_tools:
        raise invalid_value("tool_choice", "It asks for a tool that is not listed in tools.")
    tools = [] if request.tool_choice == "none" else [tool.function.for_prompt() for tool in request.tools]
    example = example_from_messages(messages, need_answer=False, tools=tools)
    for index, message in enumerate(messages):
        for key, value in message.items():
            if value and key not in _MESSAGE_KEYS:
                raise unsupported_parameter(f"messages.{index}.{key}")
    # The chat reader would take a final assistant message for the answer, as it is in a data file.
    if str(messages[-1].get("role")).strip().lower() not in ("user", "tool"):
        raise invalid_value("messages", "The last role must be user or tool: the server cannot continue a reply.")
    return example


def _parse_prompt(prompt: Any) -> Example:
    text = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if not isinstance(text, str):
        raise invalid_value("prompt", "Give one text. Requests that arrive together are batched.")
    return Example(as_input(text))
