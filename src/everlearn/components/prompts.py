"""Soft prompts as virtual tokens: ids past the end of the embedding table stand for trained vectors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from everlearn.caller import method_option
from everlearn.errors import InputError
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row

_MIN_TEXT_POSITIONS = 128  # positions that a soft prompt must leave to the input and its answer
_EMBEDDING_BATCH_SIZE = 64


@torch.no_grad()
def embed_queries(backbone: Generator, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """Return the frozen embeddings of each row's query, (rows, tokens, width), and their mask, (rows, tokens, 1)."""
    ids, mask = backbone.pad([row.query for row in rows])
    return backbone.embedding(ids).detach().float(), mask[..., None]


def embed_queries_in_batches(backbone: Generator, rows: Sequence[Row]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `embed_queries` for a few rows at a time, so that a whole task's embeddings are never in memory."""
    for start in range(0, len(rows), _EMBEDDING_BATCH_SIZE):
        yield embed_queries(backbone, rows[start : start + _EMBEDDING_BATCH_SIZE])


class SoftPrompts:
    """Hooks a model's embedding layer so that virtual token i is embedded as `vectors()[i]`.

    Because a virtual token is an ordinary id, masks, positions, caches and shared prefixes need no special case.
    Rows without virtual tokens are unaffected, and neither the embedding table nor a head tied to it is changed.
    """

    def __init__(self, backbone: Generator, vectors: Callable[[], Tensor]) -> None:
        self.backbone, self.vectors = backbone, vectors
        self.first_virtual_id = len(backbone.embedding.weight)
        self.vocabulary_size = min(self.first_virtual_id, len(backbone.tokens.tokenizer))
        sample = self._embed(torch.arange(0, self.vocabulary_size, max(1, self.vocabulary_size // 2048)))
        self.scale = float(sample.square().mean().sqrt())
        """The root mean square of the entries of real tokens' embeddings."""
        self._ids = torch.empty(0)  # of the current lookup, passed from the pre-hook to the hook
        # Gemma 4 also looks each token up in a second table, where virtual tokens count as padding, like image tokens.
        for module in backbone.stacks[0].module.modules():
            is_token_table = isinstance(module, nn.Embedding) and len(module.weight) == self.first_virtual_id
            if module is backbone.embedding or is_token_table:
                module.register_forward_pre_hook(self._replace_with_padding)
        backbone.embedding.register_forward_hook(self._insert_vectors)

    def random_embeddings(self, *shape: int) -> Tensor:
        """Return the embeddings of random tokens, (*shape, width). A seed picks the same tokens on any device."""
        return self._embed(torch.randint(self.vocabulary_size, shape))

    def prepend(self, row: Row, indices: Iterable[int]) -> Row:
        """Return the row with virtual tokens before its prompt. `indices` are rows of `vectors()`."""
        return replace(row, prompt=(*(self.first_virtual_id + index for index in indices), *row.prompt))

    def check_length(self, length: int) -> None:
        """Raise an error if a soft prompt of this length would leave too few positions for the text."""
        positions = self.backbone.max_positions
        if positions and length > positions - _MIN_TEXT_POSITIONS:
            raise InputError(
                f"A soft prompt of {length} vectors leaves too few of this model's {positions} positions for "
                f"the text. Create the learner with a smaller value for {method_option('length')}.",
                argument="options",
            )

    @torch.no_grad()
    def _embed(self, ids: Tensor) -> Tensor:
        # Call the module instead of indexing its weight, because Gemma's embedding layer scales its output.
        return self.backbone.embedding(ids.to(self.backbone.device)).detach().float()

    def _replace_with_padding(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        self._ids = ids = inputs[0]
        return ids.where(ids < self.first_virtual_id, self.backbone.tokens.pad_id)

    def _insert_vectors(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        is_virtual = self._ids >= self.first_virtual_id
        if not is_virtual.any():
            return output
        vectors = nn.functional.embedding((self._ids - self.first_virtual_id).clamp(min=0), self.vectors())
        return torch.where(is_virtual[..., None], vectors.to(output.dtype), output)
