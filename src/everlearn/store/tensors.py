"""Writes tensors in the safetensors format. This is the only module of `store` that imports torch."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save, save_file
from torch import Tensor


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return the content of a safetensors file that holds `tensors`."""
    return save(_on_cpu(tensors), metadata)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write a safetensors file. A failure, such as a full disk, raises OSError."""
    try:
        save_file(_on_cpu(tensors), path)
    except SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from None


def metadata_of(content: bytes) -> dict[str, str]:
    """Return the metadata in a safetensors file, whose first 8 bytes give the length of its JSON header."""
    header_length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + header_length])["__metadata__"]


def _on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
