"""Building the generated rows that a new stage rehearses, and the probes that its gate checks."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from everlearn.backend.history import FREE_TEXT, last_accepted_index, score_when_learned
from everlearn.data.phrases import counted
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.lm.batched import generate_all
from everlearn.lm.planning import LanguageModelPlan
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.generator import InputGenerator
from everlearn.lm.replay.probes import Probes
from everlearn.lm.replay.soft_targets import with_soft_targets
from everlearn.models.decoding import SequenceState
from everlearn.models.tokens import Row
from everlearn.store.folder import Folder
from everlearn.store.records import GENERATOR_FILE, Stage
from everlearn.training.seeds import seed_of

log = logging.getLogger(__name__)

# By default, for each earlier task. Repeating a few generated rows through a large task protects much less.
_ROWS_PER_NEW_ROW, _MIN_ROWS, _MAX_ROWS = 0.4, 160, 1000
_MAX_FULL_TASKS = 6  # with more earlier tasks, they share this many tasks' examples, so a stage's cost is bounded
_PROBES, _MIN_DRAWN_PROBES = 64, 20  # for each task: with few earlier tasks, and however many there are
_MIN_USABLE_PROBES = 10  # with fewer, the gate would put any loss down to chance
_MIN_USABLE_SHARE = 0.25  # of a task's samples, below which the user is warned


def with_generated_rows(
    plan: LanguageModelPlan,
    folder: Folder,
    stages: Sequence[Stage],
    load: Callable[[Sequence[Stage]], Predictor],
    unscorable: Collection[str],
    max_forget: float,
) -> LanguageModelPlan:
    """Generate inputs of each earlier task, and have the model as it was just after that task answer them.

    A task's own stage is a better teacher than the latest one, whose mistakes would add up from stage to stage. `load`
    returns the model after some stages. It is called with ever more of them, so the base model loads only once.
    The `unscorable` tasks also get probes, which are scored as the gate needs them for a limit of `max_forget`.
    """
    sources, accepted_index = _Sources(plan, folder, stages), last_accepted_index(stages, max_forget)
    rows: dict[int, list[Row]] = {}
    probes: list[Probes] = []
    for index, stage in enumerate(stages):
        model, name = load(stages[: index + 1]), stage.names[0]
        sources.sample(model, index, with_probes=name in unscorable)
        if index == accepted_index:
            probes = [task.with_accepted(model) for task in probes]
        if name in sources.stages and not any(name in later.names for later in stages[index + 1 :]):
            rows |= sources.rehearsed_rows(model, name)
            answered, score = sources.probes(model, name), score_when_learned(stages, name, folder.scores)
            usable = _same_without_task(model, name, answered)
            if score and score.score <= max_forget and len(usable) < _MIN_USABLE_PROBES:
                usable = answered  # it cannot lose more than the limit, so it must not block later stages
            if score and len(usable) >= _MIN_USABLE_PROBES:
                probes.append(Probes.of_teacher(name, usable, score.score))
    latest = stages[-1].names[0]
    probes = [task if task.name == latest else task.with_before(load(stages)) for task in probes]
    return replace(plan, generated_rows=rows, probes=probes, estimated_tasks=[task.name for task in probes])


class _Sources:
    """The generators of the earlier tasks, and the prompts that have been drawn from them so far."""

    def __init__(self, plan: LanguageModelPlan, folder: Folder, stages: Sequence[Stage]) -> None:
        self.plan, self.folder, self.all_stages = plan, folder, stages
        replaced: dict[int, set[str]] = defaultdict(set)
        for replaces in (*(stage.replaces for stage in stages), *(task.replaces for task in plan.tasks)):
            for number, relearned in replaces.items():
                replaced[number].update(relearned)
        self.stages: dict[str, list[int]] = {}
        """By task, the indices of its stages that have a generator, unless their rows have all been learned again."""
        self.labels: dict[str, set[str]] = defaultdict(set)
        """By task, the labels that are left in those stages."""
        for index, stage in enumerate(stages):
            labels = set(stage.tasks[0].spec.labels or [FREE_TEXT]) - replaced[stage.number]
            if labels and GENERATOR_FILE not in stage.files:
                log.warning("Stage %d has no generator, so %s may be forgotten.", stage.number, stage.names[0])
            elif labels:
                self.stages.setdefault(stage.names[0], []).append(index)
                self.labels[stage.names[0]] |= labels
        self.prompts: dict[int, list[Example]] = {}
        self.probe_prompts: dict[str, list[Example]] = defaultdict(list)
        self.n_drawn: dict[str, int] = defaultdict(int)

    def sample(self, model: Predictor, index: int, *, with_probes: bool) -> None:
        """Draw the prompts of the stage at `index`, which is the newest in `model`."""
        stage, plan = self.all_stages[index], self.plan
        if index not in (own_stages := self.stages.get(name := stage.names[0], [])):
            return
        generator = InputGenerator.from_bytes(self.folder.read(stage, GENERATOR_FILE))

        def stage_share(per_task: int, at_least: int = 0) -> int:
            count = max(at_least, math.ceil(per_task * min(1, _MAX_FULL_TASKS / len(self.stages))))
            return len(range(own_stages.index(index), count, len(own_stages)))

        def draw(count: int, purpose: str) -> list[Example]:
            seeds = [seed_of(plan.settings.seed, plan.names[0], plan.number, index, purpose, n) for n in range(count)]
            return generator.sample(model.backbone, stage.tasks[0].spec, seeds) if seeds else []

        if (per_task := model.method.options.generative_replay) is None:
            per_task = min(_MAX_ROWS, max(_MIN_ROWS, round(_ROWS_PER_NEW_ROW * len(plan.parts[0].data.train))))
        count = max(stage_share(per_task), model.method.inputs_to_generate())
        self.prompts[index] = draw(count, "rehearsal")
        self.n_drawn[name] += count
        if with_probes:
            self.probe_prompts[name] += draw(stage_share(_PROBES, _MIN_DRAWN_PROBES), "probes")

    def rehearsed_rows(self, teacher: Predictor, name: str) -> dict[int, list[Row]]:
        """Return the task's rows by the index of the stage whose generator wrote them."""
        rows = {
            index: [replace(row, task=self.plan.names[0]) for _, row in self.answer(teacher, name, self.prompts[index])]
            for index in self.stages[name]
        }
        _report(name, sum(map(len, rows.values())), self.n_drawn[name])
        return rows

    def probes(self, teacher: Predictor, name: str) -> list[tuple[Example, Row]]:
        """Answer the task's distinct probes, except any that are also rehearsed and so would hide a loss."""
        rehearsed = {prompt for index in self.stages[name] for prompt in self.prompts[index]}
        unseen = [prompt for prompt in dict.fromkeys(self.probe_prompts[name]) if prompt not in rehearsed]
        return self.answer(teacher, name, unseen)

    def answer(self, teacher: Predictor, name: str, prompts: Sequence[Example]) -> list[tuple[Example, Row]]:
        """Leave out an answer whose label has been learned again since, for the new rows may have renamed it."""
        answered = answer_prompts(teacher, name, prompts)
        return [(prompt, row) for prompt, row in answered if not row.label or row.label in self.labels[name]]


