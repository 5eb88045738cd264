"""How a base model's weights are held: as stored, unpacked for training, or in 4 bits."""

import logging
from typing import Any

import torch
import transformers

from everlearn.errors import InputError, require
from everlearn.models import hub

log = logging.getLogger(__name__)


def as_stored(config: Any) -> dict[str, Any]:
    """Keywords for `from_pretrained`. gpt-oss's experts are stored in MXFP4, whose kernels pass no gradient."""
    packed = _stored_in(config) == "mxfp4"
    return {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if packed else {}


def in_four_bits(name: str, config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    if (stored := _stored_in(config)) not in (None, "bitsandbytes"):
        raise InputError(f"{name} is stored in {stored}, and cannot be quantised again. Leave out --four-bit.")
    with hub.without_kernels():
        require("bitsandbytes", "4bit", "A 4-bit base model")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": nf4, "device_map": {"": device}}


def warn_of_experts(name: str, empty: Any, dtype: torch.dtype) -> None:
    """bitsandbytes takes linear layers only, and a block's experts are stacked in plain tensors."""
    if count := sum(one.numel() for key, one in empty.named_parameters() if one.dim() == 3 and "experts" in key):
        log.warning(
            "--four-bit does not shrink experts, which are %.0f%% of the weights of %s and will take %.1f GiB. "
            "If that is too much, use --shard in its place, or a model without experts.",
            100 * count / empty.num_parameters(),
            name,
            count * dtype.itemsize / 2**30,
        )


def _stored_in(config: Any) -> str | None:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method")
