"""Exports a language-model learner for other tools: as PEFT adapters, a merged model or a GGUF file."""

from everlearn.lm.export.router import AdapterChoice, load_router

__all__ = ["AdapterChoice", "load_router"]
