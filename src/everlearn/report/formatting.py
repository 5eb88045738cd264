"""Formatting of the numbers in a report."""

from collections.abc import Iterable
from typing import Any

MISSING = "–"


def format_score(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return MISSING
    rounded = round(value, 1) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return f"{rounded:+.1f}" if signed and rounded else f"{rounded:.1f}"


def mark_estimate(text: str, estimated: bool) -> str:
    return f"~{text}" if estimated else text


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {plural(noun, number)}"


def plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def format_range(values: Iterable[int]) -> str:
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def format_setting(value: Any) -> str:
    """Format the value of a setting or option for a label, such as the `0.001` of `lr=0.001`."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_duration(seconds: float) -> str:
    return format_with_unit(seconds, ["s", "min", "h"], factor=60, limit=120)


def format_with_unit(value: float, units: list[str], *, factor: float, limit: float) -> str:
    """Format `value` in the first unit that brings it below `limit`. Each unit is `factor` times the one before."""
    for unit in units[:-1]:
        if value < limit:
            return f"{format_short(value)} {unit}"
        value /= factor
    return f"{format_short(value)} {units[-1]}"


def format_short(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
