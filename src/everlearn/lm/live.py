"""A learner as an ordinary Transformers model, for `generate`, `forward` and pipelines."""

import copy
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig

from everlearn.errors import InputError
from everlearn.lm.predictor import DEFAULT_NEW_TOKENS, Predictor, framed
from everlearn.models import Generator, Row
from everlearn.models.chat.portable import portable_template
from everlearn.models.tokens import Ids, common_prefix_length

log = logging.getLogger(__name__)

_IGNORED = -100


def live_model(predictor: Predictor, task: str | None) -> Any:
    """An object of the base model's own class, on the learner's weights, which stay as they are."""
    predictor.check_task(task)
    original = predictor.backbone.model
    model = copy.copy(original)
    model.generation_config = generation_config(predictor)
    calls = _Calls(predictor, task, model)
    # Pipelines read the signatures.
    model.forward = functools.wraps(original.forward)(functools.partial(calls.forward))
    model.generate = functools.wraps(original.generate)(functools.partial(calls.generate))
    model._apply = calls.stay
    model.train = lambda mode=True: _refuse("be trained", "Use Learner.learn") if mode else model
    model.save_pretrained = model.push_to_hub = lambda *_, **__: _refuse("be saved", "Use Learner.export")
    return model


def batch_tokenizer(backbone: Generator) -> Any:
    """A copy of the tokenizer that can pad a batch for `generate`, and whose template writes chats as in training."""
    tokenizer = copy.deepcopy(backbone.tokens.tokenizer)
    if backbone.tokens.uses_chat_template:
        tokenizer.chat_template = portable_template(backbone.tokens.with_current_date(), thinks=False)
    tokenizer.pad_token_id = backbone.tokens.pad_id
    tokenizer.padding_side = "right" if backbone.encoder_decoder else "left"
    tokenizer.clean_up_tokenization_spaces = False
    return tokenizer


def generation_config(predictor: Predictor) -> Any:
    """Greedy, and ending where `predict` ends, whatever the base model's own defaults are."""
    own, tokens = predictor.backbone.model.generation_config, predictor.tokens
    longest = max((spec.max_new_tokens or 0 for spec in predictor.specs.values()), default=0)
    return GenerationConfig(
        do_sample=False,
        max_new_tokens=max(longest, DEFAULT_NEW_TOKENS),
        eos_token_id=tokens.stop_ids,
        pad_token_id=tokens.pad_id,
        bos_token_id=own.bos_token_id,
        decoder_start_token_id=own.decoder_start_token_id,
    )


@dataclass(frozen=True)
class _Opening:
    """What a `forward` leaves on its cache, for a caller who decodes step by step."""

    rows: Sequence[Row]
    mask: Tensor
    width: int
    """Of the caller's ids, which the mask may exceed."""


