"""The layout of a learner's folder. One writer at a time; readers never wait."""

import functools
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from everlearn.errors import InputError
from everlearn.store import files
from everlearn.store.migrate.options import with_original_options
from everlearn.store.private import PrivateFolder, check_passphrase
from everlearn.store.records import FORMAT, PRIVATE_FILES, STATE, LearnerConfig, Score, Stage
from everlearn.store.sealing import sealed_score, sealed_stage, unsealed_score, unsealed_stage
from everlearn.store.unfinished import UnfinishedStages

Content = bytes | Callable[[Path], object]
"""A stage's file: its bytes, or a function that writes it. A private file is bytes, so that it can be encrypted."""

T = TypeVar("T")
_LOCK = ".lock"
_REWRITE = "rewrite-"  # and a count. It stands for what it holds once learner.json has that count


class Folder:
    def __init__(self, path: str | Path, private: PrivateFolder | None = None, *, for_serving: bool = False) -> None:
        """A draft shares the `private` folder of its learner. A copy `for_serving` is written without sealed fields."""
        self.path = Path(path)
        self.private = private or PrivateFolder(self.path / "private")
        self._sealer = None if for_serving else self.private
        self.unfinished = UnfinishedStages(self.private)

    def exists(self) -> bool:
        return (self.path / "learner.json").is_file()

    def check_free(self) -> None:
        """Refuse a place where a new learner would mix with other files."""
        files.check_posix("A learner")
        if self.exists():
            raise InputError(f"{self.path} already holds a learner. Open it, or choose another folder.")
        files.check_can_be_folder(self.path)
        check_passphrase()
        entries = [entry for entry in self.path.glob("*") if not entry.name.startswith((_LOCK, files.TEMPORARY))]
        if entries and not (entries == [self.private.path] and self._only_a_key()):
            raise InputError(f"{self.path} holds other files and no learner.json. Choose a new or empty folder.")

    def _only_a_key(self) -> bool:
        """Whether private/ is what remains of a first `learn` that was killed just before it wrote learner.json."""
        names = (path.name for path in self.private.path.iterdir())
        return self.private.path.is_dir() and all(name.startswith(("key.json", files.TEMPORARY)) for name in names)

    def establish(self, config: LearnerConfig) -> None:
        """Create the learner's private/ and then its learner.json."""
        files.remove(self.private.path)
        self.private.create()
        self.write_config(replace(config, key_check=self.private.keyed_hash("")))

    def check_private(self) -> None:
        """Refuse unless this process can read the learner's own private/."""
        if self.private.keyed_hash("") != self.config().key_check:
            raise InputError(f"{self.private.path} belongs to another learner. Put this one's back.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock, which dies with its process, and clear what a killed writer left."""
        files.check_posix("A learner")
        made = [place for place in (self.path, *self.path.parents) if not place.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is writing to {self.path}. Wait for it to end.") from None
        try:
            for leftover in list(self.path.rglob(f"{files.TEMPORARY}*")):
                files.delete(leftover)
            if self.exists():
                self.private.restrict()
                self.settle()
            yield
        finally:
            lock.release()
            if not self.exists():  # refused before it began, so leave no trace
                with suppress(OSError):
                    if self._only_a_key():
                        files.delete(self.private.path)
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for place in made:
                        place.rmdir()

    def settle(self) -> None:
        """Finish what follows from the last commit. Readers see the same learner before, during and after."""
        config, written = self.config(), self._written_config()
        if config.last > written.last:  # a stage was added, and nothing trained on the one before can follow it
            self.unfinished.discard()
            self.write_config(config)
        rewrite = self._rewrite()
        for part in [*rewrite.glob("stages/*"), *rewrite.glob("scores")] if rewrite else ():
            files.remove(old := self.path / part.relative_to(rewrite or self.path))
            part.replace(old)
        for done_or_uncommitted in list(self.path.glob(f"{_REWRITE}*")):
            files.remove(done_or_uncommitted)
        paths = self.stage_paths()
        for number in config.forgotten:
            files.remove(self.scores_path(number))
            for logs in list(self.path.glob(f"logs/{number:03d}-*")):
                files.remove(logs)
            if number in paths:
                files.remove(paths[number])
        for number in paths.keys() & set(config.weightless) - set(config.forgotten):
            files.delete(paths[number] / STATE)
        if self.private.state() not in ("absent", "unreadable"):
            self._delete_unused_private_files(config)

    def _delete_unused_private_files(self, config: LearnerConfig) -> None:
        """They are written before their stage is committed, and outlive a stage that is rewritten or erased."""
        paths = self.stage_paths()
        for folder in list(self.private.path.glob("stages/[0-9]*")):
            if (number := int(folder.name)) > config.last or number in config.forgotten:
                files.remove(folder)
                continue
            with suppress(InputError):  # a damaged stage keeps its files, in case its record is restored
                stage = self._stage(number, paths)
                used = {self._private_path(stage, name) for name in stage.private_files or ()}
                for path in set(folder.iterdir()) - used:
                    files.delete(path)

    def consistently(self, read: Callable[[], T], *, repeat: bool = True) -> T:
        """Call `read` again if a writer moved files meanwhile. Without `repeat`, only if that made it fail."""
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
        """Changes with every commit, and with every step that moves a rewrite into place."""
        version: list[object] = []
        for pattern in ("learner.json", "stages", f"{_REWRITE}*", f"{_REWRITE}*/stages", "scores"):
            with suppress(OSError):
                stats = [(path, path.stat()) for path in self.path.glob(pattern)]
                version += [(path, stat.st_ino, stat.st_mtime_ns, stat.st_nlink) for path, stat in stats]
        return version

    def config(self) -> LearnerConfig:
        """A stage is committed by its folder's appearing. That also discards the undone ones."""
        config = self._written_config()
        if (newest := max(self.stage_paths(), default=0)) > config.last:
            return replace(config, last=newest, forgotten=sorted([*config.forgotten, *config.undone]), undone=[])
        return config

    def _written_config(self) -> LearnerConfig:
        if not self.exists():
            raise InputError(
                f"{self.path} is not a learner: it has no learner.json. "
                "Check the path, or make one with `everlearn learn` or `everlearn run`."
            )
        record = files.read_json(path := self.path / "learner.json")
        if isinstance(record, dict) and isinstance(found := record.get("format"), int) and found > FORMAT:
            raise InputError(f"{self.path} has format {found}, and this everlearn reads up to {FORMAT}. Upgrade it.")
        config = with_original_options(_parse(path, LearnerConfig, lambda _: record))
        if config.format == 1:  # it has no `last`, but a lost stage leaves its scores
            scored = [int(path.name) for path in self.path.glob("scores/[0-9]*") if path.name.isdecimal()]
            return replace(config, last=max([0, *self.stage_paths(), *scored, *config.forgotten]))
        return config

    def write_config(self, config: LearnerConfig) -> None:
        files.write_json(self.path / "learner.json", asdict(replace(config, format=FORMAT)))

    def stage_paths(self) -> dict[int, Path]:
        """Every stage's folder by its number, oldest first, whether or not it can be read."""
        found = (path for root in (self.path, self._rewrite()) if root for path in root.glob("stages/*-*"))
        numbered = {int(number): path for path in found if (number := path.name.split("-")[0]).isdigit()}
        return dict(sorted(numbered.items()))

    def _rewrite(self) -> Path | None:
        """One that is committed, and not yet moved into place."""
        found = self.path.glob(f"{_REWRITE}*")
        return next((path for path in found if path.name == f"{_REWRITE}{self._written_config().rewrites}"), None)

    def stages(self) -> list[Stage]:
        """Those that make the learner, oldest first."""
        config, paths = self.config(), self.stage_paths()
        absent = {*config.forgotten, *config.undone}
        return [self._stage(number, paths) for number in range(1, config.last + 1) if number not in absent]

    def readable(self, numbers: Collection[int]) -> list[Stage]:
        """Those of the stages, undone or not, that come before the first damaged one."""
        found, paths = [], self.stage_paths()
        with suppress(InputError):
            for number in sorted(numbers):
                found.append(self._stage(number, paths))
        return found

    def _stage(self, number: int, paths: Mapping[int, Path]) -> Stage:
        if number not in paths:
            raise files.damaged(self.path / "stages", f"stage {number:03d} is missing")
        return _parse(paths[number] / "stage.json", Stage, lambda record: unsealed_stage(record, self.private))

    def stage_file(self, stage: Stage, name: str) -> Path:
        """The path of one of the stage's public files, after checking it against its recorded hash."""
        path = self.stage_paths().get(stage.number, self._stage_path(stage)) / name
        if not path.is_file():
            if name == STATE:
                self.check_has_weights(stage.number)
            raise files.damaged(path, "it is missing")
        if files.sha256_of(path) != stage.files.get(name):
            raise files.damaged(path, "its content is not what was written")
        return path

    def read(self, stage: Stage, name: str) -> bytes:
        """The content of one of the stage's files."""
        if name not in (stage.private_files or ()):
            return self.stage_file(stage, name).read_bytes()
        content = self.private.read(path := self._private_path(stage, name))
        if self.private.keyed_hash(content) != stage.files[name]:
            raise files.damaged(path, "its content is not what was written")
        return content

    def can_read_rows(self) -> bool:
        """Whether what the stages keep of their rows is at hand. Before format 3, it is beside their weights."""
        check = self.config().key_check
        return check is None or (self.private.is_open() and self.private.keyed_hash("") == check)

    def verify(self, stage: Stage) -> None:
        """Check each of the stage's files that this process can read against its hash."""
        for name in stage.files:
            if name in (stage.private_files or ()):
                if self.can_read_rows():
                    self.read(stage, name)
            elif name != STATE or stage.number not in self.config().weightless:
                self.stage_file(stage, name)

    def intact(self, numbers: Collection[int]) -> list[Stage]:
        """As `readable`, but every file of a stage must be whole too."""
        stages = []
        with suppress(InputError):
            for stage in self.readable(numbers):
                self.verify(stage)
                stages.append(stage)
        return stages

    def contents(self, stage: Stage, *, private: bool = True) -> dict[str, Content]:
        """The stage's files, in the form that `write_stage` takes."""
        weightless = stage.number in self.config().weightless
        copy = files.link_or_copy if private else shutil.copyfile  # only a rewrite in place may share a file
        return {
            name: self.read(stage, name)
            if name in PRIVATE_FILES
            else functools.partial(copy, self.stage_file(stage, name))
            for name in stage.files
            if not (weightless and name == STATE) and (private or name not in PRIVATE_FILES)
        }

    def _private_path(self, stage: Stage, name: str) -> Path:
        """Named by its content, so that a rewritten stage's files can be written beside those that they replace."""
        return self.private.path / "stages" / f"{stage.number:03d}" / f"{stage.files[name][:16]}-{name}"

    def check_has_weights(self, number: int) -> None:
        if number in (gone := self.config().weightless):
            raise InputError(
                f"This needs the weights of stage {number}, which --keep-weights deleted. "
                f"Only the stages after {max(gone)} have theirs."
            )

    def add_stage(self, stage: Stage, contents: Mapping[str, Content]) -> None:
        files.remove(self.scores_path(stage.number))
        self.write_stage(stage, contents)
        self.settle()

    def write_stage(self, stage: Stage, contents: Mapping[str, Content]) -> None:
        """Write each named file and the stage's record. The stage appears whole or not at all."""
        private = [name for name in contents if name in PRIVATE_FILES]
        stage = replace(stage, files=dict(stage.files), private_files=private)
        with files.replacing(self._stage_path(stage)) as temporary:
            temporary.mkdir()
            for name, content in contents.items():
                if name in private:
                    assert isinstance(content, bytes)
                    stage.files[name] = self.private.keyed_hash(content)
                    self.private.write(self._private_path(stage, name), content)
                else:
                    (temporary / name).write_bytes(content) if isinstance(content, bytes) else content(temporary / name)
                    stage.files[name] = files.sha256_of(temporary / name)
            files.write_json(temporary / "stage.json", sealed_stage(stage, self._sealer))

    def commit(self, config: LearnerConfig) -> None:
        self.write_config(config)
        self.settle()

    def discard_unfinished(self) -> None:
        """Delete the checkpoints and the training logs of every stage that was never committed."""
        committed = {path.name for path in self.stage_paths().values()}
        for logs in [path for path in self.path.glob("logs/[0-9]*-*") if path.name not in committed]:
            files.remove(logs)
        self.unfinished.discard()

    @contextmanager
    def rewriting(self, config: LearnerConfig) -> Iterator["Folder"]:
        """A draft with a copy of the scores. It is committed with `config` as one step."""
        config = replace(config, rewrites=config.rewrites + 1)
        with files.replacing(self.path / f"{_REWRITE}{config.rewrites}") as draft:
            (draft / "scores").mkdir(parents=True)
            if (self.path / "scores").exists():
                shutil.copytree(self.path / "scores", draft / "scores", dirs_exist_ok=True)
            yield Folder(draft, self.private)
        self.commit(config)

    def _stage_path(self, stage: Stage) -> Path:
        name = files.slug(stage.names[0]) if len(stage.names) == 1 else "joint"
        return self.path / "stages" / f"{stage.number:03d}-{name}"

    def scores_path(self, number: int) -> Path:
        rewrite = self._rewrite()
        return (rewrite if rewrite and (rewrite / "scores").exists() else self.path) / "scores" / f"{number:03d}"

    def scores(self, number: int) -> dict[str, Score]:
        """By task, the scores after stage `number`. Stage 0 is the base model."""
        paths = sorted(self.scores_path(number).glob("[!.]*.json"))
        scores = (_parse(path, Score, lambda record: unsealed_score(record, self.private)) for path in paths)
        return {score.task: score for score in scores}

    def write_score(self, number: int, score: Score) -> None:
        files.write_json(self.scores_path(number) / _score_name(score.task), sealed_score(score, self._sealer))

    def remove_score(self, number: int, task: str) -> None:
        files.delete(self.scores_path(number) / _score_name(task))

    def general(self, number: int) -> dict[str, dict[str, Any]]:
        """By suite, the general ability after stage `number`: at least `score`, `metric` and `rows`."""
        records = map(files.read_json, sorted(self.scores_path(number).glob("general/[!.]*.json")))
        return {record["suite"]: record for record in records}

    def write_general(self, number: int, suite: str, result: Mapping[str, Any]) -> None:
        path = self.scores_path(number) / "general" / f"{files.slug(suite)}.json"
        files.write_json(path, {"suite": suite, **result})

    def base_record(self, number: int, name: str) -> Any:
        """Of stage 0, the base model's replies. Of a later one, how it compares. None if there is none."""
        path = self.scores_path(number) / "base" / f"{name}.json"
        return files.read_json(path) if path.exists() else None

    def write_base_record(self, number: int, name: str, record: Any) -> None:
        files.write_json(self.scores_path(number) / "base" / f"{name}.json", record)

    def size(self) -> int:
        """Bytes in the finished stages, without the undone ones."""
        config = self.config()
        paths = [path for number, path in self.stage_paths().items() if number not in config.undone + config.forgotten]
        if self.private.state() not in ("absent", "unreadable"):
            private = [self._private_path(stage, name) for stage in self.stages() for name in stage.private_files or ()]
        else:
            private = []
        stored = [*(file for path in paths for file in path.iterdir()), *filter(Path.exists, private)]
        return sum(file.stat().st_size for file in stored)


def _score_name(task: str) -> str:
    return f"{files.slug(task)}.json"


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _parse(path: Path, kind: type[T], prepare: Callable[[Any], Any]) -> T:
    record = files.read_json(path)
    try:
        return _adapter(kind).validate_python(prepare(record))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise files.damaged(path, f"a field is missing or wrong ({field})") from None
    except (KeyError, TypeError, ValueError):
        raise files.damaged(path, "a field is missing or wrong") from None
