"""Fields that have been renamed since format 2."""

from typing import Any


def with_current_names(record: Any) -> Any:
    """Rename the fields of a stored task specification or score."""
    return record | {"multilabel": record["several"]} if "several" in record else record
