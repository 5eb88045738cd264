"""Finding stop strings in text that is still being generated."""

from collections.abc import Sequence


def text_before_stop(text: str, stops: Sequence[str]) -> str | None:
    """Return the text before the earliest stop string, or None if the text has none."""
    positions = [text.index(stop) for stop in stops if stop in text]
    return text[: min(positions)] if positions else None


def stable_prefix(text: str, stops: Sequence[str]) -> str:
    """Return the part of the text that is safe to stream, because no later token can take it back.

    It leaves out an incomplete character, what may be the start of a stop string, and trailing whitespace.
    """
    text = text.rstrip("\ufffd")
    longest_stop = max(map(len, stops), default=0)
    for position in range(max(0, len(text) - longest_stop), len(text)):
        if any(stop.startswith(text[position:]) for stop in stops):
            return text[:position].rstrip()
    return text.rstrip()
