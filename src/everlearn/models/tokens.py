"""Converting examples to token ids and back. Training, scoring and serving all use this one encoding."""

import copy
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from os.path import commonprefix
from typing import Any, NamedTuple

from torch import Tensor

from everlearn.caller import argument
from everlearn.data.task import Example, Turns
from everlearn.errors import InputError
from everlearn.metrics.tool_calls import split_calls
from everlearn.models.chat.detection import detect_choices
from everlearn.models.chat.template import (
    MARKER,
    PLACEHOLDER,
    ChatTemplate,
    TemplateChoices,
    Turn,
    inline_tools,
    map_strings,
)
from everlearn.models.chat.tool_calls import PART_SEPARATORS, read_reply
from everlearn.models.text_tokenizer import MAX_CHARS_PER_TOKEN, Ids, TextTokenizer


class SoftTargets(NamedTuple):
    """A teacher's distribution over its likeliest tokens, at each target position of a row."""

    ids: Tensor  # (targets, k)
    probabilities: Tensor  # (targets, k)


@dataclass(frozen=True, slots=True)
class Row:
    """A tokenized example."""

    prompt: Ids
    answer: Ids = ()
    """Includes the end token. It is empty when the answer is to be generated."""
    query: Ids = ()
    """The user's input alone, without the chat template or a task's instruction."""
    task: str | None = None
    """The task being learned or, at inference, the task that the caller or the router chose, if any."""
    shortened: bool = False
    """Whether the example was truncated to fit."""
    label: str | None = None
    """The answer's text, if it is one of the task's `classes`."""
    version: int | None = None
    """Which of the task's adapters to use, counting from 0, if each stage has its own. None means the newest."""
    earlier: tuple[int, ...] = ()
    """Negative indices into `prompt` of the tokens of a chat's earlier replies, which are trained in the same pass."""
    thinks: bool = False
    """Whether the answer starts with reasoning."""
    tools: str = ""
    """The tools that the prompt offers, as a JSON list in OpenAI's format."""
    weight: float = 1.0
    """The weight of each of its target tokens in the loss."""
    soft_targets: SoftTargets | None = field(default=None, compare=False)
    """If set, the loss is the cross-entropy against this distribution, and not against the answer's own tokens."""

    @property
    def route(self) -> tuple[str | None, int | None]:
        """Identifies the adapter that answers this row."""
        return self.task, self.version

    @property
    def targets(self) -> Ids:
        """The tokens that the loss is computed on."""
        return (*(self.prompt[index] for index in self.earlier), *self.answer)

    @property
    def decoder_input(self) -> Ids:
        """The tokens that a decoder-only model reads to predict `targets`."""
        return self.prompt + self.answer[:-1]

    @property
    def target_columns(self) -> list[int]:
        """For each target, the position in `decoder_input` that predicts it, which is the one before its own."""
        return [len(self.prompt) + offset - 1 for offset in (*self.earlier, *range(len(self.answer)))]


