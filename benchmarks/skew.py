"""The method analytic beside balanced logistic regression, on noisy labels as they are and with one label made rare.

    pip install scikit-learn
    python benchmarks/skew.py --data DIR [--only NAME ...] [--cache FOLDER] [--set NAME=VALUE ...]

DIR holds CL_Benchmark/ and TRACE/. Each label in turn is cut to 8% of the training rows, and the scores are averaged.
The test rows are weighted to the same shares, which is less noisy than dropping most of that label's rows.
It solves the head as `learn` does, but from vectors that are encoded only once. --cache keeps them between runs.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV

from everlearn.classifier.calibration import is_calibration_row
from everlearn.classifier.head import CalibrationRow
from everlearn.classifier.model import AnalyticOptions, ClassifierModel
from everlearn.config import Hardware, build
from everlearn.console import table
from everlearn.data.keys import key_fraction, short_hash
from everlearn.models.sentence import DEFAULT_ENCODER, SentenceEncoder

RARE_SHARE = 0.08
SETS = {  # the folder, and how many of its first training and test rows are used
    "sst2": ("CL_Benchmark/SC/SST-2", 2000, 572),
    "yelp": ("CL_Benchmark/SC/yelp", 800, 400),
    "fomc": ("TRACE/FOMC", 500, 200),
    "agnews": ("CL_Benchmark/TC/agnews", 1500, 600),
}
COLUMNS = ["everlearn", "vectors, C=1", "vectors, tuned", "TF-IDF, C=1", "TF-IDF, tuned", "ECE", "ECE, vectors tuned"]


class Split(NamedTuple):
    texts: NDArray
    labels: NDArray
    vectors: NDArray


def read(args: argparse.Namespace, method: ClassifierModel, name: str, split: str) -> Split:
    folder, *counts = SETS[name]
    records = json.loads((args.data / folder / f"{split}.json").read_bytes())[: counts[split == "test"]]
    if name == "fomc":
        rows = [(row["prompt"].split("Text:\n", 1)[1].rsplit("\nStance:", 1)[0], row["answer"]) for row in records]
    else:
        rows = [(row["sentence"].removeprefix("Text: ").strip(), row["label"]) for row in records]
    texts, path = [text.lower() for text, _ in rows], args.cache and args.cache / f"{name}-{split}.npy"
    vectors = np.load(path) if path and path.exists() else method.encode(texts).numpy()
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, vectors)
    return Split(np.array(texts, dtype=object), np.array([label for _, label in rows]), vectors)


def skewed(train: Split, test: Split) -> Iterator[tuple[Split, NDArray]]:
    """For each label, the training rows in which it is rare, and the test rows' weights."""
    odds = RARE_SHARE / (1 - RARE_SHARE)
    for label in np.unique(train.labels):
        rare, rare_in_test = train.labels == label, test.labels == label
        kept = ~rare | (rare.cumsum() <= round(odds * (~rare).sum()))
        weights = np.where(rare_in_test, odds * (~rare_in_test).sum() / rare_in_test.sum(), 1)
        yield Split(*(column[kept] for column in train)), weights


def analytic(method: ClassifierModel, train: Split, test: Split) -> tuple[NDArray, NDArray]:
    vectors, labels = torch.from_numpy(train.vectors), [(str(label),) for label in train.labels]
    probes = [
        CalibrationRow(vector, [row_labels])
        for text, vector, row_labels in zip(train.texts, vectors, labels, strict=True)
        if is_calibration_row(key_fraction(short_hash(text)), len(labels))
    ]
    head, asked = method.solve(method.statistics(vectors, labels), False, probes), torch.from_numpy(test.vectors)
    return np.array(head.labels), head(asked, method.features(asked)).probabilities.numpy()


def logistic_regressions(train: Split, test: Split) -> Iterator[tuple[NDArray, NDArray]]:
    words, model = TfidfVectorizer(sublinear_tf=True).fit(train.texts), LogisticRegression(class_weight="balanced")
    for inputs, asked in [(train.vectors, test.vectors), (words.transform(train.texts), words.transform(test.texts))]:
        for estimator in (model, GridSearchCV(model, {"C": [0.1, 1, 10, 100]}, cv=3, scoring="f1_macro")):
            estimator.fit(inputs, train.labels)
            yield estimator.classes_, estimator.predict_proba(asked)


def measure(method: ClassifierModel, train: Split, test: Split, weights: NDArray) -> list[float]:
    """The value of each of the `COLUMNS`: macro F1, and then the expected calibration error in ten bins."""
    scores, errors = [], []
    for labels, probabilities in (analytic(method, train, test), *logistic_regressions(train, test)):
        answers, confidences = labels[probabilities.argmax(axis=1)], probabilities.max(axis=1)
        scores.append(100 * f1_score(test.labels, answers, average="macro", sample_weight=weights))
        bins = np.minimum(10 * confidences, 9).astype(int)
        gaps = np.bincount(bins, weights * (confidences - (answers == test.labels)))
        errors.append(100 * np.abs(gaps).sum() / weights.sum())
    return [*scores, errors[0], errors[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--cache", type=Path, help="a folder for the vectors")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="options of analytic")
    args = parser.parse_args()
    options = build(AnalyticOptions, dict(pair.split("=") for pair in args.set))
    method = ClassifierModel(SentenceEncoder(DEFAULT_ENCODER, Hardware(precision="fp32")), options)
    rows = [["data", *COLUMNS]]
    for name in args.only:
        train, test = (read(args, method, name, split) for split in ("train", "test"))
        for title, cases in [(name, [(train, np.ones(len(test.labels)))]), (f"{name}, 8%", skewed(train, test))]:
            means = np.mean([measure(method, some, test, weights) for some, weights in cases], axis=0)
            rows.append([title, *(f"{mean:.1f}" for mean in means)])
    print(table(rows, numbers=True))


if __name__ == "__main__":
    main()
