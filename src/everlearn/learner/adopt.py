"""Reading a LoRA that PEFT saved, so that it can stand as a learner's first task."""

import json
import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from everlearn.components.adapters import Factors
from everlearn.errors import InputError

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
_WAY_OUT = "Leave out --adopt to learn the task from its rows."


def read_peft(folder: str | Path) -> dict[str, Factors]:
    """Each layer's update by its name, with PEFT's scale folded into B."""
    try:
        config = json.loads((Path(folder) / "adapter_config.json").read_bytes())
        tensors = load_file(Path(folder) / "adapter_model.safetensors")
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{folder} is not a PEFT adapter with adapter_config.json and adapter_model.safetensors ({error}). "
            "Save it again with PEFT's save_pretrained; a .bin file is a pickle and is never opened."
        ) from None
    _check_plain(folder, config if isinstance(config, dict) else {}, list(tensors))
    update = {}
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
