"""How learners with `encoder_rule` 1, those of formats 1 and 2, read a sentence encoder.

They ignore chat templates, `processing_kwargs`, `truncate_dim` and residual connections, apply every Dense layer
after the pooling, and give the prompt to a text's first window only. Their stored statistics hold such vectors, and
erasing a row subtracts its vector, so this must never change.
"""

from typing import Any

import torch
from torch import Tensor, nn

from everlearn.config import Hardware
from everlearn.models import hub, loading
from everlearn.models.encoder import Encoder
from everlearn.models.sentence_folder import sentence_transformers
from everlearn.models.sentence_network import Network
from everlearn.models.sentence_tokenizer import LONGEST_WINDOW, window_tokenizer
from everlearn.models.sentences import SentenceEncoder, choose_prompt, hash_of


class _Transformer(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        output = self.model(**{key: features[key] for key in ("input_ids", "attention_mask", "output_hidden_states")})
        states = output.last_hidden_state
        first = {"cls_token_embeddings": states[:, 0]}  # even where the pooling leaves the prompt out
        return features | first | {"token_embeddings": states, "all_layer_embeddings": output.hidden_states}


class _Network(Network):
    def weights(self, token_counts: Tensor) -> Tensor:
        return token_counts


class Rule1SentenceEncoder(SentenceEncoder):
    def _load(self, hardware: Hardware, revision: str | None, **weights: bool) -> tuple[torch.dtype, Any, Any]:
        return Encoder._load(self, hardware, revision)

    def _assemble(self) -> None:
        general, tokenizer = self.folder.json("config_sentence_transformers.json"), self.tokens.tokenizer
        prompt = choose_prompt(general.get("prompts") or {}, general.get("default_prompt_name"))
        longest = self.folder.json("sentence_bert_config.json").get("max_seq_length") or tokenizer.model_max_length
        self.window = min(longest, self.positions or longest, LONGEST_WINDOW)
        self.tokenizer = window_tokenizer(tokenizer.backend_tokenizer, prompt, self.window)
        pooling, *after = self._modules()
        skipped = len(tokenizer.encode(prompt)) - 1 if prompt and not pooling.include_prompt else 0
        self.network = _Network([_Transformer(self.model), pooling, *after], prompt_length=skipped, dimensions=None)
        modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
        self.fingerprint = hash_of([loading.fingerprint(self.network), [prompt, self.window, modes, skipped]])

    def _modules(self) -> list[Any]:
        library = sentence_transformers().sentence_transformer.modules
        pooling, after = library.Pooling(self.width), []
        for class_name, path in self.folder.modules():
            kind = class_name.rpartition(".")[2]
            source = {"subfolder": path, "revision": self.revision}
            if kind == "Pooling" and self.folder.json(path, "config.json"):
                with hub.for_model(self.name, self.revision):
                    pooling = library.Pooling.load(self.name, **source, init_defaults={"embedding_dimension": 0})
            elif kind == "Dense" and self.folder.json(path, "config.json"):
                self.folder.require_safetensors(path)
                with hub.for_model(self.name, self.revision):
                    after.append(dense := library.Dense.load(self.name, **source).float())
                dense.module_input_name = dense.module_output_name = "sentence_embedding"
                dense.use_residual = False
            elif kind == "Normalize":
                after.append(library.Normalize())
        return [pooling, *after]
