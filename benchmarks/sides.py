"""The two sides of the speed benchmark, in the same precision: everlearn, and a Trainer with a PEFT LoRA."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace

import peft
import torch
import transformers

from everlearn import methods
from everlearn.components.routing import FeatureExtractor, RoutedStage, Router, fit_profile
from everlearn.config import Hardware, Settings
from everlearn.data.task import Example, Task
from everlearn.lm.encoding import encode
from everlearn.lm.loading import add_task
from everlearn.lm.predictor import Predictor
from everlearn.models.devices import choose_device, choose_dtype
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row
from everlearn.training.loop import plan_steps, train

BATCH, MAX_LENGTH, NEW_TOKENS = 32, 512, 50
_ARGUMENTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": BATCH // 8,
    "num_train_epochs": 1,
    "learning_rate": 1e-5,
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
}
# By default, TRL takes rows in random order and recomputes activations. PEFT computes its adapters in fp32 unless
# autocast is on.
_AUTOCAST = {"gradient_checkpointing": False, "bf16": choose_dtype("auto", choose_device("auto")) == torch.bfloat16}
_GROUPED = {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length"}
PEERS: dict[str, dict[str, object]] = {
    "TRL, default": {},
    "TRL, grouped by length": _GROUPED,
    "TRL, grouped, autocast": _GROUPED | _AUTOCAST,
    "TRL, no padding, autocast": _AUTOCAST | {"padding_free": True, "max_length": None},
    "Trainer, grouped": _GROUPED,
    "Trainer, grouped, autocast": _GROUPED | _AUTOCAST,
}


class Ours:
    def __init__(self, model: str, method: str = "seq-lora", **options: object) -> None:
        kind, checked = methods.resolve(method, options)
        self.method = kind(Generator(model, Hardware()), checked).eval()
        self.predictor = Predictor(self.method)

    def rows(self, task: Task, examples: Sequence[Example]) -> list[Row]:
        return encode(self.predictor, task.spec, examples, MAX_LENGTH)

    def learn(self, task: Task, name: str, count: int, steps: int, lr: float = 1e-3) -> None:
        """A short stage, to have earlier tasks behind the one that is timed."""
        rows = [replace(row, task=name) for row in self.rows(task, task.train[:count])]
        add_task(self.method, name, 0)
        train(self.method, plan_steps(rows, steps, 8)[:steps], Settings(lr=lr, schedule="constant"))
        with torch.no_grad():
            self.method.end_task(rows)
        spec = replace(task.spec, name=name)
        self.predictor = self.predictor.with_tasks([(spec, MAX_LENGTH)], self.predictor.router)
        if self.method.traits.routes:
            extractor, taught = (
                FeatureExtractor(self.method.backbone, self.method.options.blocks, None),
                task.train[:count],
            )
            classes, keys = torch.zeros(len(taught), dtype=torch.long), [row.text for row in taught]
            profile = fit_profile(extractor.features(taught, MAX_LENGTH), classes, keys, states=True)
            earlier = self.predictor.router.stages if self.predictor.router else []
            stage = RoutedStage(number=len(earlier), version=0, spec=spec, profile=profile, labels=None)
            self.predictor.router = Router([*earlier, stage], self.method.options.tolerance, extractor)

    def train(self, task: Task) -> float:
        rows = [replace(row, task=self.method.tasks[-1]) for row in self.rows(task, task.train)]
        steps = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
        return train(self.method, steps, Settings(lr=1e-5)).seconds

    def answer(self, task: Task) -> list[str]:
        requests = self.predictor.requests(task.test, max_new_tokens=NEW_TOKENS)
        return [answer.text for answer in self.predictor.answer(requests)]


class Stock:
    """It is given our token ids, so that both sides do the same work and neither is timed tokenising."""

    def __init__(self, name: str, dropout: bool, targets: str = "qv") -> None:
        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(name)
        self.seq2seq = config.is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if self.seq2seq else transformers.AutoModelForCausalLM
        off = {"dropout_rate": 0.0} if self.seq2seq and not dropout else {}
        lora = peft.LoraConfig(
            task_type="SEQ_2_SEQ_LM" if self.seq2seq else "CAUSAL_LM",
            r=8,
            lora_alpha=32,
            lora_dropout=0.1 * dropout,
            target_modules="all-linear" if targets == "all" else None,
        )
        self.model = peft.get_peft_model(
            auto.from_pretrained(name, dtype=choose_dtype("auto", choose_device("auto")), use_kernels=False, **off),
            lora,
        )
        self.model.to(choose_device("auto"))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def train_as(self, peer: str, rows: Sequence[Row], **settings: object) -> float:
        """Train with the library and the settings of one of the `PEERS`."""
        return (self._train_with_trl if peer.startswith("TRL") else self.train)(rows, **PEERS[peer] | settings)

    def train(self, rows: Sequence[Row], **settings: object) -> float:
        data = [
            {"input_ids": [*row.prompt], "labels": [*row.answer]}
            if self.seq2seq
            else {"input_ids": [*row.prompt, *row.answer], "labels": [-100] * len(row.prompt) + [*row.answer]}
            for row in rows
        ]
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(folder, **_ARGUMENTS | settings)
            collator = transformers.DataCollatorForSeq2Seq(self.tokenizer)
            return _seconds(transformers.Trainer(self.model, arguments, collator, data))

    def _train_with_trl(self, rows: Sequence[Row], **settings: object) -> float:
        import datasets
        import trl

        data = [
            {"input_ids": [*row.prompt, *row.answer], "completion_mask": [0] * len(row.prompt) + [1] * len(row.answer)}
            for row in rows
        ]
        with tempfile.TemporaryDirectory() as folder:
            arguments = trl.SFTConfig(folder, completion_only_loss=True, **_ARGUMENTS | settings)
            dataset = datasets.Dataset.from_list(data)
            return _seconds(
                trl.SFTTrainer(self.model, arguments, train_dataset=dataset, processing_class=self.tokenizer)
            )

    def copy_adapter(self, ours: Ours) -> None:
        """So that both sides write the same answers."""
        layers = dict(self.model.base_model.model.named_modules())
        for layer, (A, B) in ours.method.deltas().items():
            layers[layer.name].lora_A["default"].weight.data = A.clone()
            layers[layer.name].lora_B["default"].weight.data = B / 4

    def merge(self) -> None:
        """Add the adapter to the weights, which is the fastest way to answer with it."""
        self.model = self.model.merge_and_unload()

    @torch.no_grad()
    def answer(self, rows: Sequence[Row], *, by_length: bool = True) -> list[str]:
        self.model.eval()
        self.tokenizer.padding_side, texts = "right" if self.seq2seq else "left", {}
        order = sorted(range(len(rows)), key=lambda index: by_length and len(rows[index].prompt))
        for start in range(0, len(rows), BATCH):
            indices = order[start : start + BATCH]
            prompts = {"input_ids": [[*rows[index].prompt] for index in indices]}
            batch = self.tokenizer.pad(prompts, return_tensors="pt").to(self.model.device)
            ids = self.model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
            new = ids if self.seq2seq else ids[:, batch["input_ids"].shape[1] :]
            texts |= zip(indices, self.tokenizer.batch_decode(new, skip_special_tokens=True), strict=True)
        return [texts[index].strip() for index in range(len(rows))]


def _seconds(trainer: transformers.Trainer) -> float:
    trainer.add_callback(clock := _Clock())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return clock.last - clock.first


class _Clock(transformers.TrainerCallback):
    """From the first step's start to the last one's end, which leaves out the Trainer's set-up."""

    first = last = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.first = self.first or time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.last = time.perf_counter()
