"""Built-in general chat prompts, which belong to no task."""

import functools
from importlib import resources

import yaml

from everlearn.data.task import Example


@functools.cache
def prompts(purpose: str) -> list[Example]:
    """Return the "rehearsal" prompts, for training and fitting, or the "drift" prompts, which are only scored."""
    text = resources.files("everlearn.data").joinpath("general_prompts.yaml").read_text(encoding="utf-8")
    return [Example(prompt) for prompt in yaml.safe_load(text)[purpose]]
