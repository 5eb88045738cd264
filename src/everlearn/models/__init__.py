"""Pretrained models: `Generator` is a language model, and `sentence.SentenceEncoder` is an embedding model."""

from everlearn.models.generator import Generator
from everlearn.models.layers import Layer
from everlearn.models.tokens import Row, SoftTargets

__all__ = ["Generator", "Layer", "Row", "SoftTargets"]
