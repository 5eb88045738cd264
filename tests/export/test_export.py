"""Exports, with stock PEFT and plain Transformers as the judges."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from everlearn import InputError, Learner, methods
from everlearn.components.adapters import Factors
from everlearn.errors import EverlearnError
from everlearn.lm.export import check, load_router, write
from everlearn.lm.export.adapter import compress
from everlearn.models import devices

peft = pytest.importorskip("peft")

CPU = ("--device", "cpu", "--precision", "fp32")
TEXTS = [tiny.rows("fruit", 12)[0]["text"], tiny.rows("beasts", 12)[1]["text"], "2 + 2? " * 30 + "Say."]


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    monkeypatch.setattr(check, "PROBES", check.PROBES[:1])
    monkeypatch.setattr(check, "_MAX_TOKENS", 4)


def taught(path, model, name, tasks=("fruit", "beasts"), learning=None, **keywords):
    learner = Learner.create(path, model, name, **tiny.CPU | keywords, epochs=1, lr_scale=5)
    for task in tasks:
        rows = task if task in tiny.TASKS else "fruit"
        learner.learn(tiny.rows(rows, 12), task, test=tiny.rows(rows, 2, seed=1), **learning or {})
    return learner


def plain(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = {"t5": "AutoModelForSeq2SeqLM", "llava": "AutoModelForImageTextToText"}
    return getattr(transformers, auto.get(config.model_type, "AutoModelForCausalLM")).from_pretrained(folder)


@torch.no_grad()
def logits(model):
    ids = torch.tensor([[2, 290, 300, 310, 320, 330]])
    return model(input_ids=ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}).logits


def assert_equal_logits(exported, learner, base, task=None):
    expected = logits(learner.model(task))
    assert (expected - logits(plain(base))).abs().max() > 3e-3
    torch.testing.assert_close(logits(exported), expected, atol=1e-4, rtol=1e-4)


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", tiny.WRITERS)
def test_every_method_is_exported_exactly_or_refused(tiny_model, name, tmp_path):
    base = tiny_model("llama")
    kind, _ = methods.resolve(name)
    exportable = kind.mergeable or name in ("routed", "routed-full", "per-task")
    learner = taught(tmp_path / "learner", base, name, ["fruit", "beasts"] if exportable else ["fruit"])
    task = None if kind.mergeable else "fruit"
    if not kind.mergeable:
        with pytest.raises(InputError):
            learner.export(tmp_path / "merged", format="merged")
    if not exportable:
        for format in ("peft", "merged"):
            with pytest.raises(InputError, match=r"no exact form.*everlearn serve.*Learner\.model"):
                learner.export(tmp_path / format, format=format, task=task)
        assert [path.name for path in tmp_path.iterdir()] == ["learner"]
        return
    learner.export(tmp_path / "merged", format="merged", task=task)
    assert_equal_logits(plain(tmp_path / "merged"), learner, base, task)
    if kind.traits.trains == "weights":
        with pytest.raises(InputError, match='format="merged"') as refusal:
            learner.export(tmp_path / "peft", task=task)
        assert refusal.value.argument == "format"
    else:
        learner.export(tmp_path / "peft", task=task)
        assert_equal_logits(peft.PeftModel.from_pretrained(plain(base), tmp_path / "peft"), learner, base, task)


@pytest.mark.parametrize("kind", ["t5", "gpt2", "llava"])
def test_other_architectures_export_and_leave_the_learner_as_it_was(tiny_model, kind, tmp_path):
    base = tiny_model(kind)
    learner = taught(tmp_path / "learner", base, "inc-lora", options={"targets": "all"})
    before = logits(learner.model()), stored(tmp_path / "learner")
    for format in ("peft", "merged"):
        learner.export(tmp_path / format, format=format)
    assert torch.equal(logits(learner.model()), before[0]) and stored(tmp_path / "learner") == before[1]
    adapted = peft.PeftModel.from_pretrained(plain(base), tmp_path / "peft")
    assert not [name for name, _ in adapted.named_parameters() if "lora_" in name and "vision" in name]
    assert_equal_logits(adapted, learner, base)
    assert_equal_logits(plain(tmp_path / "merged"), learner, base)


@pytest.mark.parametrize("name", ["seq-lora", "seq-ft"])
def test_a_separate_head_like_flan_t5_s_survives_merging(tiny_model, name, tmp_path):
    base = shutil.copytree(tiny_model("t5"), tmp_path / "flan")
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"] = weights["shared.weight"].flip(0)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    learner = taught(tmp_path / "learner", base, name, ["fruit"])
    learner.export(tmp_path / "out", format="merged")
    merged = plain(tmp_path / "out")
    assert not torch.equal(merged.lm_head.weight, merged.shared.weight)
    assert_equal_logits(merged, learner, base)


def test_a_merged_model_stands_alone_and_is_prompted_and_stopped_as_the_learner(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("llama"), tmp_path / "base")
    learner = Learner.create(tmp_path / "learner", base, "seq-lora", **tiny.CPU, options={"targets": "all"})
    rows = [{"text": row["text"], "answer": f"{index} ripe"} for index, row in enumerate(tiny.rows("fruit", 6))]
    learner.learn(rows[1:], "fruit", test=rows[:1], epochs=25, lr=0.02)
    expected = learner.predict(rows[1]["text"])[0]["prediction"]
    learner.export(tmp_path / "out", format="merged")
    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "learner")
    chat = transformers.pipeline("text-generation", str(tmp_path / "out"), device="cpu")
    [answer] = chat([{"role": "user", "content": rows[1]["text"]}])
    assert answer["generated_text"][-1]["content"] == expected == "1 ripe"


def test_uneven_ranks_are_padded_into_the_form_that_vllm_reads(tiny_model, tmp_path):
    learner = taught(tmp_path / "learner", tiny_model("llama"), "cp-rank")
    loras = learner._backend.trained_predictor().method.loras
    loras[0].earlier = Factors(loras[0].earlier.A[:0], loras[0].earlier.B[:, :0])
    ranks = {len(lora.total().A) for lora in loras}
    assert len(ranks) > 1
    assert learner.export(tmp_path / "out")["rank"] == max(ranks)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (max(ranks), max(ranks))
    assert config["target_modules"] == ["q_proj", "v_proj"]
    assert not {"rank_pattern", "alpha_pattern", "modules_to_save", "use_dora"} & config.keys()
    adapted = peft.PeftModel.from_pretrained(plain(tiny_model("llama")), tmp_path / "out")
    assert_equal_logits(adapted, learner, tiny_model("llama"))


def test_compression_is_the_truncated_svd_of_the_product():
    torch.manual_seed(0)
    update = {rank: Factors(torch.randn(rank, 9), torch.randn(7, rank)) for rank in (0, 2, 5, 12)}
    compressed, error = compress(update, 3)
    lost = whole = 0
    for rank, (A, B) in update.items():
        U, S, Vh = torch.linalg.svd(B @ A)
        nearest = U[:, :3] @ torch.diag(S[:3]) @ Vh[:3]
        torch.testing.assert_close((compressed[rank].B @ compressed[rank].A).float(), nearest, atol=1e-4, rtol=1e-4)
        lost, whole = lost + (B @ A - nearest).square().sum(), whole + (B @ A).square().sum()
    assert error == pytest.approx(float(lost / whole) ** 0.5, abs=1e-5)


def test_twelve_stacked_tasks_state_their_rank_and_what_compression_costs(cli, tiny_model, tmp_path):
    learner = taught(tmp_path / "learner", tiny_model("llama"), "inc-lora", [f"t{i}" for i in range(11)])
    learner.learn(tiny.rows("tools"), "tools", test=tiny.rows("tools", 4, 1), keep_test=True)
    status, out, _ = cli("export", tmp_path / "learner", tmp_path / "whole", *CPU)
    assert status == 0 and "Total rank 96; vLLM needs --max-lora-rank 128" in out and "Compressed" not in out
    result = json.loads(cli("export", tmp_path / "learner", tmp_path / "small", "--rank", 2, "--json", *CPU)[1])
    assert (result["rank"], result["full_rank"]) == (2, 96)
    assert 0 < result["weight_error"] < 1 and result["check"]["logit_difference"] > 0.01
    assert result["check"]["scores"]["tools"]["rows"] == 4
    assert "Compressed from rank 96" in (tmp_path / "small/README.md").read_text()
    assert {min(factor.shape) for factor in load_file(tmp_path / "small/adapter_model.safetensors").values()} == {2}


def test_a_routed_export_routes_and_answers_without_the_learner(model, tmp_path):
    learner = taught(tmp_path / "learner", model, "routed", ["fruit"], {"instruction": "Taste it."})
    learner.learn(tiny.rows("beasts", 12), "Wild beasts", test=tiny.rows("beasts", 2, 1))
    expected = [answer["task"] for answer in learner.predict(TEXTS)]
    assert expected == ["fruit", "Wild beasts", None]
    result = learner.export(tmp_path / "out")
    assert result["check"]["same_routes"] == result["check"]["same_answers"] == result["check"]["prompts"]
    wild = logits(learner.model("Wild beasts"))
    shutil.rmtree(tmp_path / "learner")
    routes = load_router(tmp_path / "out", **tiny.CPU).route(TEXTS)
    assert [route.task for route in routes] == expected
    assert [route.prompt for route in routes[:2]] == [f"Taste it.\n{TEXTS[0]}", TEXTS[1]]
    assert routes[2].adapter is not None  # a learner of labels never sends a text to the base model
    name = routes[1].adapter
    adapted = peft.PeftModel.from_pretrained(plain(model), tmp_path / "out", name, subfolder=f"adapters/{name}")
    torch.testing.assert_close(logits(adapted), wild, atol=1e-4, rtol=1e-4)
    assert tiny.OPENINGS["fruit"].encode() not in b"".join(stored(tmp_path / "out").values())

    other = tiny.save_model("llama", tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="weights differ") as refusal:
        load_router(tmp_path / "out", model=other, **tiny.CPU)
    assert refusal.value.argument == "model"
    with pytest.raises(InputError, match="holds no router"):
        load_router(other)


def test_a_task_learned_in_two_stages_exports_both_adapters_and_no_single_one(tiny_model, tmp_path):
    learner = taught(tmp_path / "learner", tiny_model("llama"), "routed", ["fruit"])
    learner.learn([{"text": f"salt {'brine ' * n}", "label": "salty"} for n in range(1, 13)], "fruit")
    result = learner.export(tmp_path / "out")
    assert result["check"]["same_routes"] == result["check"]["same_answers"] == result["check"]["prompts"]
    old, new = load_router(tmp_path / "out", **tiny.CPU).route([TEXTS[0], "salt brine brine"])
    assert (old.task, new.task, new.adapter) == ("fruit", "fruit", "fruit") and old.adapter != "fruit"
    assert {path.name for path in (tmp_path / "out/adapters").iterdir()} == {old.adapter, "fruit"}
    with pytest.raises(InputError, match="no single adapter has all its labels"):
        learner.export(tmp_path / "merged", format="merged", task="fruit")


@pytest.mark.parametrize("format", ["peft", "merged"])
def test_an_export_onto_a_full_disk_leaves_nothing_and_harms_no_earlier_one(tiny_model, tmp_path, format):
    resource = pytest.importorskip("resource")
    taught(tmp_path / "learner", tiny_model("llama"), "seq-lora", ["fruit"]).export(tmp_path / "old", format=format)
    before, limits = (stored(tmp_path), set(tmp_path.rglob("*"))), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            Learner.open(tmp_path / "learner", **tiny.CPU).export(tmp_path / "new/out", format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (stored(tmp_path), set(tmp_path.rglob("*"))) == before


def test_adapters_for_each_task_need_no_router(tiny_model, tmp_path):
    learner = taught(tmp_path / "learner", tiny_model("llama"), "per-task", options={"weights": "lora"})
    result = learner.export(tmp_path / "out")
    assert (result["adapters"], result["check"]["same_routes"]) == ({"fruit": "fruit", "beasts": "beasts"}, None)


def test_a_merge_is_checked_after_rounding_and_by_default_is_not_left_in_bf16_if_that_changes_answers(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(devices, "cpu_is_faster_in_bf16", lambda: True)
    learner = Learner.create(tmp_path / "learner", tiny_model("llama"), "seq-lora", device="cpu", epochs=1)
    learner.learn([{"text": row["text"], "answer": f"{row['text'][::-1]}."} for row in tiny.rows("fruit", 99)], "fruit")
    rounded = Learner.open(tmp_path / "learner", device="cpu", precision="bf16")
    rounded.learn(tiny.rows("tools"), "tools", answers="text", keep_test=True)
    monkeypatch.setattr(check, "_MAX_TOKENS", 12)
    monkeypatch.setattr(check, "PROBES", [row["text"] for row in tiny.rows("beasts", 30)])
    outcome = rounded.export(tmp_path / "asked", format="merged")["check"]
    assert outcome["same_answers"] < 0.95 * outcome["prompts"] and plain(tmp_path / "asked").dtype == torch.bfloat16
    outcome = learner.export(tmp_path / "default", format="merged")["check"]
    assert outcome["same_answers"] == outcome["prompts"] and plain(tmp_path / "default").dtype == torch.float32


def test_a_router_that_a_release_exported_still_routes():
    stored = Path(__file__).parents[1] / "fixtures/format_1"
    expected = json.loads((stored / "expected.json").read_text())
    router = load_router(Path(__file__).parents[1] / "fixtures/export_1", model=stored / "model", **tiny.CPU)
    tasks = [answer["task"] for answer in expected["learners"]["routed"]["answers"]]
    assert [(route.task, route.adapter) for route in router.route(expected["texts"])] == [
        (task, task) for task in tasks
    ]


def test_a_bf16_merge_measures_what_rounding_costs(tiny_model, tmp_path):
    learner = taught(tmp_path / "learner", tiny_model("llama"), "seq-lora", ["fruit"], precision="bf16")
    result = learner.export(tmp_path / "out", format="merged")
    assert result["precision"] == "bf16" and 1e-3 < result["check"]["logit_difference"] < 0.3
    assert plain(tmp_path / "out").dtype == torch.bfloat16


def test_a_four_bit_learner_is_merged_into_the_weights_that_it_was_trained_on(tiny_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = tiny_model("llama")
    learner = taught(tmp_path / "learner", base, "seq-lora", ["fruit"], four_bit=True)
    with learner._backend.trained_predictor().backbone.unadapted():
        quantisation = (logits(learner.model()) - logits(plain(base))).abs().max()
    for format in ("peft", "merged"):
        assert learner.export(tmp_path / format, format=format)["check"]["logit_difference"] < quantisation / 4
    assert "4-bit (NF4)" in (tmp_path / "peft/README.md").read_text()


def test_a_wrong_or_interrupted_export_leaves_nothing(tiny_model, tmp_path, monkeypatch):
    learner, real = (taught(tmp_path / "learner", tiny_model("llama"), "seq-lora", ["fruit"]), write.write_adapter)

    def halved(folder, update, *rest):
        real(folder, {layer: Factors(A, B / 2) for layer, (A, B) in update.items()}, *rest)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    for fault, error in ((halved, EverlearnError), (interrupted, KeyboardInterrupt)):
        monkeypatch.setattr(write, "write_adapter", fault)
        with pytest.raises(error):
            learner.export(tmp_path / "out")
        assert [path.name for path in tmp_path.iterdir()] == ["learner"]


def test_bad_requests_are_refused_and_change_nothing(cli, tiny_model, tmp_path, monkeypatch):
    taught(tmp_path / "learner", tiny_model("llama"), "seq-lora", ["fruit"])
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine.txt").write_text("mine")
    monkeypatch.chdir(tmp_path)
    before = stored(tmp_path)
    for arguments, message in {
        ("full",): "already exists",
        ("full/mine.txt",): "already exists",
        ("full/mine.txt/out",): "is a file",
        ("learner/out",): "inside the learner",
        ("out", "--format", "merge"): "Did you mean 'merged'",
        ("out", "--rank", 0): "at least 1",
        ("out", "--rank", 4, "--format", "merged"): "goes with --format peft",
        ("out", "--task", "frut"): "Did you mean 'fruit'",
        ("out", "--task", "fruit"): "Leave out --task",
    }.items():
        status, out, errors = cli("export", "learner", *arguments, *CPU)
        assert (status, out) == (2, "") and message in errors
    assert stored(tmp_path) == before and not (tmp_path / "out").exists()


def test_names_stay_text_in_the_model_card(tiny_model, tmp_path):
    markdown = pytest.importorskip("markdown_it")
    name, instruction = "<b>a</b> | [x](y) *z*", "# Do\n`it` &amp; ![p](q)"
    learner = taught(tmp_path / "learner", tiny_model("llama"), "routed", [name], {"instruction": instruction})
    learner.export(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    tokens = markdown.MarkdownIt().enable("table").parse(card.split("---\n", 2)[2])
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert {name, instruction.replace("\n", "\\n")} <= {child.content for child in inline}
    assert tiny_model("llama") not in card


def test_the_card_marks_a_score_that_is_only_estimated(tiny_model, tmp_path):
    Learner.create(tmp_path / "desk", tiny_model("t5"), **tiny.CPU).learn(tiny.rows("fruit"), "fruit", epochs=1)
    learner = Learner.open(tmp_path / "desk", **tiny.CPU)
    estimate = learner.learn(tiny.rows("beasts"), "beasts", epochs=1)["estimates"][-1][0]
    learner.export(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert f"| fruit | accuracy | {estimate:.1f}, estimated |" in card and card.count("estimated") == 1
