"""Measurements of the weights and routers of a saved learner. docs/reference/analyses.md defines each one.

`analyze.analyze` is the entry point. This file imports nothing, so that `result` can be imported without torch.
"""
