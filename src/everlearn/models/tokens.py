"""Text to token ids and back. Training, scoring and serving all encode through here."""

import copy
import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from os.path import commonprefix
from typing import Any

from everlearn.data.task import Example, Turns
from everlearn.errors import InputError
from everlearn.metrics.tool_calls import split_calls
from everlearn.models import template_choices
from everlearn.models.chat_template import SLOT, ChatTemplate, TemplateChoices, Turn, as_words, with_strings
from everlearn.models.tool_calls import BETWEEN_PARTS, read_reply

Ids = tuple[int, ...]
_MOST_CHARACTERS_A_TOKEN = 32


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
    earlier: tuple[int, ...] = ()
    """The places in the prompt, from its end, of a chat's earlier replies, which are trained in the same pass."""
    thinks: bool = False
    """Its answer opens with reasoning."""
    tools: str = ""
    """Those that its prompt offers, as OpenAI's JSON list."""

    @property
    def route(self) -> tuple[str | None, int | None]:
        return self.task, self.version

    @property
    def targets(self) -> Ids:
        """The tokens that are trained."""
        return (*(self.prompt[place] for place in self.earlier), *self.answer)


class Tokens:
    def __init__(self, tokenizer: Any, model: Any, today: date | None = None) -> None:
        """`today` is the date that a chat template is told. A task is always asked as it was taught."""
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, today)
        self.chat = bool(tokenizer.chat_template) and not model.config.is_encoder_decoder
        special = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(special.values()))) or "(?!)")
        self._hides = re.compile(f"{self._special.pattern}|{SLOT[0]}")
        self._controls = {index: text for index, text in special.items() if index != tokenizer.unk_token_id}
        whole, letter = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start = whole.index(letter[0])
        self._around = tuple(whole[:start]), tuple(whole[start + len(letter) :])
        self._model = model
        self._read_template()

    def _read_template(self) -> None:
        tokenizer, model = self.tokenizer, self._model
        configured = model.generation_config.eos_token_id if model.can_generate() else tokenizer.sep_token_id
        recorded = self.template.recorded_choices if self.chat else None
        self._template_end = self._turn_end()
        ends = [tokenizer.convert_tokens_to_ids(recorded.end)] if recorded and recorded.end else []
        ends += [self._template_end, tokenizer.eos_token_id]
        ends += configured if isinstance(configured, list) else [configured]
        self.stops = [end for end in dict.fromkeys(ends) if end is not None]
        if not self.stops:
            raise InputError("This model has no end token, so it cannot stop. Give its tokenizer an eos_token.")
        self.end = self.stops[0]
        # Padding is masked by position, so any real id will do.
        self.pad = self.end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._frame = self._find_frame() if self.chat else ((), ())

    @property
    def today(self) -> date | None:
        return self.template.today

    @property
    def can_reason(self) -> bool:
        return self.chat and self.template.after_reasoning is not None

    def answer_directly(self) -> None:
        """Set the template up for a new learner, which then keeps it. That of an exported learner is ready."""
        if not self.template.recorded_choices:
            ready = self.trying(template_choices.choose(self, self._model))
            self.tokenizer.chat_template = ready.tokenizer.chat_template
            self.template = ChatTemplate(self.tokenizer, self.today)
            self._read_template()

    def trying(self, choices: TemplateChoices) -> "Tokens":
        """A copy whose template has these choices, and prompts that end where the answer begins."""
        tokens = copy.copy(self)
        tokens.tokenizer = tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = self.template.with_choices(choices)
        tokens.template = ChatTemplate(tokenizer, self.today)
        tokenizer.chat_template = tokens.template.answering_directly()
        tokens._read_template()
        return tokens

    def encode(self, example: Example, max_length: int, instruction: str | None = None) -> Row:
        """The prompt alone. If it is too long its text is cut, and its instruction and closing cue survive."""
        prompt, shortened = self._fit(example, max_length)
        query = self.query(prompt)
        if instruction:
            instructed = replace(example, prefix=f"{instruction}\n{example.prefix}")
            prompt, shortened = self._fit(instructed, max_length)
        return Row(prompt, query=query, shortened=shortened, thinks=example.chat.thinks, tools=example.chat.tools)

    def answer(self, text: str) -> Ids:
        """Encoded apart from the prompt, so that the prompt's ids are the same with and without it."""
        return (*self.plain(text), self.end)

    def reply(self, example: Example) -> Ids:
        """Its answer, with any reasoning and calls as the template writes them."""
        tools, thinks = example.chat.tools, example.chat.thinks
        native = tools and self.chat and self.template.takes_tools
        if not (thinks or native and (split_calls(example.answer)[1] or self.template.chooses_channel)):
            return self.answer(example.answer)
        first, *rest = self.template.reply_parts(example.answer) if native else [example.answer]
        ids = self._as_reply(first, tools, thinks, example.thought)
        for part in rest:
            between = self._template_ids(BETWEEN_PARTS.get(self.template.choices.tool_calls, "\n"))
            ids = ids[:-1] + between + self._as_reply(part, tools, False)
        return ids

    def _as_reply(self, text: str, tools: str, thinks: bool, reasoning: str = "") -> Ids:
        """What the template writes after its prompt, up to the token that ends the turn."""
        turns = [("user", "?"), ("assistant", text)]
        prompt, hidden_in_prompt = self._written(turns[:1], tools, thinks)
        whole, hidden = self._written(turns, tools, thinks, reasoning)
        if whole.startswith(prompt):
            ids = self._revealed(whole[len(prompt) :], hidden)
        else:  # by tokens, since two special tokens may begin with the same characters
            ids = self._revealed(whole, hidden)
            ids = ids[shared_length([self._revealed(prompt, hidden_in_prompt), ids]) :]
        last = max((place for place, token in enumerate(ids) if token in self.stops), default=len(ids))
        ending = ids[last] if last < len(ids) and ids[last] != self._template_end else self.end
        return (*ids[:last], ending)

    def said(self, row: Row, ids: Sequence[int], finished: bool = True) -> str:
        """The text of a generated answer, without its reasoning. It is empty until that has ended.

        Calls that are marked by special tokens are given as `with_calls` writes them, once the answer is `finished`.
        """
        if row.tools and self.chat and (response_template := self.template.response_template):
            text = self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
            prompt = self.template.render([{"role": "user", "content": "?"}], thinks=row.thinks)
            return read_reply(text, response_template, prompt, row.tools, finished)
        if not row.thinks:
            return self.decode(ids)
        text = self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        _, ended, answer = text.partition(self.template.after_reasoning)
        # A model that skips its reasoning altogether has just answered.
        return answer if ended else "" if self._opens_reasoning(text) else self.decode(ids)

    def _opens_reasoning(self, text: str) -> bool:
        turns = [("user", "?"), ("assistant", "?")]
        prompt, whole = self._written(turns[:1], "", True)[0], self._written(turns, "", True, "\ue002")[0]
        opening, start = whole[len(prompt) :].partition("\ue002")[0].strip(), text.strip()
        return start.startswith(opening) or opening.startswith(start)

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
        tokens.template = ChatTemplate(self.tokenizer, None)
        return tokens

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def example(self, prompt: Ids) -> Example:
        """The user's messages in a prompt that a caller has put through the chat template."""
        if self.chat:
            roles = ("user", "assistant", "user")
            first, reply, second, last = self._render([(role, SLOT) for role in roles]).split(SLOT)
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

        def after(history: Turns) -> Ids:
            return self._prompt(replace(example, text=example.text[: most + 1], history=history))

        most = min(len(example.text), limit * _MOST_CHARACTERS_A_TOKEN)
        ids = cut(most)
        if len(ids) <= limit:
            return ids, most < len(example.text)
        histories = [example.history]
        while histories[-1]:  # the last message matters more than any before it
            histories.append(_without_oldest(histories[-1]))
        kept = bisect_left(histories, True, lo=1, key=lambda history: len(after(history)) <= limit)
        if kept < len(histories):
            return after(histories[kept]), True
        if example.history:
            system = tuple(turn for turn in example.history[:1] if turn[0] == "system")
            room = len(self._prompt(replace(example, text="", history=system))) < limit
            example = replace(example, history=system if room else ())
            ids = cut(most)
        if (fixed := len(cut(0))) >= limit:
            raise InputError(
                f"An instruction, tools and their template take {fixed} tokens, which leaves the text none of the "
                f"{limit} allowed. Raise --max-length, or shorten them."
            )
        while len(ids) > limit:
            most = min(most - 1, most * (limit - fixed) // (len(ids) - fixed))
            ids = cut(most)
        return ids, True

    def _prompt(self, example: Example) -> Ids:
        turns, tools = [*example.history, ("user", example.prompt), *example.chat.steps], example.chat.tools
        if self.chat:
            return self._revealed(*self._written(turns, tools, example.chat.thinks))
        *earlier, (_, last) = as_words(turns, tools)
        text = "".join(f"{role}: {content}\n" for role, content in earlier) + last
        return self._around[0] + self.plain(text) + self._around[1] or (self.end,)

    def _written(self, turns: Sequence[Turn], tools: str, thinks: bool, reasoning: str = "") -> tuple[str, list[str]]:
        """The template's text, in which a numbered slot hides each special token that a user's text spells."""
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return SLOT.format(len(hidden) - 1)

        messages, listed = with_strings(
            self.template.messages(turns, tools, reasoning), lambda text: self._hides.sub(hide, text)
        )
        return self.template.render(messages, listed, thinks), hidden

    def _revealed(self, text: str, hidden: Sequence[str]) -> Ids:
        pieces = re.split(SLOT.format(r"(\d+)"), text)
        each = (
            self.plain(hidden[int(piece)]) if index % 2 else self._template_ids(piece)
            for index, piece in enumerate(pieces)
        )
        return tuple(token for ids in each for token in ids)

    def _render(self, turns: Sequence[Turn]) -> str:
        return self.template.render(*self.template.messages(turns, ""))

    def _template_ids(self, text: str) -> Ids:
        # The template holds the start token if the model has one.
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False))

    def _find_frame(self) -> tuple[Ids, Ids]:
        head, _, tail = self._render([("user", SLOT)]).partition(SLOT)
        return self._template_ids(head), self._template_ids(tail)

    def _turn_end(self) -> int | None:
        """The token that closes an assistant's turn. Gemma's is not its tokenizer's end token."""
        if not self.chat:
            return None
        closing = self._render([("user", "?"), ("assistant", SLOT)]).partition(SLOT)[2].strip()
        found = self._special.match(closing)
        return self.tokenizer.convert_tokens_to_ids(found.group()) if found else None


def shared_length(sequences: Sequence[Ids]) -> int:
    """How many leading ids all the sequences have in common."""
    first, last = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _without_oldest(history: Turns) -> Turns:
    """A chat without its first exchange. The system turn goes last of all."""
    start = int(history[0][0] == "system" and len(history) > 1)
    following = (place for place in range(start + 1, len(history)) if history[place][0] == "user")
    return history[:start] + history[next(following, len(history)) :]


def one_pass(rows: Sequence[Row]) -> list[Row]:
    """A chat's replies in as few rows as give each the very same tokens before it."""
    found: list[Row] = []
    for row in rows:
        if found and row.prompt[: len(said := found[-1].prompt + found[-1].answer)] == said:
            first, size = found.pop(), len(row.prompt)
            places = [*(len(first.prompt) + place for place in first.earlier), *range(len(first.prompt), len(said))]
            row = replace(row, earlier=tuple(place - size for place in places))
        found.append(row)
    return found
