"""A chat as a model's template writes it. What the template has no place for goes where such a model expects it."""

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
from everlearn.models.tool_calls import RESPONSE_TEMPLATES, ResponseTemplate

SLOT = "\ue000{}\ue001"  # private-use characters, which mark where a template puts something
Turn = tuple[str, str]
Message = dict[str, Any]

_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_RECORD = re.compile(r"\{# everlearn: (\{.*?\}) #\}")
TOOLS_PROMPT = (
    "You can call these tools:\n{}\n"
    'To call one, write <tool_call>, then {{"name": ..., "arguments": {{...}}}}, then </tool_call>.'
)
_QUESTION: Message = {"role": "user", "content": "?"}


FALLBACK, PLAIN_TEXT, FROM_TOKENIZER = "fallback", "text", "tokenizer"


@dataclass(frozen=True, kw_only=True)
class TemplateChoices:
    """How a learner uses its template. They are kept in a comment at its end, so they travel with it."""

    tool_calls: str = FALLBACK
    """`fallback` is everlearn's own format. The others are the model's: `text` is JSON or Qwen's XML, `tokenizer` is
    read by the tokenizer's response template, and any other name is one of `RESPONSE_TEMPLATES`."""
    several_calls: bool = True
    words_with_calls: bool = True
    """Whether the template can write several calls in one reply, and words beside a call."""
    needs_descriptions: bool = False
    """Whether it fails on a tool that has none."""
    end: str | None = None
    """The token that replies are trained to end with, if that is not the template's own."""


class ChatTemplate:
    """It is asked what it can write by trying, since templates declare nothing."""

    def __init__(self, tokenizer: Any, today: date | None) -> None:
        self.tokenizer, self.today = tokenizer, today

    @functools.cached_property
    def recorded_choices(self) -> TemplateChoices | None:
        record = _RECORD.search(self.tokenizer.get_chat_template())
        return TemplateChoices(**json.loads(record[1])) if record else None

    @functools.cached_property
    def choices(self) -> TemplateChoices:
        """A learner that has recorded none goes on by the rule that it was trained under."""
        return self.recorded_choices or TemplateChoices(tool_calls=PLAIN_TEXT if self._writes_any_reply() else FALLBACK)

    def with_choices(self, choices: TemplateChoices) -> Any:
        """The tokenizer's template, with the comment that records them."""
        record = f"{{# everlearn: {json.dumps(asdict(choices))} #}}"
        return each_template(
            self.tokenizer.chat_template, lambda text: _RECORD.sub("", text.removesuffix("\n")) + record
        )

    @property
    def takes_tools(self) -> bool:
        return self.choices.tool_calls != FALLBACK

    @property
    def response_template(self) -> ResponseTemplate | None:
        """What reads its calls, if plain text does not show them."""
        name = self.choices.tool_calls
        return self.tokenizer.response_template if name == FROM_TOKENIZER else RESPONSE_TEMPLATES.get(name)

    @property
    def chooses_channel(self) -> bool:
        """Whether, where tools are offered, every reply must open by saying if it is a call or an answer."""
        return self.choices.tool_calls == "harmony"

    def dated(self, template: str) -> str:
        today = self.today
        return _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), template) if today else template

    def render(self, messages: Sequence[Message], tools: Any = None, thinks: bool = False) -> str:
        template = self.dated(self.tokenizer.get_chat_template(tools=tools))
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                enable_thinking=thinks,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these turns: {error}") from None

    def _tried(self, messages: Sequence[Message], tools: Any = None, thinks: bool = False) -> str:
        try:
            return self.render(messages, tools, thinks)
        except InputError:
            return ""

    @functools.cached_property
    def takes_system(self) -> bool:
        return SLOT in self._tried([{"role": "system", "content": SLOT}, _QUESTION])

    def _writes_any_reply(self) -> bool:
        """It shows tools and their results, and writes words and two calls so that plain text shows them all."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        tools = [{"type": "function", "function": {"name": "f", "description": SLOT, "parameters": schema}}]
        calls = [{"name": "f", "arguments": {"x": word}} for word in ("a", "b")]
        reply = _reply("Wait.", calls)
        prompt, whole = self._tried([_QUESTION], tools), self._tried([_QUESTION, reply], tools)
        written = whole[len(prompt) :] if whole.startswith(prompt) else ""
        result = {"role": "tool", "content": "\ue002", "tool_call_id": reply["tool_calls"][0]["id"]}
        shown = SLOT in prompt and "\ue002" in self._tried([_QUESTION, reply, result], tools)
        return shown and "Wait." in written and calls_in(written) == calls

    @functools.cached_property
    def after_reasoning(self) -> str | None:
        """What it writes between a reply's reasoning and its answer. None if it has no place for reasoning."""
        prompt, whole = (
            self._tried(some, thinks=True) for some in ([_QUESTION], [_QUESTION, _reply(SLOT, [], "\ue002")])
        )
        found = re.search(f"\ue002(.*){re.escape(SLOT)}", whole, re.DOTALL)
        return found[1].strip() or None if found and whole.startswith(prompt) else None

    def answering_directly(self) -> Any:
        """The template, with a generation prompt that ends where an answer's own words begin.

        gpt-oss's stops before the name of the channel, and DeepSeek-R1's inside a block of reasoning.
        """
        template, prompt = self.tokenizer.chat_template, self.render([_QUESTION])
        opening = self.render([_QUESTION, _reply(SLOT, [])]).partition(SLOT)[0]
        missing = (
            opening[len(prompt) :]
            if opening.startswith(prompt)
            else "\n</think>\n\n" * prompt.rstrip().endswith("<think>")
        )
        if not missing.strip() or not isinstance(template, str):
            return template
        condition = "add_generation_prompt and not enable_thinking" + " and not tools" * self.chooses_channel
        added = f"{{% if {condition} %}}{{{{ {json.dumps(missing)} }}}}{{% endif %}}"
        return template.removesuffix("\n") + added

    def messages(self, turns: Sequence[Turn], tools: str, reasoning: str = "") -> tuple[list[Message], Any]:
        """The arguments of `render`. `reasoning` is that of the last turn."""
        native = bool(tools or any(role == "tool" for role, _ in turns)) and self.takes_tools
        turns = list(turns) if native else as_words(turns, tools)
        if native and not self.choices.several_calls:
            turns = _one_call_each(turns)
        if any(role == "system" for role, _ in turns) and not self.takes_system:
            turns = _merged([("user" if role == "system" else role, content) for role, content in turns], "\n\n")
        messages, waiting = [], list[str]()
        for role, content in turns:
            message: Message = {"role": role, "content": content}
            if native and role == "assistant":
                message = _reply(*split_calls(content))
                waiting = [call["id"] for call in message.get("tool_calls", ())]
            elif role == "tool" and waiting:
                message["tool_call_id"] = waiting.pop(0)
            messages.append(message)
        if reasoning:
            messages[-1] |= {"reasoning_content": reasoning, "thinking": reasoning}
        offered = json.loads(tools) if native and tools else None
        for tool in offered if offered and self.choices.needs_descriptions else ():
            tool["function"].setdefault("description", "")
        return messages, offered

    def reply_parts(self, reply: str) -> list[str]:
        """A reply in as few parts as the template can write without dropping its words or a call."""
        words, calls = split_calls(reply)
        if not calls:
            return [reply]
        first, *rest = [calls] if self.choices.several_calls else [[call] for call in calls]
        opening = [with_calls(words, first)] if self.choices.words_with_calls else [words, with_calls("", first)]
        return [*filter(None, opening), *(with_calls("", some) for some in rest)]


