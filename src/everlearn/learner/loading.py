"""From a learner's records to its model and its router."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from everlearn import methods
from everlearn.classifier.head import Head
from everlearn.classifier.model import Analytic
from everlearn.classifier.predictor import Classifier
from everlearn.components.routing import FeatureExtractor, Profile, RoutedStage, Router, unpack_stage
from everlearn.components.routing.features import open_encoder
from everlearn.config import RECIPES, Hardware, Settings, build
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner.history import read_probes
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Method, Options, Traits
from everlearn.models import Generator, hub
from everlearn.models.layers import LAYER_RULE
from everlearn.models.loading import model_name, optional_file
from everlearn.models.sentence import ENCODER_RULE, PINNED_REVISIONS, SentenceEncoder, default_encoder
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.migrate.encoder import encoder_class
from everlearn.store.migrate.layers import layer_rule
from everlearn.store.records import ROUTER, STATE, LearnerConfig, Routing, Stage
from everlearn.training.seeds import seeded

PROFILE = "profile."  # format 1 keeps a router's statistics among the method's state


def resolve(method: str, options: Mapping[str, Any], recipe: str | None = None) -> tuple[type[Method], Any]:
    if recipe is not None and recipe not in RECIPES:
        raise UnknownNameError("recipe", recipe, RECIPES)
    return methods.resolve(method, options, RECIPES[recipe].options if recipe else None)


def begin(
    hardware: Hardware,
    *,
    model: str | Path | None,
    method: str | None,
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
    recipe: str | None = None,
    four_bit: bool = False,
    run: dict[str, Any] | None = None,
    texts: Sequence[str] = (),
) -> tuple[LearnerConfig, Predictor]:
    """A new learner's record and its model, with everything checked. Its first `texts` choose a default encoder."""
    if method is None:
        method = "routed" if model and not _is_sentence_encoder(model_name(model)) else "analytic"
    kind, checked = resolve(method, options, recipe)
    if model is None and not kind.traits.solves:
        raise InputError(f"{method} needs a language model. Give --model, such as google/flan-t5-small.")
    model = model or default_encoder(texts)
    defaults = asdict(build(Settings, settings, "setting"))
    backbone = _backbone(
        model_name(model), hardware, kind.traits, four_bit, **({} if kind.traits.solves else {"today": date.today()})
    )
    if not kind.traits.solves and backbone.tokens.uses_chat_template:
        backbone.tokens.prepare_template()
    config = LearnerConfig(
        model=model_name(model),
        revision=backbone.revision,
        fingerprint=backbone.fingerprint,
        layer_rule=LAYER_RULE,
        encoder_rule=ENCODER_RULE,
        four_bit=four_bit,
        method=method,
        options=asdict(checked),
        settings={name: defaults[name] for name in settings},
        recipe=recipe,
        needs_task_id=kind.needs_task_id,
        keeps_examples=checked.replay > 0,
        run=run,
    )
    return with_template(config, backbone), _predictor(kind(backbone, checked))


def _is_sentence_encoder(name: str) -> bool:
    try:
        return optional_file(name, "modules.json", PINNED_REVISIONS.get(name)) is not None
    except hub.NotCachedError as error:
        # Transformers never asks for modules.json, and it downloads this file only for a model that writes text.
        if not error.exists and hub.cached_path(name, "generation_config.json", None):
            return False
        raise InputError(f"{error} If it is a language model, pass --method routed.") from None


def with_template(config: LearnerConfig, backbone: Generator) -> LearnerConfig:
    """The record, holding the chat template, its date and the vocabulary that the model is being taught in."""
    tokens = backbone.tokens
    if isinstance(backbone, SentenceEncoder):
        return replace(config, chat_template="", vocabulary=config.vocabulary or tokens.fingerprint())
    template, today = tokens.tokenizer.chat_template or "", tokens.today.isoformat() if tokens.today else None
    return replace(config, chat_template=template, today=today, vocabulary=config.vocabulary or tokens.fingerprint())


def untrained(config: LearnerConfig, hardware: Hardware, *, base: bool = False) -> Predictor:
    """The learner before its first stage or, with `base`, the model with no method at all."""
    gc.collect()  # a dropped model is tied in cycles by its hooks, and two may not fit
    kind, options = (Method, Options()) if base else methods.resolve(config.method, config.options)
    today = None if base else date.fromisoformat(config.today) if config.today else date.today()
    traits = kind.traits
    taught_in: dict[str, Any]
    if traits.solves:
        traits, taught_in = replace(traits, model=encoder_class(config.encoder_rule)), {"expected": config.fingerprint}
    else:
        taught_in = {"chat_template": config.chat_template, "today": today, "layer_rule": layer_rule(config.layer_rule)}
    backbone = _backbone(config.model, hardware, traits, config.four_bit, revision=config.revision, **taught_in)
    weights = backbone.fingerprint != config.fingerprint
    if weights or config.vocabulary not in (None, backbone.tokens.fingerprint()):
        raise InputError(
            f"{config.model} is no longer the base model that this learner was taught on: its "
            f"{'weights differ' if weights else 'vocabulary differs'}. "
            'Put that model back, or give its place as "model" in learner.json.'
        )
    return _predictor(kind(backbone, options))


