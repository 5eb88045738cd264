"""The Learner class. It alone opens, locks, loads and changes a folder."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from everlearn import distributed
from everlearn.analysis.analyze import analyze
from everlearn.analysis.result import Analysis
from everlearn.classifier.model import Analytic
from everlearn.classifier.onnx import export_onnx
from everlearn.classifier.predictor import Classifier
from everlearn.config import Hardware, Settings, build, split_keywords
from everlearn.data.inputs import as_examples
from everlearn.data.options import ReadOptions
from everlearn.data.splits import split_task
from everlearn.data.task import Example, Task, digest
from everlearn.data.user_task import read_task
from everlearn.errors import InputError, RoundingError
from everlearn.learner import evaluation, fit, forward, gate, general, general_chat, history, loading, recording, undo
from everlearn.learner.adopt import read_peft
from everlearn.learner.commit import stage_files
from everlearn.learner.heads import erasures
from everlearn.learner.heads.erase import erase
from everlearn.learner.heads.fit import fit_head
from everlearn.learner.heads.scores import HeadScorer
from everlearn.learner.plan import StageOptions, already_learned, identity_of, plan_stage, read_anchor, suited
from everlearn.learner.scores import Scorer
from everlearn.learner.serving_copy import export_learner
from everlearn.learner.upgrade import upgrade
from everlearn.lm.export.write import check_request, export
from everlearn.lm.live import batch_tokenizer, live_model
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Traits
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Stage, task_specs
from everlearn.store.status import status
from everlearn.suites.suite import Suite, check_suites, parse_suite_names
from everlearn.training.checkpoint import checkpoint_seconds
from everlearn.training.tracking import check_tracker

log = logging.getLogger(__name__)


class Learner:
    """A model that is taught one task after another, and lives in a folder. Use `create` or `open`.

    Methods that are named after commands take their flags as keywords, and return what those print with `--json`.
    A learner is for one thread at a time.
    """

    def __init__(
        self, folder: Folder, config: LearnerConfig, hardware: Hardware, predictor: Predictor | None = None
    ) -> None:
        self._folder, self.config, self.hardware = folder, config, hardware
        self._predictor = predictor
        self._loaded: list[Stage] = []
        self._tests: dict[str, Sequence[Example]] = {}
        """By their hash, the test rows that this process has been given. They are held in memory only."""
        self._locked = False

    @classmethod
    def create(
        cls,
        path: str | Path,
        model: str | Path | None = None,
        method: str | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        recipe: str | None = None,
        four_bit: bool = False,
        **keywords: Any,
    ) -> "Learner":
        """A new learner in an empty folder: `routed` on a language model, and `analytic` on a sentence encoder or none.

        `options` are the method's own. Other keywords are hardware choices (`device`, ...), and training
        settings (`seed`, `lr`, ...) that become the defaults of every task.
        """
        settings, hardware = split_keywords(keywords, Settings, Hardware)
        made = {"model": model, "method": method, "options": options or {}, "recipe": recipe, "four_bit": four_bit}
        learner = cls.unwritten(path, build(Hardware, hardware, "setting"), settings=settings, **made)
        with learner.writing():
            learner._establish()
        return learner

    @classmethod
    def unwritten(cls, path: str | Path, hardware: Hardware, **made: Any) -> "Learner":
        """A new learner whose folder appears only once its first task has passed every check."""
        (folder := Folder(path)).check_free()
        distributed.start(hardware.device)
        config, predictor = loading.begin(hardware, **made)
        return cls(folder, config, hardware, predictor)

    @classmethod
    def open(cls, path: str | Path, **hardware: Any) -> "Learner":
        """An existing learner. Its model loads on first use, and follows the folder's newest stage."""
        choices, folder = build(Hardware, hardware, "setting"), Folder(path)
        distributed.start(choices.device)
        return cls(folder, folder.config(), choices)

    def learn(
        self,
        data: Any,
        name: str,
        *,
        test: Any = None,
        instruction: str | None = None,
        metric: str | None = None,
        max_forget: float | None = None,
        max_drift: float | None = None,
        keep_test: bool = False,
        save_predictions: bool = False,
        adopt: str | Path | None = None,
        anchor: Any = None,
        track: str | None = None,
        head: str | None = None,
        keep_weights: int | None = None,
        relearn: bool = False,
        **keywords: Any,
    ) -> dict[str, Any]:
        """Add a task, or add rows to one, and give the new `status()`. The same call again has nothing to do.

        `data` and `test` are a path, a list of dicts, a DataFrame or a `datasets.Dataset`. Other keywords are
        training settings (`epochs`, ...) and ways to read the rows (`text_column`, ...). It raises
        `ForgettingError` if an earlier task would fall more than `max_forget` points, in this stage or since its last
        accepted score. By default, `analytic` and `routed` reject a loss of over 10 points that chance cannot explain.
        With `relearn`, an earlier call is carried out again if its rows were erased or changed since.
        """
        settings, how = split_keywords(keywords, Settings, ReadOptions)
        sizes, reading = build(Settings, self.config.settings | settings, "setting"), build(ReadOptions, how, "setting")
        undo.check_keep_weights(keep_weights, self._traits)
        choices = StageOptions(
            settings=settings,
            max_forget=gate.limit_of(max_forget, self._traits.gated),
            max_drift=max_drift,
            learns_every_row=sizes.train_size is None,
            keep_test=keep_test,
            save_predictions=save_predictions,
            adopt=None if adopt is None else read_peft(adopt),
            anchor=read_anchor(anchor),
            track=track,
            head=head,
        )
        with self.writing():
            stages = self.stages()
            asked: dict[str, Any] = {"instruction": instruction, "metric": metric}
            solves = self._traits.solves
            rows = read_task(
                name,
                data,
                test,
                reading=reading,
                earlier=task_specs(stages),
                allow_multilabel=solves,
                inherit_history=solves,
                record_columns=solves,
                **asked,
            )
            past = self._history(stages, () if solves else [*rows.examples, *rows.test])
            choices = suited(choices, name, self._traits, past)
            choices = replace(choices, identity=identity_of(rows, choices, asked))
            newest = [stage for stage in stages if name in stage.names][-1:]
            if done := already_learned(rows, choices, newest if relearn else stages, past):
                log.info("Nothing to do: stage %d has already learned %s from these rows.", done.number, name)
                if any(name in stage.names for stage in stages[stages.index(done) + 1 :]):
                    log.warning("Later stages have changed %s. To put these rows back over them, give --relearn.", name)
                self.finish_scores(len(stages), choices, past)
            elif any(one.identity == choices.identity for one in self._folder.readable(self.config.undone[:1])):
                log.info("The undone stage %d had learned these rows, so it is brought back.", self.config.undone[0])
                self.rollback(self.config.undone[0])
            elif not relearn and undo.was_erased(self._folder, choices.identity):
                self._keep_erased(name, stages)
            else:
                seen, former_keys = history.seen_by(past, rows)
                undo.warn_of_retired(self._folder, stages, rows.spec)
                learns_all = solves or (self._traits.routes and choices.learns_every_row)
                task = split_task(
                    rows,
                    seen,
                    sizes.train_size,
                    sizes.test_size,
                    former_keys=former_keys,
                    trains_on_held_out=learns_all,
                    can_unlearn=solves,
                )
                scored = data if task.held_out else test
                source = None if solves else history.source_of(self._folder, scored, reading, task.held_out)
                self._add_stage([task], replace(choices, test_source=source), past)
            if keep_weights:
                distributed.once(lambda: undo.keep_weights(self._folder, keep_weights))
        return self.status()

    def _keep_erased(self, name: str, stages: Sequence[Stage]) -> None:
        problem = f"{name} was learned from exactly these rows before, and some or all of them were erased since."
        way_out = "They stay erased. To learn them again, give --relearn."
        if name not in task_specs(stages):
            raise InputError(f"{problem} {way_out}")
        log.warning("Nothing to do: %s %s", problem, way_out)

    def learn_tasks(self, tasks: Sequence[Task], choices: StageOptions) -> None:
        """Add a stage of tasks that are already split, as a stream's are."""
        with self.writing():
            past = self._history(self.stages())
            self._add_stage(tasks, suited(choices, tasks[0].name, self._traits, past), past)

    def _add_stage(self, tasks: Sequence[Task], choices: StageOptions, past: list[history.LearnedTask]) -> None:
        check_tracker(choices.track)
        checkpoint_seconds()  # a bad value is refused before anything is written
        self.offer_tests(tasks)
        stages, folder = self.stages(), self._folder
        predictor = self.predictor(stages)

        self._warn_of_undone()
        general_chat.check(predictor, folder, not stages, choices.max_drift)
        plan = plan_stage(tasks, choices, self.config, self.config.last + 1, past, predictor)
        before, scorer = [], recording.scorer_of(predictor, folder, stages, past)
        if choices.max_forget is not None and stages:
            new = [part.taught for part in plan.parts]
            before = gate.baselines(scorer, predictor.specs, folder, stages, new, choices.max_forget)

        with self._changing(), fit.leaving_no_dead_end(folder):
            checkpoint = None
            if isinstance(scorer, HeadScorer):
                fitted, scorer = fit_head(plan, scorer)
                self._establish()
            else:
                base_replies = general_chat.base_replies(predictor, folder, not stages)
                rehearsed = general_chat.rehearsed(predictor, base_replies, plan)
                rows, steps = fit.prepare(predictor, plan, history.replayed(folder, stages), rehearsed)
                self._establish()
                general_chat.keep(folder, 0, base_replies)
                checkpoint = fit.checkpoint_of(folder, plan, stages)
                fitted = fit.fit(predictor, plan, rows, steps, checkpoint, folder.path)
                scorer = Scorer([*past, *fitted.taught], plan.router, lambda: predictor)

            judged, losses = gate.judge(scorer, before, choices.max_forget)
            drift = general_chat.drift(predictor, folder)
            gate.decide(folder, plan.names, losses, drift, choices.max_drift, checkpoint)

            stage, contents = stage_files(predictor, plan, fitted)
            distributed.once(lambda: folder.add_stage(stage, contents))
            # Training has changed the model in memory, while a solved head is loaded like any other stage.
            self._loaded = stages if stage.head else self.stages()
        general_chat.keep(folder, stage.number, {} if drift is None else {"drift": drift})
        self._score(self.stages(), scorer, choices, {score.task: score for score in judged}, fitted.ms_per_row)

    def _warn_of_undone(self) -> None:
        if undone := [f"{one.number} ({one.names[0]})" for one in self._folder.readable(self.config.undone)]:
            log.warning("If it is added, this stage deletes these undone stages: %s.", ", ".join(undone))

    def _score(self, stages: Sequence[Stage], scorer: Scorer | HeadScorer, choices: StageOptions, *known: Any) -> None:
        names, scorer = (
            recording.unscored(self._folder, stages, choices.score_old),
            replace(scorer, keep_predictions=choices.save_predictions),
        )
        recording.record_scores(self._folder, stages, scorer, names, self._traits.isolated, *known)

    def finish_scores(self, count: int, choices: StageOptions, past: Sequence[history.LearnedTask] = ()) -> None:
        """Write any score that is missing after the first `count` stages. If none is, no model is loaded."""
        with self.writing():
            if recording.unscored(self._folder, stages := self.stages()[:count], choices.score_old):
                past = past or self._history(stages)
                self._score(stages, recording.scorer_of(self.predictor(stages), self._folder, stages, past), choices)

    def score_before_learning(self, tasks: Sequence[Task], shared: Path | None = None) -> None:
        """Each stage's task on the base model, whose scores runs may keep in `shared`, and on the stage before."""
        with self.writing():
            forward.score_on_base(self._folder, tasks, self.base, shared)
            forward.score_on_stage_before(self._folder, tasks, self.predictor)

    def predict(
        self,
        inputs: str | Iterable[Any],
        *,
        task: str | None = None,
        max_new_tokens: int | None = None,
        abstain: float | None = None,
        base: bool = False,
        top: int | None = None,
        schema: Any = None,
    ) -> list[dict[str, Any]]:
        """For each text, or list of chat messages: `prediction`, `task`, `confidence` and whether it `abstained`.

        A chat with tools is a dict of `messages` and `tools`.
        `abstain` is the share of in-scope inputs that may go unanswered. `base` asks the untouched model.
        `top` adds that many of the likeliest `labels`. `schema`, a dict or a file, holds free text to a JSON schema.
        """
        for key, count in (("max_new_tokens", max_new_tokens), ("top", top)):
            if count is not None and count < 1:
                raise InputError(f"The setting {key} must be at least 1, not {count}.")
        if base and (task is not None or abstain):
            raise InputError("--base asks the untouched model, which has no task and never abstains. Give it alone.")
        examples = as_examples(inputs)
        predictor = self.base() if base and not self._traits.routes else self.trained()
        return predictor.predict(
            examples, task, max_new_tokens=max_new_tokens, abstain=abstain, base=base, top=top, schema=schema
        )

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
        **reading: Any,
    ) -> dict[str, Any]:
        """Score labelled rows as `predict` answers them: `score` from 0 to 100, `interval`, `metric` and `rows`.

        It raises `ScoreError` below `min_score`.
        """
        asked = evaluation.Question(task, metric, abstain, by_label, errors, min_score, out_of_scope)
        stages = self.stages()
        dataset = evaluation.read(data, build(ReadOptions, reading, "setting"), stages, task, self._traits.solves)
        asked.check(dataset, data, self._folder.path)
        if not self._folder.can_read_rows():
            log.warning("Without private/, this cannot tell whether some of the rows were trained on.")
        past = self._folder.consistently(lambda: self._history(self.stages()), repeat=False)
        return evaluation.evaluate(self.trained(), dataset, asked, past)

    def evaluate_suite(
        self, suites: str | Sequence[str], *, data: str | Path | None = None, size: int | None = None
    ) -> dict[str, dict[str, Any]]:
        """General ability on `size` rows of each suite: `score`, the `base` model's, `metric` and `rows`.

        `data` is a folder of the suites' files. Results are kept in the learner, and not measured twice.
        """
        self._needs_a_generator()
        names, place = parse_suite_names(suites), None if data is None else Path(data)
        check_suites(names, place, size)
        count, loaded = len(self._some_stages()), [Suite(name, place, size) for name in names]
        base, own = self.score_general(loaded, 0), self.score_general(loaded, count)
        return {name: result | {"base": base[name]["score"]} for name, result in own.items()}

    def score_general(
        self, suites: Sequence[Suite], count: int, shared: Path | None = None
    ) -> dict[str, dict[str, Any]]:
        """After the first `count` stages. With none it is the base model, whose results runs may keep in `shared`."""
        with self.writing():
            if stages := self.stages()[:count]:
                return general.measure(suites, self._folder, stages[-1].number, lambda: self.predictor(stages))
            return general.measure(suites, self._folder, 0, self.base, shared)

    def model(self, task: str | None = None) -> Any:
        """The learner as a Transformers model, on the same weights. Without `task`, it routes each prompt."""
        return live_model(self.trained(), task)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that goes with `model()`. Each use makes a copy, so keep it in a variable."""
        self._needs_a_generator()
        return batch_tokenizer(self.predictor().backbone)

    def analyze(
        self,
        out: str | Path | None = None,
        *,
        data: str | Path | None = None,
        inputs: Sequence[str | Path] | None = None,
        format: str = "png",
    ) -> Analysis:
        """Ranks, subspaces and routers as numbers. The folder `out` also gets them, with their figures.

        SPARTA's analyses need inputs. If the test rows are gone, give a run's `data`, or files as `inputs`.
        """
        self._needs_a_generator()
        tests = history.found_tests(self._history(self._some_stages()))
        return analyze(self._folder, self.predictor, tests, out=out, data=data, inputs=inputs, format=format)

    def export(
        self, out: str | Path, *, format: str | None = None, task: str | None = None, rank: int | None = None
    ) -> dict[str, Any]:
        """Write adapters (`peft`), a whole model (`merged`, `gguf`) or a classifier (`onnx`), and give its `check`.

        `learner` writes a copy of the folder for serving, without `private/`.
        `task` takes one task's weights where each has its own. `rank` compresses an adapter.
        """
        format = format or ("onnx" if self._traits.solves else "peft")
        check_request(self._folder.path, Path(out), format, rank, self._traits.solves)
        if format == "learner":
            if task is not None:
                raise InputError("--format learner copies every task. Leave out --task.")
            self._some_stages()
            return export_learner(self._folder, Path(out))
        if isinstance(classifier := self.trained(), Classifier):
            return export_onnx(self.config, classifier, Path(out), task)
        tests = history.found_tests(self._history(self._some_stages()))
        asked: dict[str, Any] = {"format": format, "task": task, "rank": rank}
        try:
            return export(self.config, self.status(), self.trained(), self.hardware, tests, Path(out), **asked)
        except RoundingError as error:
            log.info("%s It is written in fp32; --precision bf16 would halve its size.", str(error))
        self._unload()
        exact = Learner(self._folder, self.config, replace(self.hardware, precision="fp32"))
        return export(self.config, self.status(), exact.trained(), exact.hardware, tests, Path(out), **asked)

    def status(self) -> dict[str, Any]:
        """The stages, the score matrix and its summary, and what is kept of the data. It loads no model."""
        return status(self._folder)

    def rollback(self, to: str | int, *, erase: bool = False) -> dict[str, Any]:
        """Return to the last stage that learned the task `to`, or to the stage of that number, even an undone one.

        The later stages stay until the next `learn`. `erase` deletes them now.
        """
        with self.writing(needs_private=erase):
            config = undo.rolled_back(self._folder, to, erase)
            if config == self.config and not erase:
                log.info("Nothing to do: the learner is at that stage. To undo it, give the number of the one before.")
            else:
                distributed.once(lambda: self._folder.discard_unfinished() if erase else None)
                distributed.once(lambda: self._folder.commit(config))
        return self.status()

    def forget(
        self, task: str | None = None, *, label: str | None = None, rows: Any = None, **reading: Any
    ) -> dict[str, Any]:
        """Leave the learner as if it had never learned `task`. Under `analytic`, one `label` or some `rows` can go.

        With those, `task` says where to look. `rows` is read as `learn` reads its data, and may be just texts.
        """
        how = build(ReadOptions, split_keywords(reading, ReadOptions)[0], "setting")
        undo.check_request(task, label, rows is not None, how != ReadOptions(), self._traits.solves)
        with self.writing():
            folder, undone = self._folder, self._folder.intact(self.config.undone)
            stages = [*self.stages(), *undone]  # an undone stage can be brought back, so it is rewritten too
            # One that is damaged cannot be rewritten, and may hold what is to be erased.
            config = undo.without_stages(self.config, self.config.undone[len(undone) :])
            if rows is None:
                config = undo.with_forgotten_name(folder, config, label or task or "")
            unfinished = {name for stage in folder.unfinished.records() for name in stage["tasks"]}
            if task in unfinished.difference(task_specs(stages)) and label is None and rows is None:
                distributed.once(folder.discard_unfinished)
                distributed.once(lambda: folder.commit(config))
            elif rows is None and undo.already_forgotten(folder, stages, task, label):
                log.info("Nothing to do: the learner holds nothing of %s.", label or task)
            elif self._traits.solves:
                past = self._history(stages)
                erasure = erasures.asked_for(past, task, label, rows, how)
                erase(folder, config, cast(Analytic, self.predictor().method), erasure, past)
            else:
                self._forget_stages(task or "", stages, config)
        return self.status()

    def _forget_stages(self, task: str, stages: Sequence[Stage], config: LearnerConfig) -> None:
        folder = self._folder
        removed = undo.stages_of_task(folder, stages, task, self._traits.routes)
        config = undo.without_stages(config, [stage.number for stage in removed])
        config = undo.with_erased_calls(folder, config, [stage for stage in removed if task in stage.names])
        rest = [stage for stage in stages if stage not in removed]
        rerouted = undo.reroute(folder, rest, removed[0].number, self._history(rest), lambda: self.predictor(rest))
        distributed.once(folder.discard_unfinished)
        distributed.once(lambda: undo.write_without(folder, config, task, rerouted))
        self._unload()

    def first_change(self, asked: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
        """The first field, option or setting that is not as the learner was made: its name, then and now."""
        config = self.config
        options = asdict(loading.resolve(config.method, config.options)[1])
        made = asdict(build(Settings, config.settings)) | asdict(config) | options | (config.run or {})
        return next(((key, made[key], value) for key, value in asked.items() if made.get(key, value) != value), None)

    def offer_tests(self, tasks: Iterable[Task]) -> None:
        """Hold these tasks' test rows in memory, for stages that know of no file for them."""
        self._tests |= {digest(task.test): task.test for task in tasks}

    def stages(self) -> list[Stage]:
        return self._folder.stages() if self._folder.exists() else []

    def _some_stages(self) -> list[Stage]:
        if not (stages := self.stages()):
            raise InputError(f"{self._folder.path} has learned no task yet. Teach it one with `everlearn learn`.")
        return stages

    def _history(self, stages: Sequence[Stage], offered: Sequence[Example] = ()) -> list[history.LearnedTask]:
        return history.read_history(self._folder, stages, self._tests, offered)

    @property
    def _traits(self) -> Traits:
        return loading.resolve(self.config.method, self.config.options)[0].traits

    def _needs_a_generator(self) -> None:
        if self._traits.solves:
            raise InputError(
                "That needs a language model, and this learner is a classifier on a sentence encoder. "
                "Use predict, evaluate with a file, or report."
            )

    def predictor(self, stages: Sequence[Stage] | None = None) -> Predictor:
        """The model as the newest stage left it, or as `stages` did."""
        stages = self.stages() if stages is None else list(stages)
        if self._predictor is None or stages[: len(self._loaded)] != self._loaded:
            self._unload()
            self._predictor = loading.untrained(self.config, self.hardware)
        with self._changing():
            loading.replay(self._predictor, self._folder, stages, len(self._loaded))
        self._loaded = stages
        return self._predictor

    def trained(self) -> Predictor:
        """As `predictor`, but the base model never answers in the learner's place."""
        return self._folder.consistently(lambda: self.predictor(self._some_stages()), repeat=False)

    def base(self) -> Predictor:
        """The untouched base model. The learner's own is dropped first, and loads again when it is needed."""
        self._needs_a_generator()
        self._unload()
        return loading.untrained(self.config, self.hardware, base=True)

    def _unload(self) -> None:
        self._predictor, self._loaded = None, []

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """If the block fails, the model in memory is dropped, since it matches no stage."""
        try:
            yield
        except BaseException:
            self._unload()
            raise

    @contextmanager
    def writing(self, *, needs_private: bool = True) -> Iterator[None]:
        """Hold the folder's lock. Every method that writes takes it, and a caller may hold it across several."""
        with ExitStack() as stack:
            if outermost := not self._locked:
                distributed.once(lambda: stack.enter_context(self._folder.writing()))
                self._locked = True
                stack.callback(setattr, self, "_locked", False)
            if self._folder.exists():
                if self._folder.config().made != self.config.made:
                    raise InputError(f"{self._folder.path} now holds another learner. Open it again.")
                if outermost:
                    distributed.once(lambda: upgrade(self._folder))
                self.config = self._folder.config()
                if needs_private:
                    self._folder.check_private()
            yield

    def _establish(self) -> None:
        """Write learner.json if this learner is still only in memory, or has yet to record its chat template."""
        distributed.once(lambda: None if self._folder.exists() else self._folder.establish(self.config))
        if not all(distributed.gather(self._folder.exists())):
            raise InputError(f"Not every node sees {self._folder.path}. Put it on a disk that they share.")
        self.config = self._folder.config()
        if self.config.chat_template is None and self._predictor:
            self.config = loading.with_template(self.config, self._predictor.backbone)
            distributed.once(lambda: self._folder.write_config(self.config))
