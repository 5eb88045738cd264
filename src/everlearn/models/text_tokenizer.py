"""Tokenizing users' text so that it can never produce a special token."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

Ids = tuple[int, ...]
MAX_CHARS_PER_TOKEN = 32
"""An upper bound, used to slice a huge text before it is tokenized."""
_READABILITY_SAMPLE = 2000  # characters


class TextTokenizer:
    """Wraps a Transformers tokenizer, for plain text. Language models and sentence encoders both have one."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special_tokens = {token_id: str(token) for token_id, token in added.items() if token.special}
        self._control_tokens = self._special_tokens.copy()
        self._control_tokens.pop(tokenizer.unk_token_id, None)  # ordinary text may produce the unknown token
        end_ids = (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id)
        self.end_id: int = next((token_id for token_id in end_ids if token_id is not None), 0)

    @property
    def pad_id(self) -> int:
        """The padding token. Padding is masked by position, so any valid id can stand in for a missing one."""
        pad_id = self.tokenizer.pad_token_id
        return self.end_id if pad_id is None else pad_id

    def encode_text(self, text: str) -> Ids:
        """Tokenize text without special tokens: `</s>` in it is four characters, not the end token."""
        ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        if self._control_tokens.keys().isdisjoint(ids):
            return tuple(ids)
        return tuple(piece for token_id in ids for piece in self._spell_out(token_id))

    def _spell_out(self, token_id: int) -> Sequence[int]:
        """Replace a control token with the tokens of its text, cut in two so that it cannot match the token again.

        `split_special_tokens` is not enough on T5, whose ordinary vocabulary also contains the control tokens.
        """
        text = self._control_tokens.get(token_id)
        if text is None or len(text) < 2:
            return [token_id]
        return self.encode_text(text[0]) + self.encode_text(text[1:])

    def decode(self, ids: Sequence[int]) -> str:
        """Convert ids to text, leaving out special tokens."""
        return self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def cannot_read(self, text: str) -> bool:
        """Return whether over a third of the text's letters become the unknown token, as Chinese does on T5."""
        if text.isascii():
            return False
        sample = text[:_READABILITY_SAMPLE]
        ids = self.encode_text(sample)
        if self.tokenizer.unk_token_id not in ids:
            return False
        return sum(map(str.isalpha, self.decode(ids))) < 2 / 3 * sum(map(str.isalpha, sample))

    def fingerprint(self) -> str:
        """Hash the vocabulary, so that a learner can detect that it has changed."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()
