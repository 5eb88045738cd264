"""Where a finished run of SPARTA or CP-Rank lost its old tasks. It scores each again with one part put back.

python experiments/causes.py causes/runs/sparta/standard-3-seed-2 --data DIR
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from tabulate import tabulate

from everlearn import Learner
from everlearn.data.task import Task
from everlearn.lm.predictor import Predictor
from everlearn.methods.sparta import Branch, GatedBranches
from everlearn.metrics.answers import score_answer
from everlearn.models.decoding import LabelTree
from everlearn.streams import load_stream, load_tasks


def answers(predictor: Predictor, task: Task, among_labels: bool = False) -> list[str]:
    requests = predictor.requests(task.test, scoring=task.name)
    if among_labels:
        tree = LabelTree.build(tuple(task.classes), predictor.tokens)
        requests = [replace(one, decoding=replace(one.decoding, labels=tree)) for one in requests]
    return [answer.text for answer in predictor.answer(requests)]


def score(task: Task, given: list[str]) -> float:
    return fmean(score_answer(task.spec.metric, *pair) for pair in zip(given, task.test, strict=True))


def branches(predictor: Predictor) -> list[torch.Tensor]:
    return [factor for part in predictor.method.modules() if isinstance(part, Branch) for factor in (part.A, part.B)]


def sparta(learner: Learner, task: Task, count: int) -> Iterator[tuple[str, float]]:
    """`task` was learned in stage `count`."""
    then = [
        factor.detach().clone() for factor in branches(learner._backend.predictor(learner._backend.stages()[:count]))
    ]
    predictor, weigh, shares = learner._backend.predictor(), GatedBranches.weights, []
    each = len(predictor.method.banks[0].newest)

    def without_later(layer: GatedBranches, x: torch.Tensor) -> torch.Tensor:
        weights = weigh(layer, x)
        shares.append(float(weights[..., (count - 1) * each : count * each].sum(dim=-1).mean()))
        weights[..., count * each :] = 0
        return weights / weights.sum(dim=-1, keepdim=True)

    with patch.object(GatedBranches, "weights", without_later):
        yield "without later components", score(task, answers(predictor, task))
    yield "% of the router on its own", 100 * fmean(shares)
    now = [factor.detach().clone() for factor in branches(predictor)]
    torch._foreach_copy_(branches(predictor), then)
    yield "with its branches back", score(task, answers(predictor, task))
    torch._foreach_copy_(branches(predictor), now)


def cp_rank(learner: Learner, task: Task, count: int) -> Iterator[tuple[str, float]]:
    then = {
        layer.name: one
        for layer, one in learner._backend.predictor(learner._backend.stages()[:count]).method.deltas().items()
    }
    predictor = learner._backend.predictor()
    for stack in ("encoder", "decoder"):
        with ExitStack() as undone:
            for lora in (lora for lora in predictor.method.loras if lora.layer.name.startswith(stack)):
                undone.enter_context(patch.multiple(lora, earlier=then[lora.layer.name], scale=0.0))
            yield f"with its {stack} back", score(task, answers(predictor, task))


def ranks(learner: Learner) -> str:
    found = defaultdict(list)
    for stage in learner._backend.stages()[1:]:
        for name, rank in stage.details["ranks"].items():
            stack, *_, attention, projection = name.split(".")
            found[f"{stack} {attention} {projection}"].append(rank)
    return tabulate([[name, fmean(own), max(own)] for name, own in found.items()], ["", "mean rank", "most"], "github")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    learner = Learner.open(args.run, precision="fp32")
    run, sizes = (
        learner._backend.config.run,
        {key: learner._backend.config.settings.get(key) for key in ("train_size", "test_size")},
    )
    tasks = load_tasks(
        load_stream(run["stream"]), data=args.data, task_names=run["task_names"], dev=run["dev"], **sizes
    )
    rows, parts = [], {"sparta": sparta, "cp-rank": cp_rank}[learner._backend.config.method]
    for count, task in enumerate(tasks[:-1], 1):
        given = answers(learner._backend.predictor(), task)
        commonest, times = Counter(given).most_common(1)[0]
        rows.append(
            {
                "task": task.name,
                "learned": learner.status()["matrix"][count - 1][count - 1],
                "final": score(task, given),
                "% off its list": 100 * fmean(answer not in task.classes for answer in given),
                "commonest answer": f"{commonest}, {times / len(given):.0%}",
                "among its own labels": score(task, answers(learner._backend.predictor(), task, among_labels=True)),
            }
            | dict(parts(learner, task, count))
        )
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))
    if parts is cp_rank:
        print(f"\n{ranks(learner)}")


if __name__ == "__main__":
    main()
