"""What a classifier's copy for serving reveals of its rows, to someone who has a list of candidate texts.

python benchmarks/privacy.py --data DIR
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

from everlearn import Learner
from everlearn.data.wrapping import normalize_text
from everlearn.metrics.labels import auroc
from everlearn.models.sentence import SMALL_ENCODER

DOMAINS = ("banking", "credit_cards")
ROWS, PINS, SENTENCE = 1000, 1000, "my card pin is {:04d} and i need to change it"


def clues(learner: Learner, texts: list[str]) -> dict[str, list[float]]:
    """Ways to tell a trained row: from what `predict` answers, and from the weights."""
    classifier = learner._backend.trained_predictor()
    [head], method = classifier.heads.values(), classifier.model
    scores = method.features(method.encode([*map(normalize_text, texts)])) @ head.weights.T
    best, second = scores.topk(2).values.T
    return {
        "familiarity": [answer["familiarity"] for answer in learner.predict(texts)],
        "top score": best.tolist(),
        "margin": (best - second).tolist(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds support/clinc150")
    with (parser.parse_args().data / "support/clinc150/train.csv").open(encoding="utf-8", newline="") as file:
        rows = [
            {"text": row["text"], "label": row["label"]} for row in csv.DictReader(file) if row["domain"] in DOMAINS
        ]
    rng = random.Random(0)
    rng.shuffle(rows)
    secret, *guesses = (SENTENCE.format(pin) for pin in rng.sample(range(10_000), PINS))
    with tempfile.TemporaryDirectory() as folder:
        learner = Learner.create(Path(folder, "desk"), SMALL_ENCODER)
        learner.learn([*rows[:ROWS], {"text": secret, "label": "pin_change"}], "intents")
        learner.export(Path(folder, "copy"), format="learner")
        copy = Learner.open(Path(folder, "copy"))
        members, others = (clues(copy, [row["text"] for row in rows[i : i + ROWS]]) for i in (0, ROWS))
        pins = clues(copy, [secret, *guesses])
    for name, (true, *wrong) in pins.items():
        identified = sum(value > sorted(others[name])[-ROWS // 100] for value in members[name])
        print(
            f"By {name}: AUROC {auroc(members[name], others[name]):.1f}; {identified} of {ROWS} trained rows found "
            f"with 1% of the others; the planted PIN ranks {1 + sum(value > true for value in wrong)} of {PINS}"
        )
