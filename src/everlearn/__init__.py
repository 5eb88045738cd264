"""Teach a language model new tasks without forgetting the old ones and without keeping the old data."""

from importlib import import_module
from typing import Any

# Imported on first use, so that commands which need no model never pay for torch.
_HOMES = {
    "Learner": "everlearn.learner",
    "Method": "everlearn.methods.base",
    "LoraMethod": "everlearn.methods.lora",
    "LoraOptions": "everlearn.methods.lora",
    "InputError": "everlearn.errors",
    "ForgettingError": "everlearn.errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'everlearn' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
