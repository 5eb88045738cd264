"""Exports a classifier as one ONNX graph from tokens to probabilities, and checks the export against `predict`."""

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

_TOLERANCE = 2e-3  # float32 rounding cannot explain a larger difference in a confidence or a familiarity
_MAX_CHECKED_LABELS = 100
_README = """# An everlearn classifier

This is a sentence encoder and a classifier of {n_labels} labels, as one ONNX graph. It needs `onnxruntime` and
`tokenizers`, and holds no row's text or vector.

```python
from classify import Classifier

Classifier().predict(["a text", "another text"])
```

Each answer is what `everlearn predict --json` gives. **Read `abstained` first**: `prediction` is the best label even
for a text that is out of scope.

To run it from another programming language, follow the steps of `classify.py`:

1. Turn HTML and emoji into words and remove greeting and sign-off formulas, as `unwrap` in `wrapping.py` does.
2. Encode with `tokenizer.json`, which lowercases the text and truncates it to {window} tokens.
3. Run `model.onnx` on `input_ids` and `attention_mask`, both int64 and (rows, tokens), padded on the right.
   To read past the first {window} tokens, pad each of a text's windows to that length, and concatenate them.
4. `probabilities` is (rows, labels), in the order of the heads and labels in `everlearn.json`.
   `familiarity` is (rows, heads), and a head abstains where that is below its `threshold`.
5. For a text of several lines or sentences, `drop_out_of_scope_parts` in `wrapping.py` repeats steps 2 to 4 on its
   parts, and leaves out those that are out of scope, such as a signature.

A head with `old_rule` in `everlearn.json` was learned by an earlier release. It uses `old_wrapping.py` in step 1, and
skips step 5.
"""


class _ClassifierGraph(nn.Module):
    """Runs the encoder, the random features and every head, in a form that can be traced."""

    def __init__(self, model: ClassifierModel, heads: Mapping[str, Head]) -> None:
        super().__init__()
        on_cpu = model.encoder.device.type == "cpu"
        self.network = model.encoder.network if on_cpu else copy.deepcopy(model.encoder.network).cpu()
        self.features, self.heads = model.features, list(heads.values())
        self.window, self.middle = model.encoder.window, model.options.middle

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Take (rows, tokens), where a long text's windows are concatenated. Returns probabilities and familiarity."""
        n_rows, n_tokens = input_ids.shape
        window = torch.sym_min(n_tokens, self.window)
        ids, mask = input_ids.reshape(-1, window), attention_mask.reshape(-1, window)
        has_tokens = mask[:, :1]
        # A window that is all padding attends to its first token, since attending to none gives NaN.
        mask = torch.cat([torch.ones_like(has_tokens), mask[:, 1:]], dim=1)
        window_vectors = self.network(ids, mask, self.middle) * has_tokens
        vectors = normalize(window_vectors.reshape(n_rows, -1, window_vectors.shape[1]).sum(dim=1))
        features = self.features(vectors)
        outputs = [head(vectors, features) for head in self.heads]
        probabilities = torch.cat([output.probabilities for output in outputs], dim=1)  # (rows, all heads' labels)
        return probabilities, torch.stack([output.familiarity for output in outputs], dim=1)  # (rows, heads)


def require_onnx() -> None:
    for module in ("onnxscript", "onnxruntime"):
        require(module, "onnx", "An ONNX export")


