"""Reads a LoRA adapter that PEFT saved, so that a learner can adopt it as its first task."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file

from everlearn.caller import argument
from everlearn.components.adapters import Factors
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import files, loading
from everlearn.models.generator import Generator
from everlearn.store.records import LearnerConfig

_FACTOR_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Each of these fields is applied below, is implied by the saved tensors, or matters only while PEFT trains.
_KNOWN_FIELDS = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "runtime_config", "velora_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),  # set by default, and used only together with a field that is refused
}
_INITS_THAT_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


class PeftAdapter(dict[str, Factors]):
    """Maps each layer's name to its LoRA factors. PEFT's scale, alpha / r, is already multiplied into B."""

    def __init__(self, folder: str | Path, config: dict[str, Any]) -> None:
        self.folder = Path(folder)
        self.base, self.revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")

    def checksum(self) -> list[list[Any]]:
        """Return a summary of the weights, which is part of the hash of the `learn` call."""
        return [[name, float(A.sum()), float(B.sum())] for name, (A, B) in sorted(self.items())]

    def check_base(self, config: LearnerConfig, backbone: Generator) -> None:
        """Raise if the adapter was trained on another base model. It would be meaningless even if the shapes fit."""
        same_name = files.model_name(self.base) == config.model and self.revision in (None, "main", config.revision)
        if not self.base or same_name:
            return
        fingerprint = self._base_fingerprint(backbone)
        if fingerprint != config.fingerprint:
            base = f"{self.base} (revision {self.revision})" if self.revision else self.base
            reason = "Their weights differ" if fingerprint else "The first is not on this machine to compare with"
            raise InputError(
                f"The adapter {self.folder} was trained on {base}, but this learner's model is {config.model}. "
                f"{reason}. Give {argument('model', self.base)}. To use the adapter anyway, "
                f"set base_model_name_or_path to null in {self.folder / 'adapter_config.json'}.",
                argument="model",
                path=str(self.folder),
            )

    def _base_fingerprint(self, backbone: Generator) -> str | None:
        """Return the fingerprint of the adapter's base model, or None if that would need a download."""
        with suppress(InputError, ValueError):
            cached = (try_to_load_from_cache(self.base, name, revision=self.revision) for name in _WEIGHT_FILES)
            if Path(self.base).is_dir() or any(isinstance(path, str) for path in cached):
                hardware = Hardware(device=str(backbone.device))
                model, _ = loading.load(self.base, self.revision, hardware, backbone.dtype, backbone.four_bit)
                return files.fingerprint(model.parameters())
        return None


def read_peft(folder: str | Path) -> PeftAdapter:
    """Read an adapter's folder. Raise unless it is a plain LoRA on linear layers."""
    try:
        config = json.loads((Path(folder) / "adapter_config.json").read_bytes())
        tensors = load_file(Path(folder) / "adapter_model.safetensors")
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a PEFT adapter with adapter_config.json and adapter_model.safetensors ({error}). "
            "Save it again with PEFT's save_pretrained; a .bin file is a pickle and is never opened.",
            argument="adopt",
            path=str(folder),
        ) from None
    _check_plain_lora(folder, config if isinstance(config, dict) else {}, list(tensors))
    adapter = PeftAdapter(folder, config)
    for name in {_FACTOR_KEY.sub(r"\1", key) for key in tensors}:
        A, B = (tensors.get(f"base_model.model.{name}.lora_{factor}.weight") for factor in "AB")
        if A is None or B is None:
            raise InputError(
                f"{folder} has only one of the two factors of {name}. Save it again.",
                argument="adopt",
                path=str(folder),
            )
        divisor = math.sqrt(len(A)) if config.get("use_rslora") else len(A)
        adapter[name] = Factors(A.float(), B.float() * _alpha(config, name) / divisor)
    return adapter


def _check_plain_lora(folder: str | Path, config: dict[str, Any], keys: list[str]) -> None:
    """Raise unless the update is just B·A. An unknown field must be off, since new ones often change the update."""

    def refusal(problem: str, advice: str | None = None) -> InputError:
        advice = advice or f"Leave out {argument('adopt')} to learn the task from its rows."
        message = f"Only a plain LoRA on linear layers can be adopted, and {folder} is not one: {problem}. {advice}"
        return InputError(message, argument="adopt", path=str(folder))

    if config.get("peft_type") != "LORA":
        raise refusal(f"its peft_type is {config.get('peft_type')}")
    init = config.get("init_lora_weights", True)
    if str(init).lower().startswith(_CONVERTIBLE_INITS):
        raise refusal(
            f"init_lora_weights={init} changed the base model's weights",
            "Convert it with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...).",
        )
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_BASE_WEIGHTS:
        raise refusal(f"init_lora_weights={init} may have changed the base model's weights")
    unknown = [field for field, value in config.items() if field not in _KNOWN_FIELDS and value and value != "none"]
    if unknown:
        raise refusal(f"it sets {', '.join(unknown)}")
    if not isinstance(config.get("lora_alpha"), int | float):
        raise refusal("its lora_alpha is not a number", "Save it again.")
    if not keys:
        raise refusal("it holds no weights")
    for key in keys:
        if not _FACTOR_KEY.fullmatch(key):
            raise refusal(f"it holds {key}")


def _alpha(config: dict[str, Any], name: str) -> float:
    """Return a layer's alpha. The first regular expression in `alpha_pattern` that matches its name's end wins."""
    patterns = (config.get("alpha_pattern") or {}).items()
    return next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), config["lora_alpha"])
