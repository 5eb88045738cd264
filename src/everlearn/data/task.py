"""What everything else works on: examples, and tasks made of them."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Literal

Numbers = Literal["ignored", "amounts", "counted"]
Turns = tuple[tuple[str, str], ...]
TEXT_RULE = 2
"""The version of the rules in wrapping.py and keys.py. store/migrate/text.py has version 1."""


@dataclass(frozen=True, slots=True)
class Chat:
    """What only some chats have. A place counts all of an example's `turns`."""

    tools: str = ""
    """As OpenAI's JSON list."""
    steps: Turns = ()
    """Calls and their results between the user's message and the answer."""
    later: Turns = ()
    """Those after the answer, which are trained but not scored."""
    untrained: tuple[int, ...] = ()
    """The places of replies that are only context."""
    reasoning: tuple[tuple[int, str], ...] = ()
    """By a reply's place, what it thought first."""
    thinks: bool = False
    """Whether the model is asked to reason before it answers."""


PLAIN = Chat()


@dataclass(frozen=True, slots=True)
class Example:
    """One input and its answer. The prompt is `prefix + text + suffix`, and only `text` is ever shortened."""

    text: str
    answer: str = ""
    prefix: str = ""
    suffix: str = ""
    history: Turns = ()
    """The (role, content) turns of a chat that come before the prompt."""
    keep_end: bool = False
    """Shorten `text` from its start, as for code that is to be continued."""
    chat: Chat = PLAIN

    @property
    def prompt(self) -> str:
        return self.prefix + self.text + self.suffix

    @property
    def turns(self) -> Turns:
        return (*self.history, ("user", self.prompt), *self.chat.steps, ("assistant", self.answer), *self.chat.later)

    @property
    def thought(self) -> str:
        """The reasoning before its answer."""
        return dict(self.chat.reasoning).get(len(self.history) + 1 + len(self.chat.steps), "")

    def replies(self) -> list["Example"]:
        """Each reply that is to be trained, as the answer to the turns before it."""
        if not (self.history or self.chat.later):
            return [self]
        turns, found, asked = self.turns, [], None
        for place, (role, content) in enumerate(turns):
            asked = place if role == "user" else asked
            if role == "assistant" and content and asked is not None and place not in self.chat.untrained:
                own = self if asked == len(self.history) else Example(turns[asked][1], history=turns[:asked])
                reasoning = tuple(pair for pair in self.chat.reasoning if pair[0] == place)
                chat = replace(self.chat, steps=turns[asked + 1 : place], later=(), untrained=(), reasoning=reasoning)
                found.append(replace(own, answer=content, chat=chat))
        return found


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """How a task is asked and scored. It holds no example, so a learner may keep it."""

    name: str
    metric: str = "exact_match"
    labels: tuple[str, ...] | None = None
    """The set that answers are chosen from. None leaves them free, as the benchmarks do."""
    multilabel: bool = False
    """Whether a row has any number of labels. Each answer is then a `label_set`."""
    instruction: str | None = None
    """Put before every input by the learner, once it knows the input's task."""
    prefix: str = ""
    suffix: str = ""
    """A benchmark's prompt around the text. Its examples already carry both, as part of the input."""
    max_new_tokens: int | None = None
    """None follows the longest training answer."""
    history: bool = True
    capitals: bool = False
    """Whether its rows differ in their earlier turns, and in being all capitals. A label may then depend on it."""
    one_sentence: bool = False
    """Whether nearly all its rows are. Such a task reads a message of several lines by its parts."""
    quotations: bool = False
    """Whether its rows often quote earlier mail. If so, quotations are read at prediction too."""
    thinks: bool = False
    """Whether the model reasons before each answer."""
    joined: tuple[str, ...] = ()
    """The columns that its input was joined from, which later files are read by if they have them."""
    columns: tuple[str, ...] = ()
    """Hashes of the names of its answers' column and then of its file's unused ones, to tell questions apart."""
    numbers: Numbers = "ignored"
    """Which numbers tell two rows apart: none, all but ticket numbers and the like, or all."""
    text_rule: int = 1
    """The `TEXT_RULE` that its rows were read and hashed by. Formats 1 and 2 did not record it."""

    def label_of(self, example: Example) -> str:
        """What a learner may record of a row's answer: nothing, where that is free text."""
        return example.answer if self.labels else ""

    def replies(self, example: Example) -> list[Example]:
        """What a row trains. Before a label, the earlier replies of a chat are only context."""
        return [example] if self.labels else example.replies()

    def labels_in(self, answer: str) -> tuple[str, ...]:
        return tuple(labels_in(answer)) if self.multilabel else (answer,)


