"""Labels from an everlearn ONNX export, with onnxruntime and tokenizers alone. Each export holds a copy of this file.

python classify.py "a text" "another text"
"""

import json
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

_BATCH_TOKENS = 1024


class Classifier:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        folder = Path(folder)
        self.manifest = json.loads((folder / "everlearn.json").read_text(encoding="utf-8"))
        self.plain = runpy.run_path(str(folder / "wrapping.py"))["plain"]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # `[SEP]` in a text is five characters
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def predict(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """As everlearn's `predict`."""
        texts = [self.plain(text) for text in ([texts] if isinstance(texts, str) else texts)]
        rows = [self._row(encoding) for encoding in self.tokenizer.encode_batch(texts)]
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place][0]))
        found: dict[int, dict[str, Any]] = {}
        while order:
            tokens = len(rows[order[0]][0])
            count = max(1, _BATCH_TOKENS // tokens)
            batch, order = order[:count], order[count:]
            ids = np.full((len(batch), tokens), self.manifest["pad"], dtype=np.int64)
            mask = np.zeros_like(ids)
            for index, place in enumerate(batch):
                ids[index, : len(rows[place][0])], mask[index, : len(rows[place][0])] = rows[place]
            outputs = self.session.run(None, {"input_ids": ids, "attention_mask": mask})
            found |= {place: self._answer(texts[place], *row) for place, *row in zip(batch, *outputs, strict=True)}
        return [found[place] for place in range(len(rows))]

    def _row(self, encoding: Any) -> tuple[list[int], list[int]]:
        """Ids and their mask. A text of several windows has them side by side, each padded to a whole one."""
        windows = [part.ids or [self.manifest["end"]] for part in [encoding, *encoding.overflowing]]
        size = self.manifest["window"] if windows[1:] else len(windows[0])
        ids, mask = list[int](), list[int]()
        for window in windows[: self.manifest["windows"]]:
            ids += window + [self.manifest["pad"]] * (size - len(window))
            mask += [1] * len(window) + [0] * (size - len(window))
        return ids, mask

    def _answer(self, text: str, probabilities: np.ndarray, familiarities: np.ndarray) -> dict[str, Any]:
        answers, start = {}, 0
        for head, familiarity in zip(self.manifest["heads"], familiarities.tolist(), strict=True):
            own, start = probabilities[start : start + len(head["labels"])], start + len(head["labels"])
            best, several = int(own.argmax()), head["several"]
            abstained = not text or (head["threshold"] is not None and familiarity < head["threshold"])
            answers[head["name"]] = {
                "prediction": [head["labels"][i] for i in np.flatnonzero(own > 0.5)]
                if several
                else head["labels"][best],
                "task": None if abstained else head["tasks"][best],
                "confidence": float(np.maximum(own, 1 - own).prod() if several else own[best]),
                "abstained": abstained,
                "familiarity": familiarity,
            }
        first = next(iter(answers.values()))
        each = {"answers": {name: answer["prediction"] for name, answer in answers.items()}, "heads": answers}
        return first | each if len(answers) > 1 else first


if __name__ == "__main__":
    for answer in Classifier().predict(sys.argv[1:] or sys.stdin.read().splitlines()):
        print(json.dumps(answer))
