"""Choosing a device and a precision, and naming the device."""

import os

import torch

from everlearn import distributed
from everlearn.errors import UnknownNameError


def choose_device(name: str) -> torch.device:
    """Resolve a device name. "auto" prefers CUDA, then Apple's GPU, and "cuda" is this process's own GPU."""
    available = ["cpu"]
    if torch.backends.mps.is_available():
        available.append("mps")
    if torch.cuda.is_available():
        available += [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cuda"]
    name = available[-1] if name == "auto" else name
    if name not in available:
        raise UnknownNameError(
            "device",
            name,
            ["auto", *available],
            f"This machine has: {', '.join(['auto', *available])}.",
            argument="device",
        )
    if name == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(name)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve a precision. "auto" is bf16 wherever that is faster. fp16 is not offered, because T5 overflows in it."""
    if precision == "auto":
        if device.type == "cuda":
            faster = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            faster = device.type == "cpu" and cpu_is_faster_in_bf16()
        precision = "bf16" if faster else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def cpu_is_faster_in_bf16() -> bool:
    # AVX-512's bf16 products beat fp32 on AMD. On Intel they are slower than fp32, and only AMX is faster.
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu.get("cpu_name", "")))


def device_name(device: torch.device) -> str:
    """Return a name such as `cpu` or `2 x NVIDIA H100`."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{distributed.size()} x {name}" if distributed.size() > 1 else name
