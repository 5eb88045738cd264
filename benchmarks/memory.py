"""Estimated and measured peak memory of learning two tasks in bf16, on Llama-shaped models with random weights.

    python benchmarks/memory.py 512x8 2048x2 --methods seq-lora,sparta
    python benchmarks/memory.py 4096x32 --estimate-only
    python benchmarks/memory.py 256x2 --experts 8

A size is width x blocks, and 4096x32 is a 7B model.
It counts the bytes of live tensors, on a CUDA device if there is one and otherwise on the CPU.
"""

import argparse
import gc
import json
import logging
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from bitsandbytes.nn import Params4bit
from random_models import save_random_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from everlearn import Learner

VOCABULARY, TOKENS, RANK = 49152, 1024, 8
CHOSEN = 2  # experts for each token
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = [(False, False), (False, True), (True, False), (True, True)]  # 4-bit, checkpointing


def estimate(
    width: int, inner: int, blocks: int, experts: int, *, four_bit: bool, checkpointing: bool
) -> tuple[float, float]:
    """Bytes of the weights, and of all else, for a LoRA on q and v with micro-batches of `TOKENS`."""
    bytes_a_weight = 0.5 + 4 / 64 if four_bit else 2  # NF4 has a float32 scale for every 64
    # Experts and their router are not linear layers, so they stay in bf16.
    feed_forward = experts * (3 * inner + 1) * width * 2 if experts else 3 * width * inner * bytes_a_weight
    weights = blocks * (4 * width**2 * bytes_a_weight + feed_forward) + 2 * VOCABULARY * width * 2
    adapter = blocks * 2 * RANK * 2 * width * 16  # value, gradient and Adam's two moments, in float32
    # A block keeps two norms' float32 inputs, five tensors of its width and three of the feed-forward's.
    block = TOKENS * (2 * 4 * width + 5 * 2 * width + 3 * 2 * inner)
    if experts:  # each chosen expert keeps its input, its output and its own inner tensors
        block += TOKENS * (CHOSEN * (3 * 2 * width + 4 * 2 * inner) - 3 * 2 * inner)
    activations = blocks * TOKENS * 2 * width + 2 * block if checkpointing else (blocks + 1) * block
    return weights, adapter + activations


def save_model(width: int, inner: int, blocks: int, experts: int, folder: Path) -> None:
    mixture = {"num_local_experts": experts, "num_experts_per_tok": CHOSEN} if experts else {}
    config = (transformers.MixtralConfig if experts else transformers.LlamaConfig)(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 128,
        eos_token_id=1,
        **mixture,
    )
    save_random_model(config, folder)


class QuickBfloat16(TorchDispatchMode):
    """Many CPUs multiply in bf16 a hundred times slower than in fp32. This changes the arithmetic, not what is kept."""

    def __torch_dispatch__(self, function: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = function.overloadpacket.__name__
        if not (name in ("mm", "addmm") or "flash_attention" in name) or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _uncounted(x.shape).copy_(x), (args, kwargs or {}))
        if name in ("mm", "addmm"):
            return getattr(torch, name)(*args, **kwargs, out=_uncounted((len(args[-2]), args[-1].shape[1]))).bfloat16()
        # Attention's second output is a sum of exponentials, which stays in float32.
        return tuple(x.bfloat16() if x.dim() == 4 else x for x in function(*args, **kwargs))


def _uncounted(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.empty(shape, np.float32))


def peak_growth(work: Callable[[], None]) -> int:
    """The most bytes of tensors that `work` holds at once, beyond those that there were before it."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile, QuickBfloat16():
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = [
            event for event in json.loads(Path(file.name).read_text())["traceEvents"] if event["name"] == "[memory]"
        ]
    first = min(events, key=lambda event: event["ts"])["args"]
    return max(event["args"]["Total Allocated"] for event in events) - (first["Total Allocated"] - first["Bytes"])


def measure(model: Path, method: str, *, four_bit: bool, checkpointing: bool) -> tuple[int, int]:
    """As `estimate`, over training on prompts of 512 tokens, the method's statistics, and scoring."""
    chance = random.Random(0)

    def learn() -> None:
        for task in ("first", "second"):
            texts = (" ".join(chance.choices(["red", "green", "blue"], k=600)) for _ in range(3))
            rows = [{"text": text, "label": "ab"[index % 2]} for index, text in enumerate(texts)]
            learner.learn(rows[:2], task, test=rows[2:])

    with tempfile.TemporaryDirectory() as folder:
        hardware = {"checkpointing": checkpointing, "micro_tokens": TOKENS, "precision": "bf16", "device": DEVICE}
        learner = Learner.create(folder, model, method, four_bit=four_bit, epochs=1, max_length=508, **hardware)
        weights = [*learner._backend.predictor().backbone.model.parameters()]
        scales = [weight.quant_state.absmax for weight in weights if isinstance(weight, Params4bit)]
        return sum(tensor.nbytes for tensor in weights + scales), peak_growth(learn)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--methods", default="seq-lora", help="those after the first run only with both savings")
    parser.add_argument("--experts", type=int, default=0, help="feed-forwards in each block, as in Mixtral")
    parser.add_argument("--estimate-only", action="store_true")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    transformers.logging.disable_progress_bar()
    first, *others = args.methods.split(",")
    cases = [(first, *case) for case in CASES] + [(name, *CASES[-1]) for name in others]
    print(f"MiB on {DEVICE}{'estimated':>50}{'measured':>20}")
    print(f"{'size':8}{'method':12}{'4-bit':7}{'checkpointing':13}" + f"{'weights':>10}{'the rest':>10}" * 2)
    for size in args.sizes:
        width, blocks = map(int, size.split("x"))
        shape = width, width * 43 // 16, blocks, args.experts  # the feed-forward is as wide as Llama 2's
        with tempfile.TemporaryDirectory() as place:
            if not args.estimate_only:
                save_model(*shape, Path(place))
            for name, quantised, recomputed in cases:
                choices = {"four_bit": quantised, "checkpointing": recomputed}
                figures = estimate(*shape, **choices)
                figures += () if args.estimate_only else measure(Path(place), name, **choices)
                columns = "".join(f"{figure / 2**20:10.1f}" for figure in figures)
                print(f"{size:8}{name:12}{quantised!s:7}{recomputed!s:13}{columns}", flush=True)
