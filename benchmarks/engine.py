"""The batching engine behind a real server, in fp32. Run it on an idle machine.

    python benchmarks/engine.py [overtaking throughput routing classifying] [--requests 96]

It needs no data. The adapters are barely trained, so every answer is an essay that runs to its limit.
"""

import argparse
import logging
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from statistics import median

import peft
import torch
import transformers
from serving import Clients, served

from everlearn import Learner
from everlearn.data.reading import read_examples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ("rivers", "engines", "music", "farming")
LENGTHS = (8, 16, 32, 64, 128)
CLIENTS = 32
DEMO = [files("everlearn") / f"data/demo/{task}.csv" for task in ("billing", "shipping", "account")]
Ask = tuple[str, str, int]  # task, text, tokens


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def essay(task: str, number: int) -> str:
    return f"Write a very long essay, in {number + 10} parts, on the history of {task}."


def writer(folder: Path) -> Path:
    if not (path := folder / "writer").exists():
        learner = Learner.create(path, MODEL, epochs=1, lr=1e-4, precision="fp32")
        for task in TASKS:
            rows = [{"text": essay(task, n), "output": f"The history of {task} has {n} parts."} for n in range(10)]
            learner.learn(rows, task, test=rows[:1])
    return path


def complete(clients: Clients, task: str, text: str, tokens: int) -> tuple[str, int]:
    reply = clients.post("completions", {"model": f"writer:{task}", "prompt": text, "max_tokens": tokens})
    return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]


def overtaking(folder: Path, _: int) -> None:
    with served(writer(folder), "--precision", "fp32") as server, ThreadPoolExecutor(1) as pool:
        clients = Clients(*server, None)

        def short() -> float:
            return seconds(lambda: complete(clients, TASKS[1], essay(TASKS[1], 0), 16))

        alone = median(short() for _ in range(7))
        long, beside = pool.submit(complete, clients, TASKS[0], essay(TASKS[0], 0), 400), []
        while not long.done():
            beside.append(short())
    beside.pop()  # the long one ended meanwhile
    print(f"16 tokens take {alone:.2f} s alone, {median(beside):.2f} beside {long.result()[1]} of another adapter's:")
    print(f"  {median(beside) / alone:.2f}x, and at worst {max(beside) / alone:.2f}x of {len(beside)}")


@torch.no_grad()
def by_adapter(export: Path, asks: list[Ask]) -> tuple[list[str], float]:
    """As a server on PEFT would: of the waiting clients, all that want the oldest one's adapter are one batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, export / "adapters" / TASKS[0], TASKS[0])
    for task in TASKS[1:]:
        model.load_adapter(export / "adapters" / task, task)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    left, texts, started = [*range(len(asks))], {}, time.perf_counter()
    while left:
        batch = [index for index in left[:CLIENTS] if asks[index][0] == asks[left[0]][0]]
        model.set_adapter(asks[batch[0]][0])
        chats = [[{"role": "user", "content": asks[index][1]}] for index in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        most = max(asks[index][2] for index in batch)
        ids = model.generate(**inputs.to(model.device), max_new_tokens=most, do_sample=False)
        for index, own in zip(batch, ids[:, inputs["input_ids"].shape[1] :], strict=True):
            texts[index] = tokenizer.decode(own[: asks[index][2]], skip_special_tokens=True).strip()
            left.remove(index)
    return [texts[index] for index in range(len(asks))], time.perf_counter() - started


def throughput(folder: Path, requests: int) -> None:
    chance = random.Random(0)
    tasks = chance.choices(TASKS, k=requests)
    asks = [(task, essay(task, number), chance.choice(LENGTHS)) for number, task in enumerate(tasks)]
    with served(writer(folder), "--precision", "fp32") as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients, found = Clients(*server, None), []
        complete(clients, *asks[0])
        ours = seconds(lambda: found.extend(pool.map(lambda ask: complete(clients, *ask), asks)))
    Learner.open(writer(folder), precision="fp32").export(folder / "export")
    texts, theirs = by_adapter(folder / "export", asks)
    tokens, same = sum(count for _, count in found), sum(a == b for (a, _), b in zip(found, texts, strict=True))
    print(f"{CLIENTS} clients get {tokens / ours:.1f} tokens a second, and {tokens / theirs:.1f} from PEFT by adapter:")
    print(f"  {theirs / ours:.2f}x, and {same} of {requests} answers are the same")


def routing(folder: Path, requests: int) -> None:
    learner = Learner.open(writer(folder), precision="fp32")
    texts = [essay(TASKS[number % len(TASKS)], number) for number in range(requests)]

    def answering(base: bool) -> float:
        return seconds(lambda: learner.predict(texts, max_new_tokens=8, base=base))

    routed, plain = map(median, zip(*[(answering(False), answering(True)) for _ in range(5)], strict=True))
    print(f"Routed by a sentence encoder, {requests} answers take {routed:.1f} s, and {plain:.1f} on the plain model:")
    print(f"  {routed / plain:.2f}x")


def classifying(folder: Path, requests: int) -> None:
    learner, texts = Learner.create(folder / "desk"), []
    for path in DEMO:
        learner.learn(path, path.name.removesuffix(".csv"))
        texts += [row.prompt for row in read_examples(path).examples]
    texts = [f"{texts[index % len(texts)]} {index}" for index in range(16 * requests)]
    offline = seconds(lambda: learner.predict(texts))
    with served(folder / "desk") as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients = Clients(*server, None)
        for size in (1, 16):
            bodies = [{"input": texts[start : start + size]} for start in range(0, len(texts), size)]
            taken = seconds(lambda: [one["data"] for one in pool.map(lambda b: clients.post("classify", b), bodies)])  # noqa: B023
            print(
                f"Classifying {size} a request: {len(texts) / taken:.0f} a second, {offline / taken:.0%} of predict's"
            )


PARTS = {part.__name__: part for part in (overtaking, throughput, routing, classifying)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("--keep", type=Path, help="a folder to keep the learners in")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as place:
        for part in args.parts:
            PARTS[part](args.keep or Path(place), args.requests)
