"""A sentence encoder's modules, run on padded windows of tokens in a way that can be exported to ONNX."""

from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize


class Network(nn.Module):
    """From windows of tokens to two vectors of length 1: the model's own, and the mean of its middle layer."""

    def __init__(
        self, modules: Iterable[nn.Module], *, prompt_length: int, dimensions: int | None, modality: str = "text"
    ) -> None:
        """`prompt_length` is 0 unless the pooling leaves the prompt out. `dimensions` truncates the model's vector."""
        super().__init__()
        self.steps, self.prompt_length = nn.Sequential(*modules), prompt_length
        self.dimensions, self.modality = dimensions, modality
        for module in self.steps:
            if hasattr(module, "include_prompt"):
                module._exclude_prompt_from_mask = _without_prompt  # type: ignore[assignment]

    def forward(self, ids: Tensor, mask: Tensor, middle: float) -> Tensor:
        """(windows, dimensions), each times its count of tokens, so that a text's vector is their normalised sum."""
        features = {"input_ids": ids, "attention_mask": mask, "modality": self.modality}
        features |= {"output_hidden_states": bool(middle), "prompt_length": self.prompt_length}
        output = self.steps(features)
        counted = _without_prompt(mask, self.prompt_length).float()[..., None]
        # Max pooling gives infinity if a window holds nothing but the prompt.
        parts = [normalize(output["sentence_embedding"][:, : self.dimensions].nan_to_num(0, 0, 0))]
        if middle and (layers := output.get("all_layer_embeddings")):
            parts.append(middle * normalize((layers[(len(layers) - 1) // 2] * counted).sum(dim=1)))
        return torch.cat(parts, dim=1) * self.weights(counted.sum(dim=1))

    def weights(self, token_counts: Tensor) -> Tensor:
        return token_counts.clamp(min=1)


def _without_prompt(mask: Tensor, prompt_length: int) -> Tensor:
    """The library's version branches on the side of the padding, which cannot be exported. Ours is on the right."""
    return mask * (torch.arange(mask.shape[1], device=mask.device) >= prompt_length)


class StaticModel(nn.Module):
    """A table of token vectors, with the few members of a Transformers model that `Encoder` and `Tokens` read."""

    def __init__(self, table: nn.Parameter) -> None:
        super().__init__()
        self.table, self.config = table, transformers.PreTrainedConfig(hidden_size=table.shape[1])

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        """As `StaticEmbedding`, which takes no padding."""
        mask = features["attention_mask"][..., None]
        total = (embedding(features["input_ids"], self.table) * mask).sum(dim=1)
        return features | {"sentence_embedding": total / mask.sum(dim=1)}

    def can_generate(self) -> bool:
        return False

    def num_parameters(self) -> int:
        return self.table.numel()
