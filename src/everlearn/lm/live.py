"""Presents a learner as an ordinary Transformers model, for `generate`, `forward` and pipelines.

The caller's tokens are not always those that the model must read: a task may add its instruction, and a method its
soft prompt. The wrappers here run the model on the full input, and map its outputs back to the caller's positions.
"""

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

from everlearn.data.task import Example, TaskSpec
from everlearn.errors import InputError
from everlearn.lm.predictor import Predictor
from everlearn.lm.requests import DEFAULT_NEW_TOKENS, with_benchmark_prompt
from everlearn.models.chat.portable import portable_template
from everlearn.models.generator import Generator
from everlearn.models.kv_cache import CACHE
from everlearn.models.tokens import Ids, Row, common_prefix_length

log = logging.getLogger(__name__)

IGNORE_INDEX = -100


def live_model(predictor: Predictor, task: str | None) -> Any:
    """Return a model of the base model's class that shares the learner's weights, and refuses to change them."""
    predictor.check_task(task)
    original = predictor.backbone.model
    model = copy.copy(original)
    model.generation_config = generation_config(predictor)
    overrides = _ModelOverrides(predictor, task, model)
    # Pipelines inspect the signatures. `wraps` cannot set attributes on a bound method, but it can on a partial.
    model.forward = functools.wraps(original.forward)(functools.partial(overrides.forward))
    model.generate = functools.wraps(original.generate)(functools.partial(overrides.generate))
    model._apply = overrides.apply
    model.train = lambda mode=True: _refuse("be trained", "Use Learner.training") if mode else model
    model.save_pretrained = model.push_to_hub = lambda *_, **__: _refuse("be saved", "Use Learner.export")
    return model


def batch_tokenizer(backbone: Generator) -> Any:
    """Return a copy of the tokenizer that pads batches for `generate`, and formats chats as in training."""
    tokenizer = copy.deepcopy(backbone.tokens.tokenizer)
    if backbone.tokens.uses_chat_template:
        tokenizer.chat_template = portable_template(backbone.tokens.with_current_date(), thinks=False)
    tokenizer.pad_token_id = backbone.tokens.pad_id
    tokenizer.padding_side = "right" if backbone.encoder_decoder else "left"
    tokenizer.clean_up_tokenization_spaces = False
    return tokenizer


def generation_config(predictor: Predictor) -> Any:
    """Return settings for greedy decoding that stops where `predict` does, whatever the base model's defaults are."""
    base_config, tokens = predictor.backbone.model.generation_config, predictor.tokens
    longest_answer = max((spec.max_new_tokens or 0 for spec in predictor.specs.values()), default=0)
    return GenerationConfig(
        do_sample=False,
        max_new_tokens=max(longest_answer, DEFAULT_NEW_TOKENS),
        eos_token_id=tokens.stop_ids,
        pad_token_id=tokens.pad_id,
        bos_token_id=base_config.bos_token_id,
        decoder_start_token_id=base_config.decoder_start_token_id,
    )


@dataclass(frozen=True)
class _Prefill:
    """What the first `forward` attaches to its cache, so that a caller can decode step by step on the same route."""

    rows: Sequence[Row]
    mask: Tensor
    """The attention mask of the input that the model read."""
    caller_length: int
    """The length of the caller's `input_ids`. The mask is longer if tokens were inserted."""


