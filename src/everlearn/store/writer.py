"""Changing a learner's folder. There is one writer at a time, and each change takes effect with a single rename."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from everlearn.errors import InputError
from everlearn.store import files
from everlearn.store.edits import StageEdit
from everlearn.store.folder import LOCK, REWRITE, Content, Folder
from everlearn.store.private import PrivateFolder
from everlearn.store.records import FORMAT, PRIVATE_FILES, STATE_FILE, LearnerConfig, Score, Stage
from everlearn.store.sealing import seal_score, seal_stage
from everlearn.store.unfinished import UnfinishedStages


class FolderWriter(Folder):
    """A learner's folder that can also be changed. Call the methods below while holding `locked()`."""

    def __init__(self, path: str | Path, private: PrivateFolder | None = None, *, for_serving: bool = False) -> None:
        """A copy `for_serving` is written without the fields that would be encrypted."""
        super().__init__(path, private)
        self._sealer = None if for_serving else self.private
        self.unfinished = UnfinishedStages(self.private)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take the writer's lock, which dies with its process, and clean up after any writer that was killed."""
        files.check_posix("A learner")
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is writing to {self.path}. Wait for it to finish.") from None
        try:
            for leftover in list(self.path.rglob(f"{files.TEMPORARY}*")):
                files.delete(leftover)
            if self.exists():
                self.private.restrict()
                self._settle()
            yield
        finally:
            lock.release()
            if not self.exists():  # the learner was never created, so leave no trace
                with suppress(OSError):
                    if self.private.holds_only_key():
                        files.delete(self.private.path)
                with suppress(OSError):
                    (self.path / LOCK).unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()

    def save_config(self, config: LearnerConfig) -> None:
        """Write learner.json if it differs. A new learner first gets its private/."""
        if not self.exists():
            files.remove(self.private.path)
            self.private.create()
        config = replace(config, key_check=self.private.keyed_hash(""))
        if not self.exists() or config != self.config():
            self.write_config(config)

    def delete_if_empty(self) -> None:
        """Delete a learner that has no stage, unless it has a checkpoint to resume from."""
        if not self.unfinished.records():
            self.unfinished.discard()
            for name in ("logs", "scores", "learner.json"):
                files.remove(self.path / name)

    def write_config(self, config: LearnerConfig) -> None:
        files.write_json(self.path / "learner.json", asdict(replace(config, format=FORMAT)))

    def commit(self, config: LearnerConfig) -> None:
        """Write learner.json, and then delete whatever it no longer refers to."""
        self.write_config(config)
        self._settle()

    def add_stage(self, stage: Stage, contents: Mapping[str, Content]) -> None:
        """Commit a new stage."""
        files.remove(self.scores_path(stage.number))
        self.write_stage(stage, contents)
        self._settle()

    def write_stage(self, stage: Stage, contents: Mapping[str, Content]) -> None:
        """Write each named file and the stage's record. The stage appears whole or not at all."""
        private_files = [name for name in contents if name in PRIVATE_FILES]
        stage = replace(stage, files=dict(stage.files), private_files=private_files)
        with files.replacing(self._stage_path(stage)) as temporary:
            temporary.mkdir()
            for name, content in contents.items():
                if name in private_files:
                    assert isinstance(content, bytes)
                    stage.files[name] = self.private.keyed_hash(content)
                    self.private.write(self._private_path(stage, name), content)
                    continue
                if isinstance(content, bytes):
                    (temporary / name).write_bytes(content)
                else:
                    content(temporary / name)
                stage.files[name] = files.sha256_of(temporary / name)
            files.write_json(temporary / "stage.json", seal_stage(stage, self._sealer))

    def rewrite(self, config: LearnerConfig, edits: Iterable[StageEdit]) -> None:
        """Apply the edits to a staging directory, and then commit them and `config` as one step."""
        config = replace(config, rewrites=config.rewrites + 1)
        with files.replacing(self.path / f"{REWRITE}{config.rewrites}") as staging:
            (staging / "scores").mkdir(parents=True)
            if (self.path / "scores").exists():
                shutil.copytree(self.path / "scores", staging / "scores", dirs_exist_ok=True)
            draft = FolderWriter(staging, self.private)
            for edit in edits:
                draft._apply(edit)
        self.commit(config)

    def _apply(self, edit: StageEdit) -> None:
        if edit.stage:
            self.write_stage(edit.stage, edit.contents)
        for task in edit.removed_scores:
            files.delete(self._score_path(edit.number, task))
        for score in edit.scores:
            self.write_score(edit.number, score)
        for name in edit.outdated:
            files.delete(self.scores_path(edit.number) / name)

    def keep_weights(self, count: int) -> None:
        """Delete the weights of all but the newest `count` stages."""
        config, stages = self.config(), self.stages()
        for stage in stages[-count:]:
            if stage.number not in config.weightless:
                self.stage_file(stage, STATE_FILE)  # checks its hash, or the only undamaged model might be deleted
        older = [stage.number for stage in stages[:-count]]
        self.commit(replace(config, weightless=sorted({*config.weightless, *older})))

    def discard_unfinished(self) -> None:
        """Delete the checkpoints and the training logs of every stage that was never committed."""
        committed = {path.name for path in self.stage_paths().values()}
        for logs in [path for path in self.path.glob("logs/[0-9]*-*") if path.name not in committed]:
            files.remove(logs)
        self.unfinished.discard()

    def write_score(self, number: int, score: Score) -> None:
        files.write_json(self._score_path(number, score.task), seal_score(score, self._sealer))

    def add_general(self, number: int, suite: str, result: Mapping[str, Any]) -> None:
        """Write a suite's result, unless the stage already has it."""
        if not (path := self.scores_path(number) / "general" / f"{files.slug(suite)}.json").exists():
            files.write_json(path, {"suite": suite, **result})

    def add_base_records(self, number: int, records: Mapping[str, Any]) -> None:
        """Write each named record that `base_record` does not have yet."""
        for name, record in records.items():
            if record is not None and self.base_record(number, name) is None:
                files.write_json(self.scores_path(number) / "base" / f"{name}.json", record)

    def _score_path(self, number: int, task: str) -> Path:
        return self.scores_path(number) / f"{files.slug(task)}.json"

    def _settle(self) -> None:
        """Finish the file moves and deletions that the last commit implies. Readers see the same learner throughout."""
        config = self.config()
        if config.last > self._written_config().last:  # a stage was added, so checkpoints from before it are useless
            self.unfinished.discard()
            self.write_config(config)
        if rewrite := self._pending_rewrite():
            for part in [*rewrite.glob("stages/*"), *rewrite.glob("scores")]:
                files.remove(target := self.path / part.relative_to(rewrite))
                part.replace(target)
        for finished_or_abandoned in list(self.path.glob(f"{REWRITE}*")):
            files.remove(finished_or_abandoned)
        paths = self.stage_paths()
        for number in config.forgotten:
            files.remove(self.scores_path(number))
            for logs in list(self.path.glob(f"logs/{number:03d}-*")):
                files.remove(logs)
            if number in paths:
                files.remove(paths[number])
        for number in (paths.keys() & set(config.weightless)).difference(config.forgotten):
            files.delete(paths[number] / STATE_FILE)
        if self.private.state() not in ("absent", "unreadable"):
            self._delete_unused_private_files(config)

    def _delete_unused_private_files(self, config: LearnerConfig) -> None:
        """Private files are written before their stage is committed, and outlive one that is rewritten or erased."""
        paths = self.stage_paths()
        for directory in list(self.private.path.glob("stages/[0-9]*")):
            if (number := int(directory.name)) not in config.stored_stages:
                files.remove(directory)
                continue
            with suppress(InputError):  # a damaged stage keeps its files, in case its record is restored
                stage = self._stage(number, paths)
                used = {self._private_path(stage, name) for name in stage.private_files or ()}
                for path in set(directory.iterdir()) - used:
                    files.delete(path)
