"""Decides which text of a chat or an email the router should embed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from everlearn.components.routing.features import FeatureExtractor, Features
from everlearn.components.routing.recall import RowRecall
from everlearn.components.routing.scope import ScopeDetector
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.data.message import follow_up_chain
from everlearn.data.task import Example
from everlearn.data.wrapping import Assessment
from everlearn.store.migrate.text import text_rules


class InputReader:
    """Picks the message of a chat to route by, and then drops its out-of-scope parts, such as a signature.

    Scope is always judged at `DEFAULT_ABSTAIN`, so that a caller's `abstain` cannot change which text is read.
    """

    def __init__(
        self, extractor: FeatureExtractor, scope: ScopeDetector, recall: RowRecall | None, max_length: int
    ) -> None:
        self._extractor, self._scope, self._recall, self._max_length = extractor, scope, recall, max_length
        self._rules = text_rules(*(stage.spec for stage in scope.stages))
        self._cache: dict[str, Features] = {}

        specs = {task: [stage.spec for stage in scope.stages_of(task)] for task in scope.tasks}
        has_encoder = extractor.encoder is not None
        self._tasks_read_by_parts = [
            task
            for task in specs
            if all(self._rules.routes_by_parts(spec, has_encoder=has_encoder) for spec in specs[task])
        ]
        self._one_sentence_tasks = [
            task for task in self._tasks_read_by_parts if all(spec.labels and spec.one_sentence for spec in specs[task])
        ]
        self._stages_read_by_parts = [stage for task in self._tasks_read_by_parts for stage in scope.stages_of(task)]

    def read(self, examples: Sequence[Example]) -> tuple[Features, list[Example | None]]:
        """Return each example's features, and the message that they came from if it is not the whole last one."""
        chains = [follow_up_chain(example, self._rules.unwrap) for example in examples]
        features, messages = self._choose_messages(chains)
        if self._tasks_read_by_parts:
            self._shorten_in_place(features, messages)
        changed = [None if message is chain[0] else message for message, chain in zip(messages, chains, strict=True)]
        return features, changed

    def _choose_messages(self, chains: Sequence[Sequence[Example]]) -> tuple[Features, list[Example]]:
        """From each chain of follow-ups, choose the newest message that is in scope, or else the oldest."""
        messages = [message for chain in chains for message in chain]
        features = self._extractor.features(messages, self._max_length)
        if len(messages) == len(chains):
            return features, messages
        in_scope = self._in_scope(self._scope.tasks, features)
        chosen, start = [], 0
        for chain in chains:
            indices = range(start, start + len(chain))
            chosen.append(next((index for index in indices if in_scope[index]), indices[-1]))
            start += len(chain)
        return features.take(chosen), [messages[index] for index in chosen]

    def _shorten_in_place(self, features: Features, messages: list[Example]) -> None:
        self._cache = {message.prompt: features.take([row]) for row, message in enumerate(messages)}
        tasks_read_whole = [task for task in self._scope.tasks if task not in self._tasks_read_by_parts]
        keep_whole = self._in_scope(tasks_read_whole, features) | self._is_trained_row(features)
        keep_whole |= torch.tensor([bool(message.prefix or message.suffix) for message in messages], dtype=torch.bool)

        # A message is split into sentences if it may belong to a task of single sentences, and otherwise into lines.
        by_sentence = torch.zeros_like(keep_whole)
        if self._one_sentence_tasks:
            longer_tasks = [task for task in self._tasks_read_by_parts if task not in self._one_sentence_tasks]
            by_sentence = ~self._in_scope(longer_tasks, features)

        for one_sentence in (False, True):
            rows = (~keep_whole & (by_sentence == one_sentence)).nonzero()[:, 0].tolist()
            if not rows:
                continue
            shortened = self._rules.shorten_for_routing(
                [messages[row].prompt for row in rows],
                self._assess,
                one_sentence=one_sentence,
                quotations=any(stage.spec.quotations for stage in self._stages_read_by_parts),
                may_use_base_model=not self._scope.only_labels,
            )
            for row, text in zip(rows, shortened, strict=True):
                if text != messages[row].prompt:
                    new = self._features([text])
                    features.means[row], features.lengths[row] = new.means[0], new.lengths[0]
                    messages[row] = Example(text)

    def _assess(self, texts: Sequence[str]) -> list[Assessment]:
        features = self._features(texts)
        trained = self._is_trained_row(features)
        ood_scores = self._scope.ood_score(self._stages_read_by_parts, features).masked_fill(trained, 0)
        in_scope = self._in_scope(self._tasks_read_by_parts, features) | trained
        return list(map(Assessment, ood_scores.tolist(), in_scope.tolist()))

    def _features(self, texts: Sequence[str]) -> Features:
        if new_texts := [text for text in dict.fromkeys(texts) if text not in self._cache]:
            features = self._extractor.features([Example(text) for text in new_texts], self._max_length)
            self._cache.update((text, features.take([row])) for row, text in enumerate(new_texts))
        return Features.cat([self._cache[text] for text in texts])

    def _in_scope(self, tasks: Sequence[str], features: Features) -> Tensor:
        return self._scope.in_scope(tasks, features, DEFAULT_ABSTAIN)

    def _is_trained_row(self, features: Features) -> Tensor:
        if self._recall is None:
            return torch.zeros(len(features.means), dtype=torch.bool)
        return self._recall.is_trained_row(features.means)
