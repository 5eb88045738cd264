"""Reads the examples of each intent in Rasa's YAML training data."""

import re
from typing import Any

import yaml

from everlearn.data.limits import MAX_BYTES, MAX_DEPTH, MAX_ROWS, MAX_YAML_VALUES, check_limit, too_deep_error
from everlearn.data.phrases import quoted
from everlearn.data.table import Table
from everlearn.errors import InputError

# An annotated entity: [Friday](day), [Friday]{"entity": "day"} or [Friday][{"entity": "day"}].
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\])")
# A base loader builds only strings, so an intent called "no" does not become False. The C version is much quicker.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_rasa(text: str) -> Table:
    try:
        _check_size(text)
        document = yaml.load(text, _LOADER)
    except (yaml.YAMLError, RecursionError) as error:
        if mark := getattr(error, "problem_mark", None):
            raise InputError(f"It is not valid YAML at line {mark.line + 1}. Fix it.", line=mark.line + 1) from None
        raise InputError("It is not valid YAML. Fix it.") from None
    if not isinstance(document, dict) or not isinstance(document.get("nlu"), list):
        raise InputError("It is YAML with no list of Rasa intents under `nlu`. Save other data as CSV or JSON Lines.")
    blocks = [block for block in document["nlu"] if isinstance(block, dict) and "intent" in block]
    _check_expanded_size(blocks)
    table = Table(columns=["text", "intent"], rows=[], unit="example", details={"format": "Rasa"})
    for block in blocks:
        for example in _example_texts(block):
            table.rows.append((len(table.rows) + 1, [_ENTITY.sub(r"\1", example), block["intent"]]))
    return table


def _check_size(text: str) -> None:
    """Count the values before any is built. The C loader would crash on deep nesting."""
    depth = n_values = 0
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.NodeEvent):
            n_values += 1
            check_limit(n_values, MAX_YAML_VALUES, "YAML values")
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            if depth > MAX_DEPTH:
                raise too_deep_error()


def _check_expanded_size(blocks: list[dict[str, Any]]) -> None:
    """Count the examples again after loading, since YAML aliases let a small file repeat a block many times."""
    n_rows = n_characters = 0
    for block in blocks:
        examples = block.get("examples", "")
        if isinstance(examples, str):
            n_rows += examples.strip().count("\n") + 1
            n_characters += len(examples)
        else:
            n_rows += len(examples)
            n_characters += sum(map(len, _example_texts(block)))
        check_limit(n_rows, MAX_ROWS, "rows")
        check_limit(n_characters, MAX_BYTES, "bytes once unpacked")


def _example_texts(block: dict[str, Any]) -> list[str]:
    """Return an intent's examples, which are either one string of "- " lines or a YAML list."""
    examples = block.get("examples", "")
    if isinstance(examples, str):
        lines = [line.strip() for line in examples.split("\n") if line.strip()]
        if all(line.startswith("-") for line in lines):
            return [line[1:] for line in lines]
    elif isinstance(examples, list):
        texts: list[Any] = [item.get("text") if isinstance(item, dict) else item for item in examples]
        if all(isinstance(text, str) for text in texts):
            return texts
    name = quoted([block["intent"]]) if isinstance(block["intent"], str) else "with no name"
    raise InputError(
        f"The intent {name} has an example that cannot be read. Under `examples: |`, begin each with `- `."
    )
