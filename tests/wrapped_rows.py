"""Rows that format 2 shortened before it learned them, and the script that taught them to its release, 0.2.0.

    cd tests/fixtures/format_2 && PYTHONPATH=RELEASE/src:../.. python ../../wrapped_rows.py

The learners in fixtures/format_2/wrapped must never be written again: they stand for what users have on disk.
"""

import json
from pathlib import Path

import tiny

from everlearn import Learner

_FORMS = ["{}", "Hi team,\n{}\nThanks,\nSam", "{} — lime", "{} 😍"]
_FRUIT = list({row["text"]: row for row in tiny.rows("fruit", 40)}.values())
SIGNED = [row | {"text": _FORMS[index // 2 % 4].format(row["text"])} for index, row in enumerate(_FRUIT)]
MERGED = [{"text": f"taste this — {word}", "label": "sour"} for word in ("lime", "lemon")] + [
    {"text": "taste this — mango", "label": "sweet"}
]
"""Format 2 learned these as one row."""
ROWS = SIGNED + MERGED
TEXTS = [
    "taste this mango — lime lemon",
    "taste this lime\nThanks,\nJo\nmango honey peach",
    "Me again. taste this lime lemon\nMaria Lopez | Acme",
    "<p>taste this honey 😍</p>",
]

if __name__ == "__main__":
    answers = {}
    for method, model, options in [
        ("analytic", "encoder", {"features": 32}),
        ("routed", "model", {"encoder": "encoder"}),
    ]:
        learner = Learner.create(folder := Path("wrapped", method), model, method, options=options, **tiny.CPU)
        learner.learn(ROWS, "fruit", epochs=2, lr_scale=20)
        answers[method] = learner.predict(TEXTS)
        for record in [folder / "learner.json", *folder.glob("stages/*/stage.json")]:
            record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))
        (folder / ".lock").unlink(missing_ok=True)
    Path("wrapped/answers.json").write_text(json.dumps(answers, indent=1) + "\n")
