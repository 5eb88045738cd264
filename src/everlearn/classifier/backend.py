"""The classifier's implementation of `Backend`."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn, Self

from everlearn.backend.base import Backend
from everlearn.backend.checks import check_same_model
from everlearn.backend.history import LearnedTask
from everlearn.backend.values import FittedStage, ForgetRequest, LearnerSpec, MethodInfo, Removal, StageOptions
from everlearn.caller import argument
from everlearn.classifier.checks import as_labelled, check_inputs
from everlearn.classifier.erasure import plan_removal
from everlearn.classifier.erasure_request import resolve_erasure
from everlearn.classifier.fitting import ClassifierPlan, fit_stage
from everlearn.classifier.history import ClassifierTask, read_task_record
from everlearn.classifier.model import AnalyticOptions, ClassifierModel
from everlearn.classifier.predictor import ClassifierPredictor
from everlearn.classifier.relabelling import plan_relabelling
from everlearn.classifier.scoring import ClassifierScorer
from everlearn.classifier.state import HeadState, read_head, read_state
from everlearn.config import Hardware, Settings, build
from everlearn.data.options import ReadOptions
from everlearn.data.reading import Dataset
from everlearn.data.task import Example, Task
from everlearn.data.user_task import TaskRows, read_dataset, read_task
from everlearn.errors import InputError, UnknownNameError
from everlearn.models.files import model_name
from everlearn.models.sentence import ENCODER_RULE, SentenceEncoder, default_encoder
from everlearn.results import Export
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Folder
from everlearn.store.migrate.encoder_rule import encoder_class
from everlearn.store.records import LearnerConfig, Stage, task_specs
from everlearn.store.unfinished import Workspace

log = logging.getLogger(__name__)


class ClassifierBackend(Backend[ClassifierTask, ClassifierPlan, ClassifierPredictor]):
    """Keeps the encoder loaded, and reads the heads from the folder whenever its stages change."""

    export_formats = ("onnx",)
    can_unlearn_rows = True
    gated_by_default = True

    def __init__(self, folder: Folder, config: LearnerConfig, hardware: Hardware) -> None:
        super().__init__(folder, config, hardware)
        self._loaded: tuple[list[Stage], ClassifierPredictor] | None = None

    @classmethod
    def create(cls, folder: Folder, spec: LearnerSpec, hardware: Hardware) -> Self:
        _check_full_precision(hardware, spec.four_bit)
        options, name = _options(spec.options), model_name(spec.model or default_encoder(spec.first_inputs))
        encoder = SentenceEncoder(name, hardware)
        config = LearnerConfig(
            model=name,
            revision=encoder.revision,
            fingerprint=encoder.fingerprint,
            vocabulary=encoder.tokens.fingerprint(),
            encoder_rule=ENCODER_RULE,
            four_bit=False,
            method="analytic",
            options=asdict(options),
            settings=dict(spec.settings),
            recipe=spec.recipe,
            needs_task_id=False,
            keeps_examples=False,
            run=spec.run,
        )
        backend = cls(folder, config, hardware)
        backend.model = ClassifierModel(encoder, options)
        return backend

    @staticmethod
    def method_info(name: str, options: Mapping[str, Any], recipe: str | None) -> MethodInfo:
        summary = (
            "Solves a classifier on a frozen sentence encoder, with the same result as learning all tasks at once."
        )
        return MethodInfo(name=name, summary=summary, options=_options(options), search={"ridge": (None, 0.1, 1.0)})

    @functools.cached_property
    def model(self) -> ClassifierModel:
        config = self.config
        _check_full_precision(self.hardware, config.four_bit)
        encoder = encoder_class(config.encoder_rule)(
            config.model, self.hardware, revision=config.revision, expected=config.fingerprint
        )
        check_same_model(config, encoder.fingerprint, encoder.tokens.fingerprint())
        return ClassifierModel(encoder, _options(config.options))

    def history(self, stages: Sequence[Stage], candidates: Sequence[Example] = ()) -> list[ClassifierTask]:
        can_read_rows = bool(stages) and self.folder.can_read_rows()
        return [read_task_record(self.folder, stage, can_read_rows) for stage in stages]

    def read_task(
        self, name: str, data: Any, test: Any, reading: ReadOptions, *, instruction: str | None, metric: str | None
    ) -> TaskRows:
        return read_task(
            name,
            data,
            test,
            reading=reading,
            instruction=instruction,
            metric=metric,
            earlier=task_specs(self.stages()),
            allow_multilabel=True,
            inherit_history=True,
            record_unused_columns=True,
        )

    def read_labelled(self, data: Any, reading: ReadOptions, task: str | None) -> Dataset:
        specs = task_specs(self.stages())
        if reading.answers == "auto":
            reading = replace(reading, answers="labels")
        multilabel = all(spec.multilabel for name, spec in specs.items() if task in (None, name))
        return read_dataset(data, reading, specs.values(), allow_multilabel=True, multilabel=multilabel)

    def validate_options(self, options: StageOptions, name: str) -> StageOptions:
        for keyword in ("adopt", "anchor", "max_drift", "keep_weights"):
            if getattr(options, keyword) not in (None, [], ()):
                raise InputError(
                    f"analytic trains no language model. Leave out {argument(keyword)}, or create a learner with "
                    f"{argument('model')} and {argument('method')}.",
                    argument=keyword,
                )
        if options.half_life is not None and not options.half_life > 0:
            raise InputError(
                f"{argument('half_life')} takes a number of stages above 0, or inf to stop the fading.",
                argument="half_life",
            )
        heads = {stage.names[0]: stage.head for stage in self.stages()}
        if options.head not in (None, name, *heads):
            raise UnknownNameError("task", options.head or "", [*heads, name], argument="head")
        if name in heads and heads[name] != heads[options.head or name]:
            raise InputError(
                f"{name} already belongs to a head. To move it to another, forget the task and learn its rows again.",
                argument="head",
            )
        settings = {key: value for key, value in options.settings.items() if key in ("train_size", "test_size")}
        unused = [key for key in options.settings if key not in settings]
        unused += [key for key in ("keep_test", "track") if getattr(options, key)]
        if unused:
            log.warning("The method analytic ignores %s.", ", ".join(map(argument, unused)))
        return replace(options, settings=settings, keep_test=False, track=None)

    def trains_on_held_out(self, options: StageOptions) -> bool:
        return True

    def check_task(self, task: Task) -> None:
        check_inputs(as_labelled(task), self.model)

    def plan(self, tasks: Sequence[Task], options: StageOptions, history: Sequence[ClassifierTask]) -> ClassifierPlan:
        [task] = map(as_labelled, tasks)
        check_inputs(task, self.model)
        number = self.config.last + 1
        return ClassifierPlan(
            number=number,
            config=self.config,
            options=options,
            settings=build(Settings, {**task.settings, **self.config.settings, **options.settings}),
            tasks=[LearnedTask.for_new_stage(number, task, history)],
            task=task,
        )

    def fit(self, plan: ClassifierPlan, history: Sequence[ClassifierTask], workspace: Workspace | None) -> FittedStage:
        return fit_stage(plan, self.scorer(self.stages(), history))

    def scorer(self, stages: Sequence[Stage], history: Sequence[ClassifierTask]) -> ClassifierScorer:
        def state_of(head: int) -> HeadState:
            return read_state(self.folder, [stage for stage in stages if stage.head == head])

        return ClassifierScorer(history, self.model, functools.cache(state_of))

    def predictor(self, stages: Sequence[Stage] | None = None) -> ClassifierPredictor:
        stages = self.stages() if stages is None else list(stages)
        if self._loaded is None or self._loaded[0] != stages:
            head_of = {stage.names[0]: stage.head or 0 for stage in stages}
            newest = {stage.head or 0: stage for stage in stages}  # a head's newest stage holds all of it
            heads = {number: head for number, stage in newest.items() if (head := read_head(self.folder, stage))}
            self._loaded = stages, ClassifierPredictor(self.model, task_specs(stages), heads, head_of)
        return self._loaded[1]

    def base_predictor(self) -> NoReturn:
        raise InputError(
            f"That needs a language model, and this learner is a classifier. Leave out {argument('base')}.",
            argument="base",
        )

    def forget(self, request: ForgetRequest, stages: Sequence[Stage]) -> Removal:
        history = self.history(stages)
        return plan_removal(resolve_erasure(request, history), self.model, self.folder, stages, history)

    def relabel(self, old: str, new: Sequence[str], task: str | None, stages: Sequence[Stage]) -> Iterable[StageEdit]:
        return plan_relabelling(old, new, task, self.model, self.folder, stages, self.history(stages))

    def export(self, out: Path, format: str, task: str | None, rank: int | None) -> Export:
        from everlearn.classifier.onnx import export_onnx, require_onnx

        require_onnx()
        return export_onnx(self.config, self.trained_predictor(), out, task)


def _options(values: Mapping[str, Any]) -> AnalyticOptions:
    return build(AnalyticOptions, values, "analytic option")


def _check_full_precision(hardware: Hardware, four_bit: bool) -> None:
    lossy = {"four_bit": four_bit, "shard": hardware.shard, "precision": hardware.precision == "bf16"}
    for keyword in (keyword for keyword, is_set in lossy.items() if is_set):
        raise InputError(
            f"analytic learns in fp32, so that a row can be erased exactly. Leave out {argument(keyword)}.",
            argument=keyword,
        )
