"""Rasa's training data in YAML: the examples of each intent."""

import re
from typing import Any

import yaml

from everlearn.data.limits import MAX_BYTES, MAX_DEPTH, MAX_ROWS, MAX_YAML_VALUES, check_limit, too_deep_error
from everlearn.data.phrases import quoted
from everlearn.data.table import Table
from everlearn.errors import InputError

_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\])")
# A base loader builds only texts, so an intent called no stays a word. The one written in C is much quicker.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_rasa(text: str) -> Table:
    try:
        _check_size(text)
        document = yaml.load(text, _LOADER)
    except (yaml.YAMLError, RecursionError) as error:
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"It is not valid YAML{where}. Mend it.") from None
    if not isinstance(document, dict) or not isinstance(document.get("nlu"), list):
        raise InputError("It is YAML with no list of Rasa intents under `nlu`. Save other data as CSV or JSON Lines.")
    blocks = [block for block in document["nlu"] if isinstance(block, dict) and "intent" in block]
    _check_repeats(blocks)
    table = Table(columns=["text", "intent"], rows=[], unit="example", how={"format": "Rasa"})
    for block in blocks:
        for example in _examples(block):
            table.rows.append((len(table.rows) + 1, [_ENTITY.sub(r"\1", example), block["intent"]]))
    return table


def _check_size(text: str) -> None:
    """Count the values before any is built. The loader written in C would crash on deep nesting."""
    depth = values = 0
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.NodeEvent):
            check_limit(values := values + 1, MAX_YAML_VALUES, "YAML values")
            depth += isinstance(event, yaml.CollectionStartEvent)
            if depth > MAX_DEPTH:
                raise too_deep_error()


def _check_repeats(blocks: list[dict[str, Any]]) -> None:
    """An alias repeats a text or a list, so a small file can hold many examples."""
    rows = size = 0
    for block in blocks:
        examples = block.get("examples", "")
        if isinstance(examples, str):
            rows, size = rows + examples.strip().count("\n") + 1, size + len(examples)
        else:
            rows, size = rows + len(examples), size + sum(map(len, _examples(block)))
        check_limit(rows, MAX_ROWS, "rows")
        check_limit(size, MAX_BYTES, "bytes once unpacked")


def _examples(block: dict[str, Any]) -> list[str]:
    examples = block.get("examples", "")
    if isinstance(examples, str):
        lines = [line.strip() for line in examples.split("\n") if line.strip()]
        if all(line.startswith("-") for line in lines):
            return [line[1:] for line in lines]
    elif isinstance(examples, list):
        texts: list[Any] = [one.get("text") if isinstance(one, dict) else one for one in examples]
        if all(isinstance(text, str) for text in texts):
            return texts
    name = quoted([block["intent"]]) if isinstance(block["intent"], str) else "with no name"
    raise InputError(
        f"The intent {name} has an example that cannot be read. Under `examples: |`, begin each with `- `."
    )
