"""How classifiers with `encoder_rule` 1, those of formats 1 and 2, read a sentence encoder's folder.

They ignore chat templates, `processing_kwargs`, `truncate_dim` and residual connections, apply every Dense layer
after the pooling, and give the prompt to a text's first window only. Their stored statistics hold such vectors, and
erasing a row subtracts its vector, so this must never change.

This module imports torch, so only code that loads a model may import it.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from everlearn.config import Hardware
from everlearn.models import files, hub, loading
from everlearn.models.sentence.encoder import SentenceEncoder
from everlearn.models.sentence.folder import EncoderFolder
from everlearn.models.sentence.library import (
    check_missing_weights,
    choose_prompt,
    import_sentence_transformers,
    not_an_encoder,
)
from everlearn.models.sentence.network import EncoderNetwork
from everlearn.models.sentence.parts import EncoderParts
from everlearn.models.sentence.tokenizer import MAX_WINDOW, window_tokenizer
from everlearn.models.text_tokenizer import TextTokenizer
from everlearn.store.files import sha256_of_json


class Rule1SentenceEncoder(SentenceEncoder):
    """Builds the network from a plain Transformers model and the folder's Pooling, Dense and Normalize modules."""

    def _load(self, folder: EncoderFolder, hardware: Hardware) -> EncoderParts:
        model, tokenizer = load_plain_encoder(folder, hardware)
        config = folder.read_json("config_sentence_transformers.json")
        prompt = choose_prompt(config.get("prompts") or {}, config.get("default_prompt_name"))
        max_length = folder.read_json("sentence_bert_config.json").get("max_seq_length") or tokenizer.model_max_length
        window = min(max_length, loading.max_positions(model) or max_length, MAX_WINDOW)
        pooling, *later = _load_modules(folder, model.config.get_text_config().hidden_size)
        prompt_length = len(tokenizer.encode(prompt)) - 1 if prompt and not pooling.include_prompt else 0
        network = _Rule1Network(
            [PlainTransformer(model), pooling, *later], prompt_length=prompt_length, dimensions=None
        )
        modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
        return EncoderParts(
            network=network,
            tokenizer=window_tokenizer(tokenizer.backend_tokenizer, prompt, window),
            window=window,
            tokens=TextTokenizer(tokenizer),
            parameter_count=model.num_parameters(),
            fingerprint=sha256_of_json(
                [files.fingerprint(network.parameters()), [prompt, window, modes, prompt_length]]
            ),
        )


class _Rule1Network(EncoderNetwork):
    def window_weights(self, token_counts: Tensor) -> Tensor:
        return token_counts


class PlainTransformer(nn.Module):
    """Runs a Transformers model as the first module of an `EncoderNetwork`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        output = self.model(**{key: features[key] for key in ("input_ids", "attention_mask", "output_hidden_states")})
        return features | {
            "token_embeddings": output.last_hidden_state,
            "cls_token_embeddings": output.last_hidden_state[:, 0],  # even if the pooling leaves the prompt out
            "all_layer_embeddings": output.hidden_states,
        }


def load_plain_encoder(folder: EncoderFolder, hardware: Hardware) -> tuple[Any, Any]:
    """Load the folder's Transformers model and tokenizer, without any sentence-transformers modules."""
    model, missing_keys, tokenizer = loading.from_pretrained(
        folder.name, folder.revision, hardware, torch.float32, lambda _: (transformers.AutoModel, {})
    )
    if model.config.is_encoder_decoder:
        raise not_an_encoder(folder.name)
    check_missing_weights(folder.name, model, missing_keys)
    return model, tokenizer


def _load_modules(folder: EncoderFolder, width: int) -> list[Any]:
    """Load the pooling module, followed by the Dense and Normalize modules in their order."""
    library = import_sentence_transformers().sentence_transformer.modules
    pooling, later = library.Pooling(width), []
    for class_name, path in folder.modules():
        kind = class_name.rpartition(".")[2]
        source = {"subfolder": path, "revision": folder.revision}
        if kind == "Pooling" and folder.read_json(path, "config.json"):
            with hub.offline_if_unreachable(folder.name, folder.revision):
                pooling = library.Pooling.load(folder.name, **source, init_defaults={"embedding_dimension": 0})
        elif kind == "Dense" and folder.read_json(path, "config.json"):
            folder.require_safetensors(path)
            with hub.offline_if_unreachable(folder.name, folder.revision):
                dense = library.Dense.load(folder.name, **source).float()
            dense.module_input_name = dense.module_output_name = "sentence_embedding"
            dense.use_residual = False
            later.append(dense)
        elif kind == "Normalize":
            later.append(library.Normalize())
    return [pooling, *later]