def _predictor(method: Method) -> Predictor:
    return Classifier(method.eval()) if isinstance(method, Analytic) else Predictor(method.eval())


def _backbone(name: str, hardware: Hardware, traits: Traits, four_bit: bool, **more: Any) -> Any:
    if traits.trains == "weights" and (four_bit or hardware.shard):
        raise InputError(
            "This method trains the model's own weights, so it cannot take --four-bit or --shard. "
            "Leave them out, or choose an adapter method."
        )
    if traits.solves and (four_bit or hardware.shard or hardware.precision == "bf16"):
        raise InputError(
            "analytic encodes in fp32, so that a row can be taken out exactly. "
            "Leave out --four-bit, --shard and --precision."
        )
    if traits.solves:
        return traits.model(name, hardware, **more)
    return traits.model(name, hardware, four_bit=four_bit, full_precision=traits.trains == "weights", **more)


def replay(predictor: Predictor, folder: Folder, stages: Sequence[Stage], held: int) -> None:
    """Bring a model that holds the first `held` of the stages up to the last."""
    method, newest = predictor.method, {stage.head: stage for stage in stages}
    for stage in stages[held:]:
        add_task(method, stage.names[0], stage.settings["seed"])
        if isinstance(predictor, Classifier) and stage.head:
            predictor.head_of[stage.names[0]] = stage.head
        if stage is newest[stage.head] or not method.traits.newest_state_suffices:
            path = folder.stage_file(stage, STATE)
            try:
                _restore(predictor, stage, load_file(path))
            except KeyError as error:
                raise files.damaged(path, f"it and learner.json disagree on the tensor {error}") from None
        for task in stage.tasks:
            predictor.know(task.spec, stage.settings["max_length"])
    if method.traits.routes and stages[held:]:
        before = predictor.router
        reader = before.extractor if before else open_reader(method.backbone, method.options.blocks, stages[0].routing)
        routed = routed_stages(folder, stages, before.stages if before else ())
        predictor.router = Router(routed, method.options.tolerance, reader)


def _restore(predictor: Predictor, stage: Stage, state: Mapping[str, Tensor]) -> None:
    if isinstance(predictor, Classifier) and stage.head:
        predictor.heads.pop(stage.head, None)
        predictor.heads |= {stage.head: Head.unpacked(state)} if state else {}
    else:
        routes = predictor.method.traits.routes
        predictor.method.restore({key: state[key] for key in state if not (routes and key.startswith(PROFILE))})


def add_task(method: Method, name: str, seed: int) -> None:
    """Seeded by the task's name and not its place, so that a routed task is the same whatever came before."""
    with torch.no_grad(), seeded(method.backbone.device, seed, name, method.tasks.count(name), "add"):
        method.tasks.append(name)
        method.add_task()
    method.eval()


def open_reader(backbone: Generator, blocks: int, routing: Routing | None) -> FeatureExtractor:
    if routing is None or routing.encoder is None:
        return FeatureExtractor(backbone, blocks, None)
    return FeatureExtractor(
        backbone, blocks, open_encoder(routing.encoder, backbone.device, routing.revision, routing.fingerprint)
    )


def routed_stages(folder: Folder, stages: Sequence[Stage], known: Sequence[RoutedStage] = ()) -> list[RoutedStage]:
    """What a router needs of each stage, of which the first are `known`. It loads no model."""
    found = list(known)
    for stage in stages[len(known) :]:
        routing = stage.routing or Routing()
        routed = RoutedStage(
            number=stage.number,
            version=sum(earlier.task == stage.names[0] for earlier in found),
            spec=stage.tasks[0].spec,
            **_router_state(folder, stage),
            labels=routing.labels,
            replaces=stage.replaces,
            shares_inputs=routing.shares_inputs,
        )
        found.append(routed)
    return found


def _router_state(folder: Folder, stage: Stage) -> dict[str, Any]:
    if ROUTER in stage.files:
        return unpack_stage(load_file(folder.stage_file(stage, ROUTER)))
    state = load_file(folder.stage_file(stage, STATE))
    tensors: dict[str, Tensor] = {key.removeprefix(PROFILE): state[key] for key in state if key.startswith(PROFILE)}
    profile, probes = Profile.from_tensors(tensors), read_probes(folder, stage)
    return {"profile": replace(profile, held_out=profile.ood_score(probes.features)) if probes else profile}
