"""Loading a base model in 4 bits, and loading one whose checkpoint is already quantised."""

import logging
from typing import Any

import torch
import transformers

from everlearn.caller import argument
from everlearn.errors import InputError, require
from everlearn.models import hub

log = logging.getLogger(__name__)


def default_keywords(config: Any) -> dict[str, Any]:
    """Return the `from_pretrained` keywords for loading a model without `four_bit`.

    gpt-oss's experts are stored in MXFP4, whose kernels pass no gradient, so they are dequantised.
    """
    if _quant_method(config) == "mxfp4":
        return {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    return {}


def four_bit_keywords(name: str, config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the `from_pretrained` keywords for loading a model in NF4, as QLoRA does."""
    if (method := _quant_method(config)) not in (None, "bitsandbytes"):
        raise InputError(
            f"{name} is stored in {method}, and cannot be quantised again. Leave out {argument('four_bit')}.",
            argument="four_bit",
        )
    with hub.without_kernels():
        require("bitsandbytes", "4bit", "A 4-bit base model")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": nf4, "device_map": {"": device}}


def warn_about_experts(name: str, model: Any, dtype: torch.dtype) -> None:
    """Warn that experts stay unquantised: bitsandbytes takes only linear layers, and experts are 3-D tensors."""
    count = sum(weight.numel() for key, weight in model.named_parameters() if weight.dim() == 3 and "experts" in key)
    if count:
        log.warning(
            "%s does not shrink experts, which are %.0f%% of the weights of %s and will take %.1f GiB. "
            "If that is too much, use %s instead, or a model without experts.",
            argument("four_bit", True),
            100 * count / model.num_parameters(),
            name,
            count * dtype.itemsize / 2**30,
            argument("shard", True),
        )


def disable_cpu_repacking(model: Any) -> None:
    """Stop bitsandbytes from repacking 4-bit layers, as it does on a bf16 CPU at the first input without gradients.

    A repacked layer never passes a gradient again, and it fails unless its width is a multiple of 64.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _quant_method(config: Any) -> str | None:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method")