def each_template(template: Any, change: Callable[[str], str]) -> Any:
    """A tokenizer has one template, or several by name."""
    return change(template) if isinstance(template, str) else {name: change(text) for name, text in template.items()}


def _one_call_each(turns: Sequence[Turn]) -> list[Turn]:
    """A reply with several calls becomes a reply for each call that has a result, followed by that result."""
    result: list[Turn] = []
    waiting: list[Turn] = []
    for role, content in turns:
        if role == "tool":
            if waiting and result[-1][0] == "tool":
                result.append(waiting.pop(0))
            result.append((role, content))
            continue
        words, calls = split_calls(content) if role == "assistant" else (content, [])
        result.append((role, with_calls(words, calls[:1])))
        waiting = [(role, with_calls("", [call])) for call in calls[1:]]
    return result


def _reply(content: str, calls: Sequence[Any], reasoning: str = "") -> Message:
    numbered = [{"id": f"call{index:05d}", "type": "function", "function": call} for index, call in enumerate(calls)]
    more = {"tool_calls": numbered, "reasoning_content": reasoning, "thinking": reasoning}
    return {"role": "assistant", "content": content} | {key: value for key, value in more.items() if value}


def as_words(turns: Sequence[Turn], tools: str) -> list[Turn]:
    """For a model that knows no tools: they join the system prompt, and their results are a user's turn."""
    found = [
        ("user", f"<tool_response>\n{said}\n</tool_response>") if role == "tool" else (role, said)
        for role, said in turns
    ]
    if found != list(turns):
        found = _merged(found, "\n")
    if tools:
        listed = TOOLS_PROMPT.format(
            "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in json.loads(tools))
        )
        system = found.pop(0)[1] + "\n\n" if found[0][0] == "system" else ""
        found.insert(0, ("system", system + listed))
    return found


def _merged(turns: Sequence[Turn], between: str) -> list[Turn]:
    found: list[Turn] = []
    for role, content in turns:
        found.append((role, found.pop()[1] + between + content if found and found[-1][0] == role else content))
    return found


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {with_strings(key, change): with_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
