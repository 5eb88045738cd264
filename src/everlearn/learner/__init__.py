"""`Learner`, and the parts of it that are the same for both backends: the gate, scoring, evaluation and undoing."""

from everlearn.learner.learner import Learner

__all__ = ["Learner"]
