"""Rendering a chat through a model's template, with fallbacks for system prompts and tools that it does not support."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from typing import Any

from jinja2 import TemplateError

from everlearn.errors import InputError
from everlearn.metrics.tool_calls import calls_in, split_calls, with_calls
from everlearn.models.chat.tool_calls import RESPONSE_TEMPLATES, ResponseTemplate

Turn = tuple[str, str]
"""A role and its content."""
Message = dict[str, Any]

# Private-use characters. Rendering them shows where a template puts a piece of content.
PLACEHOLDER = "\ue000{}\ue001"
MARKER = "\ue002"

TOOLS_PROMPT = (
    "You can call these tools:\n{}\n"
    'To call one, write <tool_call>, then {{"name": ..., "arguments": {{...}}}}, then </tool_call>.'
)
FALLBACK, PLAIN_TEXT, FROM_TOKENIZER = "fallback", "text", "tokenizer"

_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_CHOICES_COMMENT = re.compile(r"\{# everlearn: (\{.*?\}) #\}")
_QUESTION: Message = {"role": "user", "content": "?"}


@dataclass(frozen=True, kw_only=True)
class TemplateChoices:
    """How a learner uses its chat template. They are stored as JSON in a comment at the template's end."""

    tool_calls: str = FALLBACK
    """The format of tool calls. `fallback` is everlearn's own. The others are the model's: `text` is JSON or Qwen's
    XML, `tokenizer` is parsed by the tokenizer's response template, and the rest are keys of `RESPONSE_TEMPLATES`."""
    several_calls: bool = True
    """Whether the template can write several calls in one reply."""
    words_with_calls: bool = True
    """Whether the template can write text and a call in the same reply."""
    needs_descriptions: bool = False
    """Whether the template fails on a tool that has no description."""
    end: str | None = None
    """The token that replies are trained to end with, if that is not the template's own."""


class ChatTemplate:
    """A tokenizer's chat template. Templates do not declare what they support, so sample chats are rendered to see."""

    def __init__(self, tokenizer: Any, today: date | None) -> None:
        self.tokenizer, self.today = tokenizer, today

    @functools.cached_property
    def recorded_choices(self) -> TemplateChoices | None:
        comment = _CHOICES_COMMENT.search(self.tokenizer.get_chat_template())
        return TemplateChoices(**json.loads(comment[1])) if comment else None

    @functools.cached_property
    def choices(self) -> TemplateChoices:
        """The recorded choices or, if there are none, those of the simpler rule that such learners were trained by."""
        if self.recorded_choices:
            return self.recorded_choices
        return TemplateChoices(tool_calls=PLAIN_TEXT if self._writes_calls_as_text() else FALLBACK)

    @property
    def supports_tools(self) -> bool:
        return self.choices.tool_calls != FALLBACK

    @functools.cached_property
    def supports_system(self) -> bool:
        return PLACEHOLDER in self._try_render([{"role": "system", "content": PLACEHOLDER}, _QUESTION])

    @property
    def response_template(self) -> ResponseTemplate | None:
        """The description for parsing this model's tool calls, or None if they can be read from plain text."""
        name = self.choices.tool_calls
        return self.tokenizer.response_template if name == FROM_TOKENIZER else RESPONSE_TEMPLATES.get(name)

    @property
    def has_channels(self) -> bool:
        """Whether, when tools are offered, each reply starts by saying if it is a call or an answer, as in gpt-oss."""
        return self.choices.tool_calls == "harmony"

    @functools.cached_property
    def reasoning_end(self) -> str | None:
        """The text between a reply's reasoning and its answer, or None if the template has no place for reasoning."""
        prompt = self._try_render([_QUESTION], thinks=True)
        chat = self._try_render([_QUESTION, _assistant_message(PLACEHOLDER, [], reasoning=MARKER)], thinks=True)
        between = re.search(f"{MARKER}(.*){re.escape(PLACEHOLDER)}", chat, re.DOTALL)
        if not (between and chat.startswith(prompt)):
            return None
        return between[1].strip() or None

    def _writes_calls_as_text(self) -> bool:
        """Return whether tools and their results are rendered, and a reply with two calls can be read as plain text."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        tools = [{"type": "function", "function": {"name": "f", "description": PLACEHOLDER, "parameters": schema}}]
        calls = [{"name": "f", "arguments": {"x": word}} for word in ("a", "b")]
        reply = _assistant_message("Wait.", calls)
        prompt, chat = self._try_render([_QUESTION], tools), self._try_render([_QUESTION, reply], tools)
        reply_text = chat[len(prompt) :] if chat.startswith(prompt) else ""
        result = {"role": "tool", "content": MARKER, "tool_call_id": reply["tool_calls"][0]["id"]}
        shows_tools = PLACEHOLDER in prompt and MARKER in self._try_render([_QUESTION, reply, result], tools)
        return shows_tools and "Wait." in reply_text and calls_in(reply_text) == calls

    def source_with_choices(self, choices: TemplateChoices) -> Any:
        """Return the template's source, ending in a comment that records `choices`."""
        comment = f"{{# everlearn: {json.dumps(asdict(choices))} #}}"
        return map_templates(
            self.tokenizer.chat_template, lambda source: _CHOICES_COMMENT.sub("", source.removesuffix("\n")) + comment
        )

    def source_with_answer_prefix(self) -> Any:
        """Return the template's source, with its generation prompt extended up to where the answer's text begins.

        gpt-oss's generation prompt stops before the channel's name, and DeepSeek-R1's inside a block of reasoning.
        """
        source, prompt = self.tokenizer.chat_template, self.render([_QUESTION])
        before_answer = self.render([_QUESTION, _assistant_message(PLACEHOLDER, [])]).partition(PLACEHOLDER)[0]
        if before_answer.startswith(prompt):
            missing = before_answer[len(prompt) :]
        else:
            missing = "\n</think>\n\n" if prompt.rstrip().endswith("<think>") else ""
        if not missing.strip() or not isinstance(source, str):
            return source
        condition = "add_generation_prompt and not enable_thinking"
        if self.has_channels:
            condition += " and not tools"
        return source.removesuffix("\n") + f"{{% if {condition} %}}{{{{ {json.dumps(missing)} }}}}{{% endif %}}"

    def freeze_date(self, source: str) -> str:
        """Replace the calls of `strftime_now` in a template's source with `today`, if that is set."""
        today = self.today
        return _STRFTIME_NOW.sub(lambda call: json.dumps(today.strftime(call[2])), source) if today else source

    def render(self, messages: Sequence[Message], tools: Any = None, thinks: bool = False) -> str:
        """Render messages as text. The generation prompt is added unless the last message is the assistant's."""
        source = self.freeze_date(self.tokenizer.get_chat_template(tools=tools))
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                enable_thinking=thinks,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these turns: {error}") from None

    def _try_render(self, messages: Sequence[Message], tools: Any = None, thinks: bool = False) -> str:
        try:
            return self.render(messages, tools, thinks)
        except InputError:
            return ""

    def to_messages(self, turns: Sequence[Turn], tools: str, reasoning: str = "") -> tuple[list[Message], Any]:
        """Convert turns and a JSON list of tools to the first two arguments of `render`.

        Whatever the template does not support is rewritten as ordinary turns. `reasoning` belongs to the last turn.
        """
        native_tools = bool(tools or any(role == "tool" for role, _ in turns)) and self.supports_tools
        turns = list(turns) if native_tools else inline_tools(turns, tools)
        if native_tools and not self.choices.several_calls:
            turns = _one_call_per_turn(turns)
        if any(role == "system" for role, _ in turns) and not self.supports_system:
            turns = _join_same_role([("user" if role == "system" else role, text) for role, text in turns], "\n\n")
        messages: list[Message] = []
        unanswered_ids: list[str] = []
        for role, content in turns:
            message: Message = {"role": role, "content": content}
            if native_tools and role == "assistant":
                message = _assistant_message(*split_calls(content))
                unanswered_ids = [call["id"] for call in message.get("tool_calls", ())]
            elif role == "tool" and unanswered_ids:
                message["tool_call_id"] = unanswered_ids.pop(0)
            messages.append(message)
        if reasoning:
            messages[-1] |= _reasoning_fields(reasoning)
        tool_list = json.loads(tools) if native_tools and tools else None
        if tool_list and self.choices.needs_descriptions:
            for tool in tool_list:
                tool["function"].setdefault("description", "")
        return messages, tool_list

    def split_reply(self, reply: str) -> list[str]:
        """Split a reply into as few parts as the template can write without dropping its text or a call."""
        text, calls = split_calls(reply)
        if not calls:
            return [reply]
        first, *rest = [calls] if self.choices.several_calls else [[call] for call in calls]
        opening = [with_calls(text, first)] if self.choices.words_with_calls else [text, with_calls("", first)]
        return [*filter(None, opening), *(with_calls("", group) for group in rest)]


