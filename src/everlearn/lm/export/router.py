"""A routed learner's router as a file, and routing from an export alone."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from everlearn.components.routing import FeatureExtractor, RoutedStage, Router, unpack_stage
from everlearn.components.routing.features import open_encoder
from everlearn.config import DEFAULT_ABSTAIN, Hardware, build
from everlearn.data.indents import as_input
from everlearn.data.task import Example, TaskSpec
from everlearn.errors import InputError
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method, Options
from everlearn.models import Generator
from everlearn.store import files
from everlearn.store.migrate.records import current_manifest
from everlearn.store.migrate.text import text_rules
from everlearn.store.records import EXPORT_FORMAT, MANIFEST, ROUTER

Adapter = tuple[str | None, int | None]
"""A task, and which of its adapters. No task is one adapter for every input."""


class Route(NamedTuple):
    task: str | None
    """None for a text that is unlike every task."""
    adapter: str | None
    """The name of a folder in `adapters/`. None stands for the base model, which no learner of labels uses."""
    prompt: str
    """The text as its adapter was taught to read it, after its task's instruction if there is one."""


class ExportedRouter:
    def __init__(self, predictor: Predictor, adapters: dict[int, str]) -> None:
        self._predictor, self._adapters = predictor, adapters

    def route(self, texts: str | Iterable[str], task: str | None = None) -> list[Route]:
        """With `task`, it chooses only among that task's adapters."""
        self._predictor.check_task(task)
        examples = [Example(as_input(text)) for text in ([texts] if isinstance(texts, str) else texts)]
        routes = []
        for example, found in zip(
            examples, self._predictor.route(examples, task, DEFAULT_ABSTAIN * (not task)), strict=True
        ):
            if (stage := found.stage) is None:
                routes.append(Route(None, None, example.text))
                continue
            spec = stage.spec
            message = text_rules(spec).model_input(spec.labels and found.message or example, spec)
            prompt = "\n".join(filter(None, [spec.instruction, message.text]))
            routes.append(Route(None if found.abstained else stage.task, self._adapters[stage.number], prompt))
        return routes


def load_router(folder: str | Path, *, model: str | Path | None = None, **hardware: Any) -> ExportedRouter:
    """The router of a routed learner's PEFT export. `model` is the base model's place, if it has moved."""
    folder = Path(folder)
    if not ((folder / MANIFEST).is_file() and (folder / ROUTER).is_file()):
        raise InputError(f"{folder} holds no router. Export a routed learner with --format peft and no --task.")
    manifest = _manifest(folder)
    name, revision = (manifest["model"], manifest["revision"]) if model is None else (str(model), None)
    choices = build(Hardware, hardware, "setting")
    backbone = Generator(name, choices, revision=revision, four_bit=manifest["four_bit"], **taught_in(manifest))
    if backbone.fingerprint != manifest["fingerprint"]:
        raise InputError(f"{name} is not the base model of {folder}: its weights differ. Give that one as `model`.")
    adapters = {stage["number"]: stage["adapter"] for stage in manifest["router"]["stages"]}
    return ExportedRouter(read_predictor(folder, Method(backbone, Options())), adapters)


def taught_in(manifest: dict[str, Any]) -> dict[str, Any]:
    today = manifest.get("today")
    return {"chat_template": manifest.get("chat_template"), "today": today and date.fromisoformat(today)}


def write_router(folder: Path, router: Router, adapters: Mapping[Adapter, str]) -> dict[str, Any]:
    """Gives the rest of the router, for the manifest."""
    assert (extractor := router.extractor) is not None
    stages_so_far = (router.stages[: count + 1] for count in range(len(router.stages)))
    profiles = enumerate(Router(stages, router.tolerance).public_tensors() for stages in stages_so_far)
    save_file(
        {f"{i}.{name}": one.contiguous() for i, tensors in profiles for name, one in tensors.items()}, folder / ROUTER
    )
    stages = [
        {name: getattr(stage, name) for name in ("number", "version", "labels", "replaces", "shares_inputs")}
        | {"task": asdict(stage.spec), "adapter": adapters.get((stage.task, stage.version))}
        for stage in router.stages
    ]
    encoder = extractor.encoder and [extractor.encoder.name, extractor.encoder.revision, extractor.encoder.fingerprint]
    return {"blocks": extractor.blocks, "tolerance": router.tolerance, "encoder": encoder, "stages": stages}


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = files.read_json(folder / MANIFEST)
    if manifest["format"] > EXPORT_FORMAT:
        raise InputError(f"{folder} was written by a newer everlearn. Upgrade this one.")
    return current_manifest(manifest)


def read_predictor(folder: Path, method: Method) -> Predictor:
    """`method`, with the export's tasks and its router, if it has one."""
    manifest, spec_of = _manifest(folder), TypeAdapter(TaskSpec).validate_python
    tasks = [(spec_of(task), task["max_length"]) for task in manifest["tasks"]]
    if not (described := manifest["router"]):
        return Predictor(method).with_tasks(tasks)
    try:
        tensors = load_file(folder / ROUTER)
        stages = [
            RoutedStage(
                number=stage["number"],
                version=stage["version"],
                spec=spec_of(stage["task"]),
                **unpack_stage({key.split(".")[1]: tensors[key] for key in tensors if key.startswith(f"{index}.")}),
                labels=stage.get("labels"),
                replaces={int(number): labels for number, labels in stage.get("replaces", {}).items()},
                shares_inputs=stage.get("shares_inputs", ()),
            )
            for index, stage in enumerate(described["stages"])
        ]
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{folder / ROUTER} is damaged ({error}). Export the learner again.") from None
    name, revision, fingerprint = described.get("encoder") or (None, None, None)
    encoder = open_encoder(name, method.backbone.device, revision, fingerprint) if name else None
    router = Router(stages, described["tolerance"], FeatureExtractor(method.backbone, described["blocks"], encoder))
    return Predictor(method).with_tasks(tasks, router)
