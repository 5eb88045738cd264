"""everlearn beside other ways to learn labels, on ten months of CLINC150 and one encoder, all in fp32.

    pip install sentence-transformers setfit "model2vec[distill,train]" adaptive-classifier
    python benchmarks/labels.py --data DIR [--shots 10] [--only NAME ...]

A side that learns from all rows at once does so only in the last month, which is the one that is timed.
Times are CPU seconds, with each library imported and its encoder downloaded.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from analytic import Rows, months, read, seconds

from everlearn import Learner
from everlearn.console import table

Predict = Callable[[list[str]], Sequence[str]]
Side = tuple[Callable[[], object], Predict]
"""What adds the last month, and what then answers."""


def columns(months: Sequence[Rows]) -> tuple[list[str], list[str]]:
    return [row["text"] for rows in months for row in rows], [row["label"] for rows in months for row in rows]


def everlearn(model: str, months: Sequence[Rows], scratch: Path) -> Side:
    learner = Learner.create(scratch / "learner", model)
    for index, rows in enumerate(months[:-1]):
        learner.learn(rows, f"month {index + 1}")
    return lambda: learner.learn(months[-1], "last"), lambda texts: [
        one["prediction"] for one in learner.predict(texts)
    ]


def logistic_regression(model: str, months: Sequence[Rows], scratch: Path) -> Side:
    """It keeps the old rows' vectors, so it encodes only the new ones. C was chosen on the development rows."""
    import numpy as np
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder, head = SentenceTransformer(model, device="cpu"), LogisticRegression(max_iter=1000)
    head.set_params(C=10 if len(months[0]) > 500 else 100)
    old = encoder.encode(columns(months[:-1])[0])
    return (
        lambda: head.fit(np.vstack([old, encoder.encode(columns(months[-1:])[0])]), columns(months)[1]),
        lambda texts: head.predict(encoder.encode(texts)),
    )


def setfit(model: str, months: Sequence[Rows], scratch: Path) -> Side:
    """Its default pairs every two rows, which takes days at this size, so it gets 1,000 steps of 16 pairs."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    classifier, (texts, labels) = SetFitModel.from_pretrained(model, device="cpu"), columns(months)
    settings = TrainingArguments(str(scratch / "setfit"), max_steps=1000, save_strategy="no", report_to="none")
    trainer = Trainer(classifier, settings, train_dataset=Dataset.from_dict({"text": texts, "label": labels}))
    return trainer.train, classifier.predict


def model2vec(model: str, months: Sequence[Rows], scratch: Path) -> Side:
    """Distilled from the same encoder, once, which is not timed."""
    from model2vec.distill import distill
    from model2vec.train import StaticModelForClassification

    classifier = StaticModelForClassification.from_static_model(model=distill(model, device="cpu"))
    return lambda: classifier.fit(*columns(months), device="cpu"), classifier.predict


def adaptive_classifier(model: str, months: Sequence[Rows], scratch: Path) -> Side:
    from adaptive_classifier import AdaptiveClassifier

    classifier = AdaptiveClassifier(model, device="cpu", use_onnx=False)
    for rows in months[:-1]:
        classifier.add_examples(*columns([rows]))
    return (
        lambda: classifier.add_examples(*columns(months[-1:])),
        lambda texts: [found[0][0] for found in classifier.predict_batch(texts, k=1)],
    )


SIDES = {  # and what each must keep of the old rows to add a month
    "everlearn": (everlearn, "sums, and a sample of vectors"),
    "logistic-regression": (logistic_regression, "every vector"),
    "setfit": (setfit, "every text"),
    "model2vec": (model2vec, "every text"),
    "adaptive-classifier": (adaptive_classifier, "texts and vectors"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds clinc150/")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--shots", type=int, help="rows a label (default: all 100)")
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    train = list(months(read(args.data / "clinc150" / "train.csv"), args.shots).values())
    texts, labels = columns([read(args.data / "clinc150" / f"{args.split}.csv")])
    rows = [["side", "accuracy", "seconds to add month 10", "rows a second", "keeps"]]
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            add, predict = SIDES[name][0](args.model, train, Path(scratch))
            answers: list[str] = []
            adding, answering = seconds(add), seconds(lambda: answers.extend(predict(texts)))  # noqa: B023
        accuracy = 100 * fmean(answer == label for answer, label in zip(answers, labels, strict=True))
        rows.append([name, f"{accuracy:.1f}", f"{adding:.1f}", f"{len(texts) / answering:.0f}", SIDES[name][1]])
        print(*rows[-1], flush=True)
    print(table(rows, numbers=True))


if __name__ == "__main__":
    main()