def answer_prompts(teacher: Predictor, name: str, prompts: Sequence[Example]) -> list[tuple[Example, Row]]:
    """Return each prompt whose answer came to an end, with a row of the teacher's answer and soft targets."""
    asked = []
    for prompt in prompts:
        with suppress(InputError):  # the chat template may reject the order of the generated turns
            asked.append((prompt, teacher.requests([prompt], name, abstain=0)[0]))
    sequences = [SequenceState(request.row, request.decoding) for _, request in asked]
    outputs, tokens = generate_all(teacher.method, sequences, f"answering {name}"), teacher.tokens
    finished, rows = [], []
    for (prompt, request), output in zip(asked, outputs, strict=True):
        if output.ended:
            answer = (*output.tokens, tokens.end_id) if output.label is None else tokens.encode_answer(output.label)
            finished.append(prompt)
            rows.append(replace(request.row, answer=answer, label=output.label))
    return list(zip(finished, with_soft_targets(teacher.method, rows), strict=True))


def _same_without_task(teacher: Predictor, name: str, answered: list[tuple[Example, Row]]) -> list[tuple[Example, Row]]:
    """A student is not told the task, so keep the probes that the teacher answers the same without being told."""
    kept_shares = Probes.of_teacher(name, answered, score=1.0).scores(teacher) if answered else []
    return [probe for probe, kept in zip(answered, kept_shares, strict=True) if kept == 1]


def _report(name: str, n_usable: int, n_drawn: int) -> None:
    if n_usable >= _MIN_USABLE_SHARE * n_drawn:
        log.info("Generated %s of %s.", counted(n_usable, "example"), name)
    else:
        log.warning(
            "Only %d of %d generated inputs of %s are usable, so it may be forgotten. The others were unfinished, "
            "invalid or copies of real rows. A generator needs many varied rows.",
            *(n_usable, n_drawn, name),
        )
