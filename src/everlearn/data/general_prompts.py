"""The built-in general prompts. Those of `drift` only measure: nothing is trained or fitted on them."""

import functools
from importlib import resources

import yaml

from everlearn.data.task import Example


@functools.cache
def prompts(purpose: str) -> list[Example]:
    text = resources.files("everlearn.data").joinpath("general_prompts.yaml").read_text(encoding="utf-8")
    return [*map(Example, yaml.safe_load(text)[purpose])]
