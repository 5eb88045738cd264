"""What every method must do. A method inherits all of this by being in the table."""

import functools
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file

from everlearn import Learner, methods
from everlearn.classifier import model as analytic
from everlearn.classifier.head import solve
from everlearn.learner.backends import method_names
from everlearn.lm.batched import generate_all, make_engine
from everlearn.lm.loading import add_task
from everlearn.methods.lwf import LwfOptions
from everlearn.models.decoding import Decoding, SequenceState
from everlearn.training import loop
from everlearn.training.gradient import compute_gradient

# One family of model is enough for a preset, which only changes an option, and for o-lora or ewc less its penalty.
ON_BOTH = [name for name in tiny.WRITERS if name not in (*methods.PRESETS, "inc-lora", "seq-ft", "mtl")]
# These keep their state exactly as seq-lora, o-lora, lfpt5 or ewc does, which show that a T5 makes no difference.
STORED_ALIKE = {"cp-rank", "l2p", "prog-prompt", "lwf"}
RELOADED_ON_T5 = [name for name in ON_BOTH if name not in STORED_ALIKE]
SEEDED_LOSSES = Path(__file__).parents[1] / "fixtures" / "seeded_losses.json"


def cases(on_t5, names=tiny.WRITERS):
    """Each method on a llama, and some on a T5. The tests of a case share a fixture, and so a worker."""
    pairs = [("llama", name) for name in names] + [("t5", name) for name in on_t5]
    return [pytest.param(pair, id="-".join(pair), marks=pytest.mark.xdist_group("-".join(pair))) for pair in pairs]


def learn(learner, task, **settings):
    """With the gate off, since these untrained models answer at random."""
    return learner.learn(tiny.rows(task, 10), task, test=tiny.rows(task, 4, seed=1), max_forget=100, **settings)


def assert_same_state(left, right, stage):
    left, right = (load_file(sorted(path.glob("stages/*/state.safetensors"))[stage - 1]) for path in (left, right))
    assert left.keys() == right.keys()
    assert [key for key in left if not torch.equal(left[key], right[key])] == []


def gradient(method, rows):
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    method.backbone.set_training(True)
    torch.manual_seed(0)
    compute_gradient(method, parameters, rows)
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


