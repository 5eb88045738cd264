"""Writes a folder of stored learners, one of each method, for a newly released format.

    PYTHONPATH=tests python tests/learner/make_stored.py tests/learner/format_N
    PYTHONPATH=tests python tests/learner/make_stored.py tests/learner/format_N/t5 t5

A folder that is already there must never be written again: it stands for what users have on their disks.
"""

import json
import os
import sys
from pathlib import Path

import tiny
import torch
import transformers

from everlearn import Learner, methods

TEXTS = ["taste this lemon lime", "look there wolf tiger shark", "12 + 30 = ?"]
SMALL = {
    "per-task": {"weights": "lora"},
    "lfpt5": {"length": 4},
    "anchored": {"directions": 4, "rehearsal": 0},
    "analytic": {"features": 32},
    "routed-full": {"rank": 2, "encoder": "none"},
}


# On T5, one of each kind: routed, merged, gated, prompted and trained whole.
FAMILIES = {
    "llama": (
        transformers.AutoModelForCausalLM,
        {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True},
        [name for name in methods.names() if name not in methods.PRESETS] + ["lora-replay"],
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 8, "d_kv": 2, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1},
        ["routed", "anchored", "sparta", "l2p", "seq-ft"],
    ),
}


def main(root, family="llama"):
    auto, sizes, names = FAMILIES[family]
    root.mkdir()
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer(family)
    config = tiny.config(family, len(tokenizer))
    config.update(sizes)
    auto.from_config(config).save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    os.environ["EVERLEARN_ENCODER"] = tiny.save_encoder(root / "encoder") if family == "llama" else "none"
    expected = {}
    for name in names:
        model = tiny.model_for(name, root / "model")
        learner = Learner.create(root / name, model, name, options=SMALL.get(name), **tiny.CPU)
        for task in ("fruit", "beasts"):
            more = {"keep_test": task == "fruit", "max_forget": 100, "keep_weights": 1 if name == "lwf" else None}
            status = learner.learn(tiny.rows(task, 12), task, epochs=2, lr_scale=20, **more)
        if name == "analytic":  # its stages are rewritten
            status = learner.forget(rows=tiny.rows("beasts", 1))
        if name == "routed":  # it has an undone stage
            learner.learn(tiny.rows("fruit", 12, seed=1), "fruit", epochs=1, max_forget=100)
            status = learner.rollback(2)
        task = "fruit" if status["needs_task_id"] else None
        answers = learner.predict(TEXTS, task=task, max_new_tokens=2)
        expected[name] = {"task": task, "matrix": status["matrix"], "answers": answers}
        for record in [root / name / "learner.json", *(root / name).glob("stages/*/stage.json")]:
            record.write_text(record.read_text().replace(f"{root}/", ""))
        (root / name / ".lock").unlink(missing_ok=True)
    (root / "expected.json").write_text(json.dumps({"texts": TEXTS, "learners": expected}, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
