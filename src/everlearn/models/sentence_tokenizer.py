"""A standalone tokenizer that cuts a text into the windows that a sentence encoder reads.

sentence-transformers adds a prompt, a chat template and special tokens in Python, and drops whatever does not fit
in one window. Here the same tokens are put around every window by the tokenizer itself, so that an ONNX export can
use it too, and so that a user's text cannot spell a special token.
"""

import string
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from tokenizers import Tokenizer, normalizers, processors

from everlearn.errors import InputError

LONGEST_WINDOW = 512  # tokens. Attention's cost grows with their square, and a longer text gets several windows
# Varied first and last characters show which tokens of a prompt stay the same whatever text follows.
_SAMPLES = ["a", *(f"{letter}e 4 i{letter}" for letter in string.ascii_lowercase), "7 days", "(ok) 9"]


def window_tokenizer(source: Tokenizer, prefix: str, window: int | None) -> Tokenizer:
    """A copy that lowers the case of a text, puts `prefix` before it, and cuts it into windows."""
    tokenizer = Tokenizer.from_str(source.to_str())
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # `[SEP]` in a user's text is five characters
    _set_prefix(tokenizer, source, prefix)
    tokenizer.enable_truncation(window) if window else tokenizer.no_truncation()
    return tokenizer


def matching_tokenizer(
    name: str, model: Any, source: Tokenizer, prompt: str, positions: int | None
) -> tuple[Tokenizer, int]:
    """A window tokenizer that gives a short text the same ids as `model.preprocess`, and its window in tokens."""
    (longest,) = _preprocessed(model, ["a b " * LONGEST_WINDOW], prompt)
    window = min(len(longest), LONGEST_WINDOW, positions if positions and positions > 0 else LONGEST_WINDOW)
    expected = _preprocessed(model, _SAMPLES, prompt)
    shared_start: Any = commonprefix(expected)
    closing: Any = commonprefix([ids[::-1] for ids in expected])[::-1]
    tokenizer, first = window_tokenizer(source, "", None), expected[0]
    # The end of a prompt, such as its last space, may merge with the text. That part is added as text, not as ids.
    for length in range(len(shared_start), -1, -1):
        opening, rest = first[:length], first[length : len(first) - len(closing)]
        _set_prefix(tokenizer, source, source.decode(rest, skip_special_tokens=False).removesuffix(_SAMPLES[0]))
        _set_frame(tokenizer, opening, closing)
        if length + len(closing) < window:
            tokenizer.enable_truncation(window)
            if [encoding.ids for encoding in tokenizer.encode_batch_fast(_SAMPLES)] == expected:
                return tokenizer, window
    raise InputError(f"{name} prepares its input in a way that everlearn cannot reproduce. Choose another encoder.")


def _preprocessed(model: Any, texts: list[str], prompt: str) -> list[list[int]]:
    features = model.preprocess(texts, prompt=prompt or None)
    if "offsets" in features:  # a static model joins all the texts' ids
        return [ids.tolist() for ids in features["input_ids"].tensor_split(features["offsets"][1:])]
    rows = zip(features["input_ids"], features["attention_mask"], strict=True)
    return [ids[mask.bool()].tolist() for ids, mask in rows]


def _set_prefix(tokenizer: Tokenizer, source: Tokenizer, prefix: str) -> None:
    steps = [normalizers.Lowercase(), *([normalizers.Prepend(prefix)] if prefix else [])]
    tokenizer.normalizer = normalizers.Sequence(steps + ([source.normalizer] if source.normalizer else []))


def _set_frame(tokenizer: Tokenizer, opening: Sequence[int], closing: Sequence[int]) -> None:
    parts = [
        {"id": part, "ids": list(ids), "tokens": [tokenizer.id_to_token(token) for token in ids]}
        for part, ids in {"opening": opening, "closing": closing}.items()
    ]
    tokenizer.post_processor = processors.TemplateProcessing(single="opening $A closing", special_tokens=parts)
