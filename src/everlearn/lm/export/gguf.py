"""A merged decoder as one GGUF file, for llama.cpp and the programs built on it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from everlearn.data.task import Example
from everlearn.errors import InputError, require
from everlearn.models import Generator

FILE = "model.gguf"
_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
# llama.cpp takes no pattern for splitting text, only the name of one of its own. This text tells them apart.
_SPLIT = "iPhone e\u0301 It'S 12345 (a).\n"
_SPLITTERS = {
    "iPhone| e|\u0301| It|'|S| 12345| (|a|).|\n": "gpt-2",
    "iPhone| e|\u0301| It|'|S| |1|2|3|4|5| (|a|).|\n": "smollm",
    "iPhone| e|\u0301| It|'S| |123|45| (|a|).\n": "llama-bpe",
    "iPhone| e|\u0301| It|'S| |1|2|3|4|5| (|a|).\n": "qwen2",
}


def require_gguf() -> Any:
    return require("gguf", "gguf", "A GGUF export")


def check_model(backbone: Generator) -> None:
    config = backbone.model.config
    if config.model_type not in _ARCHITECTURES:
        problem = f"is of the type {config.model_type}, and not one of {', '.join(_ARCHITECTURES)}"
    elif getattr(config, "sliding_window", None) or config.hidden_act != "silu":
        problem = "has a sliding window, or an activation other than SiLU"
    elif config.rope_parameters["rope_type"] not in ("default", *["llama3"] * (config.model_type == "llama")):
        problem = f"scales its positions by {config.rope_parameters['rope_type']}"
    elif _splitter(backbone.tokens.tokenizer) is None:
        problem = "has a tokenizer other than the byte-level BPE of GPT-2, SmolLM, Llama 3 or Qwen"
    else:
        return
    raise InputError(
        f"This model {problem}, so it cannot be written as GGUF. Use --format merged, and then llama.cpp's "
        "convert_hf_to_gguf.py, which knows more models."
    )


def _splitter(tokenizer: Any) -> str | None:
    core = tokenizer.backend_tokenizer
    if (type(core.model).__name__, type(core.decoder).__name__) != ("BPE", "ByteLevel") or not core.pre_tokenizer:
        return None
    pieces = (core.decoder.decode([piece]) for piece, _ in core.pre_tokenizer.pre_tokenize_str(_SPLIT))
    return _SPLITTERS.get("|".join(pieces))


def write_gguf(folder: Path, merged: Path, backbone: Generator, template: Any) -> None:
    """From the folder of a merged model, in its precision."""
    gguf, config = require_gguf(), backbone.model.config
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(folder / FILE, gguf.MODEL_ARCH_NAMES[architecture])
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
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
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, backbone)
    writer.add_chat_template(
        template if isinstance(template, str) else [{"name": name, "template": text} for name, text in template.items()]
    )
    if config.rope_parameters["rope_type"] != "default":
        plain = theta ** (-torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (plain / backbone.model.model.rotary_emb.inv_freq.cpu()).numpy())
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, tensor in _tensors(merged):
        if architecture == gguf.MODEL_ARCH.LLAMA and key.split(".")[-2] in ("q_proj", "k_proj"):
            # There a position turns neighbouring units, where Transformers pairs the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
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


def _tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.offset_keys())


def _add_tokenizer(writer: Any, backbone: Generator) -> None:
    tokens, kinds = backbone.tokens, require_gguf().TokenType
    tokenizer, size = tokens.tokenizer, backbone.model.config.vocab_size
    texts, added = {index: text for text, index in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    types = dict.fromkeys(texts, kinds.NORMAL)
    types |= {index: kinds.CONTROL if token.special else kinds.USER_DEFINED for index, token in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(tokenizer))
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([types.get(index, kinds.UNUSED) for index in range(size)])
    writer.add_token_merges([*map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])])
    # A template may write the tokenizer's own end token, so a turn's end, if it is another, is named apart.
    writer.add_eos_token_id(tokens.end_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id)
    writer.add_eot_token_id(tokens.end_id)
    start = tokenizer.encode("a")[0]
    opens = start in added and tokens.encode(Example("a"), 10**6).prompt[0] == start
    writer.add_bos_token_id(
        start if opens else next(one for one in (tokenizer.bos_token_id, tokens.end_id) if one is not None)
    )
    writer.add_add_bos_token(opens)
