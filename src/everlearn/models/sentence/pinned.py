"""Loading the encoders in `PINNED_REVISIONS` without Transformers or sentence-transformers.

Importing those takes several times as long as everything else that a classifier does to answer one text. The files of
a pinned commit never change, so a test can show that `library.py` gives the same tokens, vectors and fingerprint.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from safetensors.torch import load_file
from tokenizers import Tokenizer

from everlearn.errors import InputError
from everlearn.models.sentence.bert import BertEncoder
from everlearn.models.sentence.defaults import PINNED_REVISIONS
from everlearn.models.sentence.folder import EncoderFolder
from everlearn.models.sentence.network import EncoderNetwork
from everlearn.models.sentence.parts import EncoderParts, encoder_fingerprint
from everlearn.models.sentence.tokenizer import window_tokenizer
from everlearn.models.text_tokenizer import TextTokenizer

SUPPORTED_COMMITS = frozenset(PINNED_REVISIONS.items())
_MEAN_POOLING = {"type": "Pooling", "pooling_mode": "mean", "include_prompt": True}


def load_pinned(folder: EncoderFolder) -> EncoderParts:
    try:
        tensors, source = (
            load_file(folder.require("model.safetensors")),
            Tokenizer.from_file(folder.require("tokenizer.json")),
        )
    except InputError:
        raise
    except Exception as error:  # the tokenizers library raises a plain Exception
        raise InputError(
            f"The cached copy of {folder.name} is damaged ({error}). Delete it with `hf cache rm model/{folder.name}`."
        ) from error
    config, special_tokens, settings = (
        folder.read_json(file, required=True)
        for file in ("config.json", "tokenizer_config.json", "sentence_bert_config.json")
    )
    network = EncoderNetwork([BertEncoder(config, tensors)], prompt_length=0, dimensions=None)
    window, weights = settings["max_seq_length"], [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    tokenizer = window_tokenizer(source, "", window)
    return EncoderParts(
        network=network,
        tokenizer=tokenizer,
        window=window,
        tokens=TextTokenizer(_PlainTokenizer(source, special_tokens)),
        parameter_count=sum(weight.numel() for weight in weights),
        fingerprint=encoder_fingerprint(weights, network, tokenizer, window, [_MEAN_POOLING]),
    )


class _PlainTokenizer:
    """The part of a Transformers tokenizer's interface that `TextTokenizer` uses."""

    def __init__(self, backend: Tokenizer, config: Mapping[str, Any]) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self._backend, self.get_vocab = backend, backend.get_vocab
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.unk_token_id, self.eos_token_id, self.sep_token_id, self.pad_token_id = (
            backend.token_to_id(config.get(f"{name}_token", "")) for name in ("unk", "eos", "sep", "pad")
        )

    def encode(self, text: str, **_: Any) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int], **_: Any) -> str:
        return self._backend.decode(ids, skip_special_tokens=True)
