"""The registry of methods: built-in ones, presets and plug-ins. Each is imported when it is first used."""

from collections.abc import Mapping
from dataclasses import fields
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from everlearn.config import build
from everlearn.errors import InputError, UnknownNameError
from everlearn.methods.base import Method

_ENTRY_POINT_GROUP = "everlearn.methods"

# Each value is "module:class", within this package.
BUILT_IN = {
    "routed": "routed:Routed",
    "generative-replay": "generative_replay:GenerativeReplay",
    "routed-full": "routed_full:RoutedFull",
    "anchored": "anchored:Anchored",
    "sparta": "sparta:Sparta",
    "cp-rank": "cp_rank:CpRank",
    "seq-lora": "lora:SeqLora",
    "inc-lora": "lora:IncLora",
    "o-lora": "o_lora:OLora",
    "n-lora": "n_lora:NLora",
    "inf-lora": "inf_lora:InfLora",
    "gain-lora": "gain_lora:GainLora",
    "ella": "ella:Ella",
    "osft": "osft:Osft",
    "sapt": "sapt:Sapt",
    "l2p": "l2p:L2p",
    "lfpt5": "lfpt5:Lfpt5",
    "prog-prompt": "prog_prompt:ProgPrompt",
    "seq-ft": "seq_ft:SeqFt",
    "ewc": "ewc:Ewc",
    "lwf": "lwf:Lwf",
    "per-task": "bounds:PerTask",
    "mtl": "bounds:Mtl",
}

# A preset is a name for a built-in method with other default options.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "replay": ("seq-ft", {"replay": 0.02}),
    "lora-replay": ("seq-lora", {"replay": 0.02}),
    "sparta-replay": ("sparta", {"replay": 0.02}),
    "sparta-generative-replay": ("sparta", {"generative_replay": None}),
    "cp-rank-generative-replay": ("cp-rank", {"generative_replay": None}),
    "sparta-anchored": ("sparta", {"anchoring": 30.0}),
    "cp-rank-anchored": ("cp-rank", {"anchoring": 3.0, "ridge": 0.01}),
    "o-lora-migu": ("o-lora", {"migu": 0.7}),
    "cp-rank-no-op": ("cp-rank", {"penalty": 0.0}),
}


def names() -> list[str]:
    """Return the names of the built-in methods, the presets and the installed plug-ins."""
    return list(dict.fromkeys([*BUILT_IN, *PRESETS, *sorted(entry_points(group=_ENTRY_POINT_GROUP).names)]))


def resolve(
    name: str, options: Mapping[str, Any] | None = None, recipe: Mapping[str, Any] | None = None
) -> tuple[type[Method], Any]:
    """Return a method's class and its validated options.

    `options` override a preset's, which override those of `recipe`. A recipe's option that the method lacks is ignored.
    """
    if name not in BUILT_IN | PRESETS and name not in names():  # `names` is slow, as it scans every installed package
        raise UnknownNameError("method", name, names())
    base_name, preset_options = PRESETS.get(name, (name, {}))
    cls = _load(base_name)
    option_names = {field.name for field in fields(cls.Options)}
    recipe_options = {key: value for key, value in (recipe or {}).items() if key in option_names}
    validated = build(cls.Options, {**recipe_options, **preset_options, **(options or {})}, f"{name} option")
    for key in ("replay", "generative_replay", "rehearsal", "migu"):
        is_on = validated.rehearses_generated if key == "generative_replay" else getattr(validated, key)
        if is_on and (reason := why_unsupported(name, cls, key)):
            raise InputError(reason, argument="options")
    return cls.variant(validated), validated


def why_unsupported(name: str, cls: type[Method], key: str) -> str | None:
    """Return the reason that the method cannot use the shared option `key`, or None if it can."""
    if key == "replay" and cls.traits.tasks != "shared":
        return f"No task of {name} can disturb another, so replay would only store text. Leave it out."
    if key in ("generative_replay", "sample_tokens") and cls.traits.tasks != "shared":
        return f"No task of {name} can disturb another, so there is nothing to rehearse. Leave it out."
    if key in ("generative_replay", "sample_tokens") and cls.loss is not Method.loss:
        return f"{name} has a loss of its own, which cannot use soft targets. Leave it out."
    if key == "rehearsal" and (cls.traits.isolated or cls.traits.trains == "prompts"):
        return f"{name} trains no weights that all inputs share, so it has nothing to rehearse. Leave it out."
    if key == "migu" and cls.trained_maps is Method.trained_maps:
        return f"{name} trains no linear map for MIGU to mask. Leave it out, or choose a LoRA method."
    return None


def _load(name: str) -> type[Method]:
    if name in BUILT_IN:
        return EntryPoint(name, f"{__name__}.{BUILT_IN[name]}", _ENTRY_POINT_GROUP).load()
    entry = entry_points(group=_ENTRY_POINT_GROUP)[name]
    try:
        cls = entry.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The method {name} ({entry.value}) did not load: {error}. Reinstall its package.", argument="method"
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise InputError(
            f"The method {name} ({entry.value}) must be a subclass of everlearn.Method.", argument="method"
        )
    return cls