def inline_tools(turns: Sequence[Turn], tools: str) -> list[Turn]:
    """Rewrite a chat for a model without tool support: tools go in the system prompt, and results in user turns."""
    rewritten = [
        ("user", f"<tool_response>\n{content}\n</tool_response>") if role == "tool" else (role, content)
        for role, content in turns
    ]
    if rewritten != list(turns):
        rewritten = _join_same_role(rewritten, "\n")
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in json.loads(tools))
        system = rewritten.pop(0)[1] + "\n\n" if rewritten[0][0] == "system" else ""
        rewritten.insert(0, ("system", system + TOOLS_PROMPT.format(listing)))
    return rewritten


def _one_call_per_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Split a reply with several calls into one reply per call, each followed by its result.

    Calls after the first are dropped if they have no result.
    """
    rewritten: list[Turn] = []
    pending_calls: list[Turn] = []
    for role, content in turns:
        if role == "tool":
            if pending_calls and rewritten[-1][0] == "tool":
                rewritten.append(pending_calls.pop(0))
            rewritten.append((role, content))
            continue
        text, calls = split_calls(content) if role == "assistant" else (content, [])
        rewritten.append((role, with_calls(text, calls[:1])))
        pending_calls = [(role, with_calls("", [call])) for call in calls[1:]]
    return rewritten


def _join_same_role(turns: Sequence[Turn], separator: str) -> list[Turn]:
    """Join consecutive turns that have the same role."""
    joined: list[Turn] = []
    for role, content in turns:
        if joined and joined[-1][0] == role:
            content = joined.pop()[1] + separator + content
        joined.append((role, content))
    return joined


def _assistant_message(content: str, calls: Sequence[Any], reasoning: str = "") -> Message:
    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            {"id": f"call{index:05d}", "type": "function", "function": call} for index, call in enumerate(calls)
        ]
    return message | _reasoning_fields(reasoning) if reasoning else message


def _reasoning_fields(reasoning: str) -> Message:
    return {"reasoning_content": reasoning, "thinking": reasoning}  # templates differ in which one they read


def map_templates(template: Any, transform: Callable[[str], str]) -> Any:
    """Transform a tokenizer's `chat_template`, which is either one source or a dict of named ones."""
    if isinstance(template, str):
        return transform(template)
    return {name: transform(source) for name, source in template.items()}


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Transform every string in a JSON-like value, including the keys."""
    if isinstance(value, dict):
        return {map_strings(key, transform): map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value
