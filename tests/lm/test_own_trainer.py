"""A stage that is trained by the real Trainer, SFTTrainer and DPOTrainer."""

import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from everlearn import ForgettingError, InputError, Learner
from everlearn.lm import fitting
from everlearn.training.gradient import compute_gradient

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}


@pytest.fixture(autouse=True)
def here(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.shorten_general_replies(monkeypatch, "drift", "rehearsal")


def create(model, method="routed", **options):
    return Learner.create("desk", model, method, options=tiny.quick(method) | options, epochs=1, **tiny.CPU)


def trainer_for(stage, kind="Trainer", callbacks=None, **arguments):
    arguments = QUIET | {"learning_rate": 0.01, "num_train_epochs": 1, "save_strategy": "no"} | arguments
    arguments |= {"train_sampling_strategy": "sequential"}
    shared = {"train_dataset": stage.dataset, "processing_class": stage.tokenizer}
    shared["callbacks"] = [stage.callback] if callbacks is None else callbacks
    if kind == "SFTTrainer":
        return trl.SFTTrainer(stage.model, trl.SFTConfig("out", **arguments), **shared)
    args = transformers.TrainingArguments("out", **arguments)
    return transformers.Trainer(stage.model, args, data_collator=stage.collator, **shared)


def newest_weights(learner):
    backend = learner._backend
    return load_file(backend.folder.stage_file(backend.stages()[-1], "state.safetensors"))


@pytest.mark.parametrize(
    ("method", "kind", "accumulation", "options"),
    [
        ("routed", "SFTTrainer", 2, {"dropout": 0}),
        ("cp-rank", "Trainer", 2, {"dropout": 0}),
        ("sparta", "SFTTrainer", 1, {}),
        ("o-lora", "Trainer", 1, {"dropout": 0}),
        ("anchored", "SFTTrainer", 4, {"dropout": 0, "rehearsal": 0}),
    ],
)
def test_a_stage_matches_learn_on_the_same_batches(method, kind, accumulation, options, tiny_model, monkeypatch):
    def in_order(rows, epochs, batch_size, *seed):
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]

    monkeypatch.setattr(fitting, "plan_steps", in_order)
    learner = create(tiny_model("llama"), method, **options)
    learner.learn(tiny.rows("fruit", 16), "fruit", lr=0.01)
    other = Learner.open(shutil.copytree("desk", "other"), **tiny.CPU)
    keywords = {"test": tiny.rows("beasts", 4, seed=1), "max_forget": 100}
    learner.learn(tiny.rows("beasts", 32), "beasts", lr=0.01, **keywords)
    with other.training(tiny.rows("beasts", 32), name="beasts", **keywords) as stage:
        sizes = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
        trainer_for(stage, kind, **sizes).train()
    torch.testing.assert_close(newest_weights(other), newest_weights(learner), atol=5e-4, rtol=0)
    assert other.status()["scores"]["beasts"] == learner.status()["scores"]["beasts"]
    assert other.status()["stages"][-1]["cost"]["steps"] == 4


def test_generative_replay_starts_each_step_with_the_gradient_of_its_rehearsed_rows(tiny_model):
    learner = create(tiny_model("llama"), "generative-replay", dropout=0, rehearsal=0)
    learner.learn(tiny.rows("fruit", 16), "fruit", lr=0.01)
    checked = []

    class Compare(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            method, rehearsed = stage.callback._method, stage.callback._rehearsed
            parameters, half = list(method.parameters()), len(rehearsed) // 2
            found = [parameter.grad.clone() for parameter in parameters]
            expected = [torch.zeros_like(parameter) for parameter in parameters]
            for row in (rehearsed[:half], rehearsed[half:])[state.global_step]:
                assert row.soft_targets
                compute_gradient(method, parameters, [row])
                expected = [total + 2 / 8 * p.grad for total, p in zip(expected, parameters, strict=True)]
                checked.append(row)
            torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)

    test = tiny.rows("beasts", 4, seed=1)
    with learner.training(tiny.rows("beasts", 16), name="beasts", test=test, max_forget=100) as stage:
        trainer_for(stage, callbacks=[stage.callback, Compare()]).train()
    assert len(checked) >= 5 and "generator.safetensors" in learner._backend.stages()[-1].files


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_stage_learns_and_resumes_from_the_trainers_checkpoint(kind, tiny_model):
    learner, rows = create(tiny_model(kind), targets="all"), tiny.rows("fruit", 40)
    settings = {"num_train_epochs": 4, "learning_rate": 0.02, "save_strategy": "epoch", "save_total_limit": 1}
    with pytest.raises(KeyboardInterrupt), learner.training(rows, name="fruit") as stage:
        trainer_for(stage, **settings).train()
        raise KeyboardInterrupt
    assert learner.status()["stages"] == learner.status()["interrupted"] == []
    with learner.training(rows, name="fruit") as stage:
        trainer_for(stage, **settings).train(resume_from_checkpoint=True)
    unseen = tiny.rows("fruit", 20, seed=1)
    assert tiny.accuracy(Learner.open("desk", **tiny.CPU).predict([row["text"] for row in unseen]), unseen) >= 85
    with pytest.raises(InputError, match="relearn=True"), learner.training(rows, name="fruit"):
        pass


