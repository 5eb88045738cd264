"""The pretrained model, with one interface for encoder-decoder and decoder-only models."""

from everlearn.backbone.layers import Layer
from everlearn.backbone.model import Backbone
from everlearn.backbone.tokens import Row

__all__ = ["Backbone", "Layer", "Row"]
