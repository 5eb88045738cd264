"""Soft prompts as virtual tokens: ids past the end of the embedding table stand for trained vectors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from everlearn.errors import InputError
from everlearn.models import Generator, Row

_LEAST_ROOM = 128  # positions that a soft prompt must leave to the input and its answer


@torch.no_grad()
def embed_queries(backbone: Generator, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The frozen embeddings of each row's query, (rows, tokens, width), and a mask, (rows, tokens, 1)."""
    ids, mask = backbone.pad([row.query for row in rows])
    return backbone.embedding(ids).detach().float(), mask[..., None]


class SoftPrompts:
    """Virtual token number i is embedded as `vectors()[i]`.

    Masks, positions, caches and shared prefixes then need no special case, and a row without virtual
    tokens meets the untouched model. The model's weights, and so a head tied to them, stay as they are.
    """

    def __init__(self, backbone: Generator, vectors: Callable[[], Tensor]) -> None:
        self.backbone, self.vectors = backbone, vectors
        self.first = len(backbone.embedding.weight)
        self.vocabulary = min(self.first, len(backbone.tokens.tokenizer))
        spread = self._embed(torch.arange(0, self.vocabulary, max(1, self.vocabulary // 2048)))
        self.scale = float(spread.square().mean().sqrt())
        """The root mean square of the entries of real tokens' embeddings."""
        self._ids = torch.empty(0)
        # Gemma 4 looks each token up in a second table. There a virtual one is padding, as an image's tokens are.
        for table in backbone.stacks[0].module.modules():
            if table is backbone.embedding or isinstance(table, nn.Embedding) and len(table.weight) == self.first:
                table.register_forward_pre_hook(self._hide)
        backbone.embedding.register_forward_hook(self._fill)

    def fresh(self, *shape: int) -> Tensor:
        """Embeddings of random tokens, (*shape, width). They are drawn on the CPU, like a LoRA's A."""
        return self._embed(torch.randint(self.vocabulary, shape))

    def prepend(self, row: Row, numbers: Iterable[int]) -> Row:
        return replace(row, prompt=(*(self.first + number for number in numbers), *row.prompt))

    def check_room(self, count: int) -> None:
        if (positions := self.backbone.max_positions) and count > positions - _LEAST_ROOM:
            raise InputError(
                f"A soft prompt of {count} vectors leaves too few of this model's {positions} positions for "
                "the text. Create the learner with a smaller --set length=N."
            )

    @torch.no_grad()
    def _embed(self, ids: Tensor) -> Tensor:
        # Through the module and not its table, because Gemma's scales what it looks up.
        return self.backbone.embedding(ids.to(self.backbone.device)).detach().float()

    def _hide(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        self._ids = ids = inputs[0]
        return ids.where(ids < self.first, self.backbone.tokens.pad_id)

    def _fill(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        virtual = self._ids >= self.first
        if not virtual.any():
            return output
        own = nn.functional.embedding((self._ids - self.first).clamp(min=0), self.vectors())
        return torch.where(virtual[..., None], own.to(output.dtype), output)
