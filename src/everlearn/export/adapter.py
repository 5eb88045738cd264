"""A low-rank update in PEFT's format, and its compression."""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import pad

from everlearn.components.adapters import Factors
from everlearn.models import Generator, Layer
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
    rank, tensors = rank_of(update), {}
    for layer, (A, B) in update.items():
        key, gap = f"base_model.model.{layer.name}", rank - len(A)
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
        "target_modules": _targets(update, backbone),
        "fan_in_fan_out": any(layer.transposed for layer in update),
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", described)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _targets(update: Update, backbone: Generator) -> list[str]:
    """Short names, which servers expect, unless they would also match layers such as a vision tower's."""
    names, kinds = {layer.name for layer in update}, {layer.kind for layer in update}
    matched = {name for name, _ in backbone.model.named_modules() if name.rpartition(".")[2] in kinds}
    return sorted(kinds if matched == names else names)
