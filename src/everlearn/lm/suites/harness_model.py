"""Adapt a learner to lm-evaluation-harness's `LM` interface. Importing this module needs the `suite` extra.

The harness's own adapter, HFLM, would let each candidate answer influence routing, and it batches by rows where this
one batches by tokens. Prompts are tokenised as HFLM does it, so a plain model gets the same scores from both.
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
from everlearn.lm.batched import generate_all, in_batches
from everlearn.lm.predictor import Predictor
from everlearn.models.decoding import Decoding, Generated, SequenceState
from everlearn.models.tokens import Ids, Row

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT_LENGTH = 2048  # the harness's default, for a model that states no limit
_STOP_SEARCH_TOKENS = 16  # stop strings are searched for in this many of the newest tokens


class HarnessModel(LM):
    """Answers the harness's three kinds of request with a predictor. `description` labels the progress bar."""

    def __init__(self, predictor: Predictor, description: str) -> None:
        super().__init__()
        self.predictor, method = predictor, predictor.method
        self.method, self.backbone, self.tokens = method, method.backbone, method.backbone.tokens
        self.description = description
        self.stderr = sys.stderr  # saved for the progress bar, since `Suite.score` silences the harness's stderr
        self.context_length = (self.backbone.max_positions or _DEFAULT_CONTEXT_LENGTH) - method.added_tokens
        candidates = self.tokens.tokenizer.bos_token_id, self.tokens.tokenizer.eos_token_id, self.tokens.end_id
        self.start_id = next(token for token in candidates if token is not None)
        self.truncated_prompts = 0

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """For each (context, answer), return the answer's log-probability and whether greedy decoding gives it."""
        full_texts = ["".join(request.args) for request in requests]
        contexts = [request.args[0].rstrip() for request in requests]
        prompts = self._encode(contexts)
        if self.backbone.encoder_decoder:
            continuations = [text[len(context) :] for text, context in zip(full_texts, contexts, strict=True)]
            answers = self._encode(continuations, special_tokens=False)
        else:
            answers = [ids[len(prompt) :] for ids, prompt in zip(self._encode(full_texts), prompts, strict=True)]
        return self._score_pairs(list(zip(prompts, answers, strict=True)))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the log-probability of each whole text, summed over windows that fit the model."""
        windows_by_text = [
            [*map(make_disjoint_window, get_rolling_token_windows(list(ids), self.start_id, self.context_length, 1))]
            for ids in self._encode([request.args[0] for request in requests])
        ]
        pairs = [(tuple(context), tuple(target)) for windows in windows_by_text for context, target in windows]
        log_probs = (log_prob for log_prob, _ in self._score_pairs(pairs))
        return [sum(next(log_probs) for _ in windows) for windows in windows_by_text]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """For each (prompt, generation options), return the generated text up to its first stop string."""
        all_options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        all_stops = [[stop for stop in options["until"] if stop] for options in all_options]
        decodings = [
            Decoding(
                max_new_tokens=options["max_gen_toks"],
                temperature=options.get("temperature", 1.0) if options.get("do_sample") else 0.0,
                top_k=options.get("top_k"),
                top_p=options.get("top_p", 1.0),
                seed=index,
            )
            for index, options in enumerate(all_options)
        ]
        rows = self._route(self._encode([request.args[0] for request in requests]))

        def has_stopped(stops: list[str], generated: Generated) -> bool:
            newest = self.tokens.decode(generated.tokens[-_STOP_SEARCH_TOKENS:])
            return any(stop in newest for stop in stops)

        sequences = []
        for row, decoding, stops in zip(rows, decodings, all_stops, strict=True):
            answer_tokens = min(decoding.max_new_tokens, self.context_length // 2)
            sequences.append(SequenceState(self._truncate(row, answer_tokens), decoding, partial(has_stopped, stops)))
        with redirect_stderr(self.stderr):
            outputs = generate_all(self.method, sequences, self.description)
        texts = [self.tokens.decode(output.tokens) for output in outputs]
        return [_cut_at_first_stop(text, stops) for text, stops in zip(texts, all_stops, strict=True)]

    def _score_pairs(self, pairs: list[tuple[Ids, Ids]]) -> list[tuple[float, bool]]:
        """For each (prompt, answer) of token ids, return the answer's log-probability and whether it is greedy.

        Answers that differ only in their last token, such as the letters of a multiple choice, share a forward pass.
        """
        last_tokens = defaultdict(list)  # by (prompt, stem), where the stem is an answer without its last token
        for prompt, answer in pairs:
            if answer:
                last_tokens[prompt, answer[:-1]].append(answer[-1])
        keys = list(last_tokens)
        rows = [
            self._truncate(replace(row, answer=(*stem, last_tokens[prompt, stem][0])), len(stem))
            for row, (prompt, stem) in zip(self._route([prompt for prompt, _ in keys]), keys, strict=True)
        ]

        def score_batch(batch: list[int], conditioned_rows: Sequence[Row]) -> list[list[tuple[float, bool]]]:
            # The logits of all the rows' answer tokens are concatenated. A row's answers all read the same positions.
            positions: list[int] = []
            targets, answer_lengths, offset = [], [], 0
            for index in batch:
                _, stem = keys[index]
                length = len(stem) + 1
                for last_token in last_tokens[keys[index]]:
                    answer_lengths.append(length)
                    positions += range(offset, offset + length)
                    targets += [*stem, last_token]
                offset += length
            log_probs = self.backbone.logits(conditioned_rows).log_softmax(dim=1)  # [answer tokens, vocabulary]
            target_log_probs = log_probs[positions, targets].cpu().split(answer_lengths)
            is_greedy = (log_probs.argmax(dim=1).cpu()[positions] == torch.tensor(targets)).split(answer_lengths)
            results = (
                (float(token_log_probs.sum()), bool(matches.all()))
                for token_log_probs, matches in zip(target_log_probs, is_greedy, strict=True)
            )
            return [[next(results) for _ in last_tokens[keys[index]]] for index in batch]

        # An answer token counts as four, because its logits take more memory than a prompt token does.
        lengths = [len(row.prompt) + 4 * len(row.answer) for row in rows]
        scores = self._in_batches(rows, lengths, score_batch)
        scores_by_key = {key: iter(row_scores) for key, row_scores in zip(keys, scores, strict=True)}
        return [next(scores_by_key[prompt, answer[:-1]]) if answer else (0.0, True) for prompt, answer in pairs]

    def _encode(self, texts: list[str], special_tokens: bool = True) -> list[Ids]:
        distinct = list(dict.fromkeys(texts))
        ids = self.tokens.tokenizer(distinct, add_special_tokens=special_tokens)["input_ids"]
        by_text = dict(zip(distinct, map(tuple, ids), strict=True))
        return [by_text[text] for text in texts]

    def _route(self, prompts: list[Ids]) -> list[Row]:
        """Make a row for each prompt, routed by the prompt alone. A method that needs a task ID gets its newest."""
        distinct, rows = list(dict.fromkeys(prompts)), []
        forced_task = self.method.tasks[-1] if self.method.needs_task_id else None
        for prompt in distinct:
            ids = prompt or (self.start_id,)
            rows.append(Row(ids, query=ids[-self.context_length :], task=forced_task))
        if router := self.predictor.router:
            examples = [Example(self.tokens.decode(row.query), keep_end=True) for row in rows]
            stages = [route.stage for route in router.route(router.read(examples, self.context_length)[0], abstain=0)]
            rows = [
                replace(row, task=stage.task, version=stage.version) if stage else row
                for row, stage in zip(rows, stages, strict=True)
            ]
            adapted = sum(stage is not None for stage in stages)
            log.info("%s: %d of %d prompts went to a task's adapter.", self.description, adapted, len(rows))
        by_prompt = dict(zip(distinct, rows, strict=True))
        return [by_prompt[prompt] for prompt in prompts]

    def _truncate(self, row: Row, answer_tokens: int) -> Row:
        """Leave room for the answer. As in the harness, a long prompt loses its start: the few-shot examples."""
        max_tokens = max(1, self.context_length - (0 if self.backbone.encoder_decoder else answer_tokens))
        if len(row.prompt) > max_tokens:
            self.truncated_prompts += 1
        return replace(row, prompt=row.prompt[-max_tokens:])

    @torch.no_grad()
    def _in_batches(
        self, rows: list[Row], lengths: list[int], process: Callable[[list[int], Sequence[Row]], list[Any]]
    ) -> list[Any]:
        """Call `process(indices, conditioned rows)` on batches limited by `lengths`, and return a result per row."""

        def make_batches(indices: list[int]) -> list[list[int]]:
            return self.backbone.batch_by_length([lengths[index] for index in indices], 4 * self.backbone.micro_tokens)

        def run_batch(batch: list[int]) -> list[Any]:
            return process(batch, self.method.condition([rows[index] for index in batch]))

        with redirect_stderr(self.stderr):
            return in_batches(self.backbone, rows, make_batches, run_batch, self.description)


def _cut_at_first_stop(text: str, stops: list[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
