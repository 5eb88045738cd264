"""Options that were added after a learner was created."""

from everlearn.store.records import LearnerConfig


def with_original_options(config: LearnerConfig) -> LearnerConfig:
    """Give each newer option the value that reproduces how the learner behaved without it."""
    return config
