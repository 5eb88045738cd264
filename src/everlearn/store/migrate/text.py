"""Chooses the rules for reading and hashing a row: the current ones, or those of formats 1 and 2.

A stage holds vectors and hashes of the text that it learned, so it must always read inputs by the same rules.
Callers take `text_rules(*specs)` and use it without asking which rules they got.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from everlearn.data import keys, message, wrapping
from everlearn.data.cells import normalized
from everlearn.data.task import TEXT_RULE, Example, Numbers, TaskSpec
from everlearn.data.wrapping import Assessor
from everlearn.store.migrate import wrapping as old_wrapping

# Copies of what data/keys.py had in format 2, which must not follow later changes there.
_NO_PUNCTUATION = {code: " " for code in range(0x10000) if unicodedata.category(chr(code))[0] == "P"}
_NO_PUNCTUATION |= dict.fromkeys(map(ord, "'’"), "")
_IDENTIFIER = re.compile(r"#\s?\d+|\b[a-z]{2,5}-\d+|\b(?:ticket|order|case|ref|id|invoice)[\s#:.]{0,3}\d+")
_NUMBER = re.compile(r"\b(?:ticket|ref|case) \d+|\d+")
_MAX_SENTENCES = 12


class TextRules:
    """The current rules, which are implemented in `everlearn.data`."""

    is_old = False
    keeps_indents = True
    """Whether a language model reads and writes the white space around a text, which matters for code."""
    classifier_reads_history = True
    """Whether a classifier may read the earlier turns of a chat."""
    export_files = {"wrapping.py": wrapping.__file__}
    """The source files that classify.py needs in an ONNX export, by their names there."""

    def unwrap(self, text: str) -> str:
        return wrapping.unwrap(text)

    def key_of(self, example: Example, numbers: Numbers) -> str:
        return keys.key_of(example, numbers)

    def possible_keys(self, example: Example, numbers: Numbers, current_key: str) -> set[str]:
        """Return the keys under which a stage with these rules may know the example."""
        return {current_key}

    def id_and_text(self, example: Example, spec: TaskSpec) -> tuple[str, str]:
        return keys.id_and_text(example, spec)

    def trim(self, example: Example) -> Example:
        """Strip the white space around each turn, unless these rules keep indents."""
        return example

    def model_input(self, example: Example, spec: TaskSpec) -> Example:
        """Return the example as a language model sees it for this task."""
        return message.model_input(self.trim(example), spec, self.unwrap)

    def classifier_input(self, example: Example, *, history: bool) -> str:
        """Return the text that a classifier starts from, before `shorten_for_classifier`."""
        return message.text_with_context(example) if history else self.unwrap(example.prompt)

    def shorten_for_classifier(
        self, texts: Sequence[str], assess: Assessor, *, one_sentence: bool, quotations: bool
    ) -> list[str]:
        """Return the part of each text that a classifier should read."""
        return wrapping.drop_out_of_scope_parts(texts, assess, one_sentence=one_sentence, quotations=quotations)

    def routes_by_parts(self, spec: TaskSpec, *, has_encoder: bool) -> bool:
        """Return whether a router may shorten a message to fit this task."""
        # A benchmark's tasks have neither labels nor an encoder, so their prompts are read whole.
        return has_encoder or bool(spec.labels)

    def shorten_for_routing(
        self, texts: Sequence[str], assess: Assessor, *, one_sentence: bool, quotations: bool, may_use_base_model: bool
    ) -> list[str]:
        """Return the part of each text that a router should read."""
        return message.shorten_for_routing(
            texts, assess, one_sentence=one_sentence, quotations=quotations, may_use_base_model=may_use_base_model
        )


class _OldTextRules(TextRules):
    """The rules of formats 1 and 2, for stages whose `text_rule` is 1. Their results must never change."""

    is_old = True
    keeps_indents = False
    classifier_reads_history = False
    export_files = TextRules.export_files | {"old_wrapping.py": old_wrapping.__file__}

    def unwrap(self, text: str) -> str:
        return old_wrapping.unwrap(text)

    def key_of(self, example: Example, numbers: Numbers) -> str:
        turns = [text for role, text in example.history if role != "system" or numbers == "counted"]
        whole = normalized("NFKC", "\n".join([*turns, self.unwrap(example.prompt)])).casefold()
        text = whole if numbers == "counted" else _IDENTIFIER.sub(" ", whole)
        if numbers == "ignored":
            text = _NUMBER.sub(" ", text.translate(_NO_PUNCTUATION))
        else:
            text = " ".join(
                word if re.search(r"\d|^[-*/]$", word) else word.translate(_NO_PUNCTUATION) for word in text.split()
            )
        return _hash(" ".join(text.split()) or whole)

    def possible_keys(self, example: Example, numbers: Numbers, current_key: str) -> set[str]:
        # Format 1 stored no keys, so those of its stages are computed when they are needed, by the current rule.
        return {current_key, self.key_of(example, numbers)}

    def id_and_text(self, example: Example, spec: TaskSpec) -> tuple[str, str]:
        text = old_wrapping.classifier_input(example.prompt)
        return _hash(text), text

    def trim(self, example: Example) -> Example:
        if example.prefix or example.suffix or example.keep_end:  # a benchmark's prompt stays as it was published
            return example
        history = tuple((role, text.strip()) for role, text in example.history)
        return replace(example, text=example.text.strip(), history=history)

    def classifier_input(self, example: Example, *, history: bool) -> str:
        return old_wrapping.classifier_input(example.prompt)

    def shorten_for_classifier(
        self, texts: Sequence[str], assess: Assessor, *, one_sentence: bool, quotations: bool
    ) -> list[str]:
        return list(texts)

    def routes_by_parts(self, spec: TaskSpec, *, has_encoder: bool) -> bool:
        return has_encoder and bool(spec.labels) and spec.one_sentence

    def shorten_for_routing(
        self, texts: Sequence[str], assess: Assessor, *, one_sentence: bool, quotations: bool, may_use_base_model: bool
    ) -> list[str]:
        """Return whichever has the lowest OOD score: the whole text, or one of its opening sentences in scope."""
        candidates = []
        for text in texts:
            sentences = message.opening_sentences(text)
            candidates.append([text, *map(self.unwrap, sentences)] if len(sentences) <= _MAX_SENTENCES else [text])
        flat = [candidate for group in candidates for candidate in group]
        assessed = dict(zip(flat, assess(flat), strict=True))
        return [
            min([whole, *(part for part in parts if assessed[part].in_scope)], key=lambda t: assessed[t].ood_score)
            for whole, *parts in candidates
        ]


CURRENT_RULES, OLD_RULES = TextRules(), _OldTextRules()


def text_rules(*specs: TaskSpec) -> TextRules:
    """Return the rules for a model of these tasks: the old ones only if every task was learned under them."""
    all_old = bool(specs) and all(spec.text_rule < TEXT_RULE for spec in specs)
    return OLD_RULES if all_old else CURRENT_RULES


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
