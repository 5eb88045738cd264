"""A standalone tokenizer that splits a text into the windows that a sentence encoder reads.

sentence-transformers adds a prompt, a chat template and special tokens in Python, and drops whatever does not fit
in one window. Here the tokenizer itself puts the same tokens around every window, so that an ONNX export can use it
too, and so that a user's text cannot spell a special token.
"""

import string
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from tokenizers import Tokenizer, normalizers, processors

from everlearn.errors import InputError

MAX_WINDOW = 512  # tokens. Attention's cost is quadratic in the length, so a longer text gets several windows
# Varied first and last characters show which tokens of a prompt stay the same whatever text follows.
_SAMPLES = ["a", *(f"{letter}e 4 i{letter}" for letter in string.ascii_lowercase), "7 days", "(ok) 9"]


def window_tokenizer(source: Tokenizer, prefix: str, window: int | None) -> Tokenizer:
    """Return a copy of `source` that lowercases a text, puts `prefix` before it, and splits it into windows."""
    tokenizer = Tokenizer.from_str(source.to_str())
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # `[SEP]` in a user's text is five characters
    _set_prefix(tokenizer, source, prefix)
    if window:
        tokenizer.enable_truncation(window)
    else:
        tokenizer.no_truncation()
    return tokenizer


def matching_tokenizer(
    name: str, model: Any, source: Tokenizer, prompt: str, max_positions: int | None
) -> tuple[Tokenizer, int]:
    """Build a window tokenizer that gives a short text the same ids as `model.preprocess`. Also return the window.

    The tokens that go before and after a text are inferred from what the model does with sample texts.
    """
    (longest,) = _reference_ids(model, ["a b " * MAX_WINDOW], prompt)
    window = min(len(longest), MAX_WINDOW)
    if max_positions and max_positions > 0:
        window = min(window, max_positions)
    expected = _reference_ids(model, _SAMPLES, prompt)
    shared_start: Any = commonprefix(expected)
    closing: Any = commonprefix([ids[::-1] for ids in expected])[::-1]
    tokenizer, first_sample = window_tokenizer(source, "", None), expected[0]
    # The end of a prompt, such as its last space, may merge with the text. That part is added as text, not as ids.
    for length in range(len(shared_start), -1, -1):
        opening, rest = first_sample[:length], first_sample[length : len(first_sample) - len(closing)]
        _set_prefix(tokenizer, source, source.decode(rest, skip_special_tokens=False).removesuffix(_SAMPLES[0]))
        _set_frame(tokenizer, opening, closing)
        if length + len(closing) < window:
            tokenizer.enable_truncation(window)
            if [encoding.ids for encoding in tokenizer.encode_batch_fast(_SAMPLES)] == expected:
                return tokenizer, window
    message = f"{name} prepares its input in a way that everlearn cannot reproduce. Choose another encoder."
    raise InputError(message, argument="model")


def _reference_ids(model: Any, texts: list[str], prompt: str) -> list[list[int]]:
    """Return the ids that sentence-transformers gives each text, without padding."""
    features = model.preprocess(texts, prompt=prompt or None)
    if "offsets" in features:  # a static model joins all the texts' ids
        return [ids.tolist() for ids in features["input_ids"].tensor_split(features["offsets"][1:])]
    rows = zip(features["input_ids"], features["attention_mask"], strict=True)
    return [ids[mask.bool()].tolist() for ids, mask in rows]


def _set_prefix(tokenizer: Tokenizer, source: Tokenizer, prefix: str) -> None:
    steps: list[Any] = [normalizers.Lowercase()]
    if prefix:
        steps.append(normalizers.Prepend(prefix))
    if source.normalizer:
        steps.append(source.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)


def _set_frame(tokenizer: Tokenizer, opening: Sequence[int], closing: Sequence[int]) -> None:
    """Make the tokenizer put these ids before and after every window."""
    parts = [
        {"id": part, "ids": list(ids), "tokens": [tokenizer.id_to_token(token) for token in ids]}
        for part, ids in {"opening": opening, "closing": closing}.items()
    ]
    tokenizer.post_processor = processors.TemplateProcessing(single="opening $A closing", special_tokens=parts)
