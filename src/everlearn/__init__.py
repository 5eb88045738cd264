"""Teach a language model new tasks without forgetting the old ones and without keeping the old data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everlearn.errors import EverlearnError, ForgettingError, InputError, Regression, ScoreError, UnknownNameError
    from everlearn.learner import Learner
    from everlearn.lm.export import load_router
    from everlearn.methods.base import Method
    from everlearn.methods.lora import LoraMethod, LoraOptions

__version__ = "0.3.0"
__all__ = [
    "EverlearnError",
    "ForgettingError",
    "InputError",
    "Learner",
    "LoraMethod",
    "LoraOptions",
    "Method",
    "Regression",
    "ScoreError",
    "UnknownNameError",
    "load_router",
]

# Imported on first use, so that commands which need no model never pay for torch.
_HOMES = {
    "EverlearnError": "errors",
    "ForgettingError": "errors",
    "InputError": "errors",
    "Learner": "learner",
    "LoraMethod": "methods.lora",
    "LoraOptions": "methods.lora",
    "Method": "methods.base",
    "Regression": "errors",
    "ScoreError": "errors",
    "UnknownNameError": "errors",
    "load_router": "lm.export",
}


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'everlearn' has no attribute {name!r}")
        return getattr(import_module(f"everlearn.{_HOMES[name]}"), name)
