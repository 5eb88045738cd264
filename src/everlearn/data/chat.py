"""Chat records: OpenAI's role and content, and ShareGPT's from and value."""

from collections.abc import Mapping, Sized
from typing import Any

from everlearn.data.table import as_text, quoted
from everlearn.data.task import Example
from everlearn.errors import InputError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
}


def example_from_messages(messages: Any, *, need_answer: bool) -> Example:
    """The last user turn is the text, earlier turns are the history, and a closing reply is the answer."""
    if not isinstance(messages, list | tuple):
        raise InputError('The messages must be a list, such as [{"role": "user", "content": "Hello"}].')
    turns = [_turn(message, number) for number, message in enumerate(messages, 1)]
    answer = turns.pop()[1] if turns and turns[-1][0] == "assistant" else ""
    if not turns or turns[-1][0] != "user":
        raise InputError("A chat must end with a user's message, or with one assistant's message after it.")
    if need_answer and not answer:
        raise InputError("The chat has no answer. End it with an assistant's message.")
    return Example(turns[-1][1], answer, history=tuple(turns[:-1]))


def _turn(message: Any, number: int) -> tuple[str, str]:
    fields = {str(k).strip().lower(): v for k, v in message.items()} if isinstance(message, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
        raise InputError(f"Message {number} needs a role and a content (or from and value).")
    if role.strip().lower() not in _ROLES:
        raise InputError(f"Message {number} has the role {quoted([role])}. Use system, user or assistant.")
    if isinstance(calls := fields.get("tool_calls"), Sized) and len(calls):
        raise InputError(f"Message {number} calls a tool, and only text is supported. Remove the call.")
    content: Any = fields.get("value") if fields.get("content") is None else fields["content"]
    if isinstance(content, list) or getattr(content, "ndim", 0) == 1:  # pandas holds lists as arrays
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise InputError(f"Message {number} has a part that is not text, such as an image. Remove it.")
        content = "\n".join(part["text"] for part in content)
    return _ROLES[role.strip().lower()], as_text(content)
