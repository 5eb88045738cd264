"""The encoders that are used when the user names none."""

import logging
import os
from collections.abc import Sequence

from everlearn.caller import argument
from everlearn.data.language import needs_multilingual

log = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/all-mpnet-base-v2"
SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENGLISH_ENCODERS = (DEFAULT_ENCODER, SMALL_ENCODER, "sentence-transformers/all-MiniLM-L12-v2")
PINNED_REVISIONS = {
    DEFAULT_ENCODER: "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    SMALL_ENCODER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}


def default_encoder(texts: Sequence[str] = ()) -> str:
    """Choose the encoder for a new classifier from the language of its first task's texts."""
    if name := os.environ.get("EVERLEARN_ENCODER"):
        return name
    if needs_multilingual(texts):
        log.info(
            "Over a tenth of the rows seem not to be English, so the encoder is multilingual. Use %s to change it.",
            argument("model"),
        )
        return MULTILINGUAL
    return DEFAULT_ENCODER
