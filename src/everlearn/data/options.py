"""The user's options for reading a data file."""

from dataclasses import dataclass
from typing import Literal

from everlearn.config import option


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a data file. Whatever is left out is recognised from the file."""

    text_column: str | list[str] | None = option(
        None, "the column of inputs, by name or number; repeat it to join several"
    )
    answer_column: str | None = option(None, "the column of answers, by name or by number from 1")
    encoding: str | None = option(None, "a text file's encoding, such as cp1251 or shift_jis")
    separator: str | None = option(None, "the character between columns, or tab, or space")
    sheet: str | None = option(None, "a workbook's sheet, by name or by number from 1")
    split: str | None = option(None, "a data set's split (default: train)")
    no_header: bool = option(False, "the first row is data: an input, then its answer")
    answers: Literal["auto", "labels", "text"] = option("auto", "a closed set of labels, or free text")
    label_separator: str | None = option(None, "the character between a cell's labels, such as '|', or space, or none")
    label_case: Literal["refuse", "merge", "keep"] = option("refuse", "what to do with labels that differ only in case")

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column] if isinstance(self.text_column, str) else list(self.text_column or ())

    @property
    def by_number(self) -> bool:
        """Whether an input column is given by its number, which suggests that the file has no header."""
        return any(name.isdecimal() for name in self.text_columns)


DEFAULT_READING = ReadOptions()
