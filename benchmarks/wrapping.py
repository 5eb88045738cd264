"""What greetings, signatures, forwards and quotations cost a learner of CLINC150's intents.

    python benchmarks/wrapping.py --data DIR --out desk
    python benchmarks/wrapping.py --data DIR --out routed --model google/flan-t5-small --domains banking small_talk

The wrappers are model-written. The reading rules were tuned on development rows, with other wrappers than these.
"""

import argparse
import csv
import logging
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from everlearn import Learner
from everlearn.models.sentence import SMALL_ENCODER

NAMES = ["Helen Brooks", "Raj", "Tomasz Nowak", "Lucy", "Omar Haddad", "Ben", "Grace Kim"]
WRAPPERS = {
    "None": ["{text}"],
    "An English greeting and signature": [
        "Dear customer service,\n\n{text}\n\nYours faithfully,\n{name}",
        "Hi Chris,\n\n{text}\n\nCheers,\n{name}\nOperations Lead, Fabrikam Inc.\nTel: 020 7946 0000",
        "Good afternoon, {text} Many thanks, {name}",
        "Hello!\n{text}\nWith gratitude,\n{name}",
        "Hi folks,\nHappy Friday!\n{text}\n\n--\n{name}\nThis message is intended only for the named recipient.",
        "Hey, {text}\n\n- {name}\nSent from my Pixel",
    ],
    "The same in another language": [
        "Sehr geehrter Herr Wagner,\n\n{text}\n\nSchöne Grüße aus Köln\n{name}",
        "Gentile assistenza,\n{text}\nCordiali saluti,\n{name}",
        "Merhaba,\n{text}\nSaygılarımla,\n{name}",
        "Hyvä vastaanottaja,\n{text}\nYstävällisin terveisin\n{name}",
        "Prezados,\n{text}\nUm abraço,\n{name}",
        "Здравствуйте,\n{text}\nС уважением,\n{name}",
    ],
    "A request after a sign-off": [
        "Hello,\n\nJust following up on my last email.\n\nRegards,\n{name}\n\nP.S. {text}",
        "Details are underneath.\n\nThank you,\n{name}\n{text}",
        "Hi,\nAll sorted on my side.\nCheers,\n{name}\n\n{text}",
        "Kind regards,\n{name}\n\n{text}",
    ],
    "A request under a forward": [
        "Forwarding this to the right team.\n\n----- Forwarded Message -----\nFrom: {name}\nTo: Support\n\n{text}",
        "See below.\n\nOn Tue, 9 Feb at 10:12, {name} wrote:\n> {text}",
    ],
    "A request above a quotation": ["{text}\n\nOn Tue, 9 Feb at 10:12, {name} wrote:\n> {other}"],
    "HTML": [
        '<html><body><div style="font-family: Arial">Hi,<br><br>{text}<br><br>Thanks,<br>{name}</div></body></html>'
    ],
}


def read(path: Path, domains: Sequence[str] = ()) -> list[dict[str, str]]:
    """Shuffled, so that the first rows are a sample."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if not domains or row["domain"] in domains]
    return random.Random(0).sample(rows, len(rows))


def wrapped(forms: Sequence[str], rows: Sequence[dict[str, str]], others: Sequence[dict[str, str]]) -> list[str]:
    return [
        forms[index % len(forms)].format(text=row["text"], name=NAMES[index % len(NAMES)], other=others[~index]["text"])
        for index, row in enumerate(rows)
    ]


def percent(flags: Iterable[bool]) -> str:
    return f"{100 * fmean(flags):.1f}"


def main(data: Path, out: Path, model: str, domains: Sequence[str], count: int) -> None:
    by_label = defaultdict(list)
    for row in read(data / "train.csv", domains):
        by_label[row["label"]].append({"text": row["text"], "label": row["label"]})
    learner = Learner.open(out) if out.exists() else Learner.create(out, model)
    learner.learn([row for rows in by_label.values() for row in rows[:30]], "intents")
    test = read(data / "test.csv", domains)
    rows, outside = test[:count], read(data / "test-out-of-scope.csv")[: count // 4]
    print(f"{len(rows)} test rows, and {len(outside)} that are out of scope\n")
    print("| Wrapper | Accuracy | Right and answered | Abstained | Out of scope, abstained |\n|---|--:|--:|--:|--:|")
    for name, forms in WRAPPERS.items():
        answers = learner.predict(wrapped(forms, rows, test))
        right = [answer["prediction"] == row["label"] for answer, row in zip(answers, rows, strict=True)]
        columns = [
            percent(right),
            percent(correct and not answer["abstained"] for correct, answer in zip(right, answers, strict=True)),
            percent(answer["abstained"] for answer in answers),
            percent(answer["abstained"] for answer in learner.predict(wrapped(forms, outside, test))),
        ]
        print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds support/clinc150")
    parser.add_argument("--out", type=Path, required=True, help="the learner's folder")
    parser.add_argument("--model", default=SMALL_ENCODER)
    parser.add_argument("--domains", nargs="*", default=(), help="only the intents of these domains")
    parser.add_argument("--rows", type=int, default=600, help="how many test rows")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    main(args.data / "support" / "clinc150", args.out, args.model, args.domains, args.rows)
