"""The pretrained model, with one interface for encoder-decoder and decoder-only models."""

from everlearn.models.encoder import Encoder
from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row

__all__ = ["Encoder", "Generator", "Layer", "Row"]
