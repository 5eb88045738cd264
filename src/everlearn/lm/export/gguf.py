"""Converts a merged decoder to one GGUF file, for llama.cpp and the programs built on it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from everlearn.caller import argument
from everlearn.data.task import Example
from everlearn.errors import InputError, require
from everlearn.models.generator import Generator
from everlearn.models.tokens import ExampleTokenizer

_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
# llama.cpp takes the name of one of its own pre-tokenizers, not a pattern. Each of them splits this text differently.
_SAMPLE_TEXT = "iPhone e\u0301 It'S 12345 (a).\n"
_PRE_TOKENIZERS = {
    "iPhone| e|\u0301| It|'|S| 12345| (|a|).|\n": "gpt-2",
    "iPhone| e|\u0301| It|'|S| |1|2|3|4|5| (|a|).|\n": "smollm",
    "iPhone| e|\u0301| It|'S| |123|45| (|a|).\n": "llama-bpe",
    "iPhone| e|\u0301| It|'S| |1|2|3|4|5| (|a|).\n": "qwen2",
}


def require_gguf() -> Any:
    return require("gguf", "gguf", "A GGUF export")


def check_convertible(backbone: Generator) -> None:
    """Raise unless `write_gguf` supports this model's architecture and tokenizer."""
    config = backbone.model.config
    rope_types = ("default", "llama3") if config.model_type == "llama" else ("default",)
    if config.model_type not in _ARCHITECTURES:
        problem = f"is of the type {config.model_type}, and not one of {', '.join(_ARCHITECTURES)}"
    elif getattr(config, "sliding_window", None) or config.hidden_act != "silu":
        problem = "has a sliding window, or an activation other than SiLU"
    elif config.rope_parameters["rope_type"] not in rope_types:
        problem = f"scales its positions by {config.rope_parameters['rope_type']}"
    elif _pre_tokenizer_name(backbone.tokens.tokenizer) is None:
        problem = "has a tokenizer other than the byte-level BPE of GPT-2, SmolLM, Llama 3 or Qwen"
    else:
        return
    raise InputError(
        f"This model {problem}, so it cannot be written as GGUF. Use {argument('format', 'merged')}, "
        "and then llama.cpp's convert_hf_to_gguf.py, which knows more models.",
        argument="format",
    )


def _pre_tokenizer_name(tokenizer: Any) -> str | None:
    """Return llama.cpp's name for the way that this tokenizer splits text, or None if it is not supported."""
    backend = tokenizer.backend_tokenizer
    is_byte_level_bpe = type(backend.model).__name__ == "BPE" and type(backend.decoder).__name__ == "ByteLevel"
    if not (is_byte_level_bpe and backend.pre_tokenizer):
        return None
    pieces = (backend.decoder.decode([piece]) for piece, _ in backend.pre_tokenizer.pre_tokenize_str(_SAMPLE_TEXT))
    return _PRE_TOKENIZERS.get("|".join(pieces))


def write_gguf(folder: Path, merged_folder: Path, backbone: Generator, template: Any) -> None:
    """Convert the model in `merged_folder`, and keep its precision."""
    gguf, config = require_gguf(), backbone.model.config
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    theta = config.rope_parameters["rope_theta"]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if backbone.precision == "fp32" else "MOSTLY_BF16"])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(theta)
    _add_tokenizer(writer, backbone)
    writer.add_chat_template(
        template if isinstance(template, str) else [{"name": name, "template": text} for name, text in template.items()]
    )
    if config.rope_parameters["rope_type"] != "default":
        unscaled = theta ** (-torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (unscaled / backbone.model.model.rotary_emb.inv_freq.cpu()).numpy())
    name_map = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, tensor in _read_tensors(merged_folder):
        if architecture == gguf.MODEL_ARCH.LLAMA and key.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp's RoPE rotates adjacent dimensions together, while Transformers pairs a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        name = name_map.get_name(key, try_suffixes=(".weight", ".bias"))
        if tensor.dtype == torch.bfloat16 and tensor.ndim == 2:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.float().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.offset_keys())


def _add_tokenizer(writer: Any, backbone: Generator) -> None:
    tokens, token_type = backbone.tokens, require_gguf().TokenType
    tokenizer, vocab_size = tokens.tokenizer, backbone.model.config.vocab_size
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    added_tokens = tokenizer.added_tokens_decoder
    types = dict.fromkeys(texts, token_type.NORMAL)
    for index, token in added_tokens.items():
        types[index] = token_type.CONTROL if token.special else token_type.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(vocab_size)])
    writer.add_token_types([types.get(index, token_type.UNUSED) for index in range(vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    # A template may write the tokenizer's EOS token, so that stays. The token that ends a turn is stored separately.
    writer.add_eos_token_id(tokens.end_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id)
    writer.add_eot_token_id(tokens.end_id)
    added_id = added_bos_id(tokens)
    bos_id = tokenizer.bos_token_id if added_id is None else added_id
    writer.add_bos_token_id(tokens.end_id if bos_id is None else bos_id)
    writer.add_add_bos_token(added_id is not None)


def added_bos_id(tokens: ExampleTokenizer) -> int | None:
    """Return the special token that both the tokenizer and the learner put before every prompt, if there is one."""
    first_id: int = tokens.tokenizer.encode("a")[0]
    is_added = first_id in tokens.tokenizer.added_tokens_decoder
    return first_id if is_added and tokens.encode(Example("a"), 10**6).prompt[0] == first_id else None
