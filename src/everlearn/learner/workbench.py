"""A learner's folder together with its model, which is loaded on first use and follows the folder."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from everlearn import methods, world
from everlearn.backbone import Backbone
from everlearn.config import RECIPES, Hardware, Settings, build
from everlearn.data.task import Example
from everlearn.errors import InputError, unknown
from everlearn.evaluation.predictor import Predictor
from everlearn.methods.base import Method, Options
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import Header, Stage
from everlearn.training.seeds import seeded

STATE = "state.safetensors"


def resolve(method: str, options: Mapping[str, Any], recipe: str | None) -> tuple[type[Method], Any]:
    if recipe is not None and recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)
    return methods.resolve(method, options, RECIPES[recipe].options if recipe else None)


def model_name(given: str | Path) -> str:
    """A local model is remembered by its absolute path, so that the learner opens from anywhere."""
    return str(Path(given).resolve()) if Path(given).is_dir() else str(given)


class Workbench:
    def __init__(self, folder: Folder, header: Header, hardware: Hardware) -> None:
        world.start(hardware.device)
        self.folder, self.header, self.hardware = folder, header, hardware
        self.tests: dict[str, Sequence[Example]] = {}
        """By their hash, the test rows that this process has been given. They are held in memory only."""
        self._predictor: Predictor | None = None
        self._loaded: list[Stage] = []
        self._locked = False

    @classmethod
    def open(cls, path: str | Path, hardware: Hardware) -> "Workbench":
        folder = Folder(path)
        return cls(folder, folder.header(), hardware)

    @classmethod
    def new(
        cls,
        path: str | Path,
        hardware: Hardware,
        *,
        model: str | Path,
        method: str,
        options: Mapping[str, Any],
        settings: Mapping[str, Any],
        recipe: str | None = None,
        four_bit: bool = False,
        run: dict[str, Any] | None = None,
    ) -> "Workbench":
        """Check everything and load the model. Nothing is written until `establish`."""
        folder = Folder(path)
        folder.check_free()
        kind, checked = resolve(method, options, recipe)
        defaults = asdict(build(Settings, settings, "setting"))
        world.start(hardware.device)
        backbone = _backbone(model_name(model), None, four_bit, hardware, kind.trains_weights(checked))
        header = Header(
            model=model_name(model),
            revision=backbone.revision,
            fingerprint=backbone.fingerprint,
            four_bit=four_bit,
            method=method,
            options=asdict(checked),
            settings={name: defaults[name] for name in settings},
            recipe=recipe,
            needs_task_id=kind.needs_task_id,
            keeps_examples=checked.replay > 0,
            run=run,
        )
        bench = cls(folder, header, hardware)
        bench._predictor = Predictor(kind(backbone, checked).eval())
        return bench

    def first_change(self, asked: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
        """The first field, option or setting that is not as the learner was made: its name, then and now."""
        made = asdict(build(Settings, self.header.settings)) | asdict(self.header) | self.header.options
        made |= self.header.run or {}
        return next(
            ((name, made[name], value) for name, value in asked.items() if made.get(name, value) != value), None
        )

    def establish(self) -> None:
        """Write learner.json if this learner is still only in memory."""
        world.once(lambda: None if self.folder.exists() else self.folder.write_header(self.header))
        if not all(world.gather(self.folder.exists())):
            raise InputError(f"Not every node sees {self.folder.path}. Put it on a disk that they share.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        if self._locked:
            yield
            return
        with ExitStack() as lock:
            world.once(lambda: lock.enter_context(self.folder.writing()))
            if self.folder.exists():
                found = self.folder.header()
                if replace(found, forgotten=[]) != replace(self.header, forgotten=[]):
                    raise InputError(f"{self.folder.path} now holds another learner. Open it again.")
                self.header = found
            self._locked = True
            try:
                yield
            finally:
                self._locked = False

    def stages(self) -> list[Stage]:
        return self.folder.stages() if self.folder.exists() else []

    def predictor(self, stages: Sequence[Stage] | None = None) -> Predictor:
        """The learner as its newest stage left it, or as `stages` did."""
        stages = self.stages() if stages is None else list(stages)
        if self._predictor is None or stages[: len(self._loaded)] != self._loaded:
            self.unload()
            kind, options = methods.resolve(self.header.method, self.header.options)
            self._predictor = Predictor(kind(self._load_backbone(kind.trains_weights(options)), options).eval())
        with self.changing() as predictor:
            for stage in stages[len(self._loaded) :]:
                add_task(predictor.method, stage.names[0], stage.settings["seed"])
                if stage is stages[-1] or not predictor.method.newest_state_suffices:
                    self._restore(predictor.method, stage)
                self.now_holds(stage)
        return predictor

    def trained(self) -> Predictor:
        """As `predictor`, but the base model never answers in the learner's place."""
        if not (stages := self.stages()):
            raise InputError(f"{self.folder.path} has learned no task yet. Teach it one with `everlearn learn`.")
        return self.predictor(stages)

    def base(self) -> Predictor:
        """The untouched base model. The learner's own is dropped first, and loads again when it is needed."""
        self.unload()
        return Predictor(Method(self._load_backbone(False), Options()).eval())

    @contextmanager
    def changing(self) -> Iterator[Predictor]:
        """If the block fails, the model in memory is dropped, since it matches no stage."""
        assert self._predictor is not None
        try:
            yield self._predictor
        except BaseException:
            self.unload()
            raise

    def now_holds(self, stage: Stage) -> None:
        assert self._predictor is not None
        for task in stage.tasks:
            self._predictor.know(task.spec, stage.settings["max_length"])
        self._loaded.append(stage)

    def unload(self) -> None:
        self._predictor, self._loaded = None, []

    def _load_backbone(self, trains_weights: bool) -> Backbone:
        gc.collect()  # a dropped model is tied in cycles by its hooks, and two may not fit
        header = self.header
        backbone = _backbone(header.model, header.revision, header.four_bit, self.hardware, trains_weights)
        if backbone.fingerprint != header.fingerprint:
            raise InputError(
                f"{header.model} is no longer the base model that {self.folder.path} was taught on: "
                'its weights differ. Put that model back, or give its place as "model" in learner.json.'
            )
        return backbone

    def _restore(self, method: Method, stage: Stage) -> None:
        path = self.folder.stage_file(stage, STATE)
        try:
            method.restore(load_file(path))
        except KeyError as error:
            raise files.damaged(path, f"it and learner.json disagree on the tensor {error}") from None


def add_task(method: Method, name: str, seed: int) -> None:
    """Seeded by the task's name and not its place, so that a routed task is the same whatever came before."""
    with torch.no_grad(), seeded(method.backbone.device, seed, name, method.tasks.count(name), "add"):
        method.tasks.append(name)
        method.add_task()
    method.eval()


def _backbone(name: str, revision: str | None, four_bit: bool, hardware: Hardware, trains_weights: bool) -> Backbone:
    if trains_weights and (four_bit or hardware.shard):
        raise InputError(
            "This method trains the model's own weights, so it cannot take --four-bit or --shard. "
            "Leave them out, or choose an adapter method."
        )
    return Backbone(name, hardware, revision=revision, four_bit=four_bit, full_precision=trains_weights)
