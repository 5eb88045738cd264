"""The language model's implementation of `Backend`, and the features that only a language model has."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from everlearn import methods
from everlearn.backend.base import Backend
from everlearn.backend.history import scored_rows
from everlearn.backend.values import (
    FittedStage,
    ForgetRequest,
    LearnerSpec,
    MethodInfo,
    Removal,
    StageOptions,
)
from everlearn.caller import argument
from everlearn.config import Hardware
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, Task, digest
from everlearn.data.user_task import TaskRows, read_dataset, read_task
from everlearn.errors import InputError, RoundingError
from everlearn.lm import checks, drift, loading
from everlearn.lm.adopt import read_peft
from everlearn.lm.fitting import fit_stage, open_stage
from everlearn.lm.forgetting import plan_removal
from everlearn.lm.history import LanguageModelTask, available_tests, read_history
from everlearn.lm.live import batch_tokenizer, live_model
from everlearn.lm.planning import LanguageModelPlan, plan_stage, task_settings, trains_on_held_out
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.memorised import check_nothing_memorised
from everlearn.lm.replay.sampling import with_generated_rows
from everlearn.lm.scoring import LanguageModelScorer
from everlearn.methods.base import Traits
from everlearn.results import Analysis, Export
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Stage, task_specs
from everlearn.store.status import status
from everlearn.store.unfinished import Workspace
from everlearn.training.checkpoint import checkpoint_seconds
from everlearn.training.tracking import check_tracker

if TYPE_CHECKING:
    from everlearn.lm.own_trainer import TrainingStage
    from everlearn.lm.suites.suite import Suite

log = logging.getLogger(__name__)


class LanguageModelBackend(Backend[LanguageModelTask, LanguageModelPlan, Predictor]):
    """Caches one model in memory. New stages are loaded on top of it, and any other change of stages reloads it."""

    export_formats = ("peft", "merged", "gguf")
    can_unlearn_rows = False

    def __init__(self, folder: Folder, config: LearnerConfig, hardware: Hardware) -> None:
        super().__init__(folder, config, hardware)
        self._predictor: Predictor | None = None
        self._loaded: list[Stage] | None = None
        """The stages in that predictor. None while it is being changed, so that a failure leaves it unused."""
        self._tests: dict[str, Sequence[Example]] = {}
        """The rows to score that this process has been given, by their hashes. They are held in memory only."""

    @classmethod
    def create(cls, folder: Folder, spec: LearnerSpec, hardware: Hardware) -> Self:
        config, predictor = loading.create(spec, hardware)
        backend = cls(folder, config, hardware)
        backend._predictor, backend._loaded = predictor, []
        return backend

    @staticmethod
    def method_info(name: str, options: Mapping[str, Any], recipe: str | None) -> MethodInfo:
        return loading.method_info(name, options, recipe)

    @functools.cached_property
    def _traits(self) -> Traits:
        return methods.resolve(self.config.method, self.config.options)[0].traits

    @property
    def _rehearses_generated(self) -> bool:
        return self.config.options.get("generative_replay", 0) != 0

    @property
    def gated_by_default(self) -> bool:
        return self._traits.routes or self._rehearses_generated

    def history(self, stages: Sequence[Stage], candidates: Sequence[Example] = ()) -> list[LanguageModelTask]:
        return read_history(self.folder, stages, self._tests, candidates)

    def remember_tests(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            scored = (task.test, task.train) if task.teaches_facts else (task.test,)
            self._tests |= {digest(rows): rows for rows in scored}

    def read_task(
        self, name: str, data: Any, test: Any, reading: ReadOptions, *, instruction: str | None, metric: str | None
    ) -> TaskRows:
        earlier = task_specs(self.stages())
        return read_task(name, data, test, reading=reading, instruction=instruction, metric=metric, earlier=earlier)

    def read_labelled(self, data: Any, reading: ReadOptions, task: str | None) -> Dataset:
        return read_dataset(data, reading, task_specs(self.stages()).values())

    def validate_options(self, options: StageOptions, name: str) -> StageOptions:
        if options.head:
            raise InputError(f"Only the method analytic has heads. Leave out {argument('head')}.", argument="head")
        if options.half_life is not None:
            raise InputError(
                f"Only the method analytic can let old rows fade. Leave out {argument('half_life')}.",
                argument="half_life",
            )
        if options.own_trainer:
            from everlearn.lm.own_trainer import check_own_trainer

            check_own_trainer(self.config, options)
        checks.check_keep_weights(options.keep_weights, self._traits)
        if options.keep_weights and self._rehearses_generated:
            raise InputError(
                f"Generative replay needs each task's own stage as a teacher. Leave out {argument('keep_weights')}.",
                argument="keep_weights",
            )
        check_tracker(options.track)
        checkpoint_seconds()  # raises for a bad value, before anything is written
        return replace(options, adapter_checksum=read_peft(options.adopt).checksum()) if options.adopt else options

    def trains_on_held_out(self, options: StageOptions) -> bool:
        return trains_on_held_out(options, self._traits)

    def check_task(self, task: Task) -> None:
        checks.check_inputs(task, task_settings(task, self.config, {}), self.predictor())

    def plan(
        self, tasks: Sequence[Task], options: StageOptions, history: Sequence[LanguageModelTask]
    ) -> LanguageModelPlan:
        self.remember_tests(tasks)
        stages = self.stages()
        predictor = self.predictor(stages)
        drift.check_options(predictor, self.folder, is_first=not stages, max_drift=options.max_drift)
        plan = plan_stage(tasks, options, self.config, stages, history, predictor)
        method = predictor.method
        if not stages or not (method.options.rehearses_generated or method.inputs_to_generate()):
            return plan
        if method.options.rehearses_generated:
            check_nothing_memorised(plan, stages, self.folder.scores(stages[-1].number), self.max_forget(options))
        scorer, names = self.scorer(stages, history), task_specs(stages)
        unscorable = [name for name in names if (rows := scored_rows(history, name)) and not scorer.scorable(rows)]
        del predictor, method, scorer  # earlier stages are about to be loaded in their place
        return with_generated_rows(plan, self.folder, stages, self.predictor, unscorable, self.max_forget(options))

    def fit(
        self, plan: LanguageModelPlan, history: Sequence[LanguageModelTask], workspace: Workspace | None
    ) -> FittedStage:
        assert workspace is not None
        predictor = self.predictor(stages := self.stages())
        self._predictor = self._loaded = None  # the weights are about to change, so a failure must drop them
        self._predictor, fitted = fit_stage(predictor, plan, self.folder, stages, history, workspace)
        return fitted

    def on_commit(self) -> None:
        self._loaded = self.stages()

    def scorer(self, stages: Sequence[Stage], history: Sequence[LanguageModelTask]) -> LanguageModelScorer:
        return LanguageModelScorer.of(self.predictor(stages), history)

    def predictor(self, stages: Sequence[Stage] | None = None) -> Predictor:
        stages = self.stages() if stages is None else list(stages)
        loaded, self._loaded = self._loaded, None
        if self._predictor is None or loaded is None or stages[: len(loaded)] != loaded:
            self._predictor = None  # two models may not fit in memory
            self._predictor, loaded = loading.load_untrained(self.config, self.hardware), []
        self._predictor = loading.load_stages(self._predictor, self.folder, stages, len(loaded))
        self._loaded = stages
        return self._predictor

    def base_predictor(self) -> Predictor:
        """A routed model can switch its adapters off. Any other is replaced in memory by the base model."""
        return self.trained_predictor() if self._traits.routes else self.load_base_model()

    def load_base_model(self) -> Predictor:
        """Load the untouched model. The learner's own is dropped first, and is loaded again when it is needed."""
        self._predictor = None
        return loading.load_base(self.config, self.hardware)

    def forget(self, request: ForgetRequest, stages: Sequence[Stage]) -> Removal:
        return plan_removal(request.task or "", self.folder, stages, self._traits, self.history, self.predictor)

    def export(self, out: Path, format: str, task: str | None, rank: int | None) -> Export:
        from everlearn.lm.export.write import export, require_libraries

        require_libraries(format)
        tests = available_tests(self.history(self.stages()))

        def write(backend: LanguageModelBackend) -> Export:
            predictor, summary = backend.trained_predictor(), status(self.folder)
            return export(
                self.config, summary, predictor, backend.hardware, tests, out, format=format, task=task, rank=rank
            )

        try:
            return write(self)
        except RoundingError as error:
            log.info("%s It is written in fp32; %s would halve its size.", str(error), argument("precision", "bf16"))
        self._predictor = None
        return write(LanguageModelBackend(self.folder, self.config, replace(self.hardware, precision="fp32")))

    # Only a language model has the members below.

    def open_for_training(self, plan: LanguageModelPlan) -> "TrainingStage":
        """Hand the model over to the caller's trainer. That may change it in any way, so it is not used again."""
        from everlearn.lm.own_trainer import TrainingStage

        predictor = self.predictor(stages := self.stages())
        self._predictor = self._loaded = None
        return TrainingStage(open_stage(predictor, plan, self.folder, stages), plan)

    def transformers_model(self, task: str | None) -> Any:
        return live_model(self.trained_predictor(), task)

    def transformers_tokenizer(self) -> Any:
        return batch_tokenizer(self.predictor().backbone)

    def analyze(self, **keywords: Any) -> Analysis:
        from everlearn.lm.analysis.analyze import analyze

        return analyze(self.folder, self.predictor, available_tests(self.history(self.require_stages())), **keywords)

    def load_suites(self, suites: str | Sequence[str], data: str | Path | None, size: int | None) -> list["Suite"]:
        from everlearn.lm.suites.suite import Suite, check_suites, parse_suite_names

        names, directory = parse_suite_names(suites), None if data is None else Path(data)
        check_suites(names, directory, size)
        self.require_stages()
        return [Suite(name, directory, size) for name in names]

    def score_suites(
        self, suites: Sequence["Suite"], stages: Sequence[Stage], cache: Path | None
    ) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Yield (suite name, name to store it under, result) after these stages. No stages means the base model."""
        from everlearn.lm.general_ability import measure

        if stages:
            return measure(suites, self.folder, stages[-1].number, lambda: self.predictor(stages))
        return measure(suites, self.folder, 0, self.load_base_model, cache)
