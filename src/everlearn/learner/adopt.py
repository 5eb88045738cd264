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
    other = [key for key in tensors if not _KEY.fullmatch(key)]
    if config.get("peft_type") != "LORA" or config.get("use_dora") or other or not tensors:
        what = f"it holds {other[0]}" if other else f"its type is {config.get('peft_type')}"
        raise InputError(f"Only a plain LoRA on linear layers can be adopted, and {folder} is not one: {what}.")
    update = {}
    for name in {_KEY.sub(r"\1", key) for key in tensors}:
        A, B = (tensors.get(f"base_model.model.{name}.lora_{side}.weight") for side in "AB")
        if A is None or B is None:
            raise InputError(f"{folder} has only one of the two factors of {name}. Save it again.")
        divisor = math.sqrt(len(A)) if config.get("use_rslora") else len(A)
        update[name] = Factors(A.float(), B.float() * _alpha(config, name) / divisor)
    return update


def _alpha(config: dict[str, Any], name: str) -> float:
    """Pattern keys are regular expressions for the end of a layer's name, and the first match wins."""
    patterns = (config.get("alpha_pattern") or {}).items()
    return next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), config["lora_alpha"])
