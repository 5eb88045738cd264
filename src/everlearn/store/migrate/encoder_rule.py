"""Choosing the sentence encoder that gives the vectors that a classifier was fitted on.

This module imports torch, so only code that loads a model may import it.
"""

from everlearn.models.sentence import SentenceEncoder


def encoder_class(encoder_rule: int) -> type[SentenceEncoder]:
    if encoder_rule != 1:
        return SentenceEncoder
    from everlearn.store.migrate.encoder import Rule1SentenceEncoder  # imports Transformers, which is slow

    return Rule1SentenceEncoder
