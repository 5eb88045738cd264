"""The sequences that are generated for one completion request, and how their tokens become its response."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from everlearn.lm.predictor import Predictor
from everlearn.lm.requests import Request
from everlearn.models.decoding import Generated, SequenceState
from everlearn.models.tokens import ExampleTokenizer
from everlearn.serve import structured_output
from everlearn.serve.errors import to_api_error
from everlearn.serve.job import Job
from everlearn.serve.responses import Choice, RequestOutput, TextDelta, TokenLogprob
from everlearn.serve.stop_strings import stable_prefix, text_before_stop
from everlearn.training.seeds import seed_of

_SAMPLING_PARAMS = {"temperature", "top_p", "frequency_penalty", "presence_penalty"}


class SequenceGroup:
    """A job's sequences: one for each of its `n` choices, then one for each other task that takes the same inputs.

    The engine reports each new token to the group, which streams it, and finishes the job once all have ended.
    """

    def __init__(
        self,
        job: Job,
        predictor: Predictor,
        stage: int,
        prompt: Request,
        other_prompts: Sequence[Request],
        max_new_tokens: int,
    ) -> None:
        """`prompt` is the encoded and routed input, and `other_prompts` are the same input for the other tasks."""
        request = job.request
        if grammar := structured_output.build_grammar(request, prompt, predictor.tokens):
            prompt = prompt.with_grammar(grammar, request.max_tokens)
        self.job, self._predictor, self._stage = job, predictor, stage
        self._prompt, self._other_prompts = prompt, other_prompts
        self._streamed_characters = [0] * request.n
        self._ended: set[int] = set()
        self.sequences: list[SequenceState] = []
        for index, source in enumerate([prompt] * request.n + list(other_prompts)):
            decoding = replace(source.decoding, max_new_tokens=min(source.decoding.max_new_tokens, max_new_tokens))
            if index < request.n:
                sampling = request.model_dump(include=_SAMPLING_PARAMS)
                decoding = replace(decoding, seed=seed_of(job.seed, index), logprobs=request.num_logprobs, **sampling)
            self.sequences.append(SequenceState(source.row, decoding, partial(self._on_token, index)))

    def _on_token(self, index: int, generated: Generated) -> bool:
        """Handle a sequence's new token, and return whether the sequence must stop."""
        if self.job.finished:
            return True
        try:
            if generated.ended or generated.reached_limit or self._stream_or_stop(index, generated):
                self._ended.add(index)
                if len(self._ended) == len(self.sequences):
                    self.job.finish(self._output())
        except Exception as error:  # it must not reach the engine, where it would fail the other jobs of the batch
            self.job.finish(to_api_error(error))
        return self.job.finished or index in self._ended

    def _stream_or_stop(self, index: int, generated: Generated) -> bool:
        """Return True if an unfinished sequence must stop early. Otherwise, stream any text that is new."""
        request = self.job.request
        if index >= request.n or self._prompt.decoding.labels:  # other tasks' answers, and labels, are sent whole
            return False
        if self._prompt.abstained:
            return True
        if not (request.stream or request.stop):
            return False
        text = self._decode(generated, finished=False)
        if text_before_stop(text, request.stop) is not None:
            return True
        if request.stream:
            safe_text = structured_output.text_before_possible_call(request, stable_prefix(text, request.stop))
            if new_text := safe_text[self._streamed_characters[index] :]:
                self._streamed_characters[index] += len(new_text)
                self.job.emit(TextDelta(index, new_text))
        return False

    def _decode(self, generated: Generated, finished: bool) -> str:
        text = self._predictor.tokens.decode_reply(self._prompt.row, generated.tokens, finished=finished)
        return self._prompt.strip_leading(text)

    def _output(self) -> RequestOutput:
        prompt, n = self._prompt, self.job.request.n
        results = [sequence.result for sequence in self.sequences]
        choice_results, other_results = results[:n], results[n:]
        details: dict[str, Any] = {
            "task": None if prompt.abstained else prompt.row.task,
            "abstained": prompt.abstained,
            "confidence": results[0].confidence,
            "shortened": prompt.row.shortened,
        }
        if self._other_prompts:
            pairs = [(prompt, results[0]), *zip(self._other_prompts, other_results, strict=True)]
            details["answers"] = {source.row.task: self._predictor.decode(source, result) for source, result in pairs}
        if prompt.abstained:
            details["prediction"] = results[0].label
        return RequestOutput(
            stage=self._stage,
            choices=[self._choice(index, result) for index, result in enumerate(choice_results)],
            prompt_tokens=len(prompt.row.prompt),
            completion_tokens=sum(len(result.tokens) for result in choice_results),
            details=details,
        )

    def _choice(self, index: int, generated: Generated) -> Choice:
        request, abstained = self.job.request, self._prompt.abstained
        if generated.label is not None or abstained:
            choice = structured_output.label_choice(request, generated.label or "", generated.confidence, abstained)
        else:
            choice = self._free_text_choice(generated)
        logprobs = None
        if request.num_logprobs is not None:
            logprobs = [] if abstained else _token_logprobs(self._predictor.tokens, generated)
        return replace(choice, text=choice.text.rstrip()[self._streamed_characters[index] :], logprobs=logprobs)

    def _free_text_choice(self, generated: Generated) -> Choice:
        generated.raise_if_stuck()
        request, text = self.job.request, self._decode(generated, finished=True)
        finish_reason = "stop" if generated.ended else "length"
        if (before_stop := text_before_stop(text, request.stop)) is not None:
            text, finish_reason = before_stop, "stop"
        if calls := structured_output.parse_tool_calls(request, text):
            text, finish_reason = structured_output.text_before_calls(request, text), "tool_calls"
        return Choice(text=text, tool_calls=calls, finish_reason=finish_reason)


def _token_logprobs(tokenizer: ExampleTokenizer, generated: Generated) -> list[TokenLogprob]:
    """Return the text and log probability of each token of an answer.

    Generation of a label stops as soon as only one label fits, so its remaining tokens are certain and get 0. Where one
    label is a prefix of another, the end token is what tells them apart, so that token is included.
    """
    ids = generated.tokens
    if generated.label is not None:
        ids = max(list(tokenizer.encode_text(generated.label)), generated.tokens, key=len)
    entries = []
    for position, token in enumerate(ids):
        logprob, alternatives = generated.logprobs[position] if position < len(generated.logprobs) else (0.0, {})
        # Decode after the previous token, since some tokenizers drop the leading space of a token that stands alone.
        context = ids[max(0, position - 1) : position]
        context_text = tokenizer.decode(context)
        texts = {id_: tokenizer.decode([*context, id_]).removeprefix(context_text) for id_ in (token, *alternatives)}
        entries.append(TokenLogprob(texts[token], logprob, [(texts[id_], top) for id_, top in alternatives.items()]))
    return entries