class _ModelOverrides:
    """The methods that `live_model` replaces."""

    def __init__(self, predictor: Predictor, task: str | None, model: Any) -> None:
        self.predictor, self.task, self.model = predictor, task, model
        self.method, self.backbone, self.tokens = predictor.method, predictor.backbone, predictor.tokens

    @torch.no_grad()
    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        caller_ids, caller_mask = self._pop_inputs(kwargs.pop("input_ids", inputs), kwargs)
        rows = self.method.condition(self._route(_unpadded(caller_ids, caller_mask)))
        ids, mask = self.backbone.pad([row.prompt for row in rows], left=not self.backbone.encoder_decoder)
        if kwargs.get("max_length") and not kwargs.get("max_new_tokens"):
            prompt_length = 1 if self.backbone.encoder_decoder else caller_ids.shape[1]
            kwargs["max_new_tokens"] = kwargs.pop("max_length") - prompt_length
        if ids.shape != caller_ids.shape or not torch.equal(ids[mask], caller_ids[mask]):
            # The model reads these, while the result, streamers and logits processors see the caller's ids.
            kwargs["inputs_embeds"] = self.backbone.embedding(ids)
        if not (self.backbone.encoder_decoder and "inputs_embeds" in kwargs):
            kwargs["input_ids"] = caller_ids
        unwrapped = copy.copy(self.backbone.model)
        unwrapped.generation_config = self.model.generation_config
        with self.backbone.autocast():
            return unwrapped.generate(None, *args, attention_mask=mask.long(), **kwargs)

    def forward(self, input_ids: Tensor | None = None, attention_mask: Any = None, **kwargs: Any) -> Any:
        kwargs["attention_mask"] = attention_mask
        as_tuple = kwargs.pop("return_dict", None) is False
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if prefill := getattr(cache, "_everlearn_prefill", None):
            output = self._decode_step(prefill, cache, input_ids, kwargs)
        else:
            run_prefill = self._prefill_encoder_decoder if self.backbone.encoder_decoder else self._prefill_decoder
            output, prefill = run_prefill(*self._pop_inputs(input_ids, kwargs), kwargs)
            if output.get(CACHE) is not None:
                output[CACHE]._everlearn_prefill = prefill
        return output.to_tuple() if as_tuple else output

    def apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Allow `to`, `cuda` and `half` only if they change nothing: they would move the weights, but no adapter."""
        probe = self.backbone.embedding.weight.new_empty(0)
        converted = convert(probe)
        if (converted.device, converted.dtype) != (probe.device, probe.dtype):
            _refuse("change its device or type", "Give `device` and `precision` to Learner.open")
        return self.model

    def _prefill_encoder_decoder(
        self, caller_ids: Tensor, caller_mask: Tensor, kwargs: dict[str, Any]
    ) -> tuple[Any, _Prefill]:
        rows = self._route(_unpadded(caller_ids, caller_mask))
        ids, mask = self.backbone.pad([row.prompt for row in self.method.condition(rows)])
        return self._run(input_ids=ids, attention_mask=mask, **kwargs), _Prefill(rows, mask, caller_ids.shape[1])

    def _prefill_decoder(self, caller_ids: Tensor, caller_mask: Tensor, kwargs: dict[str, Any]) -> tuple[Any, _Prefill]:
        labels, logits_to_keep = kwargs.pop("labels", None), kwargs.pop("logits_to_keep", 0)
        sequences = prompts = _unpadded(caller_ids, caller_mask)
        if labels is not None:  # the answer must not affect the route
            labels = labels.to(caller_ids.device)
            prompts = list(map(_before_first_label, sequences, _unpadded(labels, caller_mask)))
        rows = self._route(prompts)
        full_sequences = [
            row.prompt + sequence[len(prompt) :]
            for row, sequence, prompt in zip(self.method.condition(rows), sequences, prompts, strict=True)
        ]
        ids, mask = self.backbone.pad(full_sequences, left=True)
        kwargs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        output = self._run(input_ids=ids, attention_mask=mask, **kwargs)

        # For each of the caller's positions, the position in `ids` whose output it gets. Padding gets the last.
        positions = torch.full_like(caller_ids, ids.shape[1] - 1)
        aligned = [_align(*pair, ids.shape[1]) for pair in zip(sequences, full_sequences, strict=True)]
        positions[caller_mask] = torch.tensor([position for row in aligned for position in row]).to(positions)
        index = torch.arange(len(caller_ids), device=caller_ids.device)[:, None], positions
        fields = dict(output, logits=output.logits[index])
        if "hidden_states" in fields:
            fields["hidden_states"] = tuple(states[index] for states in output.hidden_states)
        if labels is not None:
            fields["loss"] = self.model.loss_function(fields["logits"], labels, output.logits.shape[-1])
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        fields["logits"] = fields["logits"][:, kept]
        return type(output)(**fields), _Prefill(rows, mask, caller_ids.shape[1])

    def _decode_step(self, prefill: _Prefill, cache: Any, ids: Any, kwargs: dict[str, Any]) -> Any:
        self.method.condition(prefill.rows)  # another call may have selected other weights since the last step
        if self.backbone.encoder_decoder:
            if kwargs.get("encoder_outputs") is None:
                raise InputError(
                    "With a cache, give the first call's encoder states as encoder_outputs.", argument="encoder_outputs"
                )
            return self._run(**kwargs | {"attention_mask": prefill.mask})
        n_generated = cache.get_seq_length() - prefill.mask.shape[1] + ids.shape[1]
        mask = torch.nn.functional.pad(prefill.mask, (0, n_generated), value=True)
        if (caller_mask := kwargs["attention_mask"]) is not None:
            mask[:, -n_generated:] = caller_mask[:, prefill.caller_length :].bool()
        positions = (mask.cumsum(dim=1) - 1)[:, -ids.shape[1] :]
        return self._run(**kwargs | {"input_ids": ids, "attention_mask": mask, "position_ids": positions})

    def _run(self, **inputs: Any) -> Any:
        with self.backbone.autocast():
            return self.backbone.model(**inputs)

    def _pop_inputs(self, ids: Tensor | None, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Validate the caller's ids and mask, and return them on the model's device. The mask leaves `kwargs`."""
        if ids is None or any(kwargs.get(name) is not None for name in ("inputs_embeds", "encoder_outputs")):
            raise InputError(
                "A learner chooses how to answer from a prompt's tokens. Give it input_ids.", argument="input_ids"
            )
        kwargs.pop("token_type_ids", None)
        mask = kwargs.pop("attention_mask", None)
        if mask is None:
            mask = torch.ones_like(ids)
        if mask.shape != ids.shape or not mask.any(dim=1).all():
            raise InputError(
                "attention_mask must have the shape of input_ids, and a token in every row.", argument="attention_mask"
            )
        return ids.to(self.backbone.device), mask.to(self.backbone.device).bool()

    def _route(self, prompts: list[Ids]) -> list[Row]:
        """Route each prompt, and add the instruction that `predict` would add. No prompt is truncated."""
        predictor, rows = self.predictor, []
        examples = [self.tokens.decode_example(prompt) for prompt in prompts]
        if predictor.router is None:
            # If no task is named, the tasks all have the same instruction, so any one of them will do.
            spec = predictor.specs[self.task or list(predictor.specs)[-1]]
            task_id = self.task if self.method.needs_task_id else None
            return [
                replace(self._with_instruction(prompt, example, spec), task=task_id)
                for prompt, example in zip(prompts, examples, strict=True)
            ]
        for prompt, example, route in zip(prompts, examples, predictor.route(examples, self.task), strict=True):
            if (stage := route.stage) is None:
                rows.append(self._unchanged(prompt))
            else:
                row = self._with_instruction(prompt, example, stage.spec)
                rows.append(replace(row, task=stage.task, version=stage.version))
        return rows

    def _with_instruction(self, prompt: Ids, example: Example, spec: TaskSpec) -> Row:
        """Encode a prompt again with its task's instruction, if `example` recovers the prompt exactly."""
        if self.predictor.base_tokens.encode(example, sys.maxsize).prompt == prompt and not example.history:
            if self.task:
                example = with_benchmark_prompt(example, spec)
            return self.tokens.encode(example, sys.maxsize, spec.instruction)
        if spec.instruction:
            log.warning("A prompt is not a single user message, so its task's instruction was not added.")
        return self._unchanged(prompt)

    def _unchanged(self, prompt: Ids) -> Row:
        return Row(prompt, query=self.tokens.strip_template(prompt))


def _unpadded(ids: Tensor, mask: Tensor) -> list[Ids]:
    return [tuple(row[row_mask].tolist()) for row, row_mask in zip(ids, mask, strict=True)]


def _before_first_label(sequence: Ids, labels: Ids) -> Ids:
    """Return the prompt of a labelled sequence. If all its tokens or none are labelled, that is the whole sequence."""
    start = next((index for index, label in enumerate(labels) if label != IGNORE_INDEX), 0)
    return sequence[:start] if start else sequence


def _align(sequence: Ids, full_sequence: Ids, width: int) -> list[int]:
    """Return the position of each token of `sequence` in `full_sequence`, once that is left-padded to `width`.

    The tokens before the inserted ones are counted from the start, and the rest from the end.
    """
    n_before = common_prefix_length([sequence[:-1], full_sequence])
    return [
        max(0, width - len(full_sequence if index < n_before else sequence) + index) for index in range(len(sequence))
    ]


def _refuse(action: str, advice: str) -> NoReturn:
    raise InputError(f"This model shares its weights with a learner, so it cannot {action}. {advice}.")
