"""Writing a prompt as one plain text for a generator to learn, and reading a generated text as a prompt again.

A prompt that is just a user's message is that message. Any other is a series of parts, each after a marker:
`[system] Be brief. [user] Hello`.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from everlearn.data.examples.chat import tools_json
from everlearn.data.task import Chat, Example, TaskSpec
from everlearn.metrics.tool_calls import split_calls, with_calls

MAX_TOKENS = 192
"""The limit for the system prompt, and for the tools."""
_MAX_EXCHANGES = 2  # earlier user turns that are kept, with their replies
_MIN_TOKENS = 32  # a turn, or a string in a tool or in its call, is never cut to less
_MARKER = re.compile(r"\[(tools|system|user|assistant|tool)\] ?")

Shorten = Callable[[str, int], str]
"""Cuts a text to at most a number of tokens."""


def shortened(prompt: Example, spec: TaskSpec, shorten: Shorten, turn_tokens: int) -> Example:
    """Cut each part of a prompt by itself, so that a long one stays a valid chat. The turns share `turn_tokens`.

    A benchmark's wording is left out, since `spec` has it. A row's own instruction becomes part of its text.
    """
    text = prompt.text if (prompt.prefix, prompt.suffix) == (spec.prefix, spec.suffix) else prompt.prompt
    system = [(role, shorten(content, MAX_TOKENS)) for role, content in prompt.history[:1] if role == "system"]
    history = prompt.history[len(system) :]
    questions = [index for index, (role, _) in enumerate(history) if role == "user"]
    history = history[questions[-_MAX_EXCHANGES] :] if len(questions) > _MAX_EXCHANGES else history
    n_turns = len(history) + 1 + len(prompt.chat.steps)
    limit = min(turn_tokens, max(_MIN_TOKENS, turn_tokens // n_turns))
    history, steps = (
        tuple((role, _shorten_turn(content, shorten, limit)) for role, content in turns)
        for turns in (history, prompt.chat.steps)
    )
    replies = [prompt.answer, *(content for role, content in (*history, *steps) if role == "assistant")]
    chat = Chat(tools=_fewer_tools(prompt.chat.tools, " ".join(replies), shorten), steps=steps)
    return Example(shorten(text, limit), history=(*system, *history), chat=chat)


def _shorten_turn(turn: str, shorten: Shorten, limit: int) -> str:
    """Cut a turn's words, and any long argument of its tool calls. The calls stay valid."""
    words, calls = split_calls(turn)
    return with_calls(shorten(words, limit), _shorten_strings(calls, shorten))


def _shorten_strings(value: Any, shorten: Shorten) -> Any:
    if isinstance(value, dict):
        return {key: _shorten_strings(item, shorten) for key, item in value.items()}
    if isinstance(value, list):
        return [_shorten_strings(item, shorten) for item in value]
    return shorten(value, _MIN_TOKENS) if isinstance(value, str) else value


def _fewer_tools(all_tools: str, replies: str, shorten: Shorten) -> str:
    """Cut long descriptions, then drop tools from the end until the list fits. Keep one, and any that are called."""
    if shorten(all_tools, MAX_TOKENS) == all_tools:
        return all_tools
    tools = _shorten_strings(json.loads(all_tools), shorten)
    for tool in tools[::-1]:
        if len(tools) == 1 or shorten(text := tools_json(tools), MAX_TOKENS) == text:
            break
        if tool["function"]["name"] not in replies:
            tools.remove(tool)
    return tools_json(tools)


def needs_markers(prompt: Example) -> bool:
    return bool(prompt.history or prompt.chat.tools or prompt.chat.steps)


def write(prompt: Example, markers: bool) -> str:
    if not markers:
        return prompt.text
    tools = [("tools", prompt.chat.tools)] if prompt.chat.tools else []
    parts = [*tools, *prompt.history, ("user", prompt.text), *prompt.chat.steps]
    return " ".join(f"[{role}] {text}" for role, text in parts)


def read(text: str, markers: bool, spec: TaskSpec) -> Example | None:
    """Return the prompt that `text` stands for, or None if it has invalid tools or no user message to answer."""
    parts = [("user", text)]
    if markers:
        _, *pieces = _MARKER.split(text)
        parts = [(role, content.strip()) for role, content in zip(pieces[::2], pieces[1::2], strict=True)]
    try:
        tools = next((tools_json(json.loads(content)) for role, content in parts if role == "tools"), "")
    except ValueError:
        return None
    turns = [(role, content) for role, content in parts if role != "tools"]
    last = max((index for index, (role, _) in enumerate(turns) if role == "user"), default=None)
    if last is None or not turns[last][1].strip() or turns[-1][0] not in ("user", "tool"):
        return None
    chat = Chat(tools=tools, steps=tuple(turns[last + 1 :]), thinks=spec.thinks)
    return Example(turns[last][1], prefix=spec.prefix, suffix=spec.suffix, history=tuple(turns[:last]), chat=chat)