def assert_same_gradient(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.fixture(scope="module", params=cases(ON_BOTH))
def midway(request, tiny_model):
    """Return a method in the middle of task 2, where its penalty and frozen parts are active, and a way to copy it."""
    kind, name = request.param
    torch.manual_seed(0)
    method = tiny.method_on(tiny_model(kind), name, **tiny.quick(name))
    tiny.teach(method, "fruit")
    first_state = {key: tensor.detach().clone() for key, tensor in method.state().items()}
    tiny.teach(method, "beasts", end=False)

    @torch.no_grad()
    def copy_on(hardware):
        """Build the same method with other hardware choices, as resuming would."""
        copy = tiny.method_on(tiny_model(kind), name, hardware, **tiny.quick(name))
        add_task(copy, "fruit", seed=0)
        copy.restore(first_state)
        add_task(copy, "beasts", seed=0)
        rows = tiny.encoded(copy, "beasts")
        copy.begin_task(rows)
        copy.examples(rows)
        tiny.rehearsed(copy)
        copy.restore(method.state())
        return copy

    return method, copy_on


def test_a_row_is_treated_the_same_alone_and_beside_a_long_one(midway):
    method, _ = midway
    short, long = tiny.encoded(method, "beasts", 2)
    long = replace(long, prompt=long.prompt * 12, query=long.query * 12, answer=long.answer * 3)
    alone, beside = tiny.logits(method, [short]), tiny.logits(method, [short, long])
    torch.testing.assert_close(beside[: len(alone)], alone, atol=1e-4, rtol=1e-4)


def test_rows_that_join_and_leave_a_running_batch_write_what_they_do_alone(midway, monkeypatch):
    method, _ = midway
    monkeypatch.setattr(method.backbone.tokens, "stop_ids", [])
    rows = [replace(row, answer=()) for task in ("beasts", "fruit") for row in tiny.encoded(method, task, 3)]
    rows[1] = replace(rows[1], prompt=rows[1].prompt * 12, query=rows[1].query * 12)
    decodings = [Decoding(max_new_tokens=limit, logprobs=0) for limit in (3, 9, 4, 12, 2, 5)]
    requests = list(zip(rows, decodings, strict=True))
    alone = [generate_all(method, [SequenceState(*request)], "")[0] for request in requests]
    engine, writers = make_engine(method), [SequenceState(*request) for request in requests]
    for group in (writers[:2], writers[3:5], writers[2:3], writers[5:]):
        engine.add(group)
        engine.step()
    engine.finish()
    for writer, expected in zip(writers, alone, strict=True):
        assert writer.result.tokens == expected.tokens
        assert [logprob for logprob, _ in writer.result.logprobs] == pytest.approx(
            [logprob for logprob, _ in expected.logprobs], abs=1e-3
        )


def test_the_gradient_ignores_micro_batches_and_checkpointing(midway, request, monkeypatch):
    method, copy_on = midway
    rows = tiny.encoded(method, "beasts", 7)
    rows[0] = replace(rows[0], answer=rows[0].answer[:1])
    rows[1] = replace(rows[1], answer=rows[1].answer * 25)
    request.addfinalizer(lambda: method.backbone.set_training(False))
    whole = gradient(method, rows)
    monkeypatch.setattr(method.backbone, "micro_tokens", 1)
    assert_same_gradient(gradient(method, rows), whole)
    assert_same_gradient(gradient(copy_on({"checkpointing": True}), rows), whole)


def new_learner(folder, model, name):
    settings = {"epochs": 2, "batch_size": 4, "weight_decay": 0.1, "model_dropout": True} | tiny.CPU
    return Learner.create(folder, tiny.model_for(name, model), name, options=tiny.quick(name), **settings)


@pytest.fixture(scope="module", params=cases(RELOADED_ON_T5, method_names()))
def lives(request, tiny_model, tmp_path_factory):
    """Teach two learners three tasks. One stays in memory.

    The other starts as a copy of its folder after task 1, is interrupted in task 2, and is reopened for each task.
    """
    kind, name = request.param
    folders = [tmp_path_factory.mktemp(key) for key in ("unbroken", "broken")]
    unbroken = new_learner(folders[0], tiny_model(kind), name)
    network = tiny.base_network(unbroken)
    base = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    learn(unbroken, "fruit")
    shutil.copytree(*folders, dirs_exist_ok=True)
    learn(unbroken, "beasts")
    learn(unbroken, "tools", epochs=1)
    broken = Learner.open(folders[1], **tiny.CPU)
    steps, calls = unbroken._backend.stages()[1].cost.steps, []

    def interrupted_once(method, *arguments):
        if len(method.tasks) == 2:  # an input generator, which is trained after the task, has only one
            calls.append(arguments)
            if len(calls) == steps // 2 + 2:
                raise KeyboardInterrupt
        return compute_gradient(method, *arguments)

    def interrupted_in_solving(*arguments):
        if not calls:
            calls.append(arguments)
            raise KeyboardInterrupt
        return solve(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVERLEARN_CHECKPOINT_SECONDS", "0")
        patch.setattr(loop, "compute_gradient", interrupted_once)
        patch.setattr(analytic, "solve", interrupted_in_solving)
        with pytest.raises(KeyboardInterrupt):
            learn(broken, "beasts")
        assert broken.status()["tasks"] == ["fruit"]
        learn(Learner.open(folders[1], **tiny.CPU), "beasts")
    learn(Learner.open(folders[1], **tiny.CPU), "tools", epochs=1)
    repeated = len(calls) - steps
    return SimpleNamespace(
        case=f"{kind}-{name}", unbroken=unbroken, folders=folders, base=base, steps_repeated=repeated
    )


def assert_recorded_losses(case, learner):
    """Compare each step's loss and penalty in the first two tasks with the recorded ones, or record them."""
    points = [point for stage in learner._backend.stages()[:2] for point in stage.losses]
    curves = {key: [point[key] for point in points] for key in ("loss", "penalty")}
    recorded = json.loads(SEEDED_LOSSES.read_text())
    if os.environ.get("RECORD_LOSSES") and points:
        recorded[case] = curves
        lines = [f"{json.dumps(key)}: {json.dumps(recorded[key])}" for key in sorted(recorded)]
        SEEDED_LOSSES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if case not in recorded:
        return
    if "sparta" in case:
        # Its components' first gradient is rounding noise, which Adam scales up, so its penalty varies by CPU.
        assert curves["loss"] == pytest.approx(recorded[case]["loss"], rel=1e-3)
    else:
        assert curves["loss"] == pytest.approx(recorded[case]["loss"], rel=3e-4)
        assert curves["penalty"] == pytest.approx(recorded[case]["penalty"], rel=3e-3, abs=1e-7)


def test_seeded_losses_match_the_recorded_ones(lives):
    """A refactoring must not change what a method computes. A plug-in has no recorded losses, and is not checked.

    After changing a method on purpose, or adding one, record its losses and commit the file:

        RECORD_LOSSES=1 pytest tests/methods/test_contract.py -k "seeded_losses and NAME"
    """
    assert_recorded_losses(lives.case, lives.unbroken)


@pytest.mark.parametrize("name", [name for name in tiny.WRITERS if name not in RELOADED_ON_T5])
def test_seeded_losses_match_for_the_remaining_methods_on_t5(name, tiny_model, tmp_path):
    learner = new_learner(tmp_path, tiny_model("t5"), name)
    for task in ("fruit", "beasts"):
        learn(learner, task)
    assert_recorded_losses(f"t5-{name}", learner)


def test_resuming_in_the_second_epoch_of_task_two_gives_the_same_weights(lives):
    assert lives.steps_repeated == 1
    assert_same_state(*lives.folders, stage=2)


def test_a_reloaded_learner_answers_and_goes_on_learning_identically(lives):
    assert_same_state(*lives.folders, stage=3)
    texts = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 3, seed=2)]
    task = "fruit" if lives.unbroken.status()["needs_task_id"] else None
    reopened = Learner.open(lives.folders[1], **tiny.CPU)
    assert reopened.predict(texts, task=task) == lives.unbroken.predict(texts, task=task)


