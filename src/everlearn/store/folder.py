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
from everlearn.store.records import FORMAT, STATE, LearnerConfig, Score, Stage

T = TypeVar("T")
_LOCK = ".lock"
_REWRITE = "rewrite-"  # and a count. It stands for what it holds once learner.json has that count


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.resume, self.refused = self.path / "resume", self.path / "refused"

    def exists(self) -> bool:
        return (self.path / "learner.json").is_file()

    def check_free(self) -> None:
        """Refuse a place where a new learner would mix with other files."""
        files.check_posix("A learner")
        if self.exists():
            raise InputError(f"{self.path} already holds a learner. Open it, or choose another folder.")
        files.check_can_be_folder(self.path)
        if any(not entry.name.startswith((_LOCK, files.TEMPORARY)) for entry in self.path.glob("*")):
            raise InputError(f"{self.path} holds other files and no learner.json. Choose a new or empty folder.")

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
                self.settle()
            yield
        finally:
            lock.release()
            if not self.exists():  # refused before it began, so leave no trace
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for place in made:
                        place.rmdir()

    def settle(self) -> None:
        """Finish what follows from the last commit. Readers see the same learner before, during and after."""
        config, written = self.config(), self._written_config()
        if config.last > written.last:  # a stage was added, and nothing trained on the one before can follow it
            self.discard_unfinished()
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
            if number in paths:
                files.remove(paths[number])
        for number in paths.keys() & set(config.weightless) - set(config.forgotten):
            files.delete(paths[number] / STATE)

    def discard_unfinished(self) -> None:
        files.remove(self.resume)
        files.remove(self.refused)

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
        config = with_original_options(_parse(path, LearnerConfig, record))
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
        return _parse(paths[number] / "stage.json", Stage)

    def stage_file(self, stage: Stage, name: str) -> Path:
        """One of the stage's files, after checking it against its recorded hash."""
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
        return self.stage_file(stage, name).read_bytes()

    def check_has_weights(self, number: int) -> None:
        if number in (gone := self.config().weightless):
            raise InputError(
                f"This needs the weights of stage {number}, which --keep-weights deleted. "
                f"Only the stages after {max(gone)} have theirs."
            )

    def add_stage(self, stage: Stage, writers: Mapping[str, Callable[[Path], None]]) -> None:
        files.remove(self.scores_path(stage.number))
        self.write_stage(stage, writers)
        self.settle()

    def write_stage(self, stage: Stage, writers: Mapping[str, Callable[[Path], None]]) -> None:
        """Write each named file and the stage's record. The stage appears whole or not at all."""
        with files.replacing(self._stage_path(stage)) as temporary:
            temporary.mkdir()
            for name, write in writers.items():
                write(temporary / name)
            stage = replace(stage, files={name: files.sha256_of(temporary / name) for name in writers})
            files.write_json(temporary / "stage.json", asdict(stage))

    def refused_weights(self, identity: str) -> Path:
        return self.refused / f"{files.sha256_of_json(identity)[:16]}.safetensors"

    def set_aside(self, checkpoint: Path, identity: str, reasons: Mapping[str, Any]) -> None:
        """Keep a stage that the gate refused, until another is committed."""
        weights = self.refused_weights(identity)
        files.write_json(weights.with_suffix(".json"), reasons)
        if checkpoint.exists():
            checkpoint.replace(weights)
        files.remove(self.resume)

    def roll_back(self, config: LearnerConfig, erase: bool) -> None:
        if erase:
            self.discard_unfinished()
        self.write_config(config)
        self.settle()

    @contextmanager
    def rewriting(self, config: LearnerConfig) -> Iterator["Folder"]:
        """A draft with a copy of the scores. It is committed with `config` as one step, and no undone stage stays."""
        config = replace(config, rewrites=config.rewrites + 1)
        with files.replacing(self.path / f"{_REWRITE}{config.rewrites}") as draft:
            (draft / "scores").mkdir(parents=True)
            if (self.path / "scores").exists():
                shutil.copytree(self.path / "scores", draft / "scores", dirs_exist_ok=True)
            yield Folder(draft)
        self.roll_back(config, erase=True)

    def _stage_path(self, stage: Stage) -> Path:
        name = files.slug(stage.names[0]) if len(stage.names) == 1 else "joint"
        return self.path / "stages" / f"{stage.number:03d}-{name}"

    def scores_path(self, number: int) -> Path:
        rewrite = self._rewrite()
        return (rewrite if rewrite and (rewrite / "scores").exists() else self.path) / "scores" / f"{number:03d}"

    def scores(self, number: int) -> dict[str, Score]:
        """By task, the scores after stage `number`. Stage 0 is the base model."""
        paths = sorted(self.scores_path(number).glob("[!.]*.json"))
        return {score.task: score for score in (_parse(path, Score) for path in paths)}

    def write_score(self, number: int, score: Score) -> None:
        files.write_json(self.scores_path(number) / _score_name(score.task), asdict(score))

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
        return sum(file.stat().st_size for path in paths for file in path.iterdir())


def _score_name(task: str) -> str:
    return f"{files.slug(task)}.json"


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _parse(path: Path, kind: type[T], record: Any = None) -> T:
    try:
        return _adapter(kind).validate_python(record or files.read_json(path))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise files.damaged(path, f"a field is missing or wrong ({field})") from None
