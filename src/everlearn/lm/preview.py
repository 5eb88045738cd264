"""Showing a row as a language model will be trained on it, for `everlearn check --model`."""

from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from everlearn.backend.values import LearnerSpec
from everlearn.config import Hardware
from everlearn.data.reading import Dataset
from everlearn.data.task import Task
from everlearn.data.user_task import read_task
from everlearn.lm import loading
from everlearn.lm.checks import without_unsupported_reasoning
from everlearn.lm.encoding import encode


def preview(data: Dataset, index: int, model: str, max_length: int | None = None) -> list[list[dict[str, Any]]]:
    """For each forward pass over row `index`, return its stretches of `text` and whether each is `trained`."""
    _, predictor = loading.create(LearnerSpec(model, "routed"), Hardware(device="cpu"))
    spec = read_task("this file", replace(data, notes=[])).spec
    spec = without_unsupported_reasoning(Task(spec=spec, train=data.examples, test=()), predictor.tokens)
    max_length = max_length or predictor.default_length
    spec = replace(spec, max_new_tokens=max(max_length, predictor.default_length))
    passes, decode = [], predictor.tokens.tokenizer.decode
    for row in encode(predictor, spec, [data.examples[index]], max_length):
        positions = enumerate(row.prompt + row.answer, -len(row.prompt))  # the answer starts at 0
        marked = [(position >= 0 or position in row.earlier, token) for position, token in positions]
        passes.append(
            [
                {"text": decode([token for _, token in stretch]), "trained": trained}
                for trained, stretch in groupby(marked, itemgetter(0))
            ]
        )
    return passes
