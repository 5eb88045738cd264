"""A classifier as one ONNX graph, from tokens to probabilities, checked against `predict`."""

import copy
import logging
import math
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from everlearn.classifier.head import Head
from everlearn.classifier.model import ClassifierModel
from everlearn.classifier.predictor import ClassifierPredictor
from everlearn.config import DEFAULT_ABSTAIN
from everlearn.data.task import Example
from everlearn.errors import EverlearnError, require
from everlearn.results import Export
from everlearn.store import files
from everlearn.store.records import EXPORT_FORMAT, MANIFEST, LearnerConfig

_ROUNDING = 2e-3  # of a confidence or a familiarity: more than float32 can explain
_MOST_LABELS = 100  # whose names are among the texts of the check
_README = """# An everlearn classifier

The encoder and {count} labels in one graph. It needs `onnxruntime` and `tokenizers`, and holds no row's text or vector.

```python
from classify import ClassifierPredictor

Classifier().predict(["a text", "another text"])
```

Each answer is what `everlearn predict --json` gives. **Read `abstained` first**: `prediction` is the best label even
for a text that is out of scope.

In another language, do as `classify.py` does:

1. Turn HTML and emoji into words and remove greeting and sign-off formulas, as `unwrap` in `wrapping.py` does.
2. Encode with `tokenizer.json`, which lowers the case and cuts at {window} tokens.
3. Run `model.onnx` on `input_ids` and `attention_mask`, both int64 and (rows, tokens), padded on the right.
   To read past the first {window} tokens, pad each of a text's windows to that length, and put them side by side.
4. `probabilities` is (rows, labels), in the order of the heads and labels in `everlearn.json`.
   `familiarity` is (rows, heads), and a head abstains where that is below its `threshold`.
5. For a text of several lines or sentences, `drop_out_of_scope_parts` in `wrapping.py` repeats steps 2 to 4 on its
   parts, and leaves out those that are out of scope, such as a signature.

A head with `old_rule` in `everlearn.json` was learned by an earlier release. It uses `old_wrapping.py` in step 1, and
skips step 5.
"""


class _Graph(nn.Module):
    def __init__(self, model: ClassifierModel, heads: Mapping[str, Head]) -> None:
        super().__init__()
        on_cpu = model.encoder.device.type == "cpu"
        self.network = model.encoder.network if on_cpu else copy.deepcopy(model.encoder.network).cpu()
        self.features, self.heads = model.features, list(heads.values())
        self.window, self.middle = model.encoder.window, model.options.middle

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        rows, tokens = input_ids.shape
        size = torch.sym_min(tokens, self.window)
        ids, mask = input_ids.reshape(-1, size), attention_mask.reshape(-1, size)
        used = mask[:, :1]
        # A window that is all padding attends to its first token, since attending to none gives NaN.
        windows = self.network(ids, torch.cat([torch.ones_like(used), mask[:, 1:]], dim=1), self.middle) * used
        vectors = normalize(windows.reshape(rows, -1, windows.shape[1]).sum(dim=1))
        features = self.features(vectors)
        found = [head(vectors, features) for head in self.heads]
        return torch.cat([one.probabilities for one in found], 1), torch.stack([one.familiarity for one in found], 1)


def require_onnx() -> None:
    for module in ("onnxscript", "onnxruntime"):
        require(module, "onnx", "An ONNX export")


def export_onnx(config: LearnerConfig, classifier: ClassifierPredictor, out: Path, task: str | None) -> Export:
    model, encoder, heads = classifier.model, classifier.model.encoder, classifier.active_heads(task)
    manifest = {
        "format": EXPORT_FORMAT,
        "model": Path(config.model).name if Path(config.model).is_absolute() else config.model,
        "method": config.method,
        "window": encoder.window,
        "windows": model.options.windows,
        "pad": encoder.tokens.pad_id,
        "end": encoder.tokens.end_id,
        "heads": [_described(name, head, classifier, task) for name, head in heads.items()],
    }
    with files.drafting(out.resolve()) as draft:
        draft.mkdir()
        _write_graph(_Graph(model, heads).eval(), draft / "model.onnx")
        encoder.tokenizer.save(str(draft / "tokenizer.json"))
        files.write_json(draft / MANIFEST, manifest)
        shutil.copyfile(Path(__file__).with_name("classify.py"), draft / "classify.py")
        for name in heads:
            for file_name, source in classifier.preprocessing(name).rules.export_files.items():
                shutil.copyfile(source, draft / file_name)
        count = sum(len(head.labels) for head in heads.values())
        (draft / "README.md").write_text(_README.format(count=count, window=encoder.window), encoding="utf-8")
        check = _check(draft, classifier, task)
    return {"format": "onnx", "precision": encoder.precision, "labels": count, "check": check}


def _described(name: str, head: Head, classifier: ClassifierPredictor, task: str | None) -> dict[str, Any]:
    threshold, owners, reading = (
        head.threshold(DEFAULT_ABSTAIN),
        classifier.label_owners(name),
        classifier.preprocessing(name),
    )
    return {
        "name": name,
        "several": head.multilabel,
        "threshold": threshold if math.isfinite(threshold) else None,
        "labels": head.labels,
        "tasks": [task or owners[label] for label in head.labels],
        "old_rule": reading.rules.is_old,
        "one_sentence": reading.one_sentence,
        "quotations": reading.quotations,
    }


def _write_graph(graph: _Graph, path: Path) -> None:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ids, sizes = torch.ones(2, 3 * graph.window, dtype=torch.long), {0: "rows", 1: "tokens"}
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            graph,
            (ids, ids.clone()),
            input_names=["input_ids", "attention_mask"],
            output_names=["probabilities", "familiarity"],
            dynamic_shapes=(sizes, sizes),
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def _check(folder: Path, classifier: ClassifierPredictor, task: str | None) -> dict[str, Any]:
    """No row is left to check on, so the labels' names stand in, with texts of awkward kinds and lengths."""
    from everlearn.classifier import classify

    names = [label.replace("_", " ") for head in classifier.active_heads(task).values() for label in head.labels]
    long = " ".join(names * (1 + 2 * classifier.model.encoder.window // len(names)))
    texts = [
        *names[:_MOST_LABELS],
        "",
        "?",
        f"Hi team,\n{names[0].upper()} [SEP] </s>\n\nThanks, Sam",
        long,
        long[: len(long) // 2],
    ]
    ours, theirs = (
        classifier.predict([*map(Example, texts)], task, abstain=DEFAULT_ABSTAIN),
        classify.Classifier(folder).predict(texts),
    )
    pairs = [
        (left.get("heads", {"": left}).values(), right.get("heads", {"": right}).values())
        for left, right in zip(ours, theirs, strict=True)
    ]
    each = [list(zip(*pair, strict=True)) for pair in pairs]
    gaps = [abs(a[key] - b[key]) for heads in each for a, b in heads for key in ("confidence", "familiarity")]
    if not all(gap <= _ROUNDING for gap in gaps):
        raise EverlearnError(
            f"The export's confidences differ from the learner's by {max(gaps):.2g}, so it was not kept. "
            "Serve the learner with `everlearn serve`, and please report this."
        )
    same = sum(all(a["prediction"] == b["prediction"] for a, b in heads) for heads in each)
    return {"prompts": len(texts), "same_answers": same, "confidence_difference": max(gaps)}
