"""Labels from an everlearn ONNX export, with onnxruntime and tokenizers alone. Each export holds a copy of this file.

python classify.py "a text" "another text"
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
"""For one text: the probability of every head's labels, and each head's familiarity."""


class Classifier:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        folder = Path(folder)
        self.manifest = json.loads((folder / "everlearn.json").read_text(encoding="utf-8"))
        self.wrapping = runpy.run_path(str(folder / "wrapping.py"))
        if any(head["old_rule"] for head in self.manifest["heads"]):
            self.old_plain = runpy.run_path(str(folder / "old_wrapping.py"))["classifier_input"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # `[SEP]` in a text is five characters
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def predict(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """As everlearn's `predict`."""
        texts, outputs = [texts] if isinstance(texts, str) else texts, dict[str, Outputs]()
        heads = {
            head["name"]: self._answers(index, texts, outputs) for index, head in enumerate(self.manifest["heads"])
        }
        results = []
        for row in zip(*heads.values(), strict=True):
            answers = dict(zip(heads, row, strict=True))
            each = {"answers": {name: answer["prediction"] for name, answer in answers.items()}, "heads": answers}
            results.append(row[0] | each if len(answers) > 1 else row[0])
        return results

    def _answers(self, index: int, texts: Sequence[str], outputs: dict[str, Outputs]) -> list[dict[str, Any]]:
        """Of one head, which chooses for itself which parts of each text to read."""
        head = self.manifest["heads"][index]
        if head["old_rule"]:
            texts = [*map(self.old_plain, texts)]
        else:
            texts = self.wrapping["drop_out_of_scope_parts"](
                [*map(self.wrapping["unwrap"], texts)],
                partial(self._judge, index, outputs),
                one_sentence=head["one_sentence"],
                quotations=head["quotations"],
            )
        rows = zip(texts, self._outputs(texts, outputs), self._judge(index, outputs, texts), strict=True)
        return [
            _answer(head, probabilities[self._columns(index)], -fit.ood_score, abstained=not (text and fit.in_scope))
            for text, (probabilities, _), fit in rows
        ]

    def _judge(self, index: int, outputs: dict[str, Outputs], texts: Sequence[str]) -> list[Any]:
        least, fits = self.manifest["heads"][index]["threshold"], []
        for probabilities, familiarities in self._outputs(texts, outputs):
            value, scores = float(familiarities[index]), probabilities[self._columns(index)]
            fits.append(
                self.wrapping["Assessment"](-value, least is None or value >= least, scores.argmax(), scores.max())
            )
        return fits

    def _columns(self, index: int) -> slice:
        """Where one head's labels are among the probabilities."""
        counts = [len(head["labels"]) for head in self.manifest["heads"]]
        return slice(sum(counts[:index]), sum(counts[: index + 1]))

    def _outputs(self, texts: Sequence[str], known: dict[str, Outputs]) -> list[Outputs]:
        """The graph is run only on texts that are not yet `known`."""
        texts = [*map(self.wrapping["normalize_text"], texts)]
        new = [text for text in dict.fromkeys(texts) if text not in known]
        known.update(zip(new, self._run(new), strict=True))
        return [known[text] for text in texts]

    def _run(self, texts: Sequence[str]) -> list[Outputs]:
        rows = [self._row(encoding) for encoding in self.tokenizer.encode_batch(texts)]
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place][0]))
        results: dict[int, Outputs] = {}
        while order:
            tokens = len(rows[order[0]][0])
            count = max(1, _BATCH_TOKENS // tokens)
            batch, order = order[:count], order[count:]
            ids = np.full((len(batch), tokens), self.manifest["pad"], dtype=np.int64)
            mask = np.zeros_like(ids)
            for index, place in enumerate(batch):
                ids[index, : len(rows[place][0])], mask[index, : len(rows[place][0])] = rows[place]
            outputs = self.session.run(None, {"input_ids": ids, "attention_mask": mask})
            results.update(zip(batch, zip(*outputs, strict=True), strict=True))
        return [results[place] for place in range(len(rows))]

    def _row(self, encoding: Any) -> tuple[list[int], list[int]]:
        """Ids and their mask. A text of several windows has them side by side, each padded to a whole one."""
        windows = [part.ids or [self.manifest["end"]] for part in [encoding, *encoding.overflowing]]
        size = self.manifest["window"] if windows[1:] else len(windows[0])
        ids, mask = list[int](), list[int]()
        for window in windows[: self.manifest["windows"]]:
            ids += window + [self.manifest["pad"]] * (size - len(window))
            mask += [1] * len(window) + [0] * (size - len(window))
        return ids, mask


def _answer(head: dict[str, Any], probabilities: np.ndarray, familiarity: float, abstained: bool) -> dict[str, Any]:
    best, labels = int(probabilities.argmax()), head["labels"]
    prediction, confidence = labels[best], probabilities[best]
    if head["several"]:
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
