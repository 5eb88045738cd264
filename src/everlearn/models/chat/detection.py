"""Detecting how a model formats tool calls, and which token can end its replies. It runs once, for a new learner."""

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from everlearn.data.task import Chat, Example
from everlearn.errors import InputError
from everlearn.metrics.tool_calls import Call, calls_in, with_calls
from everlearn.models.chat.template import FALLBACK, FROM_TOKENIZER, PLAIN_TEXT, TemplateChoices
from everlearn.models.chat.tool_calls import RESPONSE_TEMPLATES

if TYPE_CHECKING:
    from everlearn.models.tokens import ExampleTokenizer

# After a complete reply, SmolLM2-135M finds its untrained <|im_end|> e^17 times less likely than its own end token.
_UNTRAINED_MARGIN = math.log(1000)
_NO_LIMIT = 10**6  # tokens
_PARAMETERS = {"city": {"type": "string", "description": "City"}, "days": {"type": "integer", "description": "Days"}}
_TOOL = {"name": "weather", "description": "Forecasts", "parameters": {"type": "object", "properties": _PARAMETERS}}
_CALLS = [{"name": "weather", "arguments": {"city": city, "days": 2}} for city in ("Oslo", "Lima")]


def detect_choices(tokens: "ExampleTokenizer", model: Any) -> TemplateChoices:
    """Try each known format of tool calls, and choose the first in which a call survives encoding and decoding."""
    choices = TemplateChoices(end=_find_trained_end(tokens, model))
    formats = [PLAIN_TEXT, *RESPONSE_TEMPLATES]
    if "tool_calls" in (getattr(tokens.tokenizer, "response_template", None) or {}).get("fields", ()):
        formats.append(FROM_TOKENIZER)
    for name in formats:
        candidate = tokens.with_template_choices(replace(choices, tool_calls=name))
        if _round_trips(candidate, "", _CALLS[:1]) and _shows_tools(candidate, _TOOL):
            return replace(
                candidate.template.choices,
                several_calls=_round_trips(candidate, "", _CALLS),
                words_with_calls=_round_trips(candidate, "One moment.", _CALLS[:1]),
                needs_descriptions=not _shows_tools(candidate, {"name": "weather", "parameters": _TOOL["parameters"]}),
            )
    return replace(choices, tool_calls=FALLBACK)


def _tools_json(tool: dict[str, Any]) -> str:
    return json.dumps([{"type": "function", "function": tool}])


def _round_trips(tokens: "ExampleTokenizer", words: str, calls: list[Call]) -> bool:
    """Return whether this reply is decoded correctly if the model generates exactly the tokens it is trained on."""
    example = Example("?", with_calls(words, calls), chat=Chat(tools=_tools_json(_TOOL)))
    try:
        row, ids = tokens.encode(example, _NO_LIMIT), tokens.encode_reply(example)
    except InputError:
        return False
    text = tokens.decode_reply(row, ids[: min(index for index, token in enumerate(ids) if token in tokens.stop_ids)])
    return words in text and calls_in(text, {"weather": _TOOL["parameters"]}) == calls


def _shows_tools(tokens: "ExampleTokenizer", tool: dict[str, Any]) -> bool:
    """Return whether prompts include both the offered tool and the result of a call."""
    call_and_result = (("assistant", with_calls("", _CALLS[:1])), ("tool", "Drizzle"))
    try:
        offered, answered = (
            tokens.decode(
                tokens.encode(Example("?", chat=Chat(tools=_tools_json(tool), steps=steps)), _NO_LIMIT).prompt
            )
            for steps in ((), call_and_result)
        )
    except InputError:
        return False
    return "weather" in offered and "Drizzle" in answered


@torch.no_grad()
def _find_trained_end(tokens: "ExampleTokenizer", model: Any) -> str | None:
    """Find another token to end replies with, if the model was never trained to generate its template's own.

    That is common for a base model with a chat template. The untrained token's output weights are almost those of
    every other unused token, and no adapter changes them, so a sampled answer would rarely stop.
    """
    alternatives = [*tokens.stop_ids[1:], tokens.tokenizer.pad_token_id, tokens.tokenizer.bos_token_id]
    alternatives = [token for token in alternatives if token not in (None, tokens.end_id)]
    if not alternatives:
        return None
    question = tokens.encode(Example("What is the capital of France?"), _NO_LIMIT)
    ids = torch.tensor([question.prompt + tokens.encode_text("The capital of France is Paris.")], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    for token in alternatives:
        if logits[token] - logits[tokens.end_id] > _UNTRAINED_MARGIN:
            return tokens.tokenizer.convert_ids_to_tokens(token)
    return None