class ExampleTokenizer(TextTokenizer):
    """Encodes examples for a language model, through its chat template if it has one, and decodes its replies."""

    def __init__(self, tokenizer: Any, model: Any, today: date | None = None) -> None:
        """`today` fixes the date that the chat template sees, so that a task's prompts stay as they were trained."""
        super().__init__(tokenizer)
        self._model = model
        self.template = ChatTemplate(tokenizer, today)
        self.uses_chat_template = bool(tokenizer.chat_template) and not model.config.is_encoder_decoder
        any_special = "|".join(map(re.escape, sorted(self._special_tokens.values()))) or "(?!)"
        self._special_pattern = re.compile(any_special)
        self._needs_escaping = re.compile(f"{any_special}|{PLACEHOLDER[0]}")
        # The special tokens that the tokenizer puts around a text, for use when there is no chat template.
        with_special, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start = with_special.index(bare[0])
        self._special_prefix, self._special_suffix = (
            tuple(with_special[:start]),
            tuple(with_special[start + len(bare) :]),
        )
        self._inspect_template()

    def _inspect_template(self) -> None:
        """Find the tokens that end a reply, and those that the template puts around a user's message."""
        tokenizer, model = self.tokenizer, self._model
        configured = model.generation_config.eos_token_id if model.can_generate() else tokenizer.sep_token_id
        recorded = self.template.recorded_choices if self.uses_chat_template else None
        self._turn_end_id = self._find_turn_end() if self.uses_chat_template else None
        candidates = [tokenizer.convert_tokens_to_ids(recorded.end)] if recorded and recorded.end else []
        candidates += [self._turn_end_id, tokenizer.eos_token_id]
        candidates += configured if isinstance(configured, list) else [configured]
        self.stop_ids = [token_id for token_id in dict.fromkeys(candidates) if token_id is not None]
        """Generation stops at any of these. Answers are trained to end with the first, `end_id`."""
        if not self.stop_ids:
            raise InputError("This model has no end token, so it cannot stop. Give its tokenizer an eos_token.")
        self.end_id = self.stop_ids[0]
        self._template_frame = self._find_frame() if self.uses_chat_template else ((), ())

    def _find_turn_end(self) -> int | None:
        """Find the token that closes an assistant's turn. Gemma's is not its tokenizer's end token."""
        closing = self._render([("user", "?"), ("assistant", PLACEHOLDER)]).partition(PLACEHOLDER)[2].strip()
        match = self._special_pattern.match(closing)
        return self.tokenizer.convert_tokens_to_ids(match.group()) if match else None

    def _find_frame(self) -> tuple[Ids, Ids]:
        """Find the tokens that the template puts before and after a lone user message."""
        before, _, after = self._render([("user", PLACEHOLDER)]).partition(PLACEHOLDER)
        return self._encode_markup(before), self._encode_markup(after)

    @property
    def today(self) -> date | None:
        return self.template.today

    @property
    def user_turn_opening(self) -> Ids:
        """The tokens that the chat template puts before a lone user message, or none if there is no template."""
        return self._template_frame[0]

    @property
    def can_reason(self) -> bool:
        """Whether the template has a place for reasoning before an answer."""
        return self.uses_chat_template and self.template.reasoning_end is not None

    def prepare_template(self) -> None:
        """Detect how a new learner should use the chat template, and record that in the template.

        The learner then stores the result. The template of an exported learner is already prepared.
        """
        if not self.template.recorded_choices:
            prepared = self.with_template_choices(detect_choices(self, self._model))
            self.tokenizer.chat_template = prepared.tokenizer.chat_template
            self.template = ChatTemplate(self.tokenizer, self.today)
            self._inspect_template()

    def with_template_choices(self, choices: TemplateChoices) -> "ExampleTokenizer":
        """Return a copy whose template records `choices`, and whose prompts end where the answer begins."""
        tokens = copy.copy(self)
        tokens.tokenizer = tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = self.template.source_with_choices(choices)
        tokens.template = ChatTemplate(tokenizer, self.today)
        tokenizer.chat_template = tokens.template.source_with_answer_prefix()
        tokens._inspect_template()
        return tokens

    def with_current_date(self) -> "ExampleTokenizer":
        """Return a copy whose chat template sees the real date."""
        tokens = copy.copy(self)
        tokens.template = ChatTemplate(self.tokenizer, None)
        return tokens

    def encode(self, example: Example, max_length: int, instruction: str | None = None) -> Row:
        """Encode an example's prompt, without its answer.

        A prompt that is too long loses old turns and then part of its text, but never its instruction or suffix.
        """
        prompt, shortened = self._encode_truncated(example, max_length)
        query = self.strip_template(prompt)
        if instruction:
            instructed = replace(example, prefix=f"{instruction}\n{example.prefix}")
            prompt, shortened = self._encode_truncated(instructed, max_length)
        return Row(prompt, query=query, shortened=shortened, thinks=example.chat.thinks, tools=example.chat.tools)

    def _encode_truncated(self, example: Example, max_length: int) -> tuple[Ids, bool]:
        """Encode a prompt in at most `max_length` tokens. Also return whether anything was left out."""

        def with_text_length(characters: int) -> Ids:
            start = len(example.text) - characters if example.keep_end else 0
            return self._encode_prompt(replace(example, text=example.text[start : start + characters]))

        def with_history(history: Turns) -> Ids:
            return self._encode_prompt(replace(example, text=example.text[: max_chars + 1], history=history))

        max_chars = min(len(example.text), max_length * MAX_CHARS_PER_TOKEN)
        ids = with_text_length(max_chars)
        if len(ids) <= max_length:
            return ids, max_chars < len(example.text)

        # The last message matters most, so first look for the longest history that fits beside all of it.
        histories = [example.history]
        while histories[-1]:
            histories.append(_drop_oldest_exchange(histories[-1]))
        first_fit = bisect_left(histories, True, lo=1, key=lambda history: len(with_history(history)) <= max_length)
        if first_fit < len(histories):
            return with_history(histories[first_fit]), True

        # The text must be cut. Of the history, keep only the system prompt, and only if it leaves room.
        if example.history:
            system = tuple(turn for turn in example.history[:1] if turn[0] == "system")
            system_fits = len(self._encode_prompt(replace(example, text="", history=system))) < max_length
            example = replace(example, history=system if system_fits else ())
            ids = with_text_length(max_chars)
        overhead = len(with_text_length(0))
        if overhead >= max_length:
            raise InputError(
                f"An instruction, tools and their template take {overhead} tokens, which leaves no room for the text "
                f"within the limit of {max_length}. Raise {argument('max_length')}, or shorten them.",
                argument="max_length",
            )
        while len(ids) > max_length:
            max_chars = min(max_chars - 1, max_chars * (max_length - overhead) // (len(ids) - overhead))
            ids = with_text_length(max_chars)
        return ids, True

    def _encode_prompt(self, example: Example) -> Ids:
        turns, tools = [*example.history, ("user", example.prompt), *example.chat.steps], example.chat.tools
        if self.uses_chat_template:
            return self._encode_escaped(*self._render_escaped(turns, tools, example.chat.thinks))
        *earlier_turns, (_, last_message) = inline_tools(turns, tools)
        text = "".join(f"{role}: {content}\n" for role, content in earlier_turns) + last_message
        ids = self._special_prefix + self.encode_text(text) + self._special_suffix
        return ids or (self.end_id,)

    def encode_answer(self, text: str) -> Ids:
        """Encode text and append the end token. Answers are encoded separately, so they never change a prompt's ids."""
        return (*self.encode_text(text), self.end_id)

    def encode_reply(self, example: Example) -> Ids:
        """Encode an example's answer, with its reasoning and tool calls in the template's format."""
        tools, thinks = example.chat.tools, example.chat.thinks
        native_tools = tools and self.uses_chat_template and self.template.supports_tools
        needs_markup = native_tools and (split_calls(example.answer)[1] or self.template.has_channels)
        if not (thinks or needs_markup):
            return self.encode_answer(example.answer)
        first, *rest = self.template.split_reply(example.answer) if native_tools else [example.answer]
        ids = self._encode_assistant_turn(first, tools, thinks, example.thought)
        for part in rest:
            separator = self._encode_markup(PART_SEPARATORS.get(self.template.choices.tool_calls, "\n"))
            ids = ids[:-1] + separator + self._encode_assistant_turn(part, tools, False)
        return ids

    def _encode_assistant_turn(self, text: str, tools: str, thinks: bool, reasoning: str = "") -> Ids:
        """Encode what the template writes after its generation prompt, up to the token that ends the turn."""
        turns = [("user", "?"), ("assistant", text)]
        prompt, escaped_in_prompt = self._render_escaped(turns[:1], tools, thinks)
        chat, escaped = self._render_escaped(turns, tools, thinks, reasoning)
        if chat.startswith(prompt):
            ids = self._encode_escaped(chat[len(prompt) :], escaped)
        else:  # compare tokens and not text, since two special tokens may begin with the same characters
            ids = self._encode_escaped(chat, escaped)
            ids = ids[common_prefix_length([self._encode_escaped(prompt, escaped_in_prompt), ids]) :]
        last_stop = max((index for index, token in enumerate(ids) if token in self.stop_ids), default=len(ids))
        has_special_ending = last_stop < len(ids) and ids[last_stop] != self._turn_end_id  # such as a call's own
        return (*ids[:last_stop], ids[last_stop] if has_special_ending else self.end_id)

    def decode_reply(self, row: Row, ids: Sequence[int], finished: bool = True) -> str:
        """Decode a generated answer without its reasoning. The result is empty until the reasoning has ended.

        Tool calls that special tokens mark are converted to the format of `with_calls` once the answer is `finished`.
        """
        if row.tools and self.uses_chat_template and (response_template := self.template.response_template):
            prompt = self.template.render([{"role": "user", "content": "?"}], thinks=row.thinks)
            return read_reply(self._decode_markup(ids), response_template, prompt, row.tools, finished)
        if not (row.thinks and self.template.reasoning_end):
            return self.decode(ids)
        text = self._decode_markup(ids)
        _, reasoning_end, answer = text.partition(self.template.reasoning_end)
        if reasoning_end:
            return answer
        # Either the model is still reasoning, or it skipped its reasoning and has simply answered.
        return "" if self._starts_reasoning(text) else self.decode(ids)

    def _starts_reasoning(self, text: str) -> bool:
        """Return whether the text starts as the template starts its reasoning, or could still come to."""
        turns = [("user", "?"), ("assistant", "?")]
        prompt, _ = self._render_escaped(turns[:1], "", True)
        chat, _ = self._render_escaped(turns, "", True, MARKER)
        opening, start = chat[len(prompt) :].partition(MARKER)[0].strip(), text.strip()
        return start.startswith(opening) or opening.startswith(start)

    def decode_example(self, prompt: Ids) -> Example:
        """Recover the user's messages from a prompt that the caller has already put through the chat template."""
        if self.uses_chat_template:
            turns = [(role, PLACEHOLDER) for role in ("user", "assistant", "user")]
            before_first, after_first, before_second, after_second = self._render(turns).split(PLACEHOLDER)
            # What the template writes just before and just after both of the user's messages.
            opening = commonprefix([before_first[::-1], before_second[::-1]])[::-1]
            closing = commonprefix([after_first, after_second])
            opening = opening.removeprefix(closing).strip() or opening
            pattern = f"{re.escape(opening)}(.*?){re.escape(closing.strip() or closing)}"
            messages = [message.strip() for message in re.findall(pattern, self._decode_markup(prompt), re.DOTALL)]
            if opening and closing and messages:
                return Example(messages[-1], history=tuple(("user", message) for message in messages[:-1]))
        return Example(self.decode(self.strip_template(prompt)))

    def strip_template(self, prompt: Ids) -> Ids:
        """Remove the chat template's opening and closing tokens from a prompt, unless nothing would be left."""
        before, after = self._template_frame
        end = len(prompt) - common_prefix_length([prompt[::-1], after[::-1]])
        return prompt[common_prefix_length([prompt, before]) : end] or prompt

    def _render(self, turns: Sequence[Turn]) -> str:
        return self.template.render(*self.template.to_messages(turns, ""))

    def _render_escaped(
        self, turns: Sequence[Turn], tools: str, thinks: bool, reasoning: str = ""
    ) -> tuple[str, list[str]]:
        """Render turns, replacing each special token that a user's text spells with a numbered placeholder.

        Also returns the replaced strings, which `_encode_escaped` then encodes as plain text.
        """
        escaped: list[str] = []

        def escape(match: re.Match[str]) -> str:
            escaped.append(match[0])
            return PLACEHOLDER.format(len(escaped) - 1)

        messages, tool_list = map_strings(
            self.template.to_messages(turns, tools, reasoning), lambda text: self._needs_escaping.sub(escape, text)
        )
        return self.template.render(messages, tool_list, thinks), escaped

    def _encode_escaped(self, text: str, escaped: Sequence[str]) -> Ids:
        ids: list[int] = []
        for index, piece in enumerate(re.split(PLACEHOLDER.format(r"(\d+)"), text)):
            is_placeholder = index % 2 == 1
            ids += self.encode_text(escaped[int(piece)]) if is_placeholder else self._encode_markup(piece)
        return tuple(ids)

    def _encode_markup(self, text: str) -> Ids:
        """Encode a template's output, in which special tokens count. It already has the start token, if any."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _decode_markup(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def common_prefix_length(sequences: Sequence[Ids]) -> int:
    """Count the leading ids that all the sequences have in common."""
    first, last = min(sequences), max(sequences)  # what these two share, all those sorted between them share too
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _drop_oldest_exchange(history: Turns) -> Turns:
    """Remove the first user turn and the replies to it. The system turn is only removed when nothing else is left."""
    start = 1 if history[0][0] == "system" and len(history) > 1 else 0
    later_user_turns = (index for index in range(start + 1, len(history)) if history[index][0] == "user")
    return history[:start] + history[next(later_user_turns, len(history)) :]


def merge_turns(rows: Sequence[Row]) -> list[Row]:
    """Merge the rows of a chat's successive replies, so that one forward pass trains several replies.

    A row is merged into the next only if that one's prompt starts with exactly its prompt and answer.
    """
    merged: list[Row] = []
    for row in rows:
        previous_ids = merged[-1].prompt + merged[-1].answer if merged else ()
        if merged and row.prompt[: len(previous_ids)] == previous_ids:
            previous = merged.pop()
            offsets = (*previous.earlier, *range(len(previous.answer)))  # from the end of the previous prompt
            row = replace(row, earlier=tuple(len(previous.prompt) + offset - len(row.prompt) for offset in offsets))
        merged.append(row)
    return merged
