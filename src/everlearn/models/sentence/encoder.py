"""A sentence-transformers model as a frozen encoder of texts of any length."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from everlearn import distributed
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import batching, devices, files, hub
from everlearn.models.sentence import onednn
from everlearn.models.sentence.defaults import PINNED_REVISIONS
from everlearn.models.sentence.folder import EncoderFolder
from everlearn.models.sentence.parts import SAMPLE, EncoderParts
from everlearn.models.sentence.pinned import SUPPORTED_COMMITS, load_pinned
from everlearn.models.text_tokenizer import MAX_CHARS_PER_TOKEN, Ids


class SentenceEncoder:
    """Embeds texts as unit vectors. A long text is split into windows of tokens, whose vectors are averaged.

    A text that fits in one window gets the vector that `SentenceTransformer.encode` gives its lowercase form.
    """

    precision = "fp32"
    """Of the vectors that are learned, so that they depend on neither the device nor the batch."""

    def __init__(
        self, name: str, hardware: Hardware, *, revision: str | None = None, expected: str | None = None
    ) -> None:
        """`expected` is the fingerprint that a learner has stored. The caller must compare it with `fingerprint`.

        Here a match proves that the hub's cache held every file that matters, so the hub need not be asked.
        """
        revision = revision or PINNED_REVISIONS.get(name)
        self.name, self.device = name, devices.choose_device(hardware.device)
        parts = self._load_cached_or_download(hardware, revision, expected)
        self.network, self.tokenizer, self.window, self.tokens, self.parameter_count, self.fingerprint = parts
        self.revision = files.loaded_revision(name, revision)
        self._batch_tokens = (hardware.micro_tokens or 1024) * (1 if self.device.type == "cpu" else 16)
        self._dimensions: dict[bool, int] = {}  # by whether the middle layer is included
        self.network.requires_grad_(False).eval().to(self.device)
        self._allows_bf16 = False
        if onednn.is_faster(self.device):
            onednn.convert_linear_layers(self.network)
            # Only for the pinned encoders do the tests show that a bf16 vector is close, and independent of its batch.
            is_pinned = (name, revision) in SUPPORTED_COMMITS
            self._allows_bf16 = is_pinned and devices.choose_dtype(hardware.precision, self.device) == torch.bfloat16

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

    def _load(self, folder: EncoderFolder, hardware: Hardware) -> EncoderParts:
        if (folder.name, folder.revision) in SUPPORTED_COMMITS:
            return load_pinned(folder)
        from everlearn.models.sentence.library import load_with_library

        return load_with_library(folder, hardware)

    def dimensions(self, middle: float) -> int:
        """Return the length of a vector. A non-zero `middle` adds the middle layer, unless the model is static."""
        with_middle = bool(middle)
        if with_middle not in self._dimensions:
            self._dimensions[with_middle] = self._embed(self.windows([SAMPLE], 1)[0], middle).shape[1]
        return self._dimensions[with_middle]

    def windows(self, texts: Sequence[str], max_windows: int) -> list[list[Ids]]:
        """Tokenize each text into at most `max_windows` windows. An empty text still gets one."""
        max_chars = max_windows * self.window * MAX_CHARS_PER_TOKEN
        encodings = self.tokenizer.encode_batch_fast([text[:max_chars] for text in texts])
        return [
            [tuple(window.ids) or (self.tokens.end_id,) for window in [encoding, *encoding.overflowing][:max_windows]]
            for encoding in encodings
        ]

    def vectors(
        self, texts: Sequence[str], middle: float, max_windows: int, bar: Any = None, *, exact: bool = True
    ) -> Tensor:
        """Embed the texts as unit vectors, shape (texts, dimensions), on the CPU.

        `middle` is the weight of the middle layer's mean, which is appended to the model's own vector. `bar` is a
        progress bar that counts texts. All processes must call this together, because they split the work.

        Without `exact`, the products may be in bf16. Such vectors differ between processors, so never store them.
        """
        windows = [
            (text_index, window_index, ids)
            for text_index, text_windows in enumerate(self.windows(texts, max_windows))
            for window_index, ids in enumerate(text_windows)
        ]
        lengths, budget = [len(ids) for *_, ids in windows], self._batch_tokens
        if in_bf16 := self._allows_bf16 and not exact:
            # Padding changes the order of attention's sums, and rounding to bf16 would magnify that difference.
            batches = batching.equal_length_batches(lengths, budget)
        else:
            batches = batching.padded_batches(lengths, budget, batching.pass_overhead(budget, self.device))
        sums = torch.zeros(len(texts), self.dimensions(middle), dtype=torch.float32)
        for batch in batches[distributed.rank() :: distributed.size()]:
            text_indices, window_indices, sequences = zip(*(windows[index] for index in batch), strict=True)
            with onednn.bf16_products(in_bf16):
                sums.index_add_(0, torch.tensor(text_indices), self._embed(sequences, middle).cpu())
            if bar is not None:
                bar.update(window_indices.count(0))
        distributed.add_up([sums])
        return normalize(sums)

    @torch.no_grad()
    def _embed(self, windows: Sequence[Ids], middle: float) -> Tensor:
        ids, mask = batching.pad(windows, self.tokens.pad_id, self.device)
        return self.network(ids, mask.long(), middle)
