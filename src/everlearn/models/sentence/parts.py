"""What a sentence encoder consists of, however it was loaded, and the fingerprint that identifies it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from torch import Tensor

from everlearn.models import files
from everlearn.models.sentence.network import EncoderNetwork
from everlearn.models.text_tokenizer import TextTokenizer
from everlearn.store.files import sha256_of_json

ENCODER_RULE = 2
"""The version of the rules for reading an encoder's folder. Learners store it, and `store.migrate` has the old one."""
FINGERPRINT_PREFIX = f"rule-{ENCODER_RULE}:"  # a router stores only the fingerprint, so that records the version too
SAMPLE = "a test"


class EncoderParts(NamedTuple):
    """The result of reading an encoder's folder."""

    network: EncoderNetwork
    tokenizer: Tokenizer
    """Lowercases, adds the prompt and splits into windows by itself, so an ONNX export can use it unchanged."""
    window: int
    """The most tokens that the network reads at once."""
    tokens: TextTokenizer
    """The model's original tokenizer."""
    parameter_count: int
    fingerprint: str
    """A hash of the weights and of every setting that affects the vectors."""


def encoder_fingerprint(
    weights: Iterable[Tensor],
    network: EncoderNetwork,
    tokenizer: Tokenizer,
    window: int,
    modules: Sequence[Mapping[str, Any]],
) -> str:
    """`modules` has the settings of each module after the first."""
    preprocessing = [tokenizer.encode(SAMPLE).ids, window, network.prompt_length, network.dimensions]
    settings = [dict(sorted(module.items())) for module in modules]
    return FINGERPRINT_PREFIX + sha256_of_json([files.fingerprint(weights), preprocessing, settings])
