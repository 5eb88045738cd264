"""The types that the rest of the library works on: examples, and tasks made of them."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Literal

from everlearn.data.phrases import numbered

Numbers = Literal["ignored", "amounts", "counted"]
Turns = tuple[tuple[str, str], ...]
TEXT_RULE = 2
"""The version of the rules in wrapping.py and keys.py. store/migrate/text.py has version 1."""


@dataclass(frozen=True, slots=True)
class Chat:
    """The parts of an example that only some chats have. Every index is into `Example.turns`."""

    tools: str = ""
    """The tools that the model may call, as the JSON text of OpenAI's list."""
    steps: Turns = ()
    """Tool calls and their results between the user's message and the answer."""
    later: Turns = ()
    """The turns after the answer, which are trained but not scored."""
    untrained: tuple[int, ...] = ()
    """The indices of replies that are only context."""
    reasoning: tuple[tuple[int, str], ...] = ()
    """Pairs of a reply's index and the reasoning that comes before that reply."""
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
    place: tuple[str, int] | None = field(default=None, compare=False, repr=False)
    """Where the user can find it, such as ("line", 7). It is only for messages, and is never stored."""

    @property
    def prompt(self) -> str:
        return self.prefix + self.text + self.suffix

    @property
    def turns(self) -> Turns:
        return (*self.history, ("user", self.prompt), *self.chat.steps, ("assistant", self.answer), *self.chat.later)

    @property
    def thought(self) -> str:
        """The reasoning that comes before the answer, if any."""
        return dict(self.chat.reasoning).get(len(self.history) + 1 + len(self.chat.steps), "")

    def replies(self) -> list["Example"]:
        """Return an example for each reply that is trained, with the turns before it as its prompt."""
        if not (self.history or self.chat.later):
            return [self]
        turns, examples = self.turns, []
        question = None  # the index of the latest user turn
        for index, (role, content) in enumerate(turns):
            if role == "user":
                question = index
            elif role == "assistant" and content and question is not None and index not in self.chat.untrained:
                is_own_prompt = question == len(self.history)
                prompt = self if is_own_prompt else Example(turns[question][1], history=turns[:question])
                reasoning = tuple(pair for pair in self.chat.reasoning if pair[0] == index)
                steps = turns[question + 1 : index]
                chat = replace(self.chat, steps=steps, later=(), untrained=(), reasoning=reasoning)
                examples.append(replace(prompt, answer=content, chat=chat))
        return examples


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """Describes how a task is prompted and scored. It holds no row's text, so a learner may store it."""

    name: str
    metric: str = "exact_match"
    labels: tuple[str, ...] | None = None
    """The set that answers are chosen from. None means free text, which is how the benchmarks are run."""
    multilabel: bool = False
    """Whether a row has any number of labels. Each answer is then a `label_set`."""
    instruction: str | None = None
    """The learner puts this before every input, once it knows the input's task."""
    prefix: str = ""
    suffix: str = ""
    """A benchmark's prompt around the text. Its examples already carry both, as part of the input."""
    max_new_tokens: int | None = None
    """None derives the limit from the longest training answer."""
    history: bool = True
    """Whether the rows differ in their earlier chat turns, so that an answer may depend on those turns."""
    capitals: bool = False
    """Whether some rows are all upper case and some are not, so that an answer may depend on the case."""
    one_sentence: bool = False
    """Whether nearly every input is one sentence. A message of several lines is then read part by part."""
    quotations: bool = False
    """Whether the rows often quote earlier mail. If so, quotations are read at prediction too."""
    thinks: bool = False
    """Whether the model reasons before each answer."""
    joined: tuple[str, ...] = ()
    """The input's columns, if the user named them. A later file that has them all is read in the same way."""
    columns: tuple[str, ...] = ()
    """Hashed names of the answer column and then of the unused ones, which help to tell two questions apart."""
    numbers: Numbers = "ignored"
    """Which numbers tell two rows apart: none ("ignored"), all but identifiers ("amounts"), or all ("counted")."""
    text_rule: int = 1
    """The `TEXT_RULE` that its rows were read and hashed by. Formats 1 and 2 did not record it."""

    def label_of(self, example: Example) -> str:
        """Return the part of a row's answer that a learner may store: its label, or nothing for free text."""
        return example.answer if self.labels else ""

    def replies(self, example: Example) -> list[Example]:
        """Return the examples that a row trains. In a task of labels, a chat's earlier replies are only context."""
        return [example] if self.labels else example.replies()

    def labels_in(self, answer: str) -> tuple[str, ...]:
        return tuple(labels_in(answer)) if self.multilabel else (answer,)


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task's description and its rows, split for training and scoring."""

    spec: TaskSpec
    train: Sequence[Example]
    test: Sequence[Example]
    settings: dict[str, object] = field(default_factory=dict)
    """Training settings from the task's stream file, such as epochs. The user's own take precedence."""
    published: bool = False
    """Whether it is a benchmark, whose prompts and rows are used exactly as published."""
    held_out: bool = False
    """Whether the test rows were held out of the training file, and not supplied separately."""
    teaches_facts: bool = False
    """Whether a run should score its training rows too, because they are themselves what is to be remembered."""
    former_keys: Collection[tuple[str, str]] = ()
    """Pairs (current key, old key) for the rows that a stage with an older `text_rule` stored under another key."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def classes(self) -> Sequence[str]:
        """The labels or, for free text, the distinct answers if they recur as a classification benchmark's do."""
        answers = list(dict.fromkeys(row.answer for row in self.train))
        return self.spec.labels or (answers if 3 * len(answers) <= len(self.train) else ())