def export_onnx(config: LearnerConfig, classifier: ClassifierPredictor, out: Path, task: str | None) -> Export:
    """Write the graph, the tokenizer and a script that runs them to `out`. With `task`, write only its labels."""
    model, encoder, heads = classifier.model, classifier.model.encoder, classifier.active_heads(task)
    manifest = {
        "format": EXPORT_FORMAT,
        "model": Path(config.model).name if Path(config.model).is_absolute() else config.model,
        "method": config.method,
        "window": encoder.window,
        "windows": model.options.windows,
        "pad": encoder.tokens.pad_id,
        "end": encoder.tokens.end_id,
        "heads": [_head_manifest(name, head, classifier, task) for name, head in heads.items()],
    }
    with files.drafting(out.resolve()) as draft:
        draft.mkdir()
        _write_graph(_ClassifierGraph(model, heads).eval(), draft / "model.onnx")
        encoder.tokenizer.save(str(draft / "tokenizer.json"))
        files.write_json(draft / MANIFEST, manifest)
        shutil.copyfile(Path(__file__).with_name("classify.py"), draft / "classify.py")
        for name in heads:
            for file_name, source in classifier.preprocessing(name).rules.export_files.items():
                shutil.copyfile(source, draft / file_name)
        n_labels = sum(len(head.labels) for head in heads.values())
        (draft / "README.md").write_text(_README.format(n_labels=n_labels, window=encoder.window), encoding="utf-8")
        check = _check_export(draft, classifier, task)
    return {"format": "onnx", "precision": encoder.precision, "labels": n_labels, "check": check}


def _head_manifest(name: str, head: Head, classifier: ClassifierPredictor, task: str | None) -> dict[str, Any]:
    """Return the head's entry in everlearn.json, which classify.py reads."""
    threshold = head.threshold(DEFAULT_ABSTAIN)
    owners, preprocessing = classifier.label_owners(name), classifier.preprocessing(name)
    return {
        "name": name,
        "several": head.multilabel,
        "threshold": threshold if math.isfinite(threshold) else None,
        "labels": head.labels,
        "tasks": [task or owners[label] for label in head.labels],
        "old_rule": preprocessing.rules.is_old,
        "one_sentence": preprocessing.one_sentence,
        "quotations": preprocessing.quotations,
    }


def _write_graph(graph: _ClassifierGraph, path: Path) -> None:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ids, dynamic_axes = torch.ones(2, 3 * graph.window, dtype=torch.long), {0: "rows", 1: "tokens"}
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            graph,
            (ids, ids.clone()),
            input_names=["input_ids", "attention_mask"],
            output_names=["probabilities", "familiarity"],
            dynamic_shapes=(dynamic_axes, dynamic_axes),
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # it holds stack traces, which reveal local paths
    program.save(path)


def _check_export(folder: Path, classifier: ClassifierPredictor, task: str | None) -> dict[str, Any]:
    """Run the export and the learner on the same texts, and raise if they differ by more than rounding."""
    from everlearn.classifier import classify

    texts = _sample_texts(classifier, task)
    in_fp32 = copy.copy(classifier)
    in_fp32.exact = True
    expected = in_fp32.predict([Example(text) for text in texts], task, abstain=DEFAULT_ABSTAIN)
    exported = classify.Classifier(folder).predict(texts)
    differences, n_same = list[float](), 0
    for expected_row, exported_row in zip(expected, exported, strict=True):
        pairs = list(zip(_head_answers(expected_row), _head_answers(exported_row), strict=True))
        differences += [abs(left[key] - right[key]) for left, right in pairs for key in ("confidence", "familiarity")]
        n_same += all(left["prediction"] == right["prediction"] for left, right in pairs)
    if not all(difference <= _TOLERANCE for difference in differences):  # written so that NaN fails too
        raise EverlearnError(
            f"The export's confidences differ from the learner's by {max(differences):.2g}, so it was not kept. "
            "Serve the learner with `everlearn serve`, and please report this."
        )
    return {"prompts": len(texts), "same_answers": n_same, "confidence_difference": max(differences)}


def _sample_texts(classifier: ClassifierPredictor, task: str | None) -> list[str]:
    """The learner keeps no row's text, so return the labels' names, and some texts of awkward kinds and lengths."""
    names = [label.replace("_", " ") for head in classifier.active_heads(task).values() for label in head.labels]
    long_text = " ".join(names * (1 + 2 * classifier.model.encoder.window // len(names)))  # over two windows
    mail = f"Hi team,\n{names[0].upper()} [SEP] </s>\n\nThanks, Sam"
    return [*names[:_MAX_CHECKED_LABELS], "", "?", mail, long_text, long_text[: len(long_text) // 2]]


def _head_answers(prediction: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return list(prediction["heads"].values()) if "heads" in prediction else [prediction]
