"""Holding an answer to a JSON schema, or to a call of a tool, through llguidance."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from everlearn.errors import InputError, require
from everlearn.models.tokens import Tokens

Schema = Mapping[str, Any]

# As json.dumps writes. Left free, a small model may go on with spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_VOCABULARIES: WeakKeyDictionary[Tokens, Any] = WeakKeyDictionary()  # one takes about a second to make


def _library(part: str = "") -> Any:
    return require(f"llguidance{part}", "schema", "A JSON schema")


def _unusable(problem: str) -> InputError:
    return InputError(f"The schema cannot be used: {problem.splitlines()[0]}. Give a JSON schema.")


def read_schema(given: Schema | str | Path) -> Schema:
    """An object, or the path of a JSON file."""
    try:
        schema = given if isinstance(given, Mapping) else json.loads(Path(given).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise _unusable(str(error)) from None
    if not isinstance(schema, Mapping):
        raise _unusable("it is not an object")
    return schema


def _rule(schema: Schema) -> str:
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})
    except (ValueError, TypeError) as error:
        raise _unusable(str(error)) from None


def _matcher(vocabulary: Any, rules: list[str]) -> Any:
    matcher = _library().LLMatcher(vocabulary, "start: " + " | ".join(rules), log_level=0)
    if matcher.is_error():
        raise _unusable(matcher.get_error())
    return matcher


@functools.cache
def _bytes() -> Any:
    return _library().LLTokenizer("byte")


def follows(value: Any, schema: Schema) -> bool:
    """Whether a model held to the schema could have written it. That takes keys in the schema's order."""
    matcher = _matcher(_bytes(), [_rule(schema)])
    return bool(matcher.consume_tokens([*json.dumps(value, ensure_ascii=False).encode()]) and matcher.is_accepting())


class Grammar:
    def __init__(self, tokens: Tokens, schema: Schema | None, tools: Mapping[str, Schema] = {}) -> None:
        """An answer follows `schema`, or calls one of `tools`, which are their arguments' schemas by name."""
        if tokens.decode(tokens.plain("{}")).strip() != "{}":
            raise InputError("This model cannot write braces, so it cannot follow a schema. Use a decoder.")
        if tokens not in _VOCABULARIES:
            adapt = _library(".hf").from_tokenizer
            try:
                _VOCABULARIES[tokens] = adapt(tokens.tokenizer, eos_token=tokens.end)
            except ValueError as error:
                raise InputError(f"This model's tokenizer cannot follow a schema: {error}") from None
        # A template with tools of its own may mark a call with special tokens, which no grammar's text can hold.
        own = tools and tokens.chat and tokens.template.takes_tools
        before, after = ("", "") if own else ("<tool_call>\n", "\n</tool_call>")
        rules = [] if schema is None else [_rule(schema)]
        for name, arguments in tools.items():
            opening = f'{before}{{"name": {json.dumps(name)}, "arguments": '
            rules.append(f"{json.dumps(opening)} {_rule({'type': 'object', **arguments})} {json.dumps('}' + after)}")
        self._matcher = _matcher(_VOCABULARIES[tokens], rules)

    def begin(self) -> "Progress":
        return Progress(self._matcher.deep_copy())


class Progress:
    """How far one answer is."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def restricted(self, logits: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        return logits[: len(allowed)].masked_fill(allowed == 0, -torch.inf)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def complete(self) -> bool:
        """A schema that no text can finish also allows only the end token."""
        return bool(self._matcher.is_accepting() and not self._matcher.is_error())
