"""Compresses a low-rank update, and writes it as a PEFT adapter."""

import math
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

from everlearn.components.adapters import Factors
from everlearn.models.generator import Generator
from everlearn.models.layers import TEXT_STACK, Layer
from everlearn.store import files
from everlearn.store.records import LearnerConfig

Update = dict[Layer, Factors]
"""The change to each adapted layer's weight, as the product B·A."""
AdapterKey = tuple[str | None, int | None]
"""A task and the version of its adapter, as in `Row.task` and `Row.version`."""
NO_TASK: AdapterKey = (None, None)
"""The key of an adapter that serves every input. Where tasks have their own adapters, it means the base model."""


def max_rank(update: Update) -> int:
    return max(1, *(len(factors.A) for factors in update.values()))


def compress(update: Update, rank: int) -> tuple[Update, float]:
    """Truncate each layer's update to `rank` by SVD. Also return the relative error in the Frobenius norm."""
    compressed, squared_error, squared_norm = {}, 0.0, 0.0
    for layer, factors in update.items():
        # B·A = Q_B·(R_B·R_Aᵀ)·Q_Aᵀ, so the SVD of the small middle matrix gives that of the product.
        Q_B, R_B = torch.linalg.qr(factors.B.cpu().double())
        Q_A, R_A = torch.linalg.qr(factors.A.T.cpu().double())
        U, S, Vh = torch.linalg.svd(R_B @ R_A.T, full_matrices=False)
        squared_norm += float(S.square().sum())
        squared_error += float(S[rank:].square().sum())
        root = S[:rank].sqrt()
        truncated = Factors(root[:, None] * Vh[:rank] @ Q_A.T, Q_B @ U[:, :rank] * root)
        compressed[layer] = factors if len(factors.A) <= rank else truncated
    return compressed, math.sqrt(squared_error / squared_norm) if squared_norm else 0.0


def write_adapter(folder: Path, update: Update, backbone: Generator, config: LearnerConfig) -> None:
    """Write a PEFT adapter. All layers are zero-padded to one rank, which is also alpha, so it needs no patterns."""
    rank, renamed = max_rank(update), is_renamed_on_loading(backbone)
    tensors = {}
    for layer, (A, B) in update.items():
        key = f"base_model.model.{_checkpoint_name(layer.name) if renamed else layer.name}"
        padding = rank - len(A)
        tensors[f"{key}.lora_A.weight"] = pad(A.float().cpu(), (0, 0, 0, padding)).contiguous()
        tensors[f"{key}.lora_B.weight"] = pad(B.float().cpu(), (0, padding)).contiguous()
    peft_config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if backbone.encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": config.model,
        "revision": config.revision,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(update, backbone, renamed),
        "fan_in_fan_out": any(layer.transposed for layer in update),
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", peft_config)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def is_renamed_on_loading(backbone: Generator) -> bool:
    """Return whether the loaded model's layer names differ from its checkpoint's.

    Qwen3.5 loads without its vision tower, under shorter names. An export uses the checkpoint's, as servers do.
    """
    layer = backbone.all_layers[0]
    name = f"{layer.name}.weight"
    stored = revert_weight_conversion(backbone.model, {name: layer.module.weight})
    return TEXT_STACK not in name and list(stored) == [_checkpoint_name(name)]


def peft_key_mapping(backbone: Generator) -> dict[str, str] | None:
    """Return PEFT's `key_mapping` from an export's layer names to those of the model as it is loaded here."""
    return {re.escape(TEXT_STACK): ""} if is_renamed_on_loading(backbone) else None


def _checkpoint_name(name: str) -> str:
    return name.replace(".", f".{TEXT_STACK}", 1)


def _target_modules(update: Update, backbone: Generator, renamed: bool) -> list[str]:
    """Return short names like `q_proj`, which servers expect, unless they also match a vision tower or experts."""
    full_names, short_names = {layer.name for layer in update}, {layer.kind for layer in update}
    named = [*backbone.model.named_modules(), *backbone.model.named_parameters()]
    if full_names == {name for name, _ in named if name.rpartition(".")[2] in short_names}:
        return sorted(short_names)
    # PEFT matches the end of a name, so one without its first part fits both the checkpoint and the loaded model.
    return sorted(name.partition(".")[2] if renamed else name for name in full_names)
