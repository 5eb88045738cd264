"""Predicts labels from an everlearn ONNX export, using only onnxruntime and tokenizers. Each export has a copy.

Usage: python classify.py "a text" "another text"
"""

import json
import runpy
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

_BATCH_TOKENS = 1024

Outputs = tuple[np.ndarray, np.ndarray]
"""The graph's outputs for one text: the probabilities of all heads' labels, and each head's familiarity."""


class Classifier:
    """An exported classifier. Each of its heads answers one question, with its own labels and abstention threshold."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        folder = Path(folder)
        self.manifest = json.loads((folder / "everlearn.json").read_text(encoding="utf-8"))
        self.heads = self.manifest["heads"]
        # These are loaded by path, so that two exports in one process each use their own copy.
        self.wrapping = runpy.run_path(str(folder / "wrapping.py"))
        if any(head["old_rule"] for head in self.heads):
            self.old_wrapping = runpy.run_path(str(folder / "old_wrapping.py"))
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # treat "[SEP]" in a text as ordinary characters
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def predict(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """Return what `everlearn predict --json` gives: the first head's answer, and every head's if there are more."""
        if isinstance(texts, str):
            texts = [texts]
        cache: dict[str, Outputs] = {}
        by_head = [self._predict_head(index, texts, cache) for index in range(len(self.heads))]
        if len(by_head) == 1:
            return by_head[0]
        results = []
        for row in zip(*by_head, strict=True):
            answers = {head["name"]: answer for head, answer in zip(self.heads, row, strict=True)}
            predictions = {name: answer["prediction"] for name, answer in answers.items()}
            results.append(row[0] | {"answers": predictions, "heads": answers})
        return results

    def _predict_head(self, index: int, texts: Sequence[str], cache: dict[str, Outputs]) -> list[dict[str, Any]]:
        head = self.heads[index]
        if head["old_rule"]:  # it was learned by an earlier release
            texts = [self.old_wrapping["classifier_input"](text) for text in texts]
        else:
            texts = self.wrapping["drop_out_of_scope_parts"](
                [self.wrapping["unwrap"](text) for text in texts],
                partial(self._assess, index, cache=cache),
                one_sentence=head["one_sentence"],
                quotations=head["quotations"],
            )
        outputs = self._head_outputs(index, texts, cache)
        return [
            _answer(head, probabilities, familiarity, abstained=not (text and _in_scope(head, familiarity)))
            for text, (probabilities, familiarity) in zip(texts, outputs, strict=True)
        ]

    def _assess(self, index: int, texts: Sequence[str], cache: dict[str, Outputs]) -> list[Any]:
        return [
            self.wrapping["Assessment"](
                ood_score=-familiarity,
                in_scope=_in_scope(self.heads[index], familiarity),
                label=probabilities.argmax(),
                confidence=probabilities.max(),
            )
            for probabilities, familiarity in self._head_outputs(index, texts, cache)
        ]

    def _head_outputs(
        self, index: int, texts: Sequence[str], cache: dict[str, Outputs]
    ) -> list[tuple[np.ndarray, float]]:
        """Return one head's probabilities and familiarity for each text. Only texts not in `cache` are run."""
        texts = [self.wrapping["normalize_text"](text) for text in texts]
        new_texts = [text for text in dict.fromkeys(texts) if text not in cache]
        cache.update(zip(new_texts, self._run(new_texts), strict=True))
        start = sum(len(head["labels"]) for head in self.heads[:index])
        end = start + len(self.heads[index]["labels"])
        outputs = [cache[text] for text in texts]
        return [(probabilities[start:end], float(familiarities[index])) for probabilities, familiarities in outputs]

    def _run(self, texts: Sequence[str]) -> list[Outputs]:
        """Run the graph in batches of similar length."""
        rows = [self._ids_and_mask(encoding) for encoding in self.tokenizer.encode_batch(texts)]
        lengths = [len(ids) for ids, _ in rows]
        pending = sorted(range(len(rows)), key=lambda row: -lengths[row])
        results: dict[int, Outputs] = {}
        while pending:
            n_tokens = lengths[pending[0]]
            batch_size = max(1, _BATCH_TOKENS // n_tokens)
            batch, pending = pending[:batch_size], pending[batch_size:]
            ids = np.full((len(batch), n_tokens), self.manifest["pad"], dtype=np.int64)
            mask = np.zeros_like(ids)
            for position, row in enumerate(batch):
                ids[position, : lengths[row]], mask[position, : lengths[row]] = rows[row]
            outputs = self.session.run(None, {"input_ids": ids, "attention_mask": mask})
            results.update(zip(batch, zip(*outputs, strict=True), strict=True))
        return [results[row] for row in range(len(rows))]

    def _ids_and_mask(self, encoding: Any) -> tuple[list[int], list[int]]:
        """Return one row of input. A text longer than one window has its windows concatenated, each padded in full."""
        windows = [part.ids or [self.manifest["end"]] for part in [encoding, *encoding.overflowing]]
        size = self.manifest["window"] if len(windows) > 1 else len(windows[0])
        ids: list[int] = []
        mask: list[int] = []
        for window in windows[: self.manifest["windows"]]:
            ids += window + [self.manifest["pad"]] * (size - len(window))
            mask += [1] * len(window) + [0] * (size - len(window))
        return ids, mask


def _in_scope(head: dict[str, Any], familiarity: float) -> bool:
    return head["threshold"] is None or familiarity >= head["threshold"]


def _answer(head: dict[str, Any], probabilities: np.ndarray, familiarity: float, abstained: bool) -> dict[str, Any]:
    best, labels = int(probabilities.argmax()), head["labels"]
    prediction, confidence = labels[best], probabilities[best]
    if head["several"]:  # multi-label: the confidence is that of the whole set
        prediction = [labels[index] for index in np.flatnonzero(probabilities > 0.5)]
        confidence = np.maximum(probabilities, 1 - probabilities).prod()
    return {
        "prediction": prediction,
        "task": None if abstained else head["tasks"][best],
        "confidence": float(confidence),
        "abstained": abstained,
        "familiarity": familiarity,
    }


if __name__ == "__main__":
    for answer in Classifier().predict(sys.argv[1:] or sys.stdin.read().splitlines()):
        print(json.dumps(answer))
