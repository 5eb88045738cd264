"""Derives seeds from names and step numbers, so that resuming needs no saved random state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def seed_of(*parts: object) -> int:
    """Hash the parts into a seed. Unlike `hash`, this gives the same result in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@contextmanager
def seeded(device: torch.device, *parts: object) -> Iterator[None]:
    """Seed torch's generators with `seed_of(*parts)` for a block, and restore their state afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed_of(*parts))
        if accelerators:
            state = torch.Generator(device).manual_seed(seed_of(*parts)).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
