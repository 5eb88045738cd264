"""Holding an answer to a JSON schema, through llguidance."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from everlearn.errors import InputError, require
from everlearn.models.tokens import Tokens

# As json.dumps writes. Left free, a small model may go on with spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    def __init__(self, schema: Mapping[str, Any] | str | Path, tokens: Tokens) -> None:
        """`schema` is an object, or the path of a JSON file."""
        library = require("llguidance.hf", "schema", "--schema")
        self._matcher = require("llguidance", "schema", "--schema").LLMatcher
        if tokens.decode(tokens.plain("{}")).strip() != "{}":
            raise InputError("This model cannot write braces, so it cannot follow --schema. Use a decoder.")
        try:
            given = schema if isinstance(schema, Mapping) else json.loads(Path(schema).read_bytes())
            self._tokenizer = library.from_tokenizer(tokens.tokenizer, eos_token=tokens.end)
            self._grammar = self._matcher.grammar_from_json_schema(given, defaults=_LAYOUT)
            problem = self._matcher.validate_grammar(self._grammar, self._tokenizer)
        except (OSError, ValueError, TypeError) as error:
            problem = str(error)
        if problem:
            raise InputError(f"The schema cannot be used: {problem.splitlines()[0]}. Give a JSON schema.")

    def begin(self) -> "Progress":
        return Progress(self._matcher(self._tokenizer, self._grammar, log_level=0))


class Progress:
    """How far one answer is."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def restricted(self, logits: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        return logits[: len(allowed)].masked_fill(allowed == 0, -torch.inf)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
