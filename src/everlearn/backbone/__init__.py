"""The pretrained model. Only this package knows an encoder-decoder from a decoder-only model."""

from everlearn.backbone.layers import Layer
from everlearn.backbone.model import Backbone
from everlearn.backbone.tokens import Row

__all__ = ["Backbone", "Layer", "Row"]
