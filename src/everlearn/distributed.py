"""The processes that `torchrun` started, if any. In a single process every function here is trivial.

Methods' parameters are small and replicated, so gradients are summed by hand once a step. DDP would add
nothing, and it silently skips parameters that are created after it wraps a model.
"""

import atexit
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from everlearn import errors

T = TypeVar("T")


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def start(device: str) -> None:
    """Join the other processes. Calling it again does nothing."""
    if size() > 1:
        import torch
        from accelerate import PartialState

        ours = not torch.distributed.is_initialized()
        PartialState(cpu=device == "cpu" or not torch.cuda.is_available())
        if ours:  # a group whose threads outlive the interpreter can abort a process that has done its work
            atexit.register(lambda: torch.distributed.is_initialized() and torch.distributed.destroy_process_group())


def add_up(tensors: Sequence[Any]) -> None:
    """Replace each tensor by its sum over the processes."""
    if size() == 1 or not tensors:
        return
    import torch

    flat = torch.cat([tensor.flatten() for tensor in tensors]).to(_device())
    torch.distributed.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def agree(tensors: Sequence[Any]) -> None:
    """Give each tensor the first process's value, since unlike machines round differently."""
    for tensor in tensors if rank() else ():
        tensor.zero_()
    add_up(tensors)


def gather(value: Any) -> list[Any]:
    """Every process's value, by rank. Values travel as JSON, so that nothing is unpickled."""
    if size() == 1:
        return [value]
    import torch

    payload = json.dumps(value).encode()
    lengths = torch.zeros(size(), dtype=torch.long)
    lengths[rank()] = len(payload)
    add_up([lengths])
    texts = torch.zeros(size(), int(lengths.max()), dtype=torch.uint8)
    texts[rank(), : len(payload)] = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
    add_up([texts])
    return [json.loads(text[:length].numpy().tobytes()) for text, length in zip(texts, lengths, strict=True)]


def once(action: Callable[[], object]) -> None:
    """Change the disk from the first process while the others wait. If it fails, it fails on all."""
    if size() == 1:
        action()
        return
    gather(None)  # the others may still be reading what is about to change
    failure = None
    try:
        if rank() == 0:
            action()
    except (errors.EverlearnError, OSError) as error:
        failure = [isinstance(error, errors.InputError), str(error)]
    if failure := gather(failure)[0]:
        raise (errors.InputError if failure[0] else errors.EverlearnError)(failure[1])


def _device() -> Any:
    from accelerate import PartialState

    return PartialState().device
