"""The layout of a learner's folder. One writer at a time; readers never wait."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from everlearn.data.task import TaskSpec
from everlearn.errors import InputError
from everlearn.store import files
from everlearn.store.records import FORMAT, Cost, Header, Score, Stage, TaskRecord, TestSource

T = TypeVar("T")
_LOCK = ".lock"


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.resume = self.path / "resume"

    def exists(self) -> bool:
        return (self.path / "learner.json").is_file()

    def check_free(self) -> None:
        """Refuse a place where a new learner would mix with other files."""
        if self.exists():
            raise InputError(f"{self.path} already holds a learner. Open it, or choose another folder.")
        files.check_can_be_folder(self.path)
        if any(not entry.name.startswith((_LOCK, files.TEMPORARY)) for entry in self.path.glob("*")):
            raise InputError(f"{self.path} holds other files and no learner.json. Choose a new or empty folder.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the writer's lock, which dies with its process, and clear what a killed writer left."""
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
            for number in self.header().forgotten if self.exists() else ():
                self.remove_stage(number)
            yield
        finally:
            lock.release()
            if not self.exists():  # refused before it began, so leave no trace
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for place in made:
                        place.rmdir()

    def header(self) -> Header:
        if not self.exists():
            raise InputError(
                f"{self.path} is not a learner: it has no learner.json. "
                "Check the path, or make one with `everlearn learn` or `everlearn run`."
            )
        return _parse(self.path / "learner.json", self._header)

    def _header(self, record: dict[str, Any]) -> Header:
        if record["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {record['format']}, and this everlearn reads up to {FORMAT}. Upgrade it."
            )
        return Header(**record)

    def write_header(self, header: Header) -> None:
        files.write_json(self.path / "learner.json", asdict(header))

    def stage_paths(self) -> dict[int, Path]:
        """Every stage's folder by its number, oldest first, whether or not it can be read."""
        found = (path for path in self.path.glob("stages/*-*") if path.name.split("-")[0].isdigit())
        return dict(sorted((int(path.name.split("-")[0]), path) for path in found))

    def stages(self) -> list[Stage]:
        return list(self.read_stages())

    def read_stages(self) -> Iterator[Stage]:
        """The stages, oldest first, as far as the first damaged one."""
        paths, forgotten = self.stage_paths(), self.header().forgotten
        for number in range(1, max(paths, default=0) + 1):
            if number in forgotten:
                continue
            if number not in paths:
                raise files.damaged(self.path / "stages", f"stage {number:03d} is missing")
            yield _parse(paths[number] / "stage.json", _stage)

    def next_number(self) -> int:
        return max([0, *self.stage_paths(), *self.header().forgotten]) + 1 if self.exists() else 1

    def stage_file(self, stage: Stage, name: str) -> Path:
        """One of the stage's files, after checking it against its recorded hash."""
        path = self._stage_path(stage) / name
        if not path.is_file():
            raise files.damaged(path, "it is missing")
        if files.sha256_of(path) != stage.files.get(name):
            raise files.damaged(path, "its content is not what was written")
        return path

    def add_stage(self, stage: Stage, writers: Mapping[str, Callable[[Path], None]]) -> Stage:
        """Write each named file and the stage's record. The stage appears whole or not at all."""
        files.remove(self.scores_path(stage.number))
        with files.replacing(self._stage_path(stage)) as temporary:
            temporary.mkdir()
            for name, write in writers.items():
                write(temporary / name)
            stage = replace(stage, files={name: files.sha256_of(temporary / name) for name in writers})
            files.write_json(temporary / "stage.json", asdict(stage))
        return stage

    def remove_stage(self, number: int) -> None:
        if path := self.stage_paths().get(number):
            files.remove(path)
        files.remove(self.scores_path(number))

    def _stage_path(self, stage: Stage) -> Path:
        name = files.slug(stage.names[0]) if len(stage.names) == 1 else "joint"
        return self.path / "stages" / f"{stage.number:03d}-{name}"

    def scores_path(self, number: int) -> Path:
        return self.path / "scores" / f"{number:03d}"

    def scores(self, number: int) -> dict[str, Score]:
        """By task, the scores after stage `number`. Stage 0 is the base model."""
        paths = sorted(self.scores_path(number).glob("[!.]*.json"))
        return {score.task: score for score in (_parse(path, lambda record: Score(**record)) for path in paths)}

    def write_score(self, number: int, score: Score) -> None:
        files.write_json(self._score_path(number, score.task), asdict(score))

    def remove_score(self, number: int, task: str) -> None:
        files.remove(self._score_path(number, task))

    def _score_path(self, number: int, task: str) -> Path:
        return self.scores_path(number) / f"{files.slug(task)}.json"

    def general(self, number: int) -> dict[str, dict[str, Any]]:
        """By suite, the general ability after stage `number`: at least `score`, `metric` and `rows`."""
        records = map(files.read_json, sorted(self.scores_path(number).glob("general/[!.]*.json")))
        return {record["suite"]: record for record in records}

    def write_general(self, number: int, suite: str, result: Mapping[str, Any]) -> None:
        path = self.scores_path(number) / "general" / f"{files.slug(suite)}.json"
        files.write_json(path, {"suite": suite, **result})

    def size(self) -> int:
        """Bytes in the finished stages."""
        return sum(file.stat().st_size for path in self.stage_paths().values() for file in path.iterdir())


def _parse(path: Path, make: Callable[[Any], T]) -> T:
    try:
        return make(files.read_json(path))
    except (KeyError, TypeError, AttributeError) as error:
        raise files.damaged(path, f"a field is missing or wrong ({error})") from None


def _stage(record: dict[str, Any]) -> Stage:
    record["tasks"] = [_task(task) for task in record["tasks"]]
    record["cost"] = Cost(**record["cost"])
    return Stage(**record)


def _task(record: dict[str, Any]) -> TaskRecord:
    spec, source = record["spec"], record["test_source"]
    spec["labels"] = spec["labels"] and tuple(spec["labels"])
    record["spec"], record["test_source"] = TaskSpec(**spec), source and TestSource(**source)
    return TaskRecord(**record)
