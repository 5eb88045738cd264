"""How well the gate's estimate from generated inputs tracks a task's true score, under growing damage.

    everlearn run assistant --method generative-replay --model HuggingFaceTB/SmolLM2-135M-Instruct --data DIR --out OUT
    python benchmarks/replay_gate.py --data DIR OUT

The learner is damaged in memory, by training it on unrelated rows with no rehearsal. Its folder does not change.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import correlation, fmean

from everlearn import Learner
from everlearn.config import Settings
from everlearn.lm.encoding import encode
from everlearn.lm.replay.generator import InputGenerator
from everlearn.lm.replay.probes import Probes
from everlearn.lm.replay.sampling import answer_prompts
from everlearn.metrics.answers import score_answer
from everlearn.store.records import GENERATOR_FILE
from everlearn.streams import load_stream, load_tasks
from everlearn.training.loop import plan_steps, train

PROBES, STEPS_PER_ROUND, RATE = 64, 16, 5e-4


def main(folder: Path, data: Path, rounds: int) -> None:
    backend = Learner.open(folder)._backend
    stages, run, probes = backend.stages(), backend.config.run, {}
    sizes = {name: backend.config.settings.get(name) for name in ("train_size", "test_size")}
    tasks = load_tasks(load_stream(run["stream"]), data=data, task_names=run["task_names"], dev=run["dev"], **sizes)
    for count, (stage, task) in enumerate(zip(stages, tasks, strict=True), 1):
        teacher = backend.predictor(stages[:count])
        generator = InputGenerator.from_bytes(backend.folder.read(stage, GENERATOR_FILE))
        answered = answer_prompts(teacher, task.name, generator.sample(teacher.backbone, task.spec, range(PROBES)))
        probes[task.name] = Probes.of_teacher(task.name, answered, backend.folder.scores(count)[task.name].score)

    model, facts = backend.predictor(), load_tasks(load_stream("facts"), data=data, dev=True)
    damaging = [row for month in facts for row in encode(model, month.spec, month.train, 128)]
    steps = plan_steps([replace(row, task=None) for row in damaging], 1, 8, 0)
    true_losses, estimated_losses = [], []
    for start in range(0, rounds * STEPS_PER_ROUND, STEPS_PER_ROUND):
        if start:
            train(model.method, steps[start - STEPS_PER_ROUND : start], Settings(lr=RATE, schedule="constant"))
        for task in tasks:
            answers, own = model.answer(model.requests(task.test, scoring=task.name)), probes[task.name]
            pairs = zip(answers, task.test, strict=True)
            true_score = fmean(score_answer(task.spec.metric, answer.text, row) for answer, row in pairs)
            true_losses.append(own.teacher_score - true_score)
            estimated_losses.append(own.teacher_score - fmean(own.scores(model)))
            print(
                f"After {start} steps, {task.name} has lost {true_losses[-1]:.1f}; estimated {estimated_losses[-1]:.1f}"
            )
    errors = [estimate - true for estimate, true in zip(estimated_losses, true_losses, strict=True)]
    print(f"Correlation {correlation(true_losses, estimated_losses):.2f}")
    print(f"Mean error {fmean(errors):+.1f}, and mean absolute error {fmean(map(abs, errors)):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("learner", type=Path, help="the folder of a finished run of a built-in stream")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=4, help="the first round has no damage")
    args = parser.parse_args()
    main(args.learner, args.data, args.rounds)
