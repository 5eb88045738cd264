"""A frozen sentence encoder: a text's mean token, scaled to length 1."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

from everlearn import distributed
from everlearn.errors import InputError
from everlearn.models import batching, loading

_WINDOW = 256  # tokens
_BATCH_TOKENS = 4096


class Encoder:
    def __init__(self, name: str, revision: str | None, device: torch.device, expected: str | None = None) -> None:
        """`expected` is the fingerprint of the encoder that a router was fitted on."""
        loading.quiet()
        source = {"revision": revision, "trust_remote_code": False}
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
            # In float32 anywhere, so that a route depends on neither the device nor the batch.
            model = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, use_kernels=False, **source
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().split("\n")[0][:160]
            raise InputError(
                f"The router's encoder {name} could not be loaded. Check its name and your connection. ({reason})"
            ) from error
        if model.config.is_encoder_decoder:
            raise InputError(f"{name} is not a sentence encoder. Give one such as all-MiniLM-L6-v2, or none.")
        self.name, self.device = name, device
        self.revision = None if Path(name).is_dir() else loading.commit(name, revision)
        self.fingerprint = loading.fingerprint(model)
        if expected not in (None, self.fingerprint):
            raise InputError(f"{name} is no longer the encoder that this router was fitted on. Put that one back.")
        self.model = model.requires_grad_(False).eval().to(device)

    def cannot_read(self, text: str) -> bool:
        if text.isascii():
            return False
        ids = self._ids([text])[0]
        return ids.count(self.tokenizer.unk_token_id) > (len(ids) - 2) / 3

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, width), on the CPU. All processes call this together, and each gets them all."""
        ids = self._ids(texts)
        found = torch.zeros(len(ids), self.model.config.hidden_size, dtype=torch.float32)
        for batch in batching.cut([*map(len, ids)], _BATCH_TOKENS, _BATCH_TOKENS // 16)[
            distributed.rank() :: distributed.size()
        ]:
            padded, mask = batching.pad([ids[index] for index in batch], self.tokenizer.pad_token_id or 0, self.device)
            states = self.model(input_ids=padded, attention_mask=mask.long()).last_hidden_state
            found[batch] = torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1)).cpu()
        distributed.add_up([found])
        return found

    def _ids(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        limits = {"truncation": True, "max_length": min(_WINDOW, self.tokenizer.model_max_length)}
        clipped = [text[: 32 * _WINDOW] for text in texts]
        return [*map(tuple, self.tokenizer(clipped, split_special_tokens=True, **limits)["input_ids"])] if texts else []
