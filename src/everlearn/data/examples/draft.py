"""A file's examples before the unusable ones are left out and the kind of answer is decided."""

from dataclasses import dataclass, field

from everlearn.data.task import Example


@dataclass(kw_only=True)
class Draft:
    """One example for each row, with what is known about the rows. Everything is indexed by the row's number."""

    # These are described in `Table`.
    unit: str
    details: dict[str, str]
    notes: list[str] = field(default_factory=list)
    unannotated: set[int] = field(default_factory=set)

    # These are described in `Dataset`.
    joined_columns: tuple[str, ...] = ()
    answer_and_unused_columns: tuple[str, ...] = ()

    answer_column: str | None = None
    """The answer column's normalised name. None if the answers are replies in chats, or were given as Examples."""
    examples: dict[int, Example] = field(default_factory=dict)
    """An answer that was a list is held as its JSON text."""
    has_list_answers: bool = False
    """Whether some answer was a real list, and not just a text that looks like one."""
    unusable: dict[int, str] = field(default_factory=dict)
    """Why a row cannot be learned from."""
    answer_indents: dict[int, str] = field(default_factory=dict)
    """The indent that was trimmed from a row's answer. It is put back if the answers turn out to be free text."""
