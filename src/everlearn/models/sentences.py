"""A sentence-transformers model as a frozen encoder of texts of any length."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import normalize

from everlearn.config import Hardware
from everlearn.data.language import needs_multilingual
from everlearn.errors import InputError
from everlearn.models import loading
from everlearn.models.encoder import Encoder
from everlearn.models.linear import speed_up
from everlearn.models.sentence_folder import SentenceFolder
from everlearn.models.sentence_network import Network, StaticModel
from everlearn.models.sentence_tokenizer import matching_tokenizer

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
ENCODER_RULE = 2
FINGERPRINT_PREFIX = f"rule-{ENCODER_RULE}:"  # by which a stored router says how its encoder was read
_MOST_CHARACTERS_A_TOKEN = 32
_SAMPLE = "a test"
_ROUNDING = 1e-3  # between two vectors of length 1: more than float32 can explain
# The settings of a module that change its output. Its whole config would change with the library's version.
_SETTINGS = ("pooling_mode", "include_prompt", "use_residual", "module_input_name", "module_output_name")


class SentenceEncoder(Encoder):
    """A text that fits in one window gets the vector that `SentenceTransformer.encode` gives it in lower case."""

    tokenizer: Tokenizer
    """It lowers the case, adds the prompt and cuts windows by itself, so an export's does just the same."""
    window: int
    network: Network

    def __init__(
        self, name: str, hardware: Hardware, *, revision: str | None = None, expected: str | None = None, **more: Any
    ) -> None:
        """`expected` is the fingerprint that a learner has stored, which the caller compares."""
        revision = revision or PINNED_REVISIONS.get(name)
        self.folder = SentenceFolder(name, revision, reopening=expected is not None)
        self._dimensions: dict[bool, int] = {}
        try:
            super().__init__(name, hardware, revision=revision, **more)
            self._assemble()
        except InputError:
            self.folder.refuse_if_incomplete()
            raise
        if self.fingerprint != expected:
            self.folder.refuse_if_incomplete()
        speed_up(self.network.requires_grad_(False).eval().to(self.device), self.device)

    def _load(self, hardware: Hardware, revision: str | None, **weights: bool) -> tuple[torch.dtype, Any, Any]:
        self._source = self.folder.load(hardware.trust_remote_code)
        model, tokenizer = self._source.transformers_model, getattr(self._source, "tokenizer", None)
        if model is None and isinstance(tokenizer, Tokenizer):
            # Padding is masked, so any token will do for it.
            special = {"eos_token": tokenizer.id_to_token(0), "unk_token": getattr(tokenizer.model, "unk_token", None)}
            wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
            return torch.float32, StaticModel(self._source[0].embedding.weight), wrapped
        if model is None or model.config.is_encoder_decoder or not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"{self.name} is not a sentence encoder. Give one such as {SMALL_ENCODER}.")
        loading.require_tokenizer(self.name, tokenizer)
        return torch.float32, model, tokenizer

    @torch.no_grad()
    def _assemble(self) -> None:
        """Set the tokenizer, the window, the network and the fingerprint."""
        source, tokenizer = self._source, self.tokens.tokenizer
        static = isinstance(self.model, StaticModel)
        if tokenizer.pad_token is None:  # sentence-transformers needs one
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.tokens.pad)
        prompt = choose_prompt(source.prompts, source.default_prompt_name)
        try:
            features = source.preprocess([_SAMPLE], prompt=prompt or None)
            reference = source(dict(features))["sentence_embedding"][:, : source.truncate_dim]
        except Exception as error:  # such as a folder with no pooling, or a model of images
            raise InputError(f"{self.name} gives no vector for a text ({error!r}). Choose another encoder.") from error
        backend = source.tokenizer if static else tokenizer.backend_tokenizer
        self.tokenizer, self.window = matching_tokenizer(self.name, source, backend, prompt, self.positions)
        pools_prompt = all(getattr(module, "include_prompt", True) for module in source)
        self.model.config.output_hidden_states = True  # or sentence-transformers drops the middle layer
        self.network = Network(
            [self.model if static else source[0], *list(source)[1:]],
            prompt_length=0 if pools_prompt else features.get("prompt_length", 0),
            dimensions=source.truncate_dim,
            modality=features.get("modality", "text"),
        )
        ids = torch.tensor([self.tokenizer.encode(_SAMPLE).ids])
        if not torch.dist(normalize(self.network(ids, torch.ones_like(ids), 0)), normalize(reference)) < _ROUNDING:
            raise InputError(f"everlearn cannot reproduce the vectors of {self.name}. Choose another encoder.")
        recipe = [ids.tolist(), self.window, self.network.prompt_length, source.truncate_dim]
        modules = [_settings(module) for module in list(source)[1:]]
        self.fingerprint = FINGERPRINT_PREFIX + hash_of([loading.fingerprint(self.network), recipe, modules])

    @torch.no_grad()
    def dimensions(self, middle: float) -> int:
        """The length of a vector. A static model has no middle layer to add."""
        if bool(middle) not in self._dimensions:
            ids, mask = self.pad(self.windows([_SAMPLE], 1)[0])
            self._dimensions[bool(middle)] = self.network(ids, mask.long(), middle).shape[1]
        return self._dimensions[bool(middle)]

    def windows(self, texts: Sequence[str], most: int) -> list[list[tuple[int, ...]]]:
        """Each text's first windows of tokens. An empty text has one window too."""
        room = most * self.window * _MOST_CHARACTERS_A_TOKEN
        encodings = self.tokenizer.encode_batch_fast([text[:room] for text in texts])
        each = ([first, *first.overflowing][:most] for first in encodings)
        return [[tuple(part.ids) or (self.tokens.end,) for part in parts] for parts in each]

    @torch.no_grad()
    def vectors(self, texts: Sequence[str], middle: float, most: int, bar: Any = None) -> Tensor:
        """(texts, dimensions) on the CPU, each of length 1. All processes call this together."""
        windows = [(row, i, ids) for row, parts in enumerate(self.windows(texts, most)) for i, ids in enumerate(parts)]
        vectors = torch.zeros(len(texts), self.dimensions(middle), dtype=torch.float32)
        budget = self.micro_tokens * (1 if self.device.type == "cpu" else 16)
        for batch in self.share(self.cut([len(ids) for *_, ids in windows], budget)):
            rows, places, sequences = zip(*(windows[index] for index in batch), strict=True)
            ids, mask = self.pad(sequences)
            vectors.index_add_(0, torch.tensor(rows), self.network(ids, mask.long(), middle).cpu())
            if bar is not None:
                bar.update(places.count(0))
        self.add_up([vectors])
        return normalize(vectors)


def choose_prompt(prompts: Mapping[str, str], default_name: str | None) -> str:
    """The model's default prompt or, if it names none, its prompt for classification."""
    by_name = {name.lower(): text for name, text in prompts.items()}
    return by_name.get((default_name or "classification").lower()) or ""


def hash_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _settings(module: Any) -> list[Any]:
    activation = getattr(module, "activation_function", None)
    return [type(module).__name__, type(activation).__name__, *(getattr(module, key, None) for key in _SETTINGS)]


def default_encoder(texts: Sequence[str] = ()) -> str:
    """For a learner whose first task has these texts."""
    foreign = needs_multilingual(texts)
    if foreign:
        log.info("Over a tenth of the rows seem not to be English, so the encoder is multilingual. --model chooses.")
    return os.environ.get("EVERLEARN_ENCODER") or (MULTILINGUAL if foreign else DEFAULT_ENCODER)