def test_only_methods_that_say_so_change_the_base_model_or_keep_text(lives):
    status, folder = lives.unbroken.status(), lives.folders[0]
    before, after = lives.base, tiny.base_network(lives.unbroken).state_dict()
    name = status["method"]
    trains_weights = name in tiny.WRITERS and methods.resolve(name)[0].traits.trains == "weights"
    assert after.keys() == before.keys()
    assert any(not torch.equal(before[key], after[key]) for key in before) == trains_weights
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert (tiny.OPENINGS["fruit"].encode() in stored) == status["keeps_examples"]
    assert any(kept.startswith("TEXT") for kept in status["keeps"]) == status["keeps_examples"]
    assert str(folder).encode() not in stored
    json.dumps(status, allow_nan=False)


# Learning and forgetting, in percent of held-out rows answered rightly. Guessing gets 50 at most.

REPLAYS = ["replay", "lora-replay", "sparta-replay"]
RATES = {"adapters": 1e-2, "weights": 3e-3, "prompts": 0.1}
SIZED = {
    # Options in proportion to tasks of 32 rows and 32 steps, and a model of width 32.
    "sapt": {"samples": 0.5, "sample_tokens": 12, "penalty": 1.0},
    "ella": {"penalty": 1.0},
    "l2p": {"top": 1, "pool": 30},
    "lfpt5": {"length": 8, "per_label": 8},
    "lwf": {"penalty": 0.6, "temperature": 1.0},
    # Two LoRAs of rank 16 can still be orthogonal, and the first is wide enough to cover what its task reads.
    "o-lora": {"rank": 16},
    "o-lora-migu": {"rank": 16, "migu": 0.5},
    # A stronger penalty makes the new task's score swing with the CPU's rounding.
    "cp-rank": {"rank": 16, "threshold": 1.0, "penalty": 0.005},
    "cp-rank-anchored": {"threshold": 1.0, "penalty": 0.005},
    "sparta-anchored": {"anchoring": 3.0},
    "generative-replay": {"generative_replay": 32},
    "sparta-generative-replay": {"generative_replay": 32},
    "cp-rank-generative-replay": {"generative_replay": 32, "threshold": 1.0},
} | {name: {"replay": 0.25} for name in REPLAYS}
FORGET_FAR_LESS = [
    "routed",
    "generative-replay",
    "routed-full",
    "anchored",
    "cp-rank-anchored",
    "sapt",
    "l2p",
    "prog-prompt",
    "ewc",
    "per-task",
    "mtl",
    *REPLAYS,
]
PAIRS = [("fruit", "beasts"), ("beasts", "tools"), ("tools", "fruit")]


@pytest.fixture(scope="module")
def stream(pretrained, tmp_path_factory):
    """Gives the scores of a method on a stream of tasks, run once for all the tests that ask."""

    @functools.cache
    def run(kind, name, tasks, relabelled, options):
        rate = RATES[methods.resolve(name)[0].traits.trains]
        folder, options = tmp_path_factory.mktemp(name), SIZED.get(name, {}) | dict(options)
        learner = Learner.create(folder, pretrained(kind), name, options=options, epochs=8, lr=rate, **tiny.CPU)
        with pytest.MonkeyPatch.context() as patch:
            if rate != RATES["adapters"]:  # an input generator is a LoRA, and needs a LoRA's high rate here too
                patch.setattr("everlearn.methods.lora.SeqLora.learning_rate", lambda _: RATES["adapters"])
            return tiny.learn_stream(learner, tasks, relabelled)

    return lambda name, tasks=tuple(tiny.TASKS), kind="llama", relabelled=True, **options: run(
        kind, name, tasks, relabelled, tuple(options.items())
    )


