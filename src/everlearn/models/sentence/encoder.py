"""A sentence-transformers model as a frozen encoder of texts of any length."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import normalize

from everlearn import distributed
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import batching, hub, loading
from everlearn.models.sentence.defaults import PINNED_REVISIONS, SMALL_ENCODER
from everlearn.models.sentence.folder import EncoderFolder
from everlearn.models.sentence.network import EncoderNetwork, PaddedStaticEmbedding
from everlearn.models.sentence.onednn import use_onednn_if_faster
from everlearn.models.sentence.tokenizer import matching_tokenizer
from everlearn.models.text_tokenizer import MAX_CHARS_PER_TOKEN, Ids, TextTokenizer

ENCODER_RULE = 2
"""The version of the rules for reading an encoder's folder. Learners store it, and `store.migrate` has the old one."""
FINGERPRINT_PREFIX = f"rule-{ENCODER_RULE}:"  # a router stores only the fingerprint, so that records the version too
_SAMPLE = "a test"
_TOLERANCE = 1e-3  # a distance between unit vectors that float32 rounding cannot explain
# The settings of a module that affect its output. Hashing its whole config would depend on the library's version.
_MODULE_SETTINGS = ("pooling_mode", "include_prompt", "use_residual", "module_input_name", "module_output_name")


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


class SentenceEncoder:
    """Embeds texts as unit vectors. A long text is split into windows of tokens, whose vectors are averaged.

    A text that fits in one window gets the vector that `SentenceTransformer.encode` gives its lowercase form.
    """

    precision = "fp32"
    """On every device, so that a vector depends on neither the device nor the batch."""

    def __init__(
        self, name: str, hardware: Hardware, *, revision: str | None = None, expected: str | None = None
    ) -> None:
        """`expected` is the fingerprint that a learner has stored. The caller must compare it with `fingerprint`.

        Here a match proves that the hub's cache held every file that matters, so the hub need not be asked.
        """
        revision = revision or PINNED_REVISIONS.get(name)
        self.name, self.device = name, loading.choose_device(hardware.device)
        parts = self._load_cached_or_download(hardware, revision, expected)
        self.network, self.tokenizer, self.window, self.tokens, self.parameter_count, self.fingerprint = parts
        self.revision = loading.loaded_revision(name, revision)
        self._batch_tokens = (hardware.micro_tokens or 1024) * (1 if self.device.type == "cpu" else 16)
        self._dimensions: dict[bool, int] = {}  # by whether the middle layer is included
        self.network.requires_grad_(False).eval().to(self.device)
        use_onednn_if_faster(self.network, self.device)

    def _load_cached_or_download(self, hardware: Hardware, revision: str | None, expected: str | None) -> EncoderParts:
        if revision and expected:
            # Online, the libraries make a dozen requests even for a cached commit, which takes longer than loading it.
            with hub.offline(), suppress(InputError):
                parts = self._load(EncoderFolder(self.name, revision, reopening=True), hardware)
                if parts.fingerprint == expected:
                    return parts
        folder = EncoderFolder(self.name, revision, reopening=expected is not None)
        try:
            parts = self._load(folder, hardware)
        except InputError:
            folder.raise_if_incomplete()  # an uncached file is the likelier cause
            raise
        if parts.fingerprint != expected:
            folder.raise_if_incomplete()
        return parts

    @torch.no_grad()
    def _load(self, folder: EncoderFolder, hardware: Hardware) -> EncoderParts:
        """Load the folder with sentence-transformers, and check that our tokenizer and network reproduce it."""
        source = folder.load(hardware.trust_remote_code)
        first, *later = source
        model = source.transformers_model
        tokenizer: Any = getattr(source, "tokenizer", None)
        if model is None and isinstance(tokenizer, Tokenizer):  # a static embedding table, such as Model2Vec's
            first, backend = PaddedStaticEmbedding(first.embedding.weight), tokenizer
            tokens, parameter_count, max_positions = _static_text_tokenizer(backend), first.table.numel(), None
        elif model is None or model.config.is_encoder_decoder or not hasattr(tokenizer, "backend_tokenizer"):
            raise not_an_encoder(self.name)
        else:
            backend, tokens = tokenizer.backend_tokenizer, _text_tokenizer(self.name, tokenizer)
            parameter_count, max_positions = model.num_parameters(), loading.max_positions(model)

        prompt = choose_prompt(source.prompts, source.default_prompt_name)
        try:
            features = source.preprocess([_SAMPLE], prompt=prompt or None)
            reference = source(dict(features))["sentence_embedding"][:, : source.truncate_dim]
        except Exception as error:  # such as a folder with no pooling, or a model of images
            message = f"{self.name} gives no vector for a text ({error!r}). Choose another encoder."
            raise InputError(message, argument="model") from error
        tokenizer, window = matching_tokenizer(self.name, source, backend, prompt, max_positions)
        if model is not None:
            model.config.output_hidden_states = True  # or sentence-transformers drops the middle layer
        pools_prompt = all(getattr(module, "include_prompt", True) for module in source)
        network = EncoderNetwork(
            [first, *later],
            prompt_length=0 if pools_prompt else features.get("prompt_length", 0),
            dimensions=source.truncate_dim,
            modality=features.get("modality", "text"),
        )

        ids = torch.tensor([tokenizer.encode(_SAMPLE).ids])
        distance = torch.dist(normalize(network(ids, torch.ones_like(ids), 0)), normalize(reference))
        if not distance < _TOLERANCE:  # also true of NaN
            message = f"everlearn cannot reproduce the vectors of {self.name}. Choose another encoder."
            raise InputError(message, argument="model")
        preprocessing = [ids.tolist(), window, network.prompt_length, source.truncate_dim]
        digest = json_hash([loading.fingerprint(network), preprocessing, [*map(_module_settings, later)]])
        return EncoderParts(network, tokenizer, window, tokens, parameter_count, FINGERPRINT_PREFIX + digest)

    def dimensions(self, middle: float) -> int:
        """Return the length of a vector. A non-zero `middle` adds the middle layer, unless the model is static."""
        with_middle = bool(middle)
        if with_middle not in self._dimensions:
            self._dimensions[with_middle] = self._embed(self.windows([_SAMPLE], 1)[0], middle).shape[1]
        return self._dimensions[with_middle]

    def windows(self, texts: Sequence[str], max_windows: int) -> list[list[Ids]]:
        """Tokenize each text into at most `max_windows` windows. An empty text still gets one."""
        max_chars = max_windows * self.window * MAX_CHARS_PER_TOKEN
        encodings = self.tokenizer.encode_batch_fast([text[:max_chars] for text in texts])
        return [
            [tuple(window.ids) or (self.tokens.end_id,) for window in [encoding, *encoding.overflowing][:max_windows]]
            for encoding in encodings
        ]

    def vectors(self, texts: Sequence[str], middle: float, max_windows: int, bar: Any = None) -> Tensor:
        """Embed the texts as unit vectors, shape (texts, dimensions), on the CPU.

        `middle` is the weight of the middle layer's mean, which is appended to the model's own vector. `bar` is a
        progress bar that counts texts. All processes must call this together, because they split the work.
        """
        windows = [
            (text_index, window_index, ids)
            for text_index, text_windows in enumerate(self.windows(texts, max_windows))
            for window_index, ids in enumerate(text_windows)
        ]
        lengths, budget = [len(ids) for *_, ids in windows], self._batch_tokens
        batches = batching.padded_batches(lengths, budget, batching.pass_overhead(budget, self.device))
        sums = torch.zeros(len(texts), self.dimensions(middle), dtype=torch.float32)
        for batch in batches[distributed.rank() :: distributed.size()]:
            text_indices, window_indices, sequences = zip(*(windows[index] for index in batch), strict=True)
            sums.index_add_(0, torch.tensor(text_indices), self._embed(sequences, middle).cpu())
            if bar is not None:
                bar.update(window_indices.count(0))
        distributed.add_up([sums])
        return normalize(sums)

    @torch.no_grad()
    def _embed(self, windows: Sequence[Ids], middle: float) -> Tensor:
        ids, mask = batching.pad(windows, self.tokens.pad_id, self.device)
        return self.network(ids, mask.long(), middle)