@dataclass(frozen=True, kw_only=True)
class Task:
    spec: TaskSpec
    train: Sequence[Example]
    test: Sequence[Example]
    settings: dict[str, object] = field(default_factory=dict)
    """Training settings that its stream gives it, such as epochs. The user's own take precedence."""
    published: bool = False
    """A benchmark, whose prompts and rows are used as its makers gave them."""
    held_out: bool = False
    """Whether the test rows were taken out of the rows to be learned, and not given apart."""
    former_keys: Collection[tuple[str, str]] = ()
    """For each row that a stage with an older `text_rule` knows by another key: its key now, and that key."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def classes(self) -> Sequence[str]:
        """The answers that its inputs cluster by: its labels, or free answers that recur, as a benchmark's do."""
        answers = list(dict.fromkeys(row.answer for row in self.train))
        return self.spec.labels or (answers if 3 * len(answers) <= len(self.train) else ())


def label_set(labels: Iterable[str]) -> str:
    """The one answer that stands for these labels, in whatever order they come."""
    return json.dumps(sorted(set(labels)), ensure_ascii=False)


def labels_in(answer: str) -> list[str]:
    """The labels of a `label_set`."""
    return json.loads(answer)


def joined_columns(specs: Iterable[TaskSpec]) -> list[tuple[str, ...]]:
    return [spec.joined for spec in specs if spec.joined][::-1]


def known_labels(specs: Iterable[TaskSpec]) -> list[str]:
    return [label for spec in specs for label in spec.labels or ()]


def merge_specs(before: TaskSpec | None, spec: TaskSpec) -> TaskSpec:
    """A task that was learned again: asked as it last was, with the labels of both times."""
    if before is None:
        return spec
    labels = None if spec.labels is None else tuple(sorted({*spec.labels, *(before.labels or ())}))
    return replace(
        spec,
        labels=labels,
        history=before.history or spec.history,
        capitals=before.capitals or spec.capitals,
        multilabel=before.multilabel or spec.multilabel,
        one_sentence=before.one_sentence and spec.one_sentence,
        quotations=before.quotations or spec.quotations,
    )


def digest(examples: Iterable[Example]) -> str:
    """SHA-256 of the examples as read, so it is the same for any file format that holds them."""
    hasher = hashlib.sha256()
    for example in examples:
        more = [] if example.chat == PLAIN else [astuple(example.chat)]
        hasher.update(json.dumps([example.history, example.prompt, example.answer, *more]).encode() + b"\n")
    return hasher.hexdigest()


def hold_out(examples: Sequence[Example], count: int, seed: int = 0) -> tuple[list[Example], list[Example]]:
    """Split into (the rest, about `count` held out).

    Repeats of a prompt stay on one side, and where answers recur each keeps its share and a row in the rest.
    """
    repeats = defaultdict(list)
    for index, example in enumerate(examples):
        repeats[example.history, example.prompt].append(index)
    groups = list(repeats.values())
    random.Random(seed).shuffle(groups)
    by_answer = defaultdict(list)
    for group in groups:
        by_answer[examples[group[0]].answer].append(group)
    if 2 * len(by_answer) <= len(groups):
        spaced = [(k / len(same), same[k]) for same in by_answer.values() for k in range(1, len(same))]
        groups = [group for _, group in sorted(spaced, key=lambda pair: pair[0])]
    else:
        groups = groups[1:]
    held: set[int] = set()
    for group in groups:
        if len(held) >= count:
            break
        held.update(group)
    rest = [example for index, example in enumerate(examples) if index not in held]
    return rest, [examples[index] for index in sorted(held)]


def sample(examples: Sequence[Example], count: int | None, seed: int = 0) -> list[Example]:
    """At most `count` examples in their own order. A smaller sample lies within a larger one."""
    if count is None or count >= len(examples):
        return list(examples)
    order = list(range(len(examples)))
    random.Random(seed).shuffle(order)
    return [examples[index] for index in sorted(order[:count])]