@pytest.mark.xdist_group("pretrained")
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_the_pretrained_model_does_not_know_the_tasks(pretrained, kind, tmp_path):
    learner = Learner.create(tmp_path, pretrained(kind), "seq-lora", **tiny.CPU)
    for relabelled in (True, False):
        rows = [row for task in tiny.TASKS for row in tiny.held_out(task, relabelled)]
        answers = learner.predict([row["text"] for row in rows], base=True, max_new_tokens=2)
        assert tiny.accuracy(answers, rows) < 40


@pytest.mark.xdist_group("pretrained")
@pytest.mark.parametrize("name", tiny.WRITERS)
def test_a_decoder_learns_each_task(stream, name):
    """Two tasks, or three where a test below needs that stream anyway."""
    tasks = tuple(tiny.TASKS) if name in [*FORGET_FAR_LESS, "seq-lora", "seq-ft", "lfpt5"] else PAIRS[0]
    assert min(stream(name, tasks, relabelled=name != "lfpt5").learned) >= 75


@pytest.mark.xdist_group("pretrained")
@pytest.mark.parametrize("name", ON_BOTH)
def test_an_encoder_decoder_learns_each_task(stream, name):
    assert min(stream(name, PAIRS[0], "t5", relabelled=False).learned) >= 75


@pytest.mark.parametrize("name", [name for name in method_names() if name not in tiny.WRITERS])
def test_a_classifier_learns_each_task_and_keeps_it(tiny_model, tmp_path, name):
    learner = Learner.create(tmp_path, tiny.model_for(name, None), name, options=tiny.quick(name), **tiny.CPU)
    for task in tiny.TASKS:
        learner.learn(tiny.lesson(task, relabelled=False), task)
    assert min(learner.evaluate(tiny.held_out(task, relabelled=False))["score"] for task in tiny.TASKS) >= 95


def assert_forgets_less(runs, baselines, margin):
    assert fmean(score for run in runs for score in run.learned[1:]) >= 75
    kept, kept_by_baseline = (fmean(score for run in group for score in run.kept) for group in (runs, baselines))
    assert kept >= kept_by_baseline + margin


@pytest.mark.xdist_group("pretrained")
@pytest.mark.parametrize("name", FORGET_FAR_LESS)
def test_it_forgets_far_less_than_plain_training(stream, name):
    assert_forgets_less([stream(name)], [stream("seq-lora")], margin=35)
    if methods.resolve(name)[0].traits.trains == "weights":
        assert_forgets_less([stream(name)], [stream("seq-ft")], margin=35)


@pytest.mark.xdist_group("pretrained")
@pytest.mark.parametrize("name", ["o-lora", "o-lora-migu", "cp-rank", "lwf", "inf-lora"])
def test_it_forgets_less_than_plain_training_over_three_pairs_of_tasks(stream, name):
    """These gain less, and not on every pair. SPARTA gains nothing here: test_sparta.py shows what its parts do."""
    runs = [stream(name, pair) for pair in PAIRS]
    assert_forgets_less(runs, [stream("seq-lora", pair, rank=16) for pair in PAIRS], margin=20)
    if name == "lwf":
        assert_forgets_less(runs, [stream("seq-ft", pair) for pair in PAIRS], margin=20)


@pytest.mark.xdist_group("pretrained")
def test_lwf_at_its_defaults_learns_labels_that_its_teacher_disputes(stream):
    defaults = {"penalty": LwfOptions.penalty, "temperature": LwfOptions.temperature}
    assert stream("lwf", PAIRS[0], **defaults).learned[1] >= 75
    assert stream("lwf", PAIRS[0], **defaults | {"penalty": 1.0}).learned[1] < 50


@pytest.mark.xdist_group("pretrained")
def test_anchoring_keeps_spartas_branches_from_forgetting(stream):
    """Without the gate, which it does not hold, and through which these tiny models forget all the same."""
    runs = [stream(name, router="none") for name in ("sparta-anchored", "sparta")]
    assert_forgets_less(runs[:1], runs[1:], margin=35)


@pytest.mark.xdist_group("pretrained")
def test_lfpt5_forgets_less_than_seq_lora_by_rehearsing(stream):
    """Under the tasks' own labels: a prompt can only make the model give answers of a kind that it has seen."""
    run = stream("lfpt5", relabelled=False)
    assert_forgets_less([run], [stream("seq-lora", relabelled=False)], margin=20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("everlearn.methods.lfpt5.Lfpt5.inputs_to_generate", lambda _: 0)
        assert_forgets_less([run], [stream("lfpt5", relabelled=False, attempts=1)], margin=35)
    assert [counts["task"] for counts in run.details["pseudo_samples"] if counts["used"] >= 8] == ["fruit", "beasts"]
