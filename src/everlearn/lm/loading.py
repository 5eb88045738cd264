"""Loading a language model: for a new learner, or from a learner's records."""

import gc
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from datetime import date
from typing import Any

import torch
from safetensors.torch import load_file

from everlearn import methods
from everlearn.backend.checks import check_same_model
from everlearn.backend.values import LearnerSpec, MethodInfo
from everlearn.caller import argument
from everlearn.components.routing import FeatureExtractor, Router, read_routed_stages
from everlearn.components.routing.features import open_encoder
from everlearn.config import RECIPES, Hardware
from everlearn.errors import InputError
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method, Options
from everlearn.models.files import model_name
from everlearn.models.generator import Generator
from everlearn.models.layers import LAYER_RULE
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.migrate.layers import layer_rule
from everlearn.store.migrate.tensors import adapter_state
from everlearn.store.records import STATE_FILE, LearnerConfig, Routing, Stage
from everlearn.training.seeds import seeded


def _resolve(name: str, options: Mapping[str, Any], recipe: str | None) -> tuple[type[Method], Any]:
    return methods.resolve(name, options, RECIPES[recipe].options if recipe else None)


def method_info(name: str, options: Mapping[str, Any], recipe: str | None) -> MethodInfo:
    method_class, validated = _resolve(name, options, recipe)
    summary, search = (inspect.getdoc(method_class) or "").split("\n")[0], method_class.search
    base, preset = methods.PRESETS.get(name, (name, {}))
    if preset:
        summary = f"{base} with " + ", ".join(
            key if value is None else f"{key}={value:g}" for key, value in preset.items()
        )
    return MethodInfo(
        name=name,
        summary=summary,
        options=validated,
        unused_options=[
            field.name for field in fields(validated) if methods.why_unsupported(name, method_class, field.name)
        ],
        search=search,
        needs_task_id=method_class.needs_task_id,
        keeps_examples=validated.replay > 0,
        joint=method_class.traits.tasks == "joint",
        mergeable=method_class.mergeable,
        takes_anchor=method_class.protect is not Method.protect,
        generates_text=True,
    )


def create(spec: LearnerSpec, hardware: Hardware) -> tuple[LearnerConfig, Predictor]:
    """Load a new learner's model, and return it with the record that describes it."""
    assert spec.method is not None
    method_class, options = _resolve(spec.method, spec.options, spec.recipe)
    if spec.model is None:
        raise InputError(
            f"{spec.method} needs a language model. Give {argument('model')}, such as google/flan-t5-small.",
            argument="model",
        )
    backbone = _load_backbone(model_name(spec.model), hardware, method_class, spec.four_bit, today=date.today())
    if backbone.tokens.uses_chat_template:
        backbone.tokens.prepare_template()
    config = LearnerConfig(
        model=model_name(spec.model),
        revision=backbone.revision,
        fingerprint=backbone.fingerprint,
        layer_rule=LAYER_RULE,
        four_bit=spec.four_bit,
        method=spec.method,
        options=asdict(options),
        settings=dict(spec.settings),
        recipe=spec.recipe,
        needs_task_id=method_class.needs_task_id,
        keeps_examples=options.replay > 0,
        run=spec.run,
    )
    return with_template(config, backbone), Predictor(method_class(backbone, options).eval())


def with_template(config: LearnerConfig, backbone: Generator) -> LearnerConfig:
    """Record the model's chat template, the date in it and the vocabulary, unless the learner already has them."""
    if config.chat_template is not None:
        return config
    tokens = backbone.tokens
    return replace(
        config,
        chat_template=tokens.tokenizer.chat_template or "",
        today=tokens.today.isoformat() if tokens.today else None,
        vocabulary=config.vocabulary or tokens.fingerprint(),
    )


def load_untrained(config: LearnerConfig, hardware: Hardware) -> Predictor:
    """Load the learner's method as it is before its first stage."""
    method_class, options = methods.resolve(config.method, config.options)
    today = date.fromisoformat(config.today) if config.today else date.today()
    return Predictor(method_class(_reload_backbone(config, hardware, method_class, today), options).eval())


def load_base(config: LearnerConfig, hardware: Hardware) -> Predictor:
    """Load the base model, with no method at all."""
    return Predictor(Method(_reload_backbone(config, hardware, Method, today=None), Options()).eval())


def _reload_backbone(
    config: LearnerConfig, hardware: Hardware, method_class: type[Method], today: date | None
) -> Generator:
    gc.collect()  # a dropped model's hooks form reference cycles, and two models may not fit
    backbone = _load_backbone(
        config.model,
        hardware,
        method_class,
        config.four_bit,
        revision=config.revision,
        chat_template=config.chat_template,
        today=today,
        layer_rule=layer_rule(config.layer_rule),
    )
    check_same_model(config, backbone.fingerprint, backbone.tokens.fingerprint())
    return backbone


def _load_backbone(
    name: str, hardware: Hardware, method_class: type[Method], four_bit: bool, **keywords: Any
) -> Generator:
    trains_weights = method_class.traits.trains == "weights"
    if trains_weights and (four_bit or hardware.shard):
        raise InputError(
            f"This method trains the model's own weights, so it cannot take {argument('four_bit')} or "
            f"{argument('shard')}. Leave them out, or choose an adapter method.",
            argument="four_bit" if four_bit else "shard",
        )
    return Generator(name, hardware, four_bit=four_bit, full_precision=trains_weights, **keywords)


def load_stages(predictor: Predictor, folder: Folder, stages: Sequence[Stage], n_loaded: int) -> Predictor:
    """Load the remaining stages into a method that holds the first `n_loaded`, and return a predictor for them all."""
    if not (new_stages := stages[n_loaded:]):
        return predictor
    method, router, config = predictor.method, predictor.router, folder.config()
    for stage in new_stages:
        add_task(method, stage.names[0], stage.settings["seed"])
        if stage is stages[-1] or not method.traits.newest_state_suffices:
            path = folder.stage_file(stage, STATE_FILE)
            try:
                method.restore(adapter_state(config, stage, load_file(path)))
            except KeyError as error:
                raise files.damaged(path, f"it and learner.json disagree on the tensor {error}") from None
    if method.traits.routes:
        extractor = router.extractor if router else _open_extractor(method, stages[0].routing or Routing())
        router = Router(
            read_routed_stages(folder, stages, router.stages if router else ()), method.options.tolerance, extractor
        )
    tasks = [(task.spec, stage.settings["max_length"]) for stage in new_stages for task in stage.tasks]
    return predictor.with_tasks(tasks, router)


def add_task(method: Method, name: str, seed: int) -> None:
    """Call the method's `add_task`. The seed depends on the task's name and not on what was learned before it."""
    with torch.no_grad(), seeded(method.backbone.device, seed, name, method.tasks.count(name), "add"):
        method.tasks.append(name)
        method.add_task()
    method.eval()


def _open_extractor(method: Method, routing: Routing) -> FeatureExtractor:
    device, name = method.backbone.device, routing.encoder
    encoder = open_encoder(name, device, routing.revision, routing.fingerprint) if name else None
    return FeatureExtractor(method.backbone, method.options.blocks, encoder)
