"""Sentence encoders, which turn texts into vectors for classifiers and routers. Nothing here generates text."""

from everlearn.models.sentence.defaults import (
    DEFAULT_ENCODER,
    ENGLISH_ENCODERS,
    MULTILINGUAL,
    PINNED_REVISIONS,
    SMALL_ENCODER,
    default_encoder,
)
from everlearn.models.sentence.encoder import SentenceEncoder
from everlearn.models.sentence.parts import ENCODER_RULE

__all__ = [
    "DEFAULT_ENCODER",
    "ENCODER_RULE",
    "ENGLISH_ENCODERS",
    "MULTILINGUAL",
    "PINNED_REVISIONS",
    "SMALL_ENCODER",
    "SentenceEncoder",
    "default_encoder",
]
