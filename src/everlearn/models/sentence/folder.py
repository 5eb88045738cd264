"""Finding and checking a sentence encoder's files.

By default, sentence-transformers unpickles weights, and uses its defaults for any file that it cannot download.
Both are errors here.
"""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from everlearn.errors import InputError
from everlearn.models import files, hub

_FIRST_MODULES = ("Transformer", "StaticEmbedding")
_LATER_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_WITH_WEIGHTS = ("StaticEmbedding", "Dense", "LayerNorm")
_WITH_CONFIG = ("Pooling", "Dense", "LayerNorm")
_RARE_TOKENIZER_FILES = ("chat_template.jinja", "added_tokens.json")


class EncoderFolder:
    """The files of an encoder, in a local folder or on the hub."""

    def __init__(self, name: str, revision: str | None, *, reopening: bool) -> None:
        """When `reopening` a learner offline, an uncached file that may not exist is treated as absent.

        The stored fingerprint then shows whether that was right. If it was not, call `raise_if_incomplete`.
        """
        self.name, self.revision, self._reopening = name, revision, reopening
        self._not_cached: hub.NotCachedError | None = None

    def find(self, *parts: str, rare: bool = False) -> str | None:
        """Return a file's path, or None if the model has no such file. Offline, a `rare` file is assumed absent."""
        try:
            return files.optional_file(self.name, str(PurePosixPath(*parts)), self.revision)
        except hub.NotCachedError as error:
            if error.exists or not (rare or self._reopening):
                raise
            if not rare and self._not_cached is None:
                self._not_cached = error
            return None

    def require(self, *parts: str) -> str:
        """Return the path of a file that the model is known to have."""
        if path := self.find(*parts):
            return path
        raise hub.NotCachedError(self.name, str(PurePosixPath(*parts)), exists=True)

    def read_json(self, *parts: str, required: bool = False) -> Any:
        """Parse one of the model's JSON files. An absent file gives an empty dict, unless it is `required`."""
        path = self.require(*parts) if required else self.find(*parts)
        try:
            return json.loads(Path(path).read_bytes()) if path else {}
        except ValueError:
            file = PurePosixPath(*parts)
            raise InputError(f"The {file} of {self.name} is not valid JSON. Save the model again.", path=path) from None

    def raise_if_incomplete(self) -> None:
        """Raise `NotCachedError` for the first file that was assumed absent because of `reopening`."""
        if self._not_cached:
            raise self._not_cached

    def modules(self) -> list[tuple[str, str]]:
        """List the full class name and the subfolder of each module. A plain Transformers model has none."""
        try:
            return [(str(module["type"]), str(module["path"])) for module in self.read_json("modules.json")]
        except (KeyError, TypeError):
            raise InputError(f"The modules.json of {self.name} is damaged. Save the model again.") from None

    def require_safetensors(self, path: str, file: str = "model.safetensors") -> None:
        if not self.find(path, file):
            raise InputError(
                f"{self.name} has no {PurePosixPath(path, file)}. Pickled weights (.bin) are never loaded, because "
                "they can run code. Save the model again with sentence-transformers, which writes safetensors."
            )

    def check_modules(self, trust_remote_code: bool) -> None:
        """Fetch every file that the library will read, and reject modules that are unsupported or unsafe."""
        if not (modules := self.modules()):
            self._check_transformer("")
            return
        self.read_json("config_sentence_transformers.json")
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
                self.read_json(path, "sentence_bert_config.json")
                self._check_transformer(path)
            if kind in _WITH_WEIGHTS:
                self.require_safetensors(path)
            if kind == "Normalize":
                self.find(path, "config.json", rare=True)
            if kind in _WITH_CONFIG:
                # sentence-transformers would replace an untrusted activation function with Tanh.
                activation = self.read_json(path, "config.json").get("activation_function", "torch.nn.Tanh")
                if not activation.startswith("torch."):
                    self._require_trust(activation, trust_remote_code)

    def _check_transformer(self, path: str) -> None:
        # A fingerprint does not cover the tokenizer's settings, so this file is needed even when reopening.
        files.optional_file(self.name, str(PurePosixPath(path, "tokenizer_config.json")), self.revision)
        for file in _RARE_TOKENIZER_FILES:
            self.find(path, file, rare=True)
        if self.find(path, "adapter_config.json", rare=True):
            self.require_safetensors(path, "adapter_model.safetensors")

    def _require_trust(self, class_name: str, trust_remote_code: bool) -> None:
        if not trust_remote_code:
            raise files.untrusted_code(self.name, class_name)
