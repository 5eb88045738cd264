"""A sentence encoder's modules, run on padded windows of tokens in a way that can be exported to ONNX."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize


class EncoderNetwork(nn.Module):
    """Embeds windows of tokens. A window's vector is the model's own, optionally joined to its middle layer's mean."""

    def __init__(
        self, modules: Iterable[nn.Module], *, prompt_length: int, dimensions: int | None, modality: str = "text"
    ) -> None:
        """`prompt_length` is 0 unless the pooling leaves the prompt out. `dimensions` truncates the model's vector."""
        super().__init__()
        self.steps, self.prompt_length = nn.Sequential(*modules), prompt_length
        self.dimensions, self.modality = dimensions, modality
        for module in self.steps:
            if hasattr(module, "include_prompt"):
                module._exclude_prompt_from_mask = _mask_without_prompt  # type: ignore[assignment]

    def forward(self, ids: Tensor, mask: Tensor, middle: float) -> Tensor:
        """Return each window's vector times its token count, shape (windows, dimensions).

        A text's vector is the normalised sum over its windows. `middle` is the weight of the middle layer.
        """
        features = {"input_ids": ids, "attention_mask": mask, "modality": self.modality}
        features |= {"output_hidden_states": bool(middle), "prompt_length": self.prompt_length}
        output = self.steps(features)
        pooled_mask = _mask_without_prompt(mask, self.prompt_length).float()[..., None]
        # Max pooling gives infinity if a window holds nothing but the prompt.
        parts = [normalize(output["sentence_embedding"][:, : self.dimensions].nan_to_num(0, 0, 0))]
        if middle and (layers := output.get("all_layer_embeddings")):
            parts.append(middle * normalize((layers[(len(layers) - 1) // 2] * pooled_mask).sum(dim=1)))
        return torch.cat(parts, dim=1) * self.window_weights(pooled_mask.sum(dim=1))

    def window_weights(self, token_counts: Tensor) -> Tensor:
        return token_counts.clamp(min=1)


def _mask_without_prompt(mask: Tensor, prompt_length: int) -> Tensor:
    """Mask out the prompt of right-padded rows.

    The library's version branches on which side is padded, so it cannot be exported.
    """
    return mask * (torch.arange(mask.shape[1], device=mask.device) >= prompt_length)


class PaddedStaticEmbedding(nn.Module):
    """Averages token vectors from a table, like sentence-transformers' `StaticEmbedding`, but accepts padding."""

    def __init__(self, table: nn.Parameter) -> None:
        super().__init__()
        self.table = table

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        mask = features["attention_mask"][..., None]
        total = (embedding(features["input_ids"], self.table) * mask).sum(dim=1)
        return features | {"sentence_embedding": total / mask.sum(dim=1)}
