"""Checking a sentence encoder's files, and loading them with sentence-transformers.

Left to itself, that library unpickles weights, fills missing tensors with random values, and uses its defaults for
any file that it cannot download. Each of those is refused here.
"""

import json
import logging
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers

from everlearn.errors import InputError
from everlearn.models import hub, loading

_FIRST_MODULES = ("Transformer", "StaticEmbedding")
_LATER_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_WITH_WEIGHTS = ("StaticEmbedding", "Dense", "LayerNorm")
_WITH_CONFIG = ("Pooling", "Dense", "LayerNorm")
_RARE_TOKENIZER_FILES = ("chat_template.jinja", "added_tokens.json")


class SentenceFolder:
    """The files of an encoder, in a local folder or on the hub."""

    def __init__(self, name: str, revision: str | None, *, reopening: bool) -> None:
        """When `reopening`, a stored fingerprint shows whether a file that is not cached mattered."""
        self.name, self.revision, self._reopening = name, revision, reopening
        self._not_cached: hub.NotCachedError | None = None

    def find(self, *parts: str, rare: bool = False) -> str | None:
        """A file's path, or None if the model has no such file. Offline, a `rare` one is taken to be absent."""
        try:
            return loading.optional_file(self.name, str(PurePosixPath(*parts)), self.revision)
        except hub.NotCachedError as error:
            if error.exists or not (rare or self._reopening):
                raise
            self._not_cached = self._not_cached or (None if rare else error)
            return None

    def json(self, *parts: str) -> Any:
        path = self.find(*parts)
        try:
            return json.loads(Path(path).read_bytes()) if path else {}
        except ValueError:
            file = PurePosixPath(*parts)
            raise InputError(f"The {file} of {self.name} is not valid JSON. Save the model again.") from None

    def refuse_if_incomplete(self) -> None:
        if self._not_cached:
            raise self._not_cached

    def modules(self) -> list[tuple[str, str]]:
        """The full class name and the subfolder of each module. A plain Transformers model has none."""
        try:
            return [(str(module["type"]), str(module["path"])) for module in self.json("modules.json")]
        except (KeyError, TypeError):
            raise InputError(f"The modules.json of {self.name} is damaged. Save the model again.") from None

    def require_safetensors(self, path: str, file: str = "model.safetensors") -> None:
        if not self.find(path, file):
            raise InputError(
                f"{self.name} has no {PurePosixPath(path, file)}. Pickled weights (.bin) are never loaded, because "
                "they can run code. Save the model again with sentence-transformers, which writes safetensors."
            )

    def load(self, trust_remote_code: bool) -> Any:
        """A frozen `SentenceTransformer`, in float32 on the CPU."""
        self._check_modules(trust_remote_code)
        library = sentence_transformers()
        loading.quieten()
        try:
            with hub.for_model(self.name, self.revision), warnings.catch_warnings(action="ignore"):
                model = library.SentenceTransformer(
                    self.name,
                    revision=self.revision,
                    device="cpu",
                    trust_remote_code=trust_remote_code,
                    model_kwargs={"dtype": torch.float32, **loading.SAFE_WEIGHTS},
                    model_card_data=library.SentenceTransformerModelCardData(local_files_only=True),
                )
        except Exception as error:  # a damaged file surfaces as an error of almost any class
            raise loading.explain(self.name, error) from error
        if isinstance(transformer := model.transformers_model, transformers.PreTrainedModel):
            # sentence-transformers drops the loading report, but Transformers marks each tensor that it has read.
            tensors = transformer.named_parameters()
            missing = [key for key, tensor in tensors if not getattr(tensor, "_is_hf_initialized", False)]
            uses_pooler = "pooler_output" in str(getattr(model[0], "modality_config", ""))
            loading.refuse_missing_weights(self.name, transformer, missing, uses_pooler=uses_pooler)
        return model.float().requires_grad_(False).eval()

    def _check_modules(self, trust_remote_code: bool) -> None:
        if not (modules := self.modules()):
            self._check_transformer("")
            return
        self.json("config_sentence_transformers.json")
        for index, (class_name, path) in enumerate(modules):
            kind = class_name.rpartition(".")[2]
            if not class_name.startswith("sentence_transformers."):
                self._require_trust(class_name, trust_remote_code)
            elif kind not in (_LATER_MODULES if index else _FIRST_MODULES):
                raise InputError(
                    f"{self.name} has a {kind} module that everlearn cannot use. Choose an encoder made of a "
                    f"{' or a '.join(_FIRST_MODULES)}, followed by any of: {', '.join(_LATER_MODULES)}."
                )
            if kind == "Transformer":
                self.json(path, "sentence_bert_config.json")
                self._check_transformer(path)
            if kind in _WITH_WEIGHTS:
                self.require_safetensors(path)
            if kind == "Normalize":
                self.find(path, "config.json", rare=True)
            if kind in _WITH_CONFIG:
                # sentence-transformers would replace an untrusted activation function with Tanh.
                activation = self.json(path, "config.json").get("activation_function", "torch.nn.Tanh")
                if not activation.startswith("torch."):
                    self._require_trust(activation, trust_remote_code)

    def _check_transformer(self, path: str) -> None:
        # A fingerprint does not cover the tokenizer's settings, so this file is needed even when reopening.
        loading.optional_file(self.name, str(PurePosixPath(path, "tokenizer_config.json")), self.revision)
        for file in _RARE_TOKENIZER_FILES:
            self.find(path, file, rare=True)
        if self.find(path, "adapter_config.json", rare=True):
            self.require_safetensors(path, "adapter_model.safetensors")

    def _require_trust(self, class_name: str, trust_remote_code: bool) -> None:
        if not trust_remote_code:
            raise InputError(
                f"The model {self.name} runs Python code of its own ({class_name}). "
                "To allow it, pass --trust-remote-code."
            )


def sentence_transformers() -> Any:
    """The library. Importing it takes seconds, so that waits until an encoder is loaded."""
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    with hub.without_kernels():  # it imports PEFT, which may import bitsandbytes
        import sentence_transformers

    return sentence_transformers
