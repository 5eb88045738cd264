"""A learner: a folder that is taught one task after another."""

from everlearn.learner.learner import Learner

__all__ = ["Learner"]
