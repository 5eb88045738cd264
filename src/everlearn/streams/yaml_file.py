"""Read the YAML files of streams and grids."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from everlearn.errors import InputError


class _TextLoader(yaml.BaseLoader):
    """Loads every value as text, so that a task may be called `no` or `2024.10`, and rejects repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys, line = [key.value for key, _ in node.value], node.start_mark.line + 1
            raise InputError(
                f"The key {max(keys, key=keys.count)!r} is repeated in the block at line {line}. "
                "Each item of a list starts with a dash.",
                line=line,
            )
        return mapping


def read_yaml(path: Path, kind: str) -> Any:
    """Parse a file into dicts, lists and strings. `kind` is "stream" or "grid", for error messages."""
    try:
        with errors_in_file(path):
            return yaml.load(path.read_bytes(), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        location = f" at line {line}" if line else ""
        raise InputError(f"{path} is not valid YAML{location}: {error.problem}.", path=str(path), line=line) from None
    except yaml.YAMLError:
        message = f"{path} is not a text file. A {kind} is a YAML file, saved as UTF-8."
        raise InputError(message, path=str(path)) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", path=str(path)) from None


@contextmanager
def errors_in_file(path: Path) -> Iterator[None]:
    """Add `path` to the message and attributes of an InputError that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}", path=str(path), line=error.line) from None
