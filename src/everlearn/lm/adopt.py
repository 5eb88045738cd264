"""Reading a LoRA that PEFT saved, so that it can stand as a learner's first task."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file

from everlearn.components.adapters import Factors
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import Generator, loading
from everlearn.store.records import LearnerConfig

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# These are honoured below, show in which tensors were saved, or matter only while PEFT trains.
_UNDERSTOOD = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "runtime_config", "velora_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),  # set by default, and idle without a field that is refused
}
_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE = ("pissa", "olora", "corda", "astra", "lora_ga")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_WAY_OUT = "Leave out --adopt to learn the task from its rows."


class PeftAdapter(dict[str, Factors]):
    """Each layer's update by its name, with PEFT's scale folded into B."""

    def __init__(self, folder: str | Path, config: dict[str, Any]) -> None:
        self.folder = Path(folder)
        self.base, self.revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")

    def checksum(self) -> list[list[Any]]:
        """Return a summary of the weights, which is part of the hash of the `learn` call."""
        return [[name, float(A.sum()), float(B.sum())] for name, (A, B) in sorted(self.items())]

    def check_base(self, config: LearnerConfig, backbone: Generator) -> None:
        """An update means nothing on other weights, even if their shapes are the same."""
        same_name = loading.model_name(self.base) == config.model and self.revision in (None, "main", config.revision)
        if not self.base or same_name:
            return
        fingerprint = self._base_fingerprint(backbone)
        if fingerprint != config.fingerprint:
            base = f"{self.base} (revision {self.revision})" if self.revision else self.base
            reason = "Their weights differ" if fingerprint else "The first is not on this machine to compare with"
            raise InputError(
                f"The adapter {self.folder} was trained on {base}, but this learner's model is {config.model}. "
                f"{reason}. Give --model {self.base}. To use the adapter anyway, set base_model_name_or_path "
                f"to null in {self.folder / 'adapter_config.json'}."
            )

    def _base_fingerprint(self, backbone: Generator) -> str | None:
        """None unless it is in a folder or the hub's cache: a check is no reason to download a model."""
        with suppress(InputError, ValueError):
            cached = (try_to_load_from_cache(self.base, name, revision=self.revision) for name in _WEIGHTS)
            if Path(self.base).is_dir() or any(isinstance(path, str) for path in cached):
                hardware = Hardware(device=str(backbone.device))
                model, _ = loading.load(self.base, self.revision, hardware, backbone.dtype, backbone.four_bit)
                return loading.fingerprint(model)
        return None


def read_peft(folder: str | Path) -> PeftAdapter:
    try:
        config = json.loads((Path(folder) / "adapter_config.json").read_bytes())
        tensors = load_file(Path(folder) / "adapter_model.safetensors")
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a PEFT adapter with adapter_config.json and adapter_model.safetensors ({error}). "
            "Save it again with PEFT's save_pretrained; a .bin file is a pickle and is never opened."
        ) from None
    _check_plain(folder, config if isinstance(config, dict) else {}, list(tensors))
    update = PeftAdapter(folder, config)
    for name in {_KEY.sub(r"\1", key) for key in tensors}:
        A, B = (tensors.get(f"base_model.model.{name}.lora_{side}.weight") for side in "AB")
        if A is None or B is None:
            raise InputError(f"{folder} has only one of the two factors of {name}. Save it again.")
        divisor = math.sqrt(len(A)) if config.get("use_rslora") else len(A)
        update[name] = Factors(A.float(), B.float() * _alpha(config, name) / divisor)
    return update


def _check_plain(folder: str | Path, config: dict[str, Any], keys: list[str]) -> None:
    """A field that is not understood must be off, since each release of PEFT adds some that change the update."""

    def refusal(what: str, way: str = _WAY_OUT) -> InputError:
        return InputError(f"Only a plain LoRA on linear layers can be adopted, and {folder} is not one: {what}. {way}")

    if config.get("peft_type") != "LORA":
        raise refusal(f"its peft_type is {config.get('peft_type')}")
    start = config.get("init_lora_weights", True)
    if str(start).lower().startswith(_CONVERTIBLE):
        raise refusal(
            f"init_lora_weights={start} changed the base model's weights",
            "Convert it with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...).",
        )
    if (start.lower() if isinstance(start, str) else start) not in _KEEP_BASE_WEIGHTS:
        raise refusal(f"init_lora_weights={start} may have changed the base model's weights")
    if on := [field for field, value in config.items() if field not in _UNDERSTOOD and value and value != "none"]:
        raise refusal(f"it sets {', '.join(on)}")
    if not isinstance(config.get("lora_alpha"), int | float):
        raise refusal("its lora_alpha is not a number", "Save it again.")
    other = [key for key in keys if not _KEY.fullmatch(key)]
    if other or not keys:
        raise refusal(f"it holds {other[0] if other else 'no weights'}")


def _alpha(config: dict[str, Any], name: str) -> float:
    """Pattern keys are regular expressions for the end of a layer's name, and the first match wins."""
    patterns = (config.get("alpha_pattern") or {}).items()
    return next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), config["lora_alpha"])