def _text_tokenizer(name: str, tokenizer: Any) -> TextTokenizer:
    # For a folder with no tokenizer files, Transformers makes a tokenizer that knows only the special tokens.
    if set(tokenizer.encode("a b", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise loading.no_tokenizer(name)
    tokens = TextTokenizer(tokenizer)
    if tokenizer.pad_token is None:  # sentence-transformers needs one
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(tokens.pad_id)
    return tokens


def _static_text_tokenizer(backend: Tokenizer) -> TextTokenizer:
    # A static model has no end or padding token. Padding is masked, so any token will do.
    special = {"eos_token": backend.id_to_token(0), "unk_token": getattr(backend.model, "unk_token", None)}
    return TextTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special))


def _module_settings(module: Any) -> list[Any]:
    activation = getattr(module, "activation_function", None)
    return [type(module).__name__, type(activation).__name__, *(getattr(module, key, None) for key in _MODULE_SETTINGS)]


def not_an_encoder(name: str) -> InputError:
    return InputError(f"{name} is not a sentence encoder. Choose one such as {SMALL_ENCODER}.", argument="model")


def choose_prompt(prompts: Mapping[str, str], default_name: str | None) -> str:
    """Return the model's default prompt or, if it names none, its prompt for classification."""
    by_name = {name.lower(): text for name, text in prompts.items()}
    return by_name.get((default_name or "classification").lower()) or ""


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
