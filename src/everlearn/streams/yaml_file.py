"""Reading the YAML of streams and grids."""

from pathlib import Path
from typing import Any

import yaml

from everlearn.errors import InputError


class _Loader(yaml.BaseLoader):
    """Keeps every value as typed, so a task may be called `no` or `2024.10`, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys = [key.value for key, _ in node.value]
            raise InputError(
                f"The key {max(keys, key=keys.count)!r} is repeated in the block at line "
                f"{node.start_mark.line + 1}. Each item of a list starts with a dash."
            )
        return mapping


def read_yaml(path: Path, kind: str) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path} is not valid YAML{where}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not a text file. A {kind} is a YAML file, saved as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
