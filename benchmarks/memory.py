"""Estimated and measured peak GPU memory of learning two tasks, on Llama-shaped models with random weights.

python benchmarks/memory.py 0.2B 1B 7B --methods seq-lora,sparta
"""

import argparse
import gc
import random
import tempfile
from pathlib import Path

import torch
import transformers

from everlearn import Learner

# Width, feed-forward width and blocks. The last is Llama 2's.
SHAPES = {"0.2B": (1024, 2816, 12), "1B": (2048, 5632, 20), "7B": (4096, 11008, 32)}
VOCABULARY, TOKENS, RANK = 49152, 1024, 8
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def estimate(width: int, inner: int, blocks: int, *, four_bit: bool, checkpointing: bool) -> float:
    """Bytes for a LoRA on q and v in bf16, with micro-batches of `TOKENS`."""
    bytes_a_weight = 0.5 + 4 / 64 if four_bit else 2  # NF4 has a float32 scale for every 64
    weights = blocks * (4 * width**2 + 3 * width * inner) * bytes_a_weight + 2 * VOCABULARY * width * 2
    adapter = blocks * 2 * RANK * 2 * width * 16  # value, gradient and Adam's two moments, in float32
    # A block keeps two norms' float32 inputs, five tensors of its width and three of the feed-forward's.
    block = TOKENS * (2 * 4 * width + 5 * 2 * width + 3 * 2 * inner)
    activations = blocks * TOKENS * 2 * width + 2 * block if checkpointing else (blocks + 1) * block
    return weights + adapter + activations


def save_model(width: int, inner: int, blocks: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=width // 128,
    )
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(model: Path, method: str, *, four_bit: bool, checkpointing: bool) -> int:
    """The peak over everything: loading, training on prompts of 512 tokens, the method's statistics, scoring."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        hardware = {"checkpointing": checkpointing, "micro_tokens": TOKENS}
        learner = Learner.create(folder, model, method, four_bit=four_bit, epochs=1, max_length=508, **hardware)
        for task in ("first", "second"):
            texts = (" ".join(chance.choices(["red", "green", "blue"], k=600)) for _ in range(10))
            rows = [{"text": text, "label": "ab"[index % 2]} for index, text in enumerate(texts)]
            learner.learn(rows[:8], task, test=rows[8:])
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="+", choices=SHAPES)
    parser.add_argument("--methods", default="seq-lora", help="those after the first run only in 4 bits")
    args = parser.parse_args()
    first, *others = args.methods.split(",")
    cases = [(first, False, False), (first, False, True), *((name, True, True) for name in [first, *others])]
    print(torch.cuda.get_device_name(), "\nsize  method      4-bit  checkpointing  estimate  measured (GiB)")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as place:
            save_model(*SHAPES[size], Path(place))
            for name, quantised, recomputed in cases:
                choices = {"four_bit": quantised, "checkpointing": recomputed}
                guess, found = estimate(*SHAPES[size], **choices), measure(Path(place), name, **choices)
                print(
                    f"{size:6}{name:12}{quantised!s:7}{recomputed!s:15}{guess / 2**30:8.2f}{found / 2**30:10.2f}",
                    flush=True,
                )
