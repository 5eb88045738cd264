"""What happens to a classifier when labels are split, renamed or moved, and whether `discover` finds new ones.

    python benchmarks/label_life.py --data DIR [--model ENCODER] [--draws 3] [split] [drift] [discover]

Each draw picks its labels and rows at random. CLINC150 is scored on its test rows, and HWU64 on those it leaves over.
"""

import argparse
import csv
import logging
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from everlearn import Learner

Texts = Mapping[str, list[str]]
"""The texts of each intent."""


class Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text += record.getMessage()


class Trial:
    def __init__(self, train: Texts, test: Texts, groups: Mapping[str, str], model: str | None, seed: int) -> None:
        self.rng, self.test, self.groups, self.model = random.Random(seed), test, groups, model
        self.train = {intent: self.rng.sample(texts, len(texts)) for intent, texts in train.items()}
        self.folder, self.warnings = tempfile.TemporaryDirectory(), Warnings()
        logging.getLogger("everlearn").handlers = [self.warnings]

    def create(self, name: str) -> Learner:
        return Learner.create(Path(self.folder.name) / name, self.model)

    def month(self, number: int, labels: Mapping[str, str], size: int) -> list[dict[str, str]]:
        """`labels` has the label of each intent that occurs."""
        rows = slice(number * size, (number + 1) * size)
        return [{"text": text, "label": label} for intent, label in labels.items() for text in self.train[intent][rows]]

    def learn(self, learner: Learner, number: int, labels: Mapping[str, str], size: int, **keywords: float) -> str:
        """Return the warnings."""
        self.warnings.text = ""
        learner.learn(self.month(number, labels, size), f"month-{number}", max_forget=100, **keywords)
        return self.warnings.text

    def accuracy(self, learner: Learner, labels: Mapping[str, str]) -> float:
        rows = [(text, label) for intent, label in labels.items() for text in self.test[intent]]
        answers = learner.predict([text for text, _ in rows])
        return 100 * fmean(answer["prediction"] == label for answer, (_, label) in zip(answers, rows, strict=True))

    def queues(self) -> tuple[dict[str, str], list[str]]:
        """Return the queue of each of up to four intents from six queues, and the intents of the first."""
        by_queue = defaultdict(list)
        for intent in self.rng.sample(sorted(self.train), len(self.train)):
            by_queue[self.groups[intent]].append(intent)
        chosen = [intents[:4] for intents in by_queue.values() if len(intents) > 2][:6]
        return {intent: self.groups[intent] for intents in chosen for intent in intents}, chosen[0]


def split(trial: Trial) -> dict[str, float]:
    """Two months have one label for a queue's intents, and the third has one for each."""
    queues, parts = trial.queues()
    new, learner, fresh = queues | {intent: intent for intent in parts}, trial.create("desk"), trial.create("fresh")
    for number in range(2):
        trial.learn(learner, number, queues, 10)
    learner.relabel(queues[parts[0]], parts)
    for one in (learner, fresh):
        trial.learn(one, 2, new, 10)
    scopes = {"the new labels": {intent: intent for intent in parts}, "all labels": new}
    return {
        f"Accuracy on {scope}, {name}": trial.accuracy(one, labels)
        for scope, labels in scopes.items()
        for name, one in (("after a split", learner), ("from the new month alone", fresh))
    }


def drift(trial: Trial) -> dict[str, float]:
    """After three months, one intent moves to another queue, or one queue gets a new name."""
    (queues, parts), learner = trial.queues(), trial.create("desk")
    usual = [trial.learn(learner, number, queues, 7) for number in range(3)]
    results = {"Ordinary months with a warning (%)": 100 * fmean("look like" in text for text in usual[1:])}
    warned = trial.learn(learner, 3, queues | dict.fromkeys(parts, "new name"), 7)
    results["New names with a warning (%)"] = 100.0 * ("'new name' like" in warned)
    learner.rollback("month-2", erase=True)
    moved = {parts[0]: list(queues.values())[-1]}
    results["Moves with a warning (%)"] = 100.0 * ("contradict" in trial.learn(learner, 3, queues | moved, 7))
    for name in ("without fading", "with a half-life of 0.5"):
        results[f"Accuracy on the moved intent, {name}"] = trial.accuracy(learner, moved)
        results[f"Accuracy on the others, {name}"] = trial.accuracy(learner, dict(list(queues.items())[1:]))
        trial.learn(learner, 3, queues | moved, 7, half_life=0.5)
    return results


def discover(trial: Trial) -> dict[str, float]:
    """Ten intents are never learned, and their test rows are mixed with those of the others."""
    held_back, learner = set(trial.rng.sample(sorted(trial.train), 10)), trial.create("desk")
    trial.learn(learner, 0, {intent: intent for intent in trial.train if intent not in held_back}, 30)
    texts, intents = zip(*((text, intent) for intent in trial.train for text in trial.test[intent]), strict=True)
    groups, found, n_others = learner.discover(list(texts))["groups"], set(), 0
    for group in groups:
        [(intent, count)] = Counter(intents[row] for row in group["rows"]).most_common(1)
        if intent in held_back and count >= 0.7 * len(group["rows"]):
            found.add(intent)
        else:
            n_others += 1
    return {"Of 10 new intents, those with a group that is 70% pure": len(found), "Other groups": n_others}


def data_sets(folder: Path) -> Iterator[tuple[str, Texts, Texts, dict[str, str]]]:
    def read(name: str) -> tuple[Texts, dict[str, str]]:
        texts, groups = defaultdict(list), {}
        with (folder / "support" / name).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                texts[row["label"]].append(row["text"])
                groups[row["label"]] = row.get("domain", row["label"].partition("_")[0])  # or its scenario
        return texts, groups

    train, groups = read("clinc150/train.csv")
    yield "CLINC150", train, read("clinc150/test.csv")[0], groups
    texts, groups = read("hwu64.csv")
    large = {intent: rows for intent, rows in texts.items() if len(rows) >= 45}
    yield "HWU64", {k: rows[:30] for k, rows in large.items()}, {k: rows[30:] for k, rows in large.items()}, groups


if __name__ == "__main__":
    parts = {part.__name__: part for part in (split, drift, discover)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    for name, *data in data_sets(args.data):
        for part in args.parts:
            draws = [parts[part](Trial(*data, args.model, seed)) for seed in range(args.draws)]
            for measure in draws[0]:
                values = [draw[measure] for draw in draws]
                print(f"{name}: {measure}: {fmean(values):.1f} ({', '.join(f'{v:.0f}' for v in values)})", flush=True)
