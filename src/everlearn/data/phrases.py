"""Formats row numbers and names for messages, keeping the result short however many there are."""

from collections.abc import Iterable, Sequence

from everlearn.console import printable

_MAX_NAME_LENGTH = 40


def numbered(unit: str, numbers: Sequence[int], max_ranges: int = 50) -> str:
    """List ascending numbers as ranges, such as "lines 2, 5-9"."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:max_ranges])
    omitted = sum(last - first + 1 for first, last in ranges[max_ranges:])
    noun = f"{unit}s" if len(numbers) > 1 else unit
    return f"{noun} {listed} and {omitted:,} more" if omitted else f"{noun} {listed}"


def quoted(names: Iterable[str], limit: int = 12) -> str:
    """List up to `limit` names in quotes, such as "'a', 'b' and 3 more"."""
    shortened = [name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 3] + "..." for name in names]
    listed = ", ".join(f"'{printable(name)}'" for name in shortened[:limit])
    return f"{listed} and {len(shortened) - limit:,} more" if len(shortened) > limit else listed


def counted(count: int, noun: str) -> str:
    """Put a count before a noun that has a regular plural, as in "1 row" and "2 rows"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
