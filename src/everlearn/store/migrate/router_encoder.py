"""How the routers of formats 1 and 2 embed a message: the mean of its first tokens, whatever the encoder's pooling.

This module imports torch, so only code that loads a model may import it.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from everlearn.config import Hardware
from everlearn.data.task import Example
from everlearn.models import files
from everlearn.models.sentence.encoder import SentenceEncoder
from everlearn.models.sentence.folder import EncoderFolder
from everlearn.models.sentence.network import EncoderNetwork
from everlearn.models.sentence.parts import FINGERPRINT_PREFIX, EncoderParts
from everlearn.models.tokens import ExampleTokenizer, Ids
from everlearn.store.migrate.encoder import PlainTransformer, load_plain_encoder

_WINDOW = 256  # tokens


def router_encoder_class(fingerprint: str | None) -> type[SentenceEncoder]:
    """Return the encoder class for a router that stored this fingerprint, or for a new router if it is None."""
    is_current = fingerprint is None or fingerprint.startswith(FINGERPRINT_PREFIX)
    return SentenceEncoder if is_current else MeanPoolingEncoder


class MeanPoolingEncoder(SentenceEncoder):
    """Reads one window of a text, which is tokenized and truncated as a language model's prompt would be."""

    tokens: ExampleTokenizer

    def _load(self, folder: EncoderFolder, hardware: Hardware) -> EncoderParts:
        model, tokenizer = load_plain_encoder(folder, hardware)
        return EncoderParts(
            network=EncoderNetwork([PlainTransformer(model), _SumPooling()], prompt_length=0, dimensions=None),
            tokenizer=getattr(tokenizer, "backend_tokenizer", tokenizer),  # `windows` does not use it
            window=_WINDOW,
            tokens=ExampleTokenizer(tokenizer, model),
            parameter_count=model.num_parameters(),
            fingerprint=files.fingerprint(model.parameters()),
        )

    def windows(self, texts: Sequence[str], max_windows: int) -> list[list[Ids]]:
        return [[self.tokens.encode(Example(text), self.window).query] for text in texts]


class _SumPooling(nn.Module):
    """The network normalises the result, so a sum is as good as a mean."""

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        return {"sentence_embedding": (features["token_embeddings"] * features["attention_mask"][..., None]).sum(dim=1)}