def where(examples: Iterable[Example]) -> str:
    """Name a few of the examples for a message, as in " (lines 2, 5-9)". It is empty if their places are unknown."""
    places = sorted({example.place for example in examples if example.place})
    return f" ({numbered(places[0][0], [number for _, number in places], max_ranges=10)})" if places else ""


def label_set(labels: Iterable[str]) -> str:
    """Encode several labels as one answer, which does not depend on their order."""
    return json.dumps(sorted(set(labels)), ensure_ascii=False)


def labels_in(answer: str) -> list[str]:
    """Decode a `label_set`."""
    return json.loads(answer)


def joined_columns(specs: Iterable[TaskSpec]) -> list[tuple[str, ...]]:
    """Return the input columns that the user named for each task, newest task first."""
    return [spec.joined for spec in specs if spec.joined][::-1]


def known_labels(specs: Iterable[TaskSpec]) -> list[str]:
    return [label for spec in specs for label in spec.labels or ()]


def merge_specs(before: TaskSpec | None, spec: TaskSpec) -> TaskSpec:
    """Describe a task that was learned again: it has the newer prompt and metric, and the labels of both specs."""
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
    """Return the SHA-256 of the examples, which does not depend on the file format that held them."""
    hasher = hashlib.sha256()
    for example in examples:
        chat = [] if example.chat == PLAIN else [astuple(example.chat)]
        hasher.update(json.dumps([example.history, example.prompt, example.answer, *chat]).encode() + b"\n")
    return hasher.hexdigest()


def hold_out(examples: Sequence[Example], count: int, seed: int = 0) -> tuple[list[Example], list[Example]]:
    """Split into (the rest, about `count` held-out examples).

    Repeats of a prompt stay on one side. If answers recur, the split is stratified, and each answer keeps a row.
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
        # Interleave the answers in proportion, leaving out each answer's first group so that it is never held out.
        ranked = [(rank / len(same), same[rank]) for same in by_answer.values() for rank in range(1, len(same))]
        groups = [group for _, group in sorted(ranked, key=lambda pair: pair[0])]
    else:
        groups = groups[1:]  # so that the rest is never empty
    held: set[int] = set()
    for group in groups:
        if len(held) >= count:
            break
        held.update(group)
    rest = [example for index, example in enumerate(examples) if index not in held]
    return rest, [examples[index] for index in sorted(held)]


def sample(examples: Sequence[Example], count: int | None, seed: int = 0) -> list[Example]:
    """Sample at most `count` examples, keeping their order. A smaller sample is a subset of a larger one."""
    if count is None or count >= len(examples):
        return list(examples)
    order = list(range(len(examples)))
    random.Random(seed).shuffle(order)
    return [examples[index] for index in sorted(order[:count])]
