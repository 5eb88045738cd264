"""The Learner class: the public API, the folder's lock, and the sequence plan, fit, gate, commit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from everlearn import distributed
from everlearn.backend.base import Backend
from everlearn.backend.history import LearnedTask
from everlearn.backend.values import FittedStage, ForgetRequest, LearnerSpec, StageOptions, StagePlan
from everlearn.config import Hardware, Settings, build, from_keywords, split_keywords
from everlearn.data.inputs import DataFile
from everlearn.data.options import ReadOptions
from everlearn.data.task import Task
from everlearn.errors import DivergedError, ForgettingError, InputError, OutOfMemoryError
from everlearn.keywords import CreateKeywords, HardwareKeywords, LearnKeywords, ReadingKeywords
from everlearn.learner import evaluation, exporting, prediction, recording, undo
from everlearn.learner.arguments import checked
from everlearn.learner.backends import AnyBackend, create_backend, open_backend, require_language_model
from everlearn.learner.gating import Gate
from everlearn.learner.learn_call import LearnCall
from everlearn.results import Analysis, Discovery, Evaluation, Export, ExportFormat, Prediction, Status, SuiteScore
from everlearn.store.migrate.upgrade import upgrade
from everlearn.store.records import LearnerConfig, Score, Stage
from everlearn.store.status import status
from everlearn.store.unfinished import Workspace
from everlearn.store.writer import FolderWriter

if TYPE_CHECKING:
    from everlearn.lm.own_trainer import TrainingStage
    from everlearn.lm.suites.suite import Suite


class Learner:
    """A model that learns one task after another, and is stored in a folder. Use `create` or `open` to get one.

    A method that is named after a command takes that command's flags as keywords, and returns what it prints with
    `--json`. A learner must be used by one thread at a time.
    """

    def __init__(self, backend: AnyBackend) -> None:
        if not isinstance(backend, Backend):
            raise InputError("Use `Learner.create(path)` for a new learner, and `Learner.open(path)` for an old one.")
        self._backend, self._folder, self._locked = backend, FolderWriter(backend.folder.path), False

    @classmethod
    @checked
    def create(
        cls,
        path: str | Path,
        model: str | Path | None = None,
        method: str | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        recipe: str | None = None,
        four_bit: bool = False,
        **keywords: Unpack[CreateKeywords],
    ) -> Self:
        """Create a learner in a new or empty folder.

        The default method is `routed` for a language model, and `analytic` for a sentence encoder or no model.
        `options` are the method's own. The training settings among the other keywords become every task's defaults.
        """
        settings, hardware = split_keywords(keywords, Settings, Hardware)
        spec = LearnerSpec(model, method, options or {}, settings, recipe, four_bit)
        learner = cls(create_backend(path, spec, build(Hardware, hardware)))
        with learner._writing():
            learner._save_config(learner._backend.config)
        return learner

    @classmethod
    @checked
    def open(cls, path: str | Path, **hardware: Unpack[HardwareKeywords]) -> Self:
        """Open an existing learner. Its model is loaded on first use, and follows the folder's newest stage."""
        return cls(open_backend(path, from_keywords(Hardware, hardware)))

    @checked
    def learn(self, data: Any, name: str, **keywords: Unpack[LearnKeywords]) -> Status:
        """Add a task, or add rows to an existing one, and return the new status. Repeating a call does nothing.

        `data` and `test` are a path, a list of dicts, a DataFrame or a `datasets.Dataset`. It raises `ForgettingError`
        if an earlier task's score would fall by more than `max_forget` points, in this stage or since its last
        accepted score. By default, `analytic`, `routed` and generative replay reject a loss of over 10 points that
        chance cannot explain. With `relearn`, an earlier call is carried out again if its rows have been erased or
        changed since.
        """
        with self._writing():
            call = LearnCall(self._backend, name, data, dict(keywords))
            if call.is_already_learned():
                self._record_scores(self._backend.stages(), call.options, call.history)
            elif number := call.matching_undone_stage():
                self.rollback(number)
            elif not call.was_erased():
                self._add_stage(*call.split(), call.history)
            if call.options.keep_weights:
                self._write(self._folder.keep_weights, call.options.keep_weights)
        return self.status()

    @checked
    def training(
        self, data: Any, name: str, **keywords: Unpack[LearnKeywords]
    ) -> AbstractContextManager["TrainingStage"]:
        """Train a stage in your own Transformers or TRL trainer. It takes the keywords of `learn`.

        The `with` block gets a stage with a `model`, `tokenizer`, `dataset`, `collator` and `callback`. Leaving the
        block gates and commits the stage, and an exception leaves the learner as it was.
        """
        return self._training(data, name, dict(keywords))

    @contextmanager
    def _training(self, data: Any, name: str, keywords: dict[str, Any]) -> Iterator["TrainingStage"]:
        backend = require_language_model(self._backend)
        with self._writing():
            call = LearnCall(backend, name, data, keywords | {"own_trainer": True})
            call.check_is_new()
            plan, gate = self._plan(call.history, *call.split())
            stage = backend.open_for_training(plan)
            yield stage
            fitted = stage.close(call.history)
            self._commit(plan, gate, call.history, fitted, *gate.judge(fitted))

    def _add_stage(self, tasks: Sequence[Task], options: StageOptions, history: Sequence[LearnedTask]) -> None:
        plan, gate = self._plan(history, tasks, options)
        with self._workspace(plan) as workspace:
            fitted = self._backend.fit(plan, history, workspace)
            scores, rejection = gate.judge(fitted)
        if rejection and workspace:
            self._write(self._folder.unfinished.describe, workspace, plan.names, rejection.reasons)
        self._commit(plan, gate, history, fitted, scores, rejection)

    def _plan(self, history: Sequence[LearnedTask], tasks: Sequence[Task], options: StageOptions) -> tuple[Any, Gate]:
        undo.warn_of_undone(self._backend)
        plan = self._backend.plan(tasks, options, history)
        return plan, Gate(self._backend, plan, history)

    def _commit(
        self,
        plan: StagePlan,
        gate: Gate,
        history: Sequence[LearnedTask],
        fitted: FittedStage,
        scores: Sequence[Score],
        rejection: ForgettingError | None,
    ) -> None:
        backend, folder, options = self._backend, self._folder, plan.options
        self._save_config(plan.config)
        self._write(folder.add_base_records, 0, fitted.base_replies)
        if rejection:
            raise rejection
        self._write(folder.add_stage, replace(fitted.stage, max_forget=gate.limit.points), fitted.contents)
        backend.on_commit()
        self._write(folder.add_base_records, plan.number, {"drift": fitted.drift})
        self._record_scores(backend.stages(), options, history, fitted, scores)

    def _record_scores(
        self,
        stages: Sequence[Stage],
        options: StageOptions,
        history: Sequence[LearnedTask] = (),
        fitted: FittedStage | None = None,
        judged: Sequence[Score] = (),
    ) -> None:
        """Write the scores that the last of `stages` lacks. This follows the commit, so a crash costs no training."""
        for score in recording.missing_scores(self._backend, stages, options, history, fitted, judged):
            self._write(self._folder.write_score, stages[-1].number, score)

    @checked
    def predict(
        self,
        inputs: Any = (),
        *,
        input: str | Path | None = None,
        output: str | Path | None = None,
        task: str | None = None,
        max_new_tokens: int | None = None,
        abstain: float | None = None,
        base: bool = False,
        top: int | None = None,
        threshold: Mapping[str, float] | None = None,
        schema: Mapping[str, Any] | str | Path | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> list[Prediction]:
        """Answer one text, a list or Series of inputs, the rows of a DataFrame, or those of the file `input`.

        An input is a text, a list of chat messages, or a dict of `messages` and `tools`. A missing value is abstained
        on. `output` is a file for the rows with their answers. `abstain` is the share of in-scope inputs that may go
        unanswered. `base` asks the untouched base model. `top` adds that many of the most likely labels. `threshold`
        has the probability at which to give each of some labels. `schema`, a dict or a file, constrains free text.
        """
        if input is not None and not (isinstance(inputs, tuple) and not inputs):
            raise InputError("Give `inputs` or the file `input`, not both.", argument="input")
        options = prediction.PredictOptions(task, max_new_tokens, abstain, base, top, schema, threshold, output)
        source, answers = inputs if input is None else DataFile(input), list[Prediction]()
        prediction.predict(self._backend, source, from_keywords(ReadOptions, reading), options, answers.append)
        return answers

    @checked
    def discover(
        self,
        data: Any,
        *,
        task: str | None = None,
        output: str | Path | None = None,
        report: str | Path | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> Discovery:
        """Group the inputs that fit no label, as candidates for new labels. Nothing is stored in the learner.

        `data` is a path, a DataFrame or a list of texts. `output` is a file for its rows with their groups, and
        `report` one for the learner's page with the groups on it.
        """
        source = DataFile(data) if isinstance(data, str) else data
        return prediction.discover(self._backend, source, from_keywords(ReadOptions, reading), task, output, report)

    @checked
    def evaluate(
        self,
        data: Any,
        *,
        task: str | None = None,
        metric: str | None = None,
        abstain: float | None = None,
        by_label: bool = False,
        errors: str | Path | None = None,
        min_score: float | None = None,
        out_of_scope: str | None = None,
        threshold: Mapping[str, float] | None = None,
        **reading: Unpack[ReadingKeywords],
    ) -> Evaluation:
        """Score labelled rows as `predict` answers them. It raises `ScoreError` if the score is below `min_score`."""
        options = evaluation.EvaluationOptions(
            task, metric, abstain, by_label, errors, min_score, out_of_scope, threshold
        )
        return evaluation.evaluate(self._backend, data, from_keywords(ReadOptions, reading), options)

    @checked
    def evaluate_suite(
        self, suites: str | Sequence[str], *, data: str | Path | None = None, size: int | None = None
    ) -> dict[str, SuiteScore]:
        """Measure the general ability of the learner and of its base model, on `size` rows of each suite.

        `data` is a folder of the suites' files. Results are stored in the learner, so none is measured twice.
        """
        loaded = require_language_model(self._backend).load_suites(suites, data, size)
        with self._writing():
            base, current = self._score_suites(loaded, []), self._score_suites(loaded, self._backend.stages())
        return {
            name: SuiteScore(
                score=result["score"], metric=result["metric"], rows=result["rows"], base=base[name]["score"]
            )
            for name, result in current.items()
        }

    def _score_suites(
        self, suites: Sequence["Suite"], stages: Sequence[Stage], cache: Path | None = None
    ) -> dict[str, Any]:
        results = {}
        with self._writing():
            for name, column, result in require_language_model(self._backend).score_suites(suites, stages, cache):
                self._write(self._folder.add_general, stages[-1].number if stages else 0, column, result)
                results[name] = result
        return results

    def model(self, task: str | None = None) -> Any:
        """Return the learner as a Transformers model that shares its weights. Without `task`, it routes each prompt."""
        return require_language_model(self._backend).transformers_model(task)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that goes with `model()`. Each access makes a copy, so keep it in a variable."""
        return require_language_model(self._backend).transformers_tokenizer()

    def analyze(
        self,
        out: str | Path | None = None,
        *,
        data: str | Path | None = None,
        inputs: Sequence[str | Path] | None = None,
        format: Literal["png", "pdf"] = "png",
    ) -> Analysis:
        """Measure the ranks, subspaces and routers of the learner. With `out`, write them and their figures there.

        SPARTA's analyses need inputs. If the test rows are gone, pass a run's `data`, or files as `inputs`.
        """
        return require_language_model(self._backend).analyze(out=out, data=data, inputs=inputs, format=format)

    @checked
    def export(
        self, out: str | Path, *, format: ExportFormat | None = None, task: str | None = None, rank: int | None = None
    ) -> Export:
        """Write adapters (`peft`), a whole model (`merged`, `gguf`) or a classifier (`onnx`), and check the result.

        The format `learner` is a copy of the folder for serving, without `private/`. `task` selects one task's weights
        where each task has its own. `rank` compresses an adapter.
        """
        return exporting.export(self._backend, Path(out), format, task, rank)

    def status(self) -> Status:
        """Return the stages, the score matrix and what is kept of the data. This loads no model."""
        return status(self._folder)

    def rollback(self, to: str | int, *, erase: bool = False) -> Status:
        """Return to the last stage that learned the task `to`, or to the stage with that number, even an undone one.

        The later stages stay on disk until the next `learn`. With `erase`, they are deleted now.
        """
        with self._writing(needs_private=erase):
            if config := undo.plan_rollback(self._folder, to, erase):
                if erase:
                    self._write(self._folder.discard_unfinished)
                self._write(self._folder.commit, config)
        return self.status()

    @checked
    def forget(
        self, task: str | None = None, *, label: str | None = None, rows: Any = None, **reading: Unpack[ReadingKeywords]
    ) -> Status:
        """Leave the learner as if it had never learned `task` or, under `analytic`, one `label` or some `rows`.

        With `label` or `rows`, `task` says where to look. `rows` is read as `learn` reads data, and may be just texts.
        """
        request = ForgetRequest(task, label, rows, from_keywords(ReadOptions, reading))
        undo.check_forget_request(self._backend, request)
        with self._writing():
            if change := undo.plan_forgetting(self._backend, request):
                self._write(self._folder.discard_unfinished)
                self._write(self._folder.rewrite, *change)
        return self.status()

    @checked
    def relabel(self, old: str, new: str | Sequence[str], *more: str, task: str | None = None) -> Status:
        """Rename the label `old` in every stage, merge it into `new` if that exists, or split it into several.

        Where several heads have the label, `task` says which to change. Only `analytic` can do this.
        """
        with self._writing():
            labels = [*(new if isinstance(new, list | tuple) else [new]), *more]
            if change := undo.plan_relabelling(self._backend, old, labels, task):
                self._write(self._folder.rewrite, *change)
        return self.status()

    @contextmanager
    def _writing(self, *, needs_private: bool = True) -> Iterator[None]:
        """Hold the folder's lock, and bring the folder up to the current format. Calls may be nested."""
        with ExitStack() as stack:
            if outermost := not self._locked:
                self._write(stack.enter_context, self._folder.locked())
                self._locked = True
                stack.callback(setattr, self, "_locked", False)
            if self._folder.exists():
                if self._folder.config().fixed_fields != self._backend.config.fixed_fields:
                    raise InputError(f"{self._folder.path} now holds another learner. Open it again.")
                if outermost:
                    self._write(upgrade, self._folder)
                self._backend.config = self._folder.config()
                if needs_private:
                    self._folder.check_private()
            yield

    def _write(self, change: Callable[..., object], *arguments: Any) -> None:
        """Change the folder. Under `torchrun`, the first process does it while the others wait."""
        distributed.on_rank_zero(lambda: change(*arguments))

    def _save_config(self, config: LearnerConfig) -> None:
        self._write(self._folder.save_config, config)
        if not all(distributed.gather(self._folder.exists())):
            raise InputError(f"Not every node sees {self._folder.path}. Put it on a disk that they share.")
        self._backend.config = self._folder.config()

    @contextmanager
    def _workspace(self, plan: StagePlan) -> Iterator[Workspace | None]:
        """Provide a place for the stage's checkpoints, if it saves any, and clean up after a failure."""
        if plan.checkpoint_key is None:
            yield None
            return
        folder, is_new = self._folder, not self._folder.exists()
        self._save_config(plan.config)
        workspace = folder.unfinished.workspace(plan.checkpoint_key)
        self._write(folder.unfinished.describe, workspace, plan.names)
        try:
            yield workspace
        except BaseException as error:
            # The next call may have other options, which a learner.json left by a failed first call would reject.
            needs_other_options = isinstance(error, DivergedError | OutOfMemoryError | InputError)
            if (is_new or needs_other_options) and distributed.rank() == 0:  # other processes may not have failed
                folder.unfinished.abandon(workspace, keep_checkpoint=not isinstance(error, DivergedError))
                if is_new:
                    folder.delete_if_empty()
            raise
