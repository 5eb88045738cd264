"""Choosing a learner's backend. No other module asks which kind of learner it has.

Each backend is imported when it is first needed, so a classifier never loads the code that trains language models.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from everlearn import distributed
from everlearn.backend.base import Backend
from everlearn.backend.values import LearnerSpec, MethodInfo
from everlearn.caller import argument, command
from everlearn.config import RECIPES, Hardware, Settings, build
from everlearn.errors import InputError, UnknownNameError
from everlearn.models import hub
from everlearn.models.files import model_name, optional_file
from everlearn.models.sentence import PINNED_REVISIONS
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig

if TYPE_CHECKING:
    from everlearn.lm.backend import LanguageModelBackend

_CLASSIFIER_METHOD, _DEFAULT_LANGUAGE_MODEL_METHOD = "analytic", "routed"
AnyBackend = Backend[Any, Any, Any]


def _backend_class(method: str) -> type[AnyBackend]:
    if method == _CLASSIFIER_METHOD:
        from everlearn.classifier.backend import ClassifierBackend

        return ClassifierBackend
    from everlearn.lm.backend import LanguageModelBackend

    return LanguageModelBackend


def language_model(backend: AnyBackend) -> "LanguageModelBackend | None":
    """Return the backend if it has a language model, for the features that only those have."""
    from everlearn.lm.backend import LanguageModelBackend

    return backend if isinstance(backend, LanguageModelBackend) else None


def require_language_model(backend: AnyBackend) -> "LanguageModelBackend":
    if (narrowed := language_model(backend)) is None:
        raise InputError(
            "That needs a language model, and this learner is a classifier on a sentence encoder. "
            f"Use {command('predict')}, or {command('evaluate')} with a file of labelled rows."
        )
    return narrowed


def open_backend(path: str | Path, hardware: Hardware) -> AnyBackend:
    """Open an existing learner for reading. No model is loaded yet."""
    distributed.start(hardware.device)
    config = (folder := Folder(path)).config()
    return _backend_class(config.method)(folder, config, hardware)


def create_backend(path: str | Path, spec: LearnerSpec, hardware: Hardware) -> AnyBackend:
    """Validate a new learner and load its model. Nothing is written, so a failed first task leaves no folder."""
    (folder := Folder(path)).check_free()
    distributed.start(hardware.device)
    method = spec.method or _default_method(spec.model)
    method_info(method, spec.options, spec.recipe)
    validated = asdict(build(Settings, spec.settings))
    spec = replace(spec, method=method, settings={name: validated[name] for name in spec.settings})
    return _backend_class(method).create(folder, spec, hardware)


def _default_method(model: str | Path | None) -> str:
    return _CLASSIFIER_METHOD if not model or is_sentence_encoder(model_name(model)) else _DEFAULT_LANGUAGE_MODEL_METHOD


def is_sentence_encoder(name: str) -> bool:
    try:
        return optional_file(name, "modules.json", PINNED_REVISIONS.get(name)) is not None
    except hub.NotCachedError as error:
        # Transformers never asks for modules.json, and it downloads this file only for a model that writes text.
        if not error.exists and hub.cached_path(name, "generation_config.json", None):
            return False
        advice = f"If it is a language model, pass {argument('method', _DEFAULT_LANGUAGE_MODEL_METHOD)}."
        raise InputError(f"{error} {advice}", argument="method") from None


def method_names() -> list[str]:
    """Return every name that `method` accepts, including presets and plug-ins."""
    from everlearn import methods

    return [_CLASSIFIER_METHOD, *methods.names()]


def method_info(name: str, options: Mapping[str, Any] | None = None, recipe: str | None = None) -> MethodInfo:
    """Validate a method's name, options and recipe, and describe it."""
    if recipe is not None and recipe not in RECIPES:
        raise UnknownNameError("recipe", recipe, RECIPES, argument="recipe")
    try:
        return _backend_class(name).method_info(name, options or {}, recipe)
    except UnknownNameError as error:
        if error.kind == "method":  # list the methods of both backends
            raise UnknownNameError("method", name, method_names(), argument="method") from None
        raise


def first_difference(config: LearnerConfig, requested: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    """Compare fields, options and settings with those that the learner was created with.

    Returns the name of the first that differs, with the stored and the requested value.
    """
    options = asdict(method_info(config.method, config.options).options)
    stored = asdict(build(Settings, config.settings)) | asdict(config) | options | (config.run or {})
    differences = ((name, stored[name], value) for name, value in requested.items() if stored.get(name, value) != value)
    return next(differences, None)
