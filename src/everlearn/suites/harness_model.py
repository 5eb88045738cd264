"""A learner as a model of lm-evaluation-harness. Importing this needs the `suite` extra.

The harness's own HFLM would route on a question together with each candidate answer, and batches by rows
where this batches by tokens. Prompts are tokenised as it does, so a plain model gets the same scores.
"""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from everlearn.data.task import Example
from everlearn.lm.batched import in_batches, write_all
from everlearn.lm.predictor import Predictor
from everlearn.models import Row
from everlearn.models.decoding import Decoding, Generated, SequenceState
from everlearn.models.tokens import Ids

log = logging.getLogger(__name__)

_WINDOW = 2048  # the harness's, for a model that states no limit
_STOP_TOKENS = 16  # a stop text is looked for in this many of the newest tokens


class HarnessModel(LM):
    def __init__(self, predictor: Predictor, description: str) -> None:
        super().__init__()
        self.predictor, method = predictor, predictor.method
        self.method, self.backbone, self.tokens = method, method.backbone, method.backbone.tokens
        self.description, self.stderr = description, sys.stderr
        self.window = (self.backbone.max_positions or _WINDOW) - method.added_tokens
        starts = self.tokens.tokenizer.bos_token_id, self.tokens.tokenizer.eos_token_id, self.tokens.end_id
        self.start = next(token for token in starts if token is not None)
        self.shortened = 0

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        wholes = ["".join(request.args) for request in requests]
        contexts = [request.args[0].rstrip() for request in requests]
        prompts = self._encode(contexts)
        if self.backbone.encoder_decoder:
            rests = [whole[len(context) :] for whole, context in zip(wholes, contexts, strict=True)]
            answers = self._encode(rests, special=False)
        else:
            answers = [ids[len(prompt) :] for ids, prompt in zip(self._encode(wholes), prompts, strict=True)]
        return self._likelihoods(list(zip(prompts, answers, strict=True)))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        windows = [
            [*map(make_disjoint_window, get_rolling_token_windows(list(ids), self.start, self.window, 1))]
            for ids in self._encode([request.args[0] for request in requests])
        ]
        found = iter(self._likelihoods([(tuple(a), tuple(b)) for text in windows for a, b in text]))
        return [sum(next(found)[0] for _ in text) for text in windows]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        asked = [normalize_gen_kwargs(request.args[1]) for request in requests]
        stops = [[stop for stop in one["until"] if stop] for one in asked]
        decodings = [
            Decoding(
                max_new_tokens=one["max_gen_toks"],
                temperature=one.get("temperature", 1.0) if one.get("do_sample") else 0.0,
                top_k=one.get("top_k"),
                top_p=one.get("top_p", 1.0),
                seed=index,
            )
            for index, one in enumerate(asked)
        ]
        rows = [
            self._fit(row, min(decoding.max_new_tokens, self.window // 2))
            for row, decoding in zip(
                self._route(self._encode([request.args[0] for request in requests])), decodings, strict=True
            )
        ]

        def stopped(own: list[str], so_far: Generated) -> bool:
            newest = self.tokens.decode(so_far.tokens[-_STOP_TOKENS:])
            return any(stop in newest for stop in own)

        writers = [*map(SequenceState, rows, decodings, (partial(stopped, own) for own in stops))]
        with redirect_stderr(self.stderr):
            texts = [self.tokens.decode(one.tokens) for one in write_all(self.method, writers, self.description)]
        return [
            min([text, *(text.partition(stop)[0] for stop in own)], key=len)
            for text, own in zip(texts, stops, strict=True)
        ]

    def _likelihoods(self, pairs: list[tuple[Ids, Ids]]) -> list[tuple[float, bool]]:
        # Answers that differ only in their last token, as the letters of a multiple choice do, share a pass.
        lasts = defaultdict(list)
        for prompt, answer in pairs:
            if answer:
                lasts[prompt, answer[:-1]].append(answer[-1])
        keys = list(lasts)
        rows = [
            self._fit(replace(row, answer=(*key[1], lasts[key][0])), len(key[1]))
            for row, key in zip(self._route([prompt for prompt, _ in keys]), keys, strict=True)
        ]

        def score(batch: list[int], ready: Sequence[Row]) -> list[list[tuple[float, bool]]]:
            places: list[int] = []
            targets, sizes, first = [], [], 0
            for index in batch:
                for last in lasts[keys[index]]:
                    sizes.append(len(rows[index].answer))
                    places += range(first, first + sizes[-1])
                    targets += [*keys[index][1], last]
                first += sizes[-1]
            logs = self.backbone.logits(ready).log_softmax(dim=1)
            chosen, greedy = logs[places, targets].cpu(), logs.argmax(dim=1).cpu()[places]
            hits = (greedy == torch.tensor(targets)).split(sizes)
            each = ((float(a.sum()), bool(b.all())) for a, b in zip(chosen.split(sizes), hits, strict=True))
            return [[next(each) for _ in lasts[keys[index]]] for index in batch]

        # An answer's token takes more memory than a prompt's, for its logits.
        lengths = [len(row.prompt) + 4 * len(row.answer) for row in rows]
        scored = self._in_batches(rows, lengths, score)
        found = {key: iter(results) for key, results in zip(keys, scored, strict=True)}
        return [next(found[prompt, answer[:-1]]) if answer else (0.0, True) for prompt, answer in pairs]

    def _encode(self, texts: list[str], special: bool = True) -> list[Ids]:
        distinct = list(dict.fromkeys(texts))
        ids = self.tokens.tokenizer(distinct, add_special_tokens=special)["input_ids"]
        by_text = dict(zip(distinct, map(tuple, ids), strict=True))
        return [by_text[text] for text in texts]

    def _route(self, prompts: list[Ids]) -> list[Row]:
        """By the prompt alone. A method that must be told a task is told its newest."""
        distinct, rows = list(dict.fromkeys(prompts)), []
        told = self.method.tasks[-1] if self.method.needs_task_id else None
        for prompt in distinct:
            ids = prompt or (self.start,)
            rows.append(Row(ids, query=ids[-self.window :], task=told))
        if router := self.predictor.router:
            examples = [Example(self.tokens.decode(row.query), keep_end=True) for row in rows]
            stages = [route.stage for route in router.route(router.read(examples, self.window)[0], abstain=0)]
            rows = [
                replace(row, task=stage.task, version=stage.version) if stage else row
                for row, stage in zip(rows, stages, strict=True)
            ]
            adapted = sum(stage is not None for stage in stages)
            log.info("%s: %d of %d prompts went to a task's adapter.", self.description, adapted, len(rows))
        by_prompt = dict(zip(distinct, rows, strict=True))
        return [by_prompt[prompt] for prompt in prompts]

    def _fit(self, row: Row, answer_tokens: int) -> Row:
        """As in the harness, a long prompt loses its start, where the worked examples are."""
        room = max(1, self.window - (0 if self.backbone.encoder_decoder else answer_tokens))
        self.shortened += len(row.prompt) > room
        return replace(row, prompt=row.prompt[-room:])

    @torch.no_grad()
    def _in_batches(
        self, rows: list[Row], lengths: list[int], work: Callable[[list[int], Sequence[Row]], list[Any]]
    ) -> list[Any]:
        def cut(indices: list[int]) -> list[list[int]]:
            return self.backbone.batch_by_length([lengths[index] for index in indices], 4 * self.backbone.micro_tokens)

        def conditioned(batch: list[int]) -> list[Any]:
            return work(batch, self.method.condition([rows[index] for index in batch]))

        with redirect_stderr(self.stderr):
            return in_batches(self.backbone, rows, cut, conditioned, self.description)
