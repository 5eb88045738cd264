"""Finding, once for a new learner, how its model writes tool calls and which token can end its replies."""

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from everlearn.data.task import Chat, Example
from everlearn.errors import InputError
from everlearn.metrics.tool_calls import Call, calls_in, with_calls
from everlearn.models.chat_template import FALLBACK, FROM_TOKENIZER, PLAIN_TEXT, TemplateChoices
from everlearn.models.tool_calls import RESPONSE_TEMPLATES

if TYPE_CHECKING:
    from everlearn.models.tokens import Tokens

# After a whole reply, SmolLM2-135M finds its untrained <|im_end|> e^17 times less likely than its own end token.
_UNTRAINED_MARGIN = math.log(1000)
_PARAMETERS = {"city": {"type": "string", "description": "City"}, "days": {"type": "integer", "description": "Days"}}
_TOOL = {"name": "weather", "description": "Forecasts", "parameters": {"type": "object", "properties": _PARAMETERS}}
_CALLS = [{"name": "weather", "arguments": {"city": city, "days": 2}} for city in ("Oslo", "Lima")]


def choose(tokens: "Tokens", model: Any) -> TemplateChoices:
    choices = TemplateChoices(end=_trained_end(tokens, model))
    shipped = "tool_calls" in (getattr(tokens.tokenizer, "response_template", None) or {}).get("fields", ())
    for name in (PLAIN_TEXT, *RESPONSE_TEMPLATES, *[FROM_TOKENIZER] * shipped):
        native = tokens.trying(replace(choices, tool_calls=name))
        if _reads_back(native, "", _CALLS[:1]) and _shows_tools(native, _TOOL):
            return replace(
                native.template.choices,
                several_calls=_reads_back(native, "", _CALLS),
                words_with_calls=_reads_back(native, "One moment.", _CALLS[:1]),
                needs_descriptions=not _shows_tools(native, {"name": "weather", "parameters": _TOOL["parameters"]}),
            )
    return replace(choices, tool_calls=FALLBACK)


def _listed(tool: dict[str, Any]) -> str:
    return json.dumps([{"type": "function", "function": tool}])


def _reads_back(tokens: "Tokens", words: str, calls: list[Call]) -> bool:
    """Whether a model that wrote this reply exactly as it is trained would be understood."""
    example = Example("?", with_calls(words, calls), chat=Chat(tools=_listed(_TOOL)))
    try:
        row, ids = tokens.encode(example, 10**6), tokens.reply(example)
    except InputError:
        return False
    text = tokens.said(row, ids[: min(index for index, token in enumerate(ids) if token in tokens.stops)])
    return words in text and calls_in(text, {"weather": _TOOL["parameters"]}) == calls


def _shows_tools(tokens: "Tokens", tool: dict[str, Any]) -> bool:
    """Whether a prompt holds the tools that are offered, and the result of a call."""
    steps = (("assistant", with_calls("", _CALLS[:1])), ("tool", "Drizzle"))
    try:
        offered, answered = (
            tokens.decode(tokens.encode(Example("?", chat=Chat(tools=_listed(tool), steps=some)), 10**6).prompt)
            for some in ((), steps)
        )
    except InputError:
        return False
    return "weather" in offered and "Drizzle" in answered


@torch.no_grad()
def _trained_end(tokens: "Tokens", model: Any) -> str | None:
    """Another token to end replies with, if the model never learned to write the one that its template has.

    That is usual for a base model with a chat template. The untrained token's output weights are almost those of
    every other unused token, and no adapter changes them, so a sampled answer would rarely stop.
    """
    others = [*tokens.stops[1:], tokens.tokenizer.pad_token_id, tokens.tokenizer.bos_token_id]
    if not (others := [token for token in others if token not in (None, tokens.end)]):
        return None
    question = tokens.encode(Example("What is the capital of France?"), 10**6)
    ids = torch.tensor([question.prompt + tokens.plain("The capital of France is Paris.")], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    for token in others:
        if logits[token] - logits[tokens.end] > _UNTRAINED_MARGIN:
            return tokens.tokenizer.convert_ids_to_tokens(token)
    return None
