"""Rasa's training data in YAML: the examples of each intent."""

import re
from typing import Any

import yaml

from everlearn.data.table import MAX_BYTES, MAX_ROWS, Table, quoted, within
from everlearn.errors import InputError

_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\])")


def read_rasa(text: str) -> Table:
    try:
        document = yaml.load(text, yaml.BaseLoader)  # it builds only texts, so an intent called no stays a word
    except (yaml.YAMLError, RecursionError) as error:
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"It is not valid YAML{where}. Mend it.") from None
    if not isinstance(document, dict) or not isinstance(document.get("nlu"), list):
        raise InputError("It is YAML with no list of Rasa intents under `nlu`. Save other data as CSV or JSON Lines.")
    table, size = Table(columns=["text", "intent"], rows=[], unit="example", how={"format": "Rasa"}), 0
    for block in document["nlu"]:
        if isinstance(block, dict) and "intent" in block:
            for example in _examples(block):
                within(len(table.rows) + 1, MAX_ROWS, "rows")
                within(size := size + len(example), MAX_BYTES, "bytes once unpacked")  # an alias repeats a text
                table.rows.append((len(table.rows) + 1, [_ENTITY.sub(r"\1", example), block["intent"]]))
    return table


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
