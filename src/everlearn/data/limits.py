"""The size limits that apply to every format, so that a huge or malicious file cannot exhaust the memory."""

from everlearn.errors import InputError

MAX_BYTES = 500_000_000
MAX_ROWS = 2_000_000
MAX_CELLS = 50_000_000
MAX_COLUMNS = 100_000
MAX_CONTAINERS = 10_000_000  # lists and objects in a JSON file
MAX_YAML_BYTES = 50_000_000
MAX_YAML_VALUES = 500_000
MAX_FIELD = 1_000_000  # characters in one cell
MAX_DEPTH = 50  # levels of nesting


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"It has more than {limit:,} {unit}, which is the limit. Use a part of the data.")


def too_deep_error() -> InputError:
    return InputError(f"It is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def too_long_error() -> InputError:
    return InputError(f"A field is longer than the limit of {MAX_FIELD:,} characters. Shorten or remove it.")
