"""Options that were added after a learner was created."""

from dataclasses import replace

from everlearn.store.records import LearnerConfig

_ORIGINAL = {"analytic": {"balance": False}}  # by method


def with_original_options(config: LearnerConfig) -> LearnerConfig:
    """Give each newer option the value that reproduces how the learner behaved without it."""
    return replace(config, options=_ORIGINAL.get(config.method, {}) | config.options)
