"""A low-rank update in PEFT's format, and its compression."""

import math
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

from everlearn.components.adapters import Factors
from everlearn.models import Generator, Layer
from everlearn.models.layers import TEXT_STACK
from everlearn.store import files
from everlearn.store.records import LearnerConfig

Update = dict[Layer, Factors]


def rank_of(update: Update) -> int:
    return max(1, *(len(factors.A) for factors in update.values()))


def compress(update: Update, rank: int) -> tuple[Update, float]:
    """The nearest update of at most `rank` a layer, and the share of the Frobenius norm that it lacks."""
    kept, lost, whole = {}, 0.0, 0.0
    for layer, factors in update.items():
        # B·A = Q_B·(R_B·R_Aᵀ)·Q_Aᵀ, so the SVD of the small middle matrix gives that of the product.
        (Q_B, R_B), (Q_A, R_A) = (torch.linalg.qr(side.cpu().double()) for side in (factors.B, factors.A.T))
        U, S, Vh = torch.linalg.svd(R_B @ R_A.T, full_matrices=False)
        whole += float(S.square().sum())
        lost += float(S[rank:].square().sum())
        root = S[:rank].sqrt()
        nearest = Factors(root[:, None] * Vh[:rank] @ Q_A.T, Q_B @ U[:, :rank] * root)
        kept[layer] = factors if len(factors.A) <= rank else nearest
    return kept, math.sqrt(lost / whole) if whole else 0.0


def write_adapter(folder: Path, update: Update, backbone: Generator, config: LearnerConfig) -> None:
    """Every layer is padded with zeros to one rank and alpha equals it, so no reader needs rank patterns."""
    rank, tensors, renamed = rank_of(update), {}, renamed_on_loading(backbone)
    for layer, (A, B) in update.items():
        name = layer.name.replace(".", f".{TEXT_STACK}", 1) if renamed else layer.name
        key, gap = f"base_model.model.{name}", rank - len(A)
        tensors[f"{key}.lora_A.weight"] = pad(A.float().cpu(), (0, 0, 0, gap)).contiguous()
        tensors[f"{key}.lora_B.weight"] = pad(B.float().cpu(), (0, gap)).contiguous()
    described = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if backbone.encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": config.model,
        "revision": config.revision,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(update, backbone, renamed),
        "fan_in_fan_out": any(layer.transposed for layer in update),
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", described)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def renamed_on_loading(backbone: Generator) -> bool:
    """Qwen3.5 loads without its vision tower, under shorter names. An export has the checkpoint's, as servers do."""
    name = f"{backbone.all_layers[0].name}.weight"
    stored = revert_weight_conversion(backbone.model, {name: backbone.all_layers[0].module.weight})
    return TEXT_STACK not in name and list(stored) == [name.replace(".", f".{TEXT_STACK}", 1)]


def own_keys(backbone: Generator) -> dict[str, str] | None:
    """PEFT's `key_mapping` from an export's names to those of the model as it is loaded here."""
    return {re.escape(TEXT_STACK): ""} if renamed_on_loading(backbone) else None


def _targets(update: Update, backbone: Generator, renamed: bool) -> list[str]:
    """Short names, which servers expect, unless they would also match a vision tower's layers or experts' weights."""
    names, kinds = {layer.name for layer in update}, {layer.kind for layer in update}
    parts = [*backbone.model.named_modules(), *backbone.model.named_parameters()]
    if names == {name for name, _ in parts if name.rpartition(".")[2] in kinds}:
        return sorted(kinds)
    return sorted(name.partition(".")[2] if renamed else name for name in names)  # PEFT matches a name's end
