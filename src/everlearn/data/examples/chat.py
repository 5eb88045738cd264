"""Chat records: OpenAI's role and content, and ShareGPT's from and value, with their tools, weights and reasoning."""

import ast
import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from everlearn.data.cells import as_text
from everlearn.data.indents import answer_indent, as_input
from everlearn.data.phrases import quoted
from everlearn.data.readers.records import parse_json
from everlearn.data.task import Chat, Example
from everlearn.errors import InputError
from everlearn.metrics.tool_calls import Call, split_calls, with_calls

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
MEDIA = ("images", "image", "videos", "video", "audios", "audio")


class OddChatError(InputError):
    """One chat cannot be used, which need not hold for the rest of its file."""


class _Link(NamedTuple):
    """What pairs a result with its call. Either may be empty."""

    id: str
    name: str


class _Turn(NamedTuple):
    role: str
    content: str
    reasoning: str
    trained: bool
    calls: tuple[_Link, ...] = ()
    """A reply's calls, or the one call that a tool's result says it answers."""


def example_from_messages(messages: Any, *, need_answer: bool, tools: Any = None) -> Example:
    """The last user's turn is the text. To learn from, a chat ends at its last good reply, and has no answer if none.

    Otherwise all of it is the prompt, but for a closing reply.
    """
    if not isinstance(messages, list | tuple):
        raise OddChatError('The messages must be a list, such as [{"role": "user", "content": "Hello"}].')
    turns: list[_Turn] = []
    for number, message in enumerate(messages, 1):
        turns.append(_turn(message, number, turns[-1].content if turns else ""))
    turns = _paired(_joined(turns))
    users = [place for place, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        raise OddChatError("The chat has no user's message. Add one.")
    replies = [place for place, turn in enumerate(turns) if turn.role == "assistant"]
    good = [place for place in replies if turns[place].trained and turns[place].content and place > users[0]]
    if need_answer and good:
        turns, asked = turns[: good[-1] + 1], max(place for place in users if place < good[-1])
        answered = min(place for place in good if place > asked)
    else:
        asked, answered = users[-1], len(turns) - (turns[-1].role == "assistant")
        good = [] if need_answer else replies
    pairs = tuple((turn.role, turn.content) for turn in turns)
    chat = Chat(
        tools=_tools(tools),
        steps=pairs[asked + 1 : answered],
        later=pairs[answered + 1 :],
        untrained=tuple(place for place in replies if place < len(turns) and not turns[place].trained),
        reasoning=tuple((place, turns[place].reasoning) for place in good if turns[place].reasoning),
    )
    answer = turns[answered].content if answered in good else ""
    return Example(turns[asked].content, answer, history=pairs[:asked], chat=chat)


def _joined(turns: Sequence[_Turn]) -> list[_Turn]:
    """Replies in a row are one, since a model ends its turn only once."""
    found: list[_Turn] = []
    for turn in turns:
        if found and found[-1].role == turn.role == "assistant":
            first = found.pop()
            (ours, our_calls), (theirs, their_calls) = split_calls(first.content), split_calls(turn.content)
            content = with_calls(f"{ours}\n\n{theirs}".strip(), [*our_calls, *their_calls])
            reasoning = f"{first.reasoning}\n\n{turn.reasoning}".strip()
            turn = _Turn(turn.role, content, reasoning, first.trained and turn.trained, first.calls + turn.calls)
        found.append(turn)
    return found


def _paired(turns: Sequence[_Turn]) -> list[_Turn]:
    """With each reply's results in the order of its calls, since most templates show a model nothing else."""
    ordered: list[_Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        calls = ordered[-1].calls if are_results and ordered else ()
        run = list(group)
        ordered += _in_order_of(calls, run) if len(calls) > 1 else run
    return ordered


def _in_order_of(calls: Sequence[_Link], results: list[_Turn]) -> list[_Turn]:
    """Results are matched by id, else by the tool's name, else by position. A call with none gets an empty one."""
    by_call: dict[int, _Turn] = {}
    for key in ("id", "name", None):
        unmatched = []
        for result in results:
            wanted = getattr(result.calls[0], key) if key else None
            free = (index for index, call in enumerate(calls) if index not in by_call)
            index = next((index for index in free if not key or wanted and getattr(calls[index], key) == wanted), None)
            if index is not None:
                by_call[index] = result
            elif key == "id" and wanted and all(call.id not in ("", wanted) for call in calls):
                raise OddChatError(
                    "A tool's result has a tool_call_id that no call of the reply before it has. Mend it."
                )
            else:
                unmatched.append(result)
        results = unmatched
    return [by_call.get(index, _Turn("tool", "", "", True)) for index in range(max(by_call) + 1)] + results


def _reply_text(content: Any, prompt: str) -> str:
    text = as_text(content)
    if not (text and isinstance(content, str)):
        return text
    # A single line may be a label. Marked as padded, it keeps its indent only where it continues code.
    return answer_indent(content if "\n" in text else f"{content} ", prompt) + text


def _turn(message: Any, number: int, previous: str) -> _Turn:
    fields = {str(k).strip().lower(): v for k, v in message.items()} if isinstance(message, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise OddChatError(f"Message {number} needs a role and a content (or from and value).")
    if (name := role.strip().lower()) not in _ROLES:
        raise OddChatError(f"Message {number} has the role {quoted([role])}. Use system, user, assistant or tool.")
    content = _plain(fields.get("value") if fields.get("content") is None else fields["content"])
    parts = content if isinstance(content, list) and name != "function_call" and _ROLES[name] != "tool" else []
    textual = all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts)
    if not textual or any(_plain(fields.get(key)) for key in MEDIA):
        raise InputError(f"Message {number} has a part that is not text, such as an image. Remove it.")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("text") is not None for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    calls = [*items(fields.get("tool_calls")), *items(fields.get("function_call"))]
    if name == "function_call":
        content, calls = "", [*calls, *items(content)]
    elif _ROLES[name] == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False)
    reasoning = next(filter(None, (fields.get(key) for key in ("reasoning_content", "reasoning", "thinking"))), "")
    trained = not any(as_text(fields.get(key)).lower() in ("0", "false") for key in ("weight", "train"))
    read = [_call(call, number) for call in calls]
    links = [_Link(str(given.get("id") or ""), call["name"]) for given, call in zip(calls, read, strict=True)]
    if _ROLES[name] == "tool":
        links = [_Link(*(str(_plain(fields.get(key)) or "") for key in ("tool_call_id", "name")))]
    text = as_input(content) if _ROLES[name] == "user" else as_text(content)
    if _ROLES[name] == "assistant" and not calls:
        text = _reply_text(content, previous)
    return _Turn(_ROLES[name], with_calls(text, read), as_text(reasoning), trained, tuple(links))


def _call(given: Any, number: int) -> Call:
    call = given.get("function") or given if isinstance(given, Mapping) else None
    arguments = items(call.get("arguments") or "{}") if isinstance(call, Mapping) else []
    if not (call and arguments and isinstance(call.get("name"), str) and isinstance(arguments[0], Mapping)):
        raise OddChatError(f"Message {number} has a call that lacks a name, or an object of arguments. Mend it.")
    return {"name": call["name"], "arguments": arguments[0]}


def _tools(given: Any) -> str:
    tools = [tool.get("function") or tool if isinstance(tool, Mapping) else {} for tool in items(given)]
    if not all(isinstance(tool, Mapping) and isinstance(tool.get("name"), str) for tool in tools):
        raise OddChatError("Its tools must be a list of objects, each with a name. Mend them.")
    return json.dumps([{"type": "function", "function": tool} for tool in tools], ensure_ascii=False) if tools else ""


def _plain(value: Any) -> Any:
    """Without the arrays that pandas holds lists as."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple) else None if value != value else value


def items(cell: Any) -> list[Any]:
    """A cell's list, or its one object. As text it is JSON, or the Python literal that pandas writes."""
    if isinstance(value := _plain(cell), str) and (text := value.strip()):
        try:
            value = parse_json(text)[0][1]
        except InputError as error:
            try:
                value = _plain(ast.literal_eval(text))
            except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                raise OddChatError(f"A text inside it, such as a call's arguments, is broken. {error}") from None
    return value if isinstance(value, list) else [value] if isinstance(value, dict) or value else []