class _Calls:
    def __init__(self, predictor: Predictor, task: str | None, model: Any) -> None:
        self.predictor, self.task, self.model = predictor, task, model
        self.method, self.backbone, self.tokens = predictor.method, predictor.backbone, predictor.tokens

    @torch.no_grad()
    def generate(self, inputs: Tensor | None = None, *args: Any, **keywords: Any) -> Any:
        ids, mask = self._given(keywords.pop("input_ids", inputs), keywords)
        rows = self.method.condition(self._rows(_unpadded(ids, mask)))
        own, mask = self.backbone.pad([row.prompt for row in rows], left=not self.backbone.encoder_decoder)
        if keywords.get("max_length") and not keywords.get("max_new_tokens"):
            opening = 1 if self.backbone.encoder_decoder else ids.shape[1]
            keywords["max_new_tokens"] = keywords.pop("max_length") - opening
        if own.shape != ids.shape or not torch.equal(own[mask], ids[mask]):
            # The model reads these, while the result, streamers and logits processors see the caller's ids.
            keywords["inputs_embeds"] = self.backbone.embedding(own)
        if not (self.backbone.encoder_decoder and "inputs_embeds" in keywords):
            keywords["input_ids"] = ids
        plain = copy.copy(self.backbone.model)
        plain.generation_config = self.model.generation_config
        with self.backbone.autocast():
            return plain.generate(None, *args, attention_mask=mask.long(), **keywords)

    def forward(self, input_ids: Tensor | None = None, attention_mask: Any = None, **keywords: Any) -> Any:
        keywords["attention_mask"] = attention_mask
        as_tuple = keywords.pop("return_dict", None) is False
        cache = keywords.get("cache", keywords.get("past_key_values"))
        if opening := getattr(cache, "_everlearn_opening", None):
            output = self._go_on(opening, cache, input_ids, keywords)
        else:
            begin = self._encode_and_decode if self.backbone.encoder_decoder else self._decode
            output, opening = begin(*self._given(input_ids, keywords), keywords)
            if output.get("cache") is not None:
                output.cache._everlearn_opening = opening
        return output.to_tuple() if as_tuple else output

    def stay(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda` and `half` would move the learner's weights, and leave its adapters behind."""
        probe = self.backbone.embedding.weight.new_empty(0)
        if (convert(probe).device, convert(probe).dtype) != (probe.device, probe.dtype):
            _refuse("change its device or type", "Give `device` and `precision` to Learner.open")
        return self.model

    def _encode_and_decode(self, ids: Tensor, mask: Tensor, keywords: dict[str, Any]) -> tuple[Any, _Opening]:
        rows = self._rows(_unpadded(ids, mask))
        own, mask = self.backbone.pad([row.prompt for row in self.method.condition(rows)])
        return self._run(input_ids=own, attention_mask=mask, **keywords), _Opening(rows, mask, ids.shape[1])

    def _decode(self, ids: Tensor, mask: Tensor, keywords: dict[str, Any]) -> tuple[Any, _Opening]:
        labels, keep = keywords.pop("labels", None), keywords.pop("logits_to_keep", 0)
        labels = None if labels is None else labels.to(ids.device)
        texts = prompts = _unpadded(ids, mask)
        if labels is not None:  # the answer takes no part in routing
            starts = [
                next((place for place, label in enumerate(row) if label != _IGNORED), 0)
                for row in _unpadded(labels, mask)
            ]
            prompts = [text[:start] or text for text, start in zip(texts, starts, strict=True)]
        rows = self._rows(prompts)
        ready = zip(self.method.condition(rows), texts, prompts, strict=True)
        wholes = [row.prompt + text[len(prompt) :] for row, text, prompt in ready]
        own, own_mask = self.backbone.pad(wholes, left=True)
        keywords["position_ids"] = (own_mask.cumsum(dim=1) - 1).clamp(min=0)
        output = self._run(input_ids=own, attention_mask=own_mask, **keywords)

        places = torch.full_like(ids, own.shape[1] - 1)
        places[mask] = torch.tensor(
            [place for pair in zip(texts, wholes, strict=True) for place in _places(*pair, own.shape[1])]
        ).to(places)
        callers = torch.arange(len(ids), device=ids.device)[:, None], places
        fields = dict(output, logits=output.logits[callers])
        if "hidden_states" in fields:
            fields["hidden_states"] = tuple(states[callers] for states in output.hidden_states)
        if labels is not None:
            fields["loss"] = self.model.loss_function(fields["logits"], labels, output.logits.shape[-1])
        fields["logits"] = fields["logits"][:, slice(-keep, None) if isinstance(keep, int) else keep]
        return type(output)(**fields), _Opening(rows, own_mask, ids.shape[1])

    def _go_on(self, opening: _Opening, cache: Any, ids: Any, keywords: dict[str, Any]) -> Any:
        self.method.condition(opening.rows)  # another call may have come between; nothing is routed again
        if self.backbone.encoder_decoder:
            if keywords.get("encoder_outputs") is None:
                raise InputError("With a cache, give the first call's encoder states as encoder_outputs.")
            return self._run(**keywords | {"attention_mask": opening.mask})
        added = cache.get_seq_length() - opening.mask.shape[1] + ids.shape[1]
        mask = torch.nn.functional.pad(opening.mask, (0, added), value=True)
        if (given := keywords["attention_mask"]) is not None:
            mask[:, -added:] = given[:, opening.width :].bool()
        positions = (mask.cumsum(dim=1) - 1)[:, -ids.shape[1] :]
        return self._run(**keywords | {"input_ids": ids, "attention_mask": mask, "position_ids": positions})

    def _run(self, **inputs: Any) -> Any:
        with self.backbone.autocast():
            return self.backbone.model(**inputs)

    def _given(self, ids: Tensor | None, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if ids is None or any(keywords.get(name) is not None for name in ("inputs_embeds", "encoder_outputs")):
            raise InputError("A learner chooses how to answer from a prompt's tokens. Give it input_ids.")
        keywords.pop("token_type_ids", None)
        mask = keywords.pop("attention_mask", None)
        mask = torch.ones_like(ids) if mask is None else mask
        if mask.shape != ids.shape or not mask.any(dim=1).all():
            raise InputError("attention_mask must have the shape of input_ids, and a token in every row.")
        return ids.to(self.backbone.device), mask.to(self.backbone.device).bool()

    def _rows(self, prompts: list[Ids]) -> list[Row]:
        """Routed, and with the instruction that `predict` would add. The caller's text is never shortened."""
        predictor, rows = self.predictor, []
        examples = [self.tokens.decode_example(prompt) for prompt in prompts]
        routes = predictor.route(examples, self.task) if predictor.router else [None] * len(prompts)
        for prompt, example, route in zip(prompts, examples, routes, strict=True):
            row = Row(prompt, query=self.tokens.strip_template(prompt))
            if route and route.stage is None:
                rows.append(row)
                continue
            spec = route.stage.spec if route and route.stage else predictor.specs[self.task or [*predictor.specs][-1]]
            if predictor.base_tokens.encode(example, sys.maxsize).prompt == prompt and not example.history:
                row = self.tokens.encode(framed(example, spec) if self.task else example, sys.maxsize, spec.instruction)
            elif spec.instruction:
                log.warning("A prompt is not one plain user's text, so its task's instruction was not added.")
            if route and route.stage:
                row = replace(row, task=spec.name, version=route.stage.version)
            rows.append(replace(row, task=self.task) if self.method.needs_task_id else row)
        return rows


def _unpadded(ids: Tensor, mask: Tensor) -> list[Ids]:
    return [tuple(row[real].tolist()) for row, real in zip(ids, mask, strict=True)]


def _places(given: Ids, run: Ids, width: int) -> list[int]:
    """Where each of the caller's tokens lies in a left-padded row into which others were inserted."""
    same = common_prefix_length([given[:-1], run])
    return [max(0, width - len(run if index < same else given) + index) for index in range(len(given))]


def _refuse(what: str, way: str) -> NoReturn:
    raise InputError(f"This model shares its weights with a learner, so it cannot {what}. {way}.")
