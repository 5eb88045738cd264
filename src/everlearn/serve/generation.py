"""Runs completion requests on a language model, one token at a time, with continuous batching."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

from everlearn.lm.batched import make_engine, prompt_batches
from everlearn.lm.predictor import Predictor
from everlearn.models.decoding import Engine, SequenceState
from everlearn.serve.errors import to_api_error
from everlearn.serve.sequence_group import SequenceGroup

log = logging.getLogger(__name__)


class GenerationBatch:
    """The jobs that share one engine. They run on the same loaded model, with its adapters either on or off."""

    def __init__(self, predictor: Predictor, adapters_off: bool) -> None:
        self.predictor, self.adapters_off, self._method = predictor, adapters_off, predictor.method
        self.engine = self._new_engine()
        self.groups: list[SequenceGroup] = []
        self._prefill_queue: deque[list[SequenceState]] = deque()
        """Batches of prompts that wait for room in the engine's key-value cache."""

    def add(self, groups: Sequence[SequenceGroup]) -> None:
        self.groups += groups
        self._prefill_queue += self._prefill_batches(groups)

    def step(self) -> None:
        """Prefill the prompts that fit the cache, and generate one more token for each running sequence."""
        with self._method.backbone.unadapted() if self.adapters_off else nullcontext():
            if not self._try_step():
                self._rerun_individually()
        self.groups = [group for group in self.groups if not group.job.finished]

    def _new_engine(self) -> Engine:
        return Engine(self._method.backbone) if self.adapters_off else make_engine(self._method)

    def _prefill_batches(self, groups: Sequence[SequenceGroup]) -> list[list[SequenceState]]:
        unfinished = [sequence for group in groups for sequence in group.sequences if not sequence.done]
        return prompt_batches(self._method, unfinished)

    def _try_step(self) -> bool:
        """Return False if a forward pass fails. Returning frees its tensors, in case memory ran out."""
        try:
            while self._prefill_queue and self.engine.has_room(self._prefill_queue[0]):
                self.engine.add(self._prefill_queue.popleft())
            if self.engine.sequences:
                self.engine.step()
        except Exception as error:
            log.warning("A forward pass failed with %s. Its requests are retried one at a time.", type(error).__name__)
            return False
        return True

    def _rerun_individually(self) -> None:
        """Restart each job and run it alone to its end, so that only a faulty one fails."""
        self._prefill_queue.clear()
        for group in self.groups:
            if group.job.finished:
                continue
            self.engine = self._new_engine()
            try:
                for batch in self._prefill_batches([group]):
                    self.engine.add(batch)
                    self.engine.finish()
            except Exception as error:
                group.job.finish(to_api_error(error))
        self.engine = self._new_engine()
