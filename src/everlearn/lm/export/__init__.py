"""Handing a learner to other tools: as PEFT adapters, or as a merged model."""

from everlearn.lm.export.router import Route, load_router

__all__ = ["Route", "load_router"]
