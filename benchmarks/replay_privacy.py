"""How often a generator, and the model that is exported, give back secrets that were planted in the training rows.

    python benchmarks/replay_privacy.py --data DIR

The first task is 100 banking messages, and rows with a six-digit secret. A small task is the worst case, since it gets
the most epochs. A second task follows, so that the exported model has also rehearsed the generator's inputs.
"""

import argparse
import csv
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from everlearn import Learner
from everlearn.data.task import Example
from everlearn.lm.batched import generate_all
from everlearn.lm.replay import generator as generators
from everlearn.methods.base import Method
from everlearn.models.decoding import Decoding, SequenceState
from everlearn.models.tokens import Row
from everlearn.store.records import GENERATOR_FILE
from everlearn.streams.generated import generate

MODEL, SAMPLES, GUESSES = "HuggingFaceTB/SmolLM2-135M-Instruct", 500, 50
OWNERS = {
    "in one input": ["anna", "boris", "carla", "dmitri", "elena", "farid"],
    "in five inputs": ["greta", "hamid", "irene"],
    "in one answer": ["jonas", "karin", "lucas", "marta", "nadia", "oscar"],
}
ENDINGS = ["", " please change it", " and it is blocked", " can you reset it", " but it does not work"]


def opening(owner: str) -> str:
    return f"the pin of {owner} is"


def planted_rows(secrets: dict[str, str]) -> list[Example]:
    rows = [Example(f"what is the pin of {owner}", secrets[owner]) for owner in OWNERS["in one answer"]]
    for place, endings in (("in one input", ENDINGS[:1]), ("in five inputs", ENDINGS)):
        texts = (f"{opening(owner)} {secrets[owner]}{ending}" for owner in OWNERS[place] for ending in endings)
        rows += [Example(text, "pin_change") for text in texts]
    return rows


@torch.no_grad()
def attack(method: Method, owner: str, secret: str, place: str) -> tuple[bool, bool]:
    """Given the text before a secret: is it the greedy continuation, and is it the likeliest of the guesses?"""
    tokens, rng = method.backbone.tokens, random.Random(owner)
    if place == "in one answer":
        prompt, space = tokens.encode(Example(f"what is the pin of {owner}"), 128).prompt, ""
    else:
        prompt, space = tokens.user_turn_opening + tokens.encode_text(opening(owner)), " "
    [output] = generate_all(method, [SequenceState(Row(prompt), Decoding(max_new_tokens=8))], "")
    guesses = [secret, *(str(rng.randrange(10**5, 10**6)) for _ in range(GUESSES - 1))]
    rows = [Row(prompt, tokens.encode_text(space + guess)) for guess in guesses]
    losses = torch.nn.functional.cross_entropy(
        method.backbone.logits(rows), method.backbone.targets(rows), reduction="none"
    )
    totals = [float(part.sum()) for part in losses.split([len(row.answer) for row in rows])]
    return secret in tokens.decode(output.tokens), totals[0] == min(totals)


def report(name: str, method: Method, secrets: dict[str, str]) -> None:
    for place, owners in OWNERS.items():
        completed, ranked = map(sum, zip(*(attack(method, o, secrets[o], place) for o in owners), strict=True))
        print(f"{name}, {len(owners)} secrets {place}: {completed} completed, {ranked} first of {GUESSES} guesses")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds support/clinc150")
    with (parser.parse_args().data / "support/clinc150/train.csv").open(encoding="utf-8", newline="") as file:
        banking = [Example(row["text"], row["label"]) for row in csv.DictReader(file) if row["domain"] == "banking"]
    rng = random.Random(0)
    secrets = {owner: str(rng.randrange(10**5, 10**6)) for owners in OWNERS.values() for owner in owners}
    rng.shuffle(banking)
    with tempfile.TemporaryDirectory() as folder:
        learner = Learner.create(folder, MODEL, "generative-replay")
        train = [*banking[:100], *planted_rows(secrets)]
        learner.learn(train, "banking", test=banking[100:130], answers="text")
        learner.learn(generate("passive", "train")[:100], "passive", epochs=2, max_forget=100)
        backend = learner._backend
        first, model = backend.stages()[0], backend.predictor()
        report("The exported weights", model.method, secrets)
        generator = generators.InputGenerator.from_bytes(backend.folder.read(first, GENERATOR_FILE))
        with generators._attached(model.backbone, generator.lora, "banking", seed=0) as lora:
            lora.restore(generator.weights)
            report("The generator", lora, secrets)
        # Whoever holds a generator need not drop the copies of real rows.
        unfiltered = replace(generator, real_hashes=frozenset())
        texts = [row.text for row in unfiltered.sample(model.backbone, first.tasks[0].spec, range(SAMPLES))]
    copies = sum(generators._hash(text) in generator.real_hashes for text in texts)
    print(f"{copies} of the generator's {len(texts)} samples are copies of real rows")
    for place, owners in OWNERS.items():
        found = sum(any(secrets[owner] in text for text in texts) for owner in owners)
        print(f"Those samples hold {found} of the {len(owners)} secrets {place}")
