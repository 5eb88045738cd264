"""Text to token ids and back. Training, scoring and serving all encode through here."""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from everlearn.data.task import Example
from everlearn.errors import InputError

Ids = tuple[int, ...]
_SLOT = "\ue000{}\ue001"  # private-use characters, which mark where a chat template puts each message
_MOST_CHARACTERS_A_TOKEN = 32
_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True, slots=True)
class Row:
    """An example as token ids."""

    prompt: Ids
    answer: Ids = ()
    """With the end token. Empty when the answer is to be generated."""
    query: Ids = ()
    """The input as it was sent, without the chat template or a task's instruction."""
    task: str | None = None
    """The task being learned; at inference the one told or routed to, if any."""
    shortened: bool = False
    label: str | None = None
    """Its answer, where that is one of its task's `classes`."""
    version: int | None = None
    """Which of the task's adapters, from 0, where each stage has its own. None is the newest."""


class Tokens:
    def __init__(self, tokenizer: Any, model: Any, today: date | None = None) -> None:
        """`today` is the date that a chat template is told. A task is always asked as it was taught."""
        self.tokenizer, self.today = tokenizer, today
        self.chat = bool(tokenizer.chat_template) and not model.config.is_encoder_decoder
        special = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special.values()))) or "(?!)")
        self._controls = {index: text for index, text in special.items() if index != tokenizer.unk_token_id}
        whole, letter = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start = whole.index(letter[0])
        self._around = tuple(whole[:start]), tuple(whole[start + len(letter) :])
        configured = model.generation_config.eos_token_id if model.can_generate() else tokenizer.sep_token_id
        ends = [self._turn_end(), tokenizer.eos_token_id]
        ends += configured if isinstance(configured, list) else [configured]
        self.stops = [end for end in dict.fromkeys(ends) if end is not None]
        if not self.stops:
            raise InputError("This model has no end token, so it cannot stop. Give its tokenizer an eos_token.")
        self.end = self.stops[0]
        # Padding is masked by position, so any real id will do.
        self.pad = self.end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._frame = self._find_frame() if self.chat else ((), ())

    def encode(self, example: Example, max_length: int, instruction: str | None = None) -> Row:
        """The prompt alone. If it is too long its text is cut, and its instruction and closing cue survive."""
        prompt, shortened = self._fit(example, max_length)
        query = self.query(prompt)
        if instruction:
            instructed = replace(example, prefix=f"{instruction}\n{example.prefix}")
            prompt, shortened = self._fit(instructed, max_length)
        return Row(prompt, query=query, shortened=shortened)

    def answer(self, text: str) -> Ids:
        """Encoded apart from the prompt, so that the prompt's ids are the same with and without it."""
        return (*self.plain(text), self.end)

    def plain(self, text: str) -> Ids:
        """Users' text stays text: `</s>` in it is four characters, not the end token."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        if self._controls.keys().isdisjoint(ids):
            return tuple(ids)
        return tuple(part for token in ids for part in self._spelled(token))

    def _spelled(self, token: int) -> Sequence[int]:
        """T5's ordinary vocabulary holds its control tokens too, so one is encoded in two parts."""
        if (text := self._controls.get(token)) is None or len(text) < 2:
            return [token]
        return self.plain(text[0]) + self.plain(text[1:])

    def cannot_read(self, text: str) -> bool:
        """Whether over a third of its letters become the unknown token, as Chinese does on T5."""
        if text.isascii() or self.tokenizer.unk_token_id not in (ids := self.plain(text[:2000])):
            return False
        return sum(map(str.isalpha, self.decode(ids))) < 2 / 3 * sum(map(str.isalpha, text[:2000]))

    def undated(self) -> "Tokens":
        """With a chat template that is told the true date."""
        tokens = copy.copy(self)
        tokens.today = None
        return tokens

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def example(self, prompt: Ids) -> Example:
        """The user's messages in a prompt that a caller has put through the chat template."""
        if self.chat:
            roles = ("user", "assistant", "user")
            first, reply, second, last = self._render([(role, _SLOT) for role in roles]).split(_SLOT)
            opening, closing = commonprefix([first[::-1], second[::-1]])[::-1], commonprefix([reply, last])
            opening = opening.removeprefix(closing).strip() or opening
            text = self.tokenizer.decode(list(prompt), clean_up_tokenization_spaces=False)
            pattern = f"{re.escape(opening)}(.*?){re.escape(closing.strip() or closing)}"
            if opening and closing and (said := [one.strip() for one in re.findall(pattern, text, re.DOTALL)]):
                return Example(said[-1], history=tuple(("user", one) for one in said[:-1]))
        return Example(self.decode(self.query(prompt)))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def query(self, prompt: Ids) -> Ids:
        """`prompt` without the chat template's own opening and closing tokens."""
        head, tail = self._frame
        end = len(prompt) - shared_length([prompt[::-1], tail[::-1]])
        return prompt[shared_length([prompt, head]) : end] or prompt

    def _fit(self, example: Example, limit: int) -> tuple[Ids, bool]:
        def cut(characters: int) -> Ids:
            start = len(example.text) - characters if example.keep_end else 0
            return self._prompt(replace(example, text=example.text[start : start + characters]))

        most = min(len(example.text), limit * _MOST_CHARACTERS_A_TOKEN)
        ids = cut(most)
        if len(ids) <= limit:
            return ids, most < len(example.text)
        if (fixed := len(cut(0))) >= limit:
            if example.history:
                return self._fit(replace(example, history=_without_oldest(example.history)), limit)[0], True
            raise InputError(
                f"An instruction and its template take {fixed} tokens, which leaves the text none of the "
                f"{limit} allowed. Raise --max-length, or shorten the instruction."
            )
        while len(ids) > limit:
            most = min(most - 1, most * (limit - fixed) // (len(ids) - fixed))
            ids = cut(most)
        return ids, True

    def _prompt(self, example: Example) -> Ids:
        turns = [*example.history, ("user", example.prompt)]
        if not self.chat:
            text = "".join(f"{role}: {content}\n" for role, content in example.history) + example.prompt
            return self._around[0] + self.plain(text) + self._around[1] or (self.end,)
        if not any(self._special.search(content) for _, content in turns):
            return self._template_ids(self._render(turns))
        slots = [(role, _SLOT.format(index)) for index, (role, _) in enumerate(turns)]
        pieces = re.split(_SLOT.format(r"(\d+)"), self._render(slots))
        return sum(
            (
                self.plain(turns[int(piece)][1]) if index % 2 else self._template_ids(piece)
                for index, piece in enumerate(pieces)
            ),
            (),
        )

    def _render(self, turns: Sequence[tuple[str, str]]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        template = self.tokenizer.get_chat_template()
        if today := self.today:
            template = _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), template)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=turns[-1][0] == "user",
                enable_thinking=False,
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses these turns: {error}") from None

    def _template_ids(self, text: str) -> Ids:
        # The template holds the start token if the model has one.
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _find_frame(self) -> tuple[Ids, Ids]:
        head, _, tail = self._render([("user", _SLOT)]).partition(_SLOT)
        return self._template_ids(head), self._template_ids(tail)

    def _turn_end(self) -> int | None:
        """The token that closes an assistant's turn. Gemma's is not its tokenizer's end token."""
        if not self.chat:
            return None
        closing = self._render([("user", "?"), ("assistant", _SLOT)]).partition(_SLOT)[2].strip()
        found = self._special.match(closing)
        return self.tokenizer.convert_tokens_to_ids(found.group()) if found else None


def shared_length(sequences: Sequence[Ids]) -> int:
    """How many leading ids all the sequences have in common."""
    first, last = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _without_oldest(history: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """A chat without its first exchange. The system turn goes last of all."""
    start = int(history[0][0] == "system" and len(history) > 1)
    return history[:start] + history[start + 2 :]