def test_dpo_raises_the_chosen_answers_over_the_rejected(tiny_model):
    learner, rows = create(tiny_model("llama"), "o-lora"), tiny.rows("fruit", 16)
    other = {"sweet": "sour", "sour": "sweet"}
    turn = lambda role, content: [{"role": role, "content": content}]  # noqa: E731
    pairs = [
        {"prompt": turn("user", row["text"]), "chosen": turn("assistant", row["label"])}
        | {"rejected": turn("assistant", other[row["label"]])}
        for row in rows
    ]
    with learner.training(rows, name="fruit", test=tiny.rows("fruit", 20, seed=1)) as stage:
        args = trl.DPOConfig("out", learning_rate=0.02, num_train_epochs=6, precompute_ref_log_probs=True, **QUIET)
        dataset = datasets.Dataset.from_list(pairs)
        trl.DPOTrainer(
            stage.model, args=args, train_dataset=dataset, processing_class=stage.tokenizer, callbacks=[stage.callback]
        ).train()
    assert learner.status()["fp"] >= 80


def test_a_forgotten_callback_and_an_untrained_stage_are_errors(tiny_model):
    learner = create(tiny_model("llama"))
    for kind in ("Trainer", "SFTTrainer"):
        with (
            pytest.raises(InputError, match="would not be protected"),
            learner.training(tiny.rows("fruit"), "a") as stage,
        ):
            trainer_for(stage, kind, callbacks=[]).train()
    with pytest.raises(InputError, match="No step was trained"), learner.training(tiny.rows("fruit"), "a"):
        pass
    with pytest.raises(InputError, match="peft_config"), learner.training(tiny.rows("fruit"), "a") as stage:
        stage.model.requires_grad_(True)
        trainer_for(stage).train()
    assert learner.learn(tiny.rows("fruit"), "fruit")["tasks"] == ["fruit"]


def test_the_gate_rejects_a_stage_that_forgets(tiny_model):
    learner, texts = create(tiny_model("llama"), "seq-lora", targets="all"), [r["text"] for r in tiny.rows("fruit")]
    learner.learn(tiny.rows("fruit", 40), "fruit", lr=0.02, epochs=3, keep_test=True)
    before, swapped = learner.predict(texts), [row | {"label": "wild"} for row in tiny.rows("fruit", 40, seed=2)]
    with pytest.raises(ForgettingError), learner.training(swapped, name="wild", max_forget=10) as stage:
        trainer_for(stage, learning_rate=0.05, num_train_epochs=2).train()
    assert learner.status()["tasks"] == ["fruit"] and learner.predict(texts) == before


@pytest.mark.parametrize("method", ["analytic", "lwf", "l2p", "sapt", "mtl", "o-lora-migu"])
def test_a_method_that_a_callback_cannot_run_says_so_at_once(method, tiny_model):
    learner = create(tiny.model_for(method, tiny_model("t5")), method)
    with (
        pytest.raises(InputError, match="cannot be trained by|needs a language model"),
        learner.training("absent", "a"),
    ):
        pass
