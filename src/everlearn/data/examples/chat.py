"""Converts a chat into an example. Messages may be OpenAI's (role, content) or ShareGPT's (from, value)."""

import ast
import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from everlearn.data.cells import as_text
from everlearn.data.column_names import MEDIA_NAMES
from everlearn.data.indents import answer_indent, as_input
from everlearn.data.phrases import quoted
from everlearn.data.readers.json_text import parse_json_values
from everlearn.data.task import Chat, Example
from everlearn.errors import InputError
from everlearn.metrics.tool_calls import Call, split_calls, with_calls

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class InvalidChatError(InputError):
    """One chat is malformed. It can be skipped, since the rest of its file may be fine."""


class _CallRef(NamedTuple):
    """The id and the tool's name, by which a result is matched to its call. Either may be empty."""

    id: str
    name: str


class _Turn(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    trained: bool = True
    calls: tuple[_CallRef, ...] = ()
    """The calls that a reply makes, or the one call that a tool's result answers."""


def example_from_messages(messages: Any, *, need_answer: bool, tools: Any = None) -> Example:
    """Make an example whose text is the last user message, and whose history is everything before it.

    With `need_answer`, the chat is first cut after its last trainable reply. If it has none, the answer is empty.
    Without `need_answer`, the whole chat is the prompt, except for a reply at its very end.
    """
    turns = _parse_turns(messages)
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        raise InvalidChatError("The chat has no user message. Add one.")
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    targets = replies  # the replies that may be an answer
    if need_answer:
        targets = [index for index in replies if turns[index].trained and turns[index].content and index > users[0]]
    if need_answer and targets:
        turns = turns[: targets[-1] + 1]
        question = max(index for index in users if index < targets[-1])
        answer = min(index for index in targets if index > question)
    else:
        question = users[-1]
        answer = len(turns) - 1 if turns[-1].role == "assistant" else len(turns)

    pairs = tuple((turn.role, turn.content) for turn in turns)
    chat = Chat(
        tools=tools_json(tools),
        steps=pairs[question + 1 : answer],
        later=pairs[answer + 1 :],
        untrained=tuple(index for index in replies if index < len(turns) and not turns[index].trained),
        reasoning=tuple((index, turns[index].reasoning) for index in targets if turns[index].reasoning),
    )
    answer_text = turns[answer].content if answer in targets else ""
    return Example(turns[question].content, answer_text, history=pairs[:question], chat=chat)


def _parse_turns(messages: Any) -> list[_Turn]:
    if not isinstance(messages, list | tuple):
        raise InvalidChatError('The messages must be a list, such as [{"role": "user", "content": "Hello"}].')
    turns: list[_Turn] = []
    for number, message in enumerate(messages, 1):
        turns.append(_parse_message(message, number, previous_text=turns[-1].content if turns else ""))
    return _order_tool_results(_merge_consecutive_replies(turns))


def _parse_message(message: Any, number: int, previous_text: str) -> _Turn:
    fields = {str(key).strip().lower(): value for key, value in message.items()} if isinstance(message, Mapping) else {}
    written_role = fields.get("role") or fields.get("from")
    if not isinstance(written_role, str) or not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise InvalidChatError(f"Message {number} needs a role and a content (or from and value).")
    role_name = written_role.strip().lower()
    if role_name not in _ROLES:
        raise InvalidChatError(
            f"Message {number} has the role {quoted([written_role])}. Use system, user, assistant or tool."
        )
    role = _ROLES[role_name]
    content_is_call = role_name == "function_call"  # ShareGPT's way to write a call
    content = _content(fields, number, may_be_json=content_is_call or role == "tool")

    raw_calls = [*as_list(fields.get("tool_calls")), *as_list(fields.get("function_call"))]
    if content_is_call:
        content, raw_calls = "", [*raw_calls, *as_list(content)]
    calls = [_parse_call(raw_call, number) for raw_call in raw_calls]
    refs = [_CallRef(str(raw.get("id") or ""), call["name"]) for raw, call in zip(raw_calls, calls, strict=True)]

    if role == "tool":
        text = as_text(json.dumps(content, ensure_ascii=False) if isinstance(content, list | dict) else content)
        call_id, tool_name = (str(_to_builtins(fields.get(key)) or "") for key in ("tool_call_id", "name"))
        refs = [_CallRef(call_id, tool_name)]
    elif role == "user":
        text = as_input(content)
    elif role == "assistant" and not calls:
        text = _reply_text(content, previous_text)
    else:
        text = as_text(content)
    reasoning = fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking") or ""
    trained = not any(as_text(fields.get(key)).lower() in ("0", "false") for key in ("weight", "train"))
    return _Turn(role, with_calls(text, calls), as_text(reasoning), trained, tuple(refs))


def _content(fields: Mapping[str, Any], number: int, may_be_json: bool) -> Any:
    """Return a message's content, with a list of text parts joined. Other lists are media, unless `may_be_json`."""
    content = _to_builtins(fields.get("value") if fields.get("content") is None else fields["content"])
    is_list = isinstance(content, list)
    is_text_parts = is_list and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    has_media_part = is_list and not (is_text_parts or may_be_json)
    if has_media_part or any(_to_builtins(fields.get(key)) for key in MEDIA_NAMES):
        raise InputError(f"Message {number} has a part that is not text, such as an image. Remove it.")
    return "\n".join(part["text"] for part in content) if is_text_parts else content


def _reply_text(content: Any, prompt: str) -> str:
    """Clean a reply, keeping its indent where that is part of the text."""
    text = as_text(content)
    if not (text and isinstance(content, str)):
        return text
    if "\n" not in text:
        # A single line may be a label. A trailing space makes `answer_indent` take its indent for padding, and so
        # keep it only where the reply continues code.
        content += " "
    return answer_indent(content, prompt) + text


def _parse_call(raw_call: Any, number: int) -> Call:
    function = _unwrap_function(raw_call)
    arguments = as_list(function.get("arguments") or "{}")
    if not (isinstance(function.get("name"), str) and arguments and isinstance(arguments[0], Mapping)):
        raise InvalidChatError(f"Message {number} has a call that lacks a name, or an object of arguments. Fix it.")
    return {"name": function["name"], "arguments": arguments[0]}


def tools_json(tools: Any) -> str:
    """Return the tools as the JSON text of OpenAI's list, or the empty string if there are none."""
    functions = [_unwrap_function(tool) for tool in as_list(tools)]
    if not functions:
        return ""
    if not all(isinstance(function.get("name"), str) for function in functions):
        raise InvalidChatError("Its tools must be a list of objects, each with a name. Fix them.")
    return json.dumps([{"type": "function", "function": function} for function in functions], ensure_ascii=False)


def _unwrap_function(tool_or_call: Any) -> Mapping[str, Any]:
    """Accept both {"function": {"name": ...}} and {"name": ...}. Anything else gives an empty dict."""
    if not isinstance(tool_or_call, Mapping):
        return {}
    function = tool_or_call.get("function") or tool_or_call
    return function if isinstance(function, Mapping) else {}


def _merge_consecutive_replies(turns: Sequence[_Turn]) -> list[_Turn]:
    """Make one turn of replies that follow each other, since a model ends its turn only once."""
    merged: list[_Turn] = []
    for turn in turns:
        if merged and merged[-1].role == turn.role == "assistant":
            first = merged.pop()
            first_text, first_calls = split_calls(first.content)
            second_text, second_calls = split_calls(turn.content)
            content = with_calls(f"{first_text}\n\n{second_text}".strip(), [*first_calls, *second_calls])
            reasoning = f"{first.reasoning}\n\n{turn.reasoning}".strip()
            turn = _Turn(turn.role, content, reasoning, first.trained and turn.trained, first.calls + turn.calls)
        merged.append(turn)
    return merged


def _order_tool_results(turns: Sequence[_Turn]) -> list[_Turn]:
    """Put tools' results in the order of their calls, since most chat templates give a model no other link."""
    ordered: list[_Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        calls = ordered[-1].calls if are_results and ordered else ()
        run = list(group)
        ordered += _match_results(calls, run) if len(calls) > 1 else run
    return ordered


def _match_results(calls: Sequence[_CallRef], results: list[_Turn]) -> list[_Turn]:
    """Match results to calls by id, then by the tool's name, then by position. A gap gets an empty result."""
    for result in results:
        call_id = result.calls[0].id
        if call_id and all(call.id not in ("", call_id) for call in calls):
            raise InvalidChatError(
                "A tool's result has a tool_call_id that no call of the reply before it has. Fix it."
            )
    rules = (
        lambda call, ref: ref.id and ref.id == call.id,
        lambda call, ref: ref.name and ref.name == call.name,
        lambda call, ref: True,
    )
    by_call: dict[int, _Turn] = {}
    for matches in rules:
        unmatched = []
        for result in results:
            for index, call in enumerate(calls):
                if index not in by_call and matches(call, result.calls[0]):
                    by_call[index] = result
                    break
            else:
                unmatched.append(result)
        results = unmatched
    return [by_call.get(index, _Turn("tool", "")) for index in range(max(by_call) + 1)] + results


def as_list(cell: Any) -> list[Any]:
    """Return a cell's list, or a list of its one value. Text is parsed as JSON or, for pandas, as a Python literal."""
    value = _to_builtins(cell)
    if isinstance(value, str) and value.strip():
        value = _parse_json_or_literal(value.strip())
    if isinstance(value, list):
        return value
    return [value] if isinstance(value, dict) or value else []


def _parse_json_or_literal(text: str) -> Any:
    try:
        values = parse_json_values(text)
    except InputError as error:
        try:
            return _to_builtins(ast.literal_eval(text))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise InvalidChatError(f"A text inside it, such as a call's arguments, is broken. {error}") from None
    return values[0][1] if values else text


def _to_builtins(value: Any) -> Any:
    """Replace NumPy arrays, in which pandas holds lists, with lists, and NaN with None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_builtins(item) for item in value]
    is_nan = value != value
    return None if is_nan else value
