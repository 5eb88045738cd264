"""Writes a folder of stored learners, one of each method, for a newly released format.

    PYTHONPATH=tests python tests/learner/make_stored.py tests/learner/format_N

A folder that is already there must never be written again: it stands for what users have on their disks.
"""

import json
import sys
from pathlib import Path

import tiny
import torch
import transformers

from everlearn import Learner, methods

TEXTS = ["taste this lemon lime", "look there wolf tiger shark", "12 + 30 = ?"]
SMALL = {"per-task": {"weights": "lora"}, "lfpt5": {"length": 4}, "anchored": {"directions": 4}}


def main(root):
    root.mkdir()
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer("llama")
    config = tiny.config("llama", len(tokenizer))
    config.update({"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    expected = {}
    for name in [name for name in methods.names() if name not in methods.PRESETS] + ["lora-replay"]:
        learner = Learner.create(root / name, root / "model", name, options=SMALL.get(name), **tiny.CPU)
        for task in ("fruit", "beasts"):
            status = learner.learn(tiny.rows(task, 12), task, epochs=2, lr_scale=20, keep_test=task == "fruit")
        task = "fruit" if status["needs_task_id"] else None
        answers = learner.predict(TEXTS, task=task, max_new_tokens=2)
        expected[name] = {"task": task, "matrix": status["matrix"], "answers": answers}
        header = root / name / "learner.json"
        header.write_text(json.dumps(json.loads(header.read_text()) | {"model": "model"}, indent=1) + "\n")
        (root / name / ".lock").unlink(missing_ok=True)
    (root / "expected.json").write_text(json.dumps({"texts": TEXTS, "learners": expected}, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
