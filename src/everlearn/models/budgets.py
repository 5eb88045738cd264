"""How many tokens a device takes at once by default. `size` is the model's number of blocks times its width."""

from typing import Any

import torch

from everlearn import distributed


def pass_tokens(device: torch.device, size: int, packs_rows: bool) -> int:
    """Return the token budget of one training pass."""
    if device.type != "cuda":
        return 2048 if packs_rows and size <= 2**12 else 1024  # more for t5-small and flan-t5-small
    # Activations grow with the size: 1,024 tokens for a 7B model, and more for smaller ones.
    return max(1024, min(16384, 2**27 // size))


def cache_tokens(device: torch.device, size: int, config: Any, dtype: torch.dtype, sharded: bool) -> int:
    """Return the token budget of the key-value cache."""
    cache_bytes = 2**30
    if device.type == "cuda":
        cache_bytes = torch.cuda.get_device_properties(device).total_memory // 8
        if sharded:  # every process must form the same batches
            cache_bytes = min(distributed.gather(cache_bytes))
    text_config = config.get_text_config()
    heads = getattr(text_config, "num_attention_heads", 1)
    heads_per_key = heads / (getattr(text_config, "num_key_value_heads", None) or heads)
    return int(cache_bytes * heads_per_key / (2 * size * dtype.itemsize))
