"""Generating text from a `Generator`, with continuous batching and optional label or schema constraints."""

from everlearn.models.decoding.engine import Engine, generate
from everlearn.models.decoding.sequence import Decoding, Generated, LabelTree, SequenceState

__all__ = ["Decoding", "Engine", "Generated", "LabelTree", "SequenceState", "generate"]
