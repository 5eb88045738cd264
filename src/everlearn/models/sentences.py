"""A model in sentence-transformers' folder format, with its own pooling, prompt and dense layers."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn.functional import normalize

from everlearn.config import Hardware
from everlearn.data.language import foreign_share
from everlearn.errors import InputError
from everlearn.models import loading
from everlearn.models.encoder import Encoder
from everlearn.models.linear import speed_up

log = logging.getLogger(__name__)

DEFAULT_ENCODER = "sentence-transformers/all-mpnet-base-v2"
SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENGLISH_ENCODERS = (DEFAULT_ENCODER, SMALL_ENCODER, "sentence-transformers/all-MiniLM-L12-v2")
_FOREIGN = 0.1  # share of rows
_LONGEST_WINDOW = 512  # tokens. Attention's cost grows with their square, and a longer text gets several windows
_MOST_CHARACTERS_A_TOKEN = 32
_POOLINGS = {  # by their flag in the older configs, in the order that their vectors are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Network(nn.Module):
    """From windows of tokens to two vectors of length 1: the model's own, and the mean of its middle layer."""

    def __init__(self, model: Any, poolings: Sequence[str], skipped: int, after: nn.Module) -> None:
        super().__init__()
        self.model, self.poolings, self.skipped, self.after = model, poolings, skipped, after

    def forward(self, ids: Tensor, mask: Tensor, middle: float) -> Tensor:
        """(windows, dimensions), each times its count of tokens, so that a text's vector is their normalised sum."""
        out = self.model(input_ids=ids, attention_mask=mask, output_hidden_states=bool(middle))
        places = torch.arange(ids.shape[1], device=ids.device)
        counted = (mask * (places >= self.skipped)).float()[..., None]
        pooled = torch.cat([_pool(name, out.last_hidden_state, counted, places) for name in self.poolings], dim=1)
        parts = [normalize(self.after(pooled))]
        if middle:
            states = out.hidden_states[(len(out.hidden_states) - 1) // 2]
            parts.append(middle * normalize((states * counted).sum(dim=1)))
        return torch.cat(parts, dim=1) * counted.sum(dim=1)


def _pool(name: str, states: Tensor, counted: Tensor, places: Tensor) -> Tensor:
    if name == "cls":
        return states[:, 0]
    if name == "max":
        return states.masked_fill(counted == 0, -1e9).amax(dim=1)
    if name in ("weightedmean", "lasttoken"):
        counted = counted * (places[:, None] + 1)
    if name == "lasttoken":
        counted = (counted == counted.amax(dim=1, keepdim=True)).float()
    total = counted.sum(dim=1).clamp(min=1e-9)
    return (states * counted).sum(dim=1) / (total.sqrt() if name == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return normalize(vectors)


class SentenceEncoder(Encoder):
    """A folder with no modules.json gets the mean of its tokens."""

    def __init__(self, name: str, hardware: Hardware, **more: Any) -> None:
        super().__init__(name, hardware, **more)
        general, tokenizer = self._json("config_sentence_transformers.json"), self.tokens.tokenizer
        prompts = {key.lower(): text for key, text in (general.get("prompts") or {}).items()}
        self.prompt: str = prompts.get((general.get("default_prompt_name") or "classification").lower()) or ""
        longest = self._json("sentence_bert_config.json").get("max_seq_length") or tokenizer.model_max_length
        self.window: int = min(longest, self.positions or longest, _LONGEST_WINDOW)
        self.tokenizer = self._tokenizer()
        self.network = self._network().requires_grad_(False).eval().to(self.device)
        recipe = [self.prompt, self.window, self.network.poolings, self.network.skipped]
        self.fingerprint = hashlib.sha256(json.dumps([loading.fingerprint(self.network), recipe]).encode()).hexdigest()
        speed_up(self.network, self.device)

    def _file(self, name: str) -> str | None:
        return loading.optional_file(self.name, name, self.revision)

    def _json(self, name: str) -> Any:
        try:
            return json.loads(Path(path).read_bytes()) if (path := self._file(name)) else {}
        except ValueError:
            raise InputError(f"The {name} of {self.name} is not valid JSON. Save the model again.") from None

    def _tokenizer(self) -> Tokenizer:
        """It lowers the case, adds the prompt and cuts windows by itself, so an export's does just the same."""
        tokenizer = Tokenizer.from_str(self.tokens.tokenizer.backend_tokenizer.to_str())
        steps = [normalizers.Lowercase(), *([normalizers.Prepend(self.prompt)] if self.prompt else [])]
        tokenizer.normalizer = normalizers.Sequence(steps + ([tokenizer.normalizer] if tokenizer.normalizer else []))
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.window)
        tokenizer.encode_special_tokens = True  # `[SEP]` in a user's text is five characters
        return tokenizer

    def _network(self) -> Network:
        poolings, skipped, after = ["mean"], 0, nn.Sequential()
        for module in self._json("modules.json"):
            kind, path = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                config = self._json(f"{path}/config.json")
                named = config.get("pooling_mode") or [
                    name for flag, name in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
                ]
                poolings = [named] if isinstance(named, str) else list(named)
                if self.prompt and not config.get("include_prompt", True):
                    skipped = len(self.tokens.tokenizer.encode(self.prompt)) - 1
            elif kind == "Dense" and (weights := self._file(f"{path}/model.safetensors")):
                after.extend(_dense(self._json(f"{path}/config.json"), weights))
            elif kind == "Normalize":
                after.append(_Normalize())
            elif kind != "Transformer":
                raise InputError(
                    f"{self.name} has a {kind} module that cannot be read here. Choose an encoder made of a "
                    "Transformer, Pooling, Normalize and Dense layers in safetensors."
                )
        if not poolings or not set(poolings) <= set(_POOLINGS.values()):
            raise InputError(f"{self.name} pools by {poolings}. Choose one of: {', '.join(_POOLINGS.values())}.")
        return Network(self.model, poolings, skipped, after)

    def dimensions(self, middle: float) -> int:
        dense = [layer.out_features for layer in self.network.after.modules() if isinstance(layer, nn.Linear)]
        return (dense[-1] if dense else len(self.network.poolings) * self.width) + self.width * bool(middle)

    def windows(self, texts: Sequence[str], most: int) -> list[list[tuple[int, ...]]]:
        """Each text's first windows of tokens. An empty text has one window too."""
        room = most * self.window * _MOST_CHARACTERS_A_TOKEN
        encodings = self.tokenizer.encode_batch_fast([text[:room] for text in texts])
        return [[tuple(part.ids) or (self.tokens.end,) for part in [one, *one.overflowing][:most]] for one in encodings]

    @torch.no_grad()
    def vectors(self, texts: Sequence[str], middle: float, most: int, bar: Any = None) -> Tensor:
        """(texts, dimensions) on the CPU, each of length 1. All processes call this together."""
        windows = [(row, i, ids) for row, parts in enumerate(self.windows(texts, most)) for i, ids in enumerate(parts)]
        found = torch.zeros(len(texts), self.dimensions(middle), dtype=torch.float32)
        budget = self.micro_tokens * (1 if self.device.type == "cpu" else 16)
        for batch in self.share(self.cut([len(ids) for *_, ids in windows], budget)):
            rows, places, sequences = zip(*(windows[index] for index in batch), strict=True)
            ids, mask = self.pad(sequences)
            found.index_add_(0, torch.tensor(rows), self.network(ids, mask.long(), middle).cpu())
            if bar is not None:
                bar.update(places.count(0))
        self.add_up([found])
        return normalize(found)


def _dense(config: dict[str, Any], weights: str) -> list[nn.Module]:
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True), dtype=torch.float32)
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in load_file(weights).items()})
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in ("Identity", *nn.modules.activation.__all__):
        raise InputError(f"The encoder's Dense layer ends in {name}, which is not in torch.nn. Choose another encoder.")
    return [linear, getattr(nn, name)()]


def default_encoder(texts: Sequence[str] = ()) -> str:
    """For a learner whose first task has these texts."""
    foreign = bool(texts) and foreign_share(texts) > _FOREIGN
    if foreign:
        log.info("Over a tenth of the rows seem not to be English, so the encoder is multilingual. --model chooses.")
    return os.environ.get("EVERLEARN_ENCODER") or (MULTILINGUAL if foreign else DEFAULT_ENCODER)
