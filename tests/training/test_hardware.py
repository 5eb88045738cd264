"""Precision, 4-bit models and running out of memory, on the CPU and on a GPU where there is one."""

import pytest
import tiny
import torch

from everlearn import InputError, Learner, methods
from everlearn.config import Hardware
from everlearn.errors import OutOfMemoryError
from everlearn.models.decoding import engine
from everlearn.models.devices import choose_dtype
from everlearn.models.generator import Generator
from everlearn.report import write_report
from everlearn.training.gradient import compute_gradient

BASES = [name for name in tiny.WRITERS if name not in methods.PRESETS]
EVERY = [*BASES, "o-lora-migu"]
# One for each way of meeting the model: stacked, gated and mixed adapters, watched layers, prompts, weights.
ON_T5 = ["o-lora-migu", "sparta", "sapt", "anchored", "lfpt5", "lwf"]


@pytest.mark.parametrize(
    ("family", "name", "device"),
    [("llama", name, "cpu") for name in EVERY]
    + [("t5", name, "cpu") for name in ON_T5]
    + [pytest.param(family, name, "cuda", marks=tiny.needs_cuda) for family in ("t5", "llama") for name in EVERY],
)
def test_every_method_learns_and_reloads_in_bf16_with_checkpointing_and_4_bits(
    tiny_model, family, name, device, tmp_path, monkeypatch
):
    tiny.shorten_general_replies(monkeypatch, "drift", "rehearsal")
    model = tiny_model(family)
    kind, options = methods.resolve(name)[0], {"lfpt5": {"length": 8}, "sapt": {"sample_tokens": 12}}.get(name)
    hardware = {"device": device, "precision": "bf16", "checkpointing": True}
    learner = Learner.create(
        tmp_path, model, name, options=options, four_bit=kind.traits.trains != "weights", **hardware
    )
    for task, epochs in (("fruit", 2), ("beasts", 6)):
        learner.learn(tiny.rows(task, 4), task, test=tiny.rows(task, 2, seed=1), epochs=epochs, lr_scale=5)
    losses = [point["loss"] for point in learner._backend.stages()[-1].losses]
    assert min(losses[-3:]) < losses[0]
    task = "fruit" if kind.needs_task_id else None
    assert Learner.open(tmp_path, **hardware).predict("mango", task=task) == learner.predict("mango", task=task)


def test_a_report_names_each_precision_that_trained_a_learner(model, tmp_path):
    folder = tmp_path / "learner"
    Learner.create(folder, model, "seq-lora", **tiny.CPU).learn(tiny.rows("fruit", 4), "fruit")
    Learner.open(folder, device="cpu", precision="bf16").learn(tiny.rows("beasts", 4), "beasts")
    assert "on cpu in bf16, cpu in fp32," in write_report([folder], tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, torch.bfloat16),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, torch.float32),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_bf16": False}, torch.bfloat16),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": False, "amx_bf16": False}, torch.float32),
        ({"architecture": "arm64", "neon": True}, torch.float32),
    ],
)
def test_a_cpu_takes_bf16_only_where_that_is_faster(cpu, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert choose_dtype("auto", torch.device("cpu")) == dtype


def test_a_four_bit_model_passes_gradients_after_answering_on_a_cpu_with_bf16(model, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    kind, options = methods.resolve("seq-lora")
    method = kind(Generator(model, Hardware(**tiny.CPU), four_bit=True), options).eval()
    tiny.teach(method, "fruit")
    rows, parameters = tiny.encoded(method, "beasts"), list(method.parameters())
    tiny.logits(method, rows)
    compute_gradient(method, parameters, rows)
    factors_b = [parameter for name, parameter in method.named_parameters() if name.endswith("B")]
    assert factors_b and all(parameter.grad is not None and parameter.grad.any() for parameter in factors_b)


@pytest.mark.parametrize("four_bit", [False, True])
def test_no_kernels_are_sought_on_the_hub_when_loading_or_turning_dropout_on(model, four_bit, monkeypatch):
    sought = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *args, **kwargs: sought.append(kwargs))
    backbone = Generator(model, Hardware(**tiny.CPU), four_bit=four_bit)
    backbone.set_training(True, dropout=True)
    assert not sought and not backbone.model.use_kernels


@tiny.needs_cuda
@pytest.mark.parametrize("name", BASES)
def test_a_gpu_gives_the_cpus_gradient(model, name):
    gradients, states = [], []
    for device in ("cpu", "cuda"):
        method = tiny.method_on(model, name, {"device": device})
        for index, task in enumerate(("fruit", "beasts")):
            tiny.teach(method, task, end=index == 0)
            states.append({key: tensor.detach().clone() for key, tensor in method.state().items()})
            method.restore(states[index])
        parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        torch.manual_seed(0)
        compute_gradient(method, parameters, tiny.encoded(method, "beasts"))
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in parameters]))
    assert (gradients[1] - gradients[0]).norm() < 1e-2 * gradients[0].norm()


def test_running_out_of_memory_shrinks_the_micro_batch_and_keeps_the_gradient(model, monkeypatch):
    method = tiny.method_on(model, "o-lora-migu")
    tiny.teach(method, "fruit")
    tiny.teach(method, "beasts")
    rows, parameters, loss = tiny.encoded(method, "beasts", 12), list(method.parameters()), method.loss
    compute_gradient(method, parameters, rows)
    expected = [parameter.grad.clone() for parameter in parameters]

    def with_room_for(count):
        def limited(batch):
            value = loss(batch)
            if len(batch) > count:
                raise torch.OutOfMemoryError
            return value

        monkeypatch.setattr(method, "loss", limited)
        compute_gradient(method, parameters, rows)

    with_room_for(3)
    assert method.backbone.micro_tokens < 1024
    torch.testing.assert_close([parameter.grad for parameter in parameters], expected, atol=1e-5, rtol=1e-4)
    with pytest.raises(OutOfMemoryError, match="checkpointing=True"):
        with_room_for(0)


def test_answering_halves_a_batch_that_does_not_fit(model, tmp_path, monkeypatch):
    learner, texts = Learner.create(tmp_path, model, **tiny.CPU), [row["text"] for row in tiny.rows("fruit", 9)]
    learner.learn(tiny.rows("fruit"), "fruit", epochs=1)
    expected, begin = [answer["prediction"] for answer in learner.predict(texts)], engine.start_batch

    def limited(backbone, rows):
        if len(rows) > 2:
            raise RuntimeError("MPS backend out of memory")
        return begin(backbone, rows)

    monkeypatch.setattr(engine, "start_batch", limited)
    assert [answer["prediction"] for answer in learner.predict(texts)] == expected


@tiny.needs_cuda
def test_a_gpu_that_really_runs_out_of_memory_goes_on(tiny_model, tmp_path, caplog):
    rows = [{"text": f"{index}" + " tiger" * 500, "label": "ab"[index % 2]} for index in range(256)]
    learner = Learner.create(tmp_path, tiny_model("t5"), "seq-lora", device="cuda", micro_tokens=2**20)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert learner.learn(rows, "long", test=rows[:2], epochs=1, batch_size=256)["fp"] is not None
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text


def test_what_cannot_work_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="bf16"):
        Learner.create(tmp_path, tiny_model("t5"), precision="fp16")
    with pytest.raises(InputError, match="adapter method"):
        Learner.create(tmp_path, tiny_model("t5"), "seq-ft", four_bit=True)
    with pytest.raises(InputError, match="Unknown device .* This machine has"):
        Learner.create(tmp_path, tiny_model("t5"), device="cuda:99")
