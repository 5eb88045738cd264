"""Constraining an answer to a JSON schema or a tool call, using llguidance."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from everlearn.errors import InputError, require
from everlearn.models.tokens import ExampleTokenizer

Schema = Mapping[str, Any]

# The layout of json.dumps. If whitespace were free, a small model might generate spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_VOCABULARIES: WeakKeyDictionary[ExampleTokenizer, Any] = WeakKeyDictionary()  # each takes a second to build


def _llguidance(submodule: str = "") -> Any:
    return require(f"llguidance{submodule}", "schema", "A JSON schema")


def _invalid_schema(problem: str) -> InputError:
    return InputError(f"The schema cannot be used: {problem.splitlines()[0]}. Give a JSON schema.", argument="schema")


def read_schema(source: Schema | str | Path) -> Schema:
    """Return a schema that is given either as a mapping or as the path of a JSON file."""
    try:
        schema = source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise _invalid_schema(str(error)) from None
    if not isinstance(schema, Mapping):
        raise _invalid_schema("it is not an object")
    return schema


def _json_rule(schema: Schema) -> str:
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})
    except (ValueError, TypeError) as error:
        raise _invalid_schema(str(error)) from None


def _compile(vocabulary: Any, rules: list[str]) -> Any:
    matcher = _llguidance().LLMatcher(vocabulary, "start: " + " | ".join(rules), log_level=0)
    if matcher.is_error():
        raise _invalid_schema(matcher.get_error())
    return matcher


@functools.cache
def _byte_vocabulary() -> Any:
    return _llguidance().LLTokenizer("byte")


def matches_schema(value: Any, schema: Schema) -> bool:
    """Return whether constrained decoding could have produced the value. Its keys must be in the schema's order."""
    matcher = _compile(_byte_vocabulary(), [_json_rule(schema)])
    return bool(matcher.consume_tokens([*json.dumps(value, ensure_ascii=False).encode()]) and matcher.is_accepting())


class Grammar:
    """A compiled constraint: the answer must match `schema`, or be a call of one of `tools`."""

    def __init__(self, tokens: ExampleTokenizer, schema: Schema | None, tools: Mapping[str, Schema] = {}) -> None:
        """`tools` maps each tool's name to the schema of its arguments."""
        if tokens.decode(tokens.encode_text("{}")).strip() != "{}":
            raise InputError("This model cannot write braces, so it cannot follow a schema. Use a decoder.")
        if tokens not in _VOCABULARIES:
            from_tokenizer = _llguidance(".hf").from_tokenizer
            try:
                _VOCABULARIES[tokens] = from_tokenizer(tokens.tokenizer, eos_token=tokens.end_id)
            except ValueError as error:
                raise InputError(f"This model's tokenizer cannot follow a schema: {error}") from None
        # A native format may mark calls with special tokens, which a grammar cannot spell, so the call is left bare.
        native_tools = tools and tokens.uses_chat_template and tokens.template.supports_tools
        before, after = ("", "") if native_tools else ("<tool_call>\n", "\n</tool_call>")
        rules = [] if schema is None else [_json_rule(schema)]
        for name, arguments in tools.items():
            opening = f'{before}{{"name": {json.dumps(name)}, "arguments": '
            rules.append(
                f"{json.dumps(opening)} {_json_rule({'type': 'object', **arguments})} {json.dumps('}' + after)}"
            )
        self._matcher = _compile(_VOCABULARIES[tokens], rules)

    def new_matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())


class GrammarMatcher:
    """Tracks how far one answer has got through its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Set the logits of the tokens that cannot come next to -inf."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        return logits[: len(allowed)].masked_fill(allowed == 0, -torch.inf)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def complete(self) -> bool:
        """Whether the answer is valid. An end token does not prove it: a dead end allows only that token too."""
        return bool(self._matcher.is_accepting() and not self._matcher.is_error())
