"""A routed learner's router as a file, and routing from an export alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from everlearn.backbone import Backbone
from everlearn.config import Hardware, build
from everlearn.data.table import as_text
from everlearn.data.task import Example, TaskSpec
from everlearn.errors import InputError
from everlearn.evaluation.predictor import Predictor
from everlearn.methods.base import Method, Options
from everlearn.routing import Router
from everlearn.store import files

MANIFEST, ROUTER = "everlearn.json", "router.safetensors"
FORMAT = 1


class Route(NamedTuple):
    task: str | None
    adapter: str | None
    """The name of a folder in `adapters/`. None stands for the base model."""
    prompt: str
    """The text, after its task's instruction if there is one."""


class ExportedRouter:
    def __init__(self, predictor: Predictor, adapters: dict[str, str]) -> None:
        self._predictor, self._adapters = predictor, adapters

    def route(self, texts: str | Iterable[str]) -> list[Route]:
        examples = [Example(as_text(text)) for text in ([texts] if isinstance(texts, str) else texts)]
        routes = []
        for example, request in zip(examples, self._predictor.requests(examples), strict=True):
            task = request.row.task
            instruction = task and self._predictor.specs[task].instruction
            prompt = f"{instruction}\n{example.text}" if instruction else example.text
            routes.append(Route(task, task and self._adapters[task], prompt))
        return routes


def load_router(folder: str | Path, *, model: str | Path | None = None, **hardware: Any) -> ExportedRouter:
    """The router of a routed learner's PEFT export. `model` is the base model's place, if it has moved."""
    folder = Path(folder)
    if not ((folder / MANIFEST).is_file() and (folder / ROUTER).is_file()):
        raise InputError(f"{folder} holds no router. Export a routed learner with --format peft and no --task.")
    manifest = files.read_json(folder / MANIFEST)
    if manifest["format"] > FORMAT:
        raise InputError(f"{folder} was written by a newer everlearn. Upgrade this one.")
    name, revision = (manifest["model"], manifest["revision"]) if model is None else (str(model), None)
    choices = build(Hardware, hardware, "setting")
    backbone = Backbone(name, choices, revision=revision, four_bit=manifest["four_bit"])
    if backbone.fingerprint != manifest["fingerprint"]:
        raise InputError(f"{name} is not the base model of {folder}: its weights differ. Give that one as `model`.")
    predictor = read_predictor(folder, Method(backbone, Options()))
    return ExportedRouter(predictor, {task["name"]: task["adapter"] for task in manifest["tasks"]})


def write_router(folder: Path, router: Router) -> dict[str, Any]:
    """Gives the rest of the router, for the manifest."""
    tensors = {
        f"{index}.{name}": tensor.cpu().contiguous()
        for index, (_, profile) in enumerate(router.profiles)
        for name, tensor in profile.named_buffers()
    }
    save_file(tensors, folder / ROUTER)
    return {"blocks": router.blocks, "tolerance": router.tolerance, "tasks": [task for task, _ in router.profiles]}


def read_predictor(folder: Path, method: Method) -> Predictor:
    """`method`, with the export's tasks and its router, if it has one."""
    manifest, predictor = files.read_json(folder / MANIFEST), Predictor(method)
    for task in manifest["tasks"]:
        asked = {key: task[key] for key in ("name", "metric", "instruction", "prefix", "suffix", "max_new_tokens")}
        predictor.know(TaskSpec(**asked, labels=task["labels"] and tuple(task["labels"])), task["max_length"])
    if described := manifest["router"]:
        method.router = router = Router(method.backbone, described["blocks"], described["tolerance"])
        try:
            tensors = load_file(folder / ROUTER)
            for index, task in enumerate(described["tasks"]):
                profile = router.add(task)
                for name in dict(profile.named_buffers()):
                    setattr(profile, name, tensors[f"{index}.{name}"])
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{folder / ROUTER} is damaged ({error}). Export the learner again.") from None
    return predictor
