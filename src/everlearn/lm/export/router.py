"""Saves a routed learner's router in an export, and routes inputs from that export without the learner."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from everlearn.caller import argument
from everlearn.components.routing import FeatureExtractor, Route, RoutedStage, Router, unpack_stage
from everlearn.components.routing.features import open_encoder
from everlearn.config import Hardware, from_keywords
from everlearn.data.indents import as_input
from everlearn.data.task import Example, TaskSpec
from everlearn.errors import InputError
from everlearn.keywords import HardwareKeywords
from everlearn.lm.export.adapter import AdapterKey
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method, Options
from everlearn.models.generator import Generator
from everlearn.store import files
from everlearn.store.migrate.records import migrate_manifest
from everlearn.store.migrate.text import text_rules
from everlearn.store.records import EXPORT_FORMAT, MANIFEST, ROUTER_FILE

_read_spec = TypeAdapter(TaskSpec).validate_python


class AdapterChoice(NamedTuple):
    """The adapter that should answer a text, and the prompt to send to it."""

    task: str | None
    """None for a text that is unlike every task."""
    adapter: str | None
    """The name of a folder in `adapters/`. None means the base model, which a learner of labels never uses."""
    prompt: str
    """The text, prepared as in training, after its task's instruction if there is one."""


class ExportedRouter:
    """Chooses among the adapters of a PEFT export. `load_router` creates it."""

    def __init__(self, predictor: Predictor, adapter_of_stage: dict[int, str]) -> None:
        self._predictor, self._adapter_of_stage = predictor, adapter_of_stage

    def route(self, texts: str | Iterable[str], task: str | None = None) -> list[AdapterChoice]:
        """Choose an adapter for each text. With `task`, choose only among that task's adapters."""
        self._predictor.check_task(task)
        examples = [Example(as_input(text)) for text in ([texts] if isinstance(texts, str) else texts)]
        routes = self._predictor.route(examples, task, abstain=None)
        return [self._choice(example, route) for example, route in zip(examples, routes, strict=True)]

    def _choice(self, example: Example, route: Route) -> AdapterChoice:
        if (stage := route.stage) is None:
            return AdapterChoice(None, None, example.text)
        if stage.spec.labels and route.message:
            example = route.message
        text = text_rules(stage.spec).model_input(example, stage.spec).text
        prompt = "\n".join(part for part in (stage.spec.instruction, text) if part)
        return AdapterChoice(None if route.abstained else stage.task, self._adapter_of_stage[stage.number], prompt)


def load_router(
    folder: str | Path, *, model: str | Path | None = None, **hardware: Unpack[HardwareKeywords]
) -> ExportedRouter:
    """Load the router of a routed learner's PEFT export. Give `model` if the base model has moved."""
    folder = Path(folder)
    if not ((folder / MANIFEST).is_file() and (folder / ROUTER_FILE).is_file()):
        raise InputError(
            f"{folder} holds no router. Export a routed learner with {argument('format', 'peft')} "
            f"and no {argument('task')}.",
            path=str(folder),
        )
    manifest = read_manifest(folder)
    name, revision = (manifest["model"], manifest["revision"]) if model is None else (str(model), None)
    backbone = Generator(
        name,
        from_keywords(Hardware, hardware),
        revision=revision,
        four_bit=manifest["four_bit"],
        chat_template=manifest.get("chat_template"),
        today=training_date(manifest),
    )
    if backbone.fingerprint != manifest["fingerprint"]:
        raise InputError(
            f"{name} is not the base model of {folder}: its weights differ. Give that one as {argument('model')}.",
            argument="model",
        )
    adapter_of_stage = {stage["number"]: stage["adapter"] for stage in manifest["router"]["stages"]}
    return ExportedRouter(read_predictor(folder, Method(backbone, Options())), adapter_of_stage)


def write_router(folder: Path, router: Router, adapter_names: Mapping[AdapterKey, str]) -> dict[str, Any]:
    """Write the router's tensors, and return its other fields for the manifest."""
    extractor = router.extractor
    assert extractor is not None
    tensors = {}
    for index in range(len(router.stages)):  # as in a learner, each stage holds the router as solved up to it
        for name, tensor in Router(router.stages[: index + 1], router.tolerance).public_tensors().items():
            tensors[f"{index}.{name}"] = tensor.contiguous()
    save_file(tensors, folder / ROUTER_FILE)
    stages = [
        {name: getattr(stage, name) for name in ("number", "version", "labels", "replaces", "shares_inputs")}
        | {"task": asdict(stage.spec), "adapter": adapter_names.get((stage.task, stage.version))}
        for stage in router.stages
    ]
    encoder = extractor.encoder
    return {
        "blocks": extractor.blocks,
        "tolerance": router.tolerance,
        "encoder": [encoder.name, encoder.revision, encoder.fingerprint] if encoder else None,
        "stages": stages,
    }


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = files.read_json(folder / MANIFEST)
    if manifest["format"] > EXPORT_FORMAT:
        raise InputError(f"{folder} was written by a newer everlearn. Upgrade this one.", path=str(folder))
    return migrate_manifest(manifest)


def training_date(manifest: Mapping[str, Any]) -> date | None:
    """Return the date that the chat template wrote into the training prompts."""
    return date.fromisoformat(manifest["today"]) if manifest.get("today") else None


def read_predictor(folder: Path, method: Method) -> Predictor:
    """Return a predictor that runs `method` with the export's tasks and, if it has one, its router."""
    manifest = read_manifest(folder)
    tasks = [(_read_spec(task), task["max_length"]) for task in manifest["tasks"]]
    router = _read_router(folder / ROUTER_FILE, manifest["router"], method.backbone) if manifest["router"] else None
    return Predictor(method).with_tasks(tasks, router)


def _read_router(path: Path, fields: Mapping[str, Any], backbone: Generator) -> Router:
    try:
        tensors = load_file(path)
        stages = [
            RoutedStage(
                number=stage["number"],
                version=stage["version"],
                spec=_read_spec(stage["task"]),
                **unpack_stage({key.split(".")[1]: tensors[key] for key in tensors if key.startswith(f"{index}.")}),
                labels=stage.get("labels"),
                replaces={int(number): labels for number, labels in stage.get("replaces", {}).items()},
                shares_inputs=stage.get("shares_inputs", ()),
            )
            for index, stage in enumerate(fields["stages"])
        ]
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Export the learner again.", path=str(path)) from None
    name, revision, fingerprint = fields.get("encoder") or (None, None, None)
    encoder = open_encoder(name, backbone.device, revision, fingerprint) if name else None
    return Router(stages, fields["tolerance"], FeatureExtractor(backbone, fields["blocks"], encoder))
