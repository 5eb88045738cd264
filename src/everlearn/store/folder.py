"""Reading a learner's folder. Readers take no lock and never wait. `writer.py` has everything that changes it."""

import functools
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from everlearn.caller import argument, either
from everlearn.errors import InputError
from everlearn.store import files
from everlearn.store.migrate.layout import UNFINISHED_FOLDERS
from everlearn.store.migrate.records import migrate_config, migrate_score, migrate_stage
from everlearn.store.private import PrivateFolder, check_passphrase
from everlearn.store.records import FORMAT, PRIVATE_FILES, STATE_FILE, LearnerConfig, Score, Stage
from everlearn.store.sealing import unseal_score, unseal_stage

Content = bytes | Callable[[Path], object]
"""A stage's file: its bytes, or a function that writes it. A private file is bytes, so that it can be encrypted."""

T = TypeVar("T")
LOCK = ".lock"
_SUBFOLDERS = ("stages", "scores", "private", "logs", *UNFINISHED_FOLDERS)
REWRITE = "rewrite-"
"""`rewrite-N` is a staging directory. Its stages and scores take effect when `rewrites` in learner.json reaches N."""


class Folder:
    """A read-only view of a learner's folder. docs/reference/format.md describes the layout."""

    def __init__(self, path: str | Path, private: PrivateFolder | None = None) -> None:
        """A staging directory passes the `private` folder of its learner."""
        self.path = Path(path)
        self.private = private or PrivateFolder(self.path / "private")

    def exists(self) -> bool:
        return (self.path / "learner.json").is_file()

    def owns(self, path: Path) -> bool:
        """Return whether `path` is inside one of the learner's own subfolders, which its commands may delete."""
        resolved = path.resolve()
        return any(resolved.is_relative_to((self.path / name).resolve()) for name in _SUBFOLDERS)

    def check_free(self) -> None:
        """Raise unless a new learner can be created here without mixing with other files."""
        files.check_posix("A learner")
        if self.exists():
            raise InputError(f"{self.path} already holds a learner. Open it, or choose another folder.")
        files.check_can_be_folder(self.path)
        check_passphrase()
        entries = [entry for entry in self.path.glob("*") if not entry.name.startswith((LOCK, files.TEMPORARY))]
        # A first `learn` that was killed just before it wrote learner.json leaves only a key.
        if entries and not (entries == [self.private.path] and self.private.holds_only_key()):
            raise InputError(f"{self.path} holds other files and no learner.json. Choose a new or empty folder.")

    def check_private(self) -> None:
        """Raise unless this process can read private/, and it belongs to this learner."""
        if self.private.keyed_hash("") != self.config().key_check:
            raise InputError(
                f"{self.private.path} belongs to another learner. Restore this learner's own private/ folder."
            )

    def can_read_rows(self) -> bool:
        """Return whether the stages' private files can be read. With no `key_check`, they are beside the weights."""
        key_check = self.config().key_check
        return key_check is None or (self.private.is_open() and self.private.keyed_hash("") == key_check)

    def consistently(self, read: Callable[[], T], *, repeat: bool = True) -> T:
        """Call `read`, and call it again if a writer moved files meanwhile. Without `repeat`, retry only a failure."""
        while True:
            before = self._version()
            try:
                result = read()
            except (InputError, FileNotFoundError):
                if self._version() == before:
                    raise
            else:
                if not repeat or self._version() == before:
                    return result

    def _version(self) -> list[object]:
        """Return a value that changes with every commit, and with every step that moves a rewrite into place."""
        version: list[object] = []
        for pattern in ("learner.json", "stages", f"{REWRITE}*", f"{REWRITE}*/stages", "scores"):
            with suppress(OSError):
                stats = [(path, path.stat()) for path in self.path.glob(pattern)]
                version += [(path, stat.st_ino, stat.st_mtime_ns, stat.st_nlink) for path, stat in stats]
        return version

    def config(self) -> LearnerConfig:
        """Return learner.json, brought up to date with any stage that was committed after it was written.

        A stage is committed by the rename of its folder. That also discards the undone stages.
        """
        config = self._written_config()
        if (newest := max(self.stage_paths(), default=0)) > config.last:
            return replace(config, last=newest, forgotten=sorted([*config.forgotten, *config.undone]), undone=[])
        return config

    def _written_config(self) -> LearnerConfig:
        if not self.exists():
            how = either(shell="`everlearn learn` or `everlearn run`", python="`Learner.create()`")
            raise InputError(
                f"{self.path} is not a learner: it has no learner.json. Check the path, or make one with {how}.",
                path=str(self.path),
            )
        path = self.path / "learner.json"
        record = files.read_json(path)
        if isinstance(record, dict) and isinstance(version := record.get("format"), int) and version > FORMAT:
            raise InputError(f"{self.path} has format {version}, and this everlearn reads up to {FORMAT}. Upgrade it.")
        return migrate_config(_parse(path, LearnerConfig, lambda _: record), self.path)

    def stage_paths(self) -> dict[int, Path]:
        """Return each stage's folder by its number, oldest first, whether or not the stage can be read."""
        paths = (path for root in (self.path, self._pending_rewrite()) if root for path in root.glob("stages/*-*"))
        numbered = {int(number): path for path in paths if (number := path.name.split("-")[0]).isdigit()}
        return dict(sorted(numbered.items()))

    def _pending_rewrite(self) -> Path | None:
        """Return the staging directory that is committed but not yet moved into place, if there is one."""
        paths = self.path.glob(f"{REWRITE}*")
        return next((path for path in paths if path.name == f"{REWRITE}{self._written_config().rewrites}"), None)

    def stages(self) -> list[Stage]:
        """Return the stages that make up the learner, oldest first. Undone and forgotten stages are left out."""
        config, paths = self.config(), self.stage_paths()
        return [self._stage(number, paths) for number in config.stored_stages if number not in config.undone]

    def readable(self, numbers: Collection[int]) -> list[Stage]:
        """Return the stages with these numbers, undone or not, up to the first whose record is damaged."""
        stages, paths = [], self.stage_paths()
        with suppress(InputError):
            for number in sorted(numbers):
                stages.append(self._stage(number, paths))
        return stages

    def intact(self, numbers: Collection[int]) -> list[Stage]:
        """Return the stages with these numbers, up to the first whose record or any other file is damaged."""
        stages = []
        with suppress(InputError):
            for stage in self.readable(numbers):
                self.verify(stage)
                stages.append(stage)
        return stages

    def _stage(self, number: int, paths: Mapping[int, Path]) -> Stage:
        if number not in paths:
            raise files.damaged(self.path / "stages", f"stage {number:03d} is missing")
        path = paths[number] / "stage.json"
        return _parse(path, Stage, lambda record: migrate_stage(unseal_stage(record, self.private)))

    def stage_file(self, stage: Stage, name: str) -> Path:
        """Return the path of one of the stage's public files, after checking it against its recorded hash."""
        path = self.stage_paths().get(stage.number, self._stage_path(stage)) / name
        if not path.is_file():
            if name == STATE_FILE:
                self.check_has_weights(stage.number)
            raise files.damaged(path, "it is missing")
        if files.sha256_of(path) != stage.files.get(name):
            raise files.damaged(path, "its content is not what was written")
        return path

    def read(self, stage: Stage, name: str) -> bytes:
        """Return the content of one of the stage's files, public or private, after checking its hash."""
        if name not in (stage.private_files or ()):
            return self.stage_file(stage, name).read_bytes()
        content = self.private.read(path := self._private_path(stage, name))
        if self.private.keyed_hash(content) != stage.files[name]:
            raise files.damaged(path, "its content is not what was written")
        return content

    def verify(self, stage: Stage) -> None:
        """Check each of the stage's files that this process can read against its hash."""
        for name in stage.files:
            if name in (stage.private_files or ()):
                if self.can_read_rows():
                    self.read(stage, name)
            elif name != STATE_FILE or stage.number not in self.config().weightless:
                self.stage_file(stage, name)

    def contents(self, stage: Stage, *, private: bool = True) -> dict[str, Content]:
        """Return the stage's files, with or without the `private` ones, in the form that a writer takes."""
        weightless = stage.number in self.config().weightless
        copy = files.link_or_copy if private else shutil.copyfile  # only a rewrite in place may share a file
        contents: dict[str, Content] = {}
        for name in stage.files:
            if name in PRIVATE_FILES:
                if private:
                    contents[name] = self.read(stage, name)
            elif not (weightless and name == STATE_FILE):
                contents[name] = functools.partial(copy, self.stage_file(stage, name))
        return contents

    def check_has_weights(self, number: int) -> None:
        if number in (weightless := self.config().weightless):
            raise InputError(
                f"This needs the weights of stage {number}, which {argument('keep_weights')} deleted. "
                f"Only the stages after {max(weightless)} have theirs."
            )

    def _stage_path(self, stage: Stage) -> Path:
        return self.path / "stages" / stage_name(stage.number, stage.names)

    def _private_path(self, stage: Stage, name: str) -> Path:
        """A private file is named by its content, so that a rewritten stage's files can lie beside the old ones."""
        return self.private.path / "stages" / f"{stage.number:03d}" / f"{stage.files[name][:16]}-{name}"

    def scores_path(self, number: int) -> Path:
        rewrite = self._pending_rewrite()
        root = rewrite if rewrite and (rewrite / "scores").exists() else self.path
        return root / "scores" / f"{number:03d}"

    def scores(self, number: int) -> dict[str, Score]:
        """Return each task's score after stage `number`. Stage 0 is the base model."""
        paths = sorted(self.scores_path(number).glob("[!.]*.json"))
        scores = (_parse(path, Score, lambda raw: migrate_score(unseal_score(raw, self.private))) for path in paths)
        return {score.task: score for score in scores}

    def general(self, number: int) -> dict[str, dict[str, Any]]:
        """Return each general-ability suite's result after stage `number`: at least `score`, `metric` and `rows`."""
        records = map(files.read_json, sorted(self.scores_path(number).glob("general/[!.]*.json")))
        return {record["suite"]: record for record in records}

    def base_record(self, number: int, name: str) -> Any:
        """Return the base model's stored replies (stage 0) or a stage's drift from them, or None if there are none."""
        path = self.scores_path(number) / "base" / f"{name}.json"
        return files.read_json(path) if path.exists() else None

    def size(self) -> int:
        """Return the bytes in the committed stages, not counting undone ones."""
        config = self.config()
        paths = [path for number, path in self.stage_paths().items() if number not in config.undone + config.forgotten]
        stored = [file for path in paths for file in path.iterdir()]
        if self.private.state() not in ("absent", "unreadable"):
            private = (self._private_path(stage, name) for stage in self.stages() for name in stage.private_files or ())
            stored += filter(Path.exists, private)
        return sum(file.stat().st_size for file in stored)


def stage_name(number: int, tasks: list[str]) -> str:
    """Return the name of a stage's folder, and of its training log."""
    return f"{number:03d}-{files.slug(tasks[0]) if len(tasks) == 1 else 'joint'}"


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _parse(path: Path, record_type: type[T], prepare: Callable[[Any], Any]) -> T:
    record = files.read_json(path)
    try:
        return _adapter(record_type).validate_python(prepare(record))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise files.damaged(path, f"a field is missing or wrong ({field})") from None
    except (KeyError, TypeError, ValueError):
        raise files.damaged(path, "a field is missing or wrong") from None
