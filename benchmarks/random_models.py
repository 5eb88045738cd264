"""Models with the shapes of published ones and random weights, so that a machine with no network can be checked."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from everlearn.data.general_prompts import prompts
from everlearn.streams import load_stream, load_tasks

_IDS = {"pad_token_id": 0, "eos_token_id": 1}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def _t5(width: int, inner: int, blocks: int, heads: int) -> transformers.T5Config:
    sizes = {"d_model": width, "d_ff": inner, "num_layers": blocks, "num_heads": heads}
    return transformers.T5Config(**sizes, **_IDS, decoder_start_token_id=0)


def _llama(width: int, inner: int, blocks: int, heads: int, key_heads: int, **others: Any) -> transformers.LlamaConfig:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 8192}
    return transformers.LlamaConfig(**sizes, **attention, **_IDS, **others)


SHAPES = {
    "t5-small": _t5(512, 2048, 6, 8),
    "t5-large": _t5(1024, 4096, 24, 16),
    "smollm2-135m": _llama(576, 1536, 30, 9, 3, vocab_size=49152, tie_word_embeddings=True),
    "llama-3.1-8b": _llama(4096, 14336, 32, 32, 8, vocab_size=128256),
}


def save_random_model(config: Any, folder: Path, *, chat: bool = False) -> Path:
    """Save a model in bf16, with a tokenizer. It is built on the GPU if there is one, which is far quicker."""
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = _demo_tokenizer(appends_end=config.is_encoder_decoder)
    tokenizer.chat_template = _CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    return folder


def _demo_tokenizer(appends_end: bool) -> Any:
    """A byte-level tokenizer that has about one token for each word of the demo stream, as a published one would."""
    rows = [row for task in load_tasks(load_stream("demo")) for row in task.train]
    texts = [text for row in (*rows, *prompts("drift")) for text in (row.prompt, row.answer)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "</s>", "<turn>"], pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    if appends_end:
        core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")
