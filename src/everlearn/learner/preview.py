"""A row as a model will be trained on it."""

from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from everlearn.config import Hardware
from everlearn.data.reading import Dataset
from everlearn.data.task import Task
from everlearn.data.user_task import read_task
from everlearn.learner import fit, loading
from everlearn.learner.plan import reasoning_if_able


def preview(data: Dataset, index: int, model: str, max_length: int | None = None) -> list[list[dict[str, Any]]]:
    """For each pass over the row, its stretches of `text` and whether each is `trained`."""
    _, predictor = loading.begin(Hardware(device="cpu"), model=model, method="routed", options={}, settings={})
    spec = read_task("this file", replace(data, notes=[])).spec
    spec = reasoning_if_able(Task(spec=spec, train=data.examples, test=()), predictor.tokens)
    max_length = max_length or predictor.default_length
    spec = replace(spec, max_new_tokens=max(max_length, predictor.default_length))
    passes = []
    for row in fit.encode(predictor, spec, [data.examples[index]], max_length):
        places = enumerate(row.prompt + row.answer, -len(row.prompt))
        stretches = groupby([(place >= 0 or place in row.earlier, token) for place, token in places], itemgetter(0))
        decode = predictor.tokens.tokenizer.decode
        passes.append(
            [{"text": decode([token for _, token in pairs]), "trained": trained} for trained, pairs in stretches]
        )
    return passes
