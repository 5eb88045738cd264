"""Training a stage in the caller's own Transformers or TRL trainer, with the method's hooks in a callback."""

import copy
import logging
import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DataCollatorForSeq2Seq, TrainerCallback

from everlearn import distributed, methods
from everlearn.backend.values import FittedStage, StageOptions
from everlearn.errors import DivergedError, InputError, require
from everlearn.lm.fitting import OpenStage, close_stage
from everlearn.lm.history import LanguageModelTask
from everlearn.lm.live import IGNORE_INDEX, batch_tokenizer
from everlearn.lm.planning import LanguageModelPlan
from everlearn.lm.replay.mixing import generated_queue, weigh_rows
from everlearn.methods.base import Method
from everlearn.models.devices import cpu_is_faster_in_bf16
from everlearn.models.tokens import Row
from everlearn.store.records import LearnerConfig
from everlearn.store.tensors import save_tensors
from everlearn.training.checkpoint import TrainingProgress
from everlearn.training.seeds import seed_of, seeded

log = logging.getLogger(__name__)

_ONE_PROCESS = "`training()` runs in one process on one device. For several, use `learn()` under torchrun."


def check_own_trainer(config: LearnerConfig, options: StageOptions) -> None:
    """Raise unless a callback can do everything that the learner's method needs."""
    method_class, method_options = methods.resolve(config.method, config.options)
    # A method that only selects a task's own adapter does that once for the whole stage.
    is_conditioned = method_class.condition is not Method.condition and not method_class.traits.isolated
    reads_rows = is_conditioned or method_class.loss is not Method.loss
    reasons = {
        "it does not train adapters": method_class.traits.trains != "adapters",
        "it learns all tasks at once": method_class.traits.tasks == "joint",
        "it has a loss of its own, or reads each row's prompt": reads_rows,
        "MIGU must watch every forward pass": method_options.migu,
    }
    for reason in (reason for reason, applies in reasons.items() if applies):
        raise InputError(
            f"{config.method} cannot be trained by your own trainer, because {reason}. Use `learn()`, or a method "
            "such as routed, generative-replay, anchored, o-lora, cp-rank or sparta."
        )
    for keyword in ("adopt", "track"):
        if getattr(options, keyword):
            raise InputError(f"`training()` does not take `{keyword}`. Leave it out.", argument=keyword)
    if distributed.size() > 1:
        raise InputError(_ONE_PROCESS)
    require("datasets", "files", "`training()`")


class TrainingStage:
    """What a trainer needs to train one stage. `Learner.training` provides it."""

    def __init__(self, opened: OpenStage, plan: LanguageModelPlan) -> None:
        import datasets

        self._opened, self._plan = opened, plan
        backbone = opened.predictor.backbone
        assert plan.settings.lr is not None and plan.settings.epochs is not None
        self.learning_rate: float = plan.settings.lr
        """The rate that `learn` would use. A trainer's default is far too low for a LoRA."""
        self.epochs: int = plan.settings.epochs
        """The number of epochs that `learn` would train for."""
        self.tokenizer: Any = batch_tokenizer(backbone)
        """It has the learner's chat template, and pads on the right."""
        self.tokenizer.padding_side = "right"
        self.dataset: Any = datasets.Dataset.from_list(
            [_features(row, backbone.encoder_decoder) for row in opened.examples]
        )
        """The training rows as a `datasets.Dataset` of `input_ids` and `labels`. Held-out rows are not in it."""
        self.collator: Any = DataCollatorForSeq2Seq(self.tokenizer)
        """It pads those two columns. A plain `Trainer` needs it as its `data_collator`."""
        self.callback: Any = _MethodCallback(opened, plan)
        """It applies the method's penalty, rehearsal and other hooks."""
        self.model: Any = _trainable_model(opened.predictor.method)
        """A Transformers model whose only trainable parameters are this stage's."""
        opened.predictor.method.condition(opened.rows[:1])  # which selects this stage's adapter
        self._guard = backbone.stacks[0].module.register_forward_pre_hook(self._require_callback)

    def _require_callback(self, stack: nn.Module, _: Any) -> None:
        if stack.training and torch.is_grad_enabled() and not self.callback.is_training:
            raise InputError(
                "Without its callback, this stage would not be protected. Give `callbacks=[stage.callback]`."
            )

    def close(self, history: Sequence[LanguageModelTask]) -> FittedStage:
        """Take the model back from the trainer, and finish the stage."""
        method, callback, plan = self._opened.predictor.method, self.callback, self._plan
        self._guard.remove()
        if not callback.progress.step:
            raise InputError(
                "No step was trained, so nothing was learned. Within the block, call `train()` on a trainer that has "
                "`callbacks=[stage.callback]`."
            )
        if not all(parameter.isfinite().all() for parameter in method.parameters()):
            raise DivergedError("The trained weights are not finite, so nothing was learned. Try a lower rate.")
        method.zero_grad()
        method.eval()
        method.backbone.set_training(False)
        plan = replace(plan, settings=replace(plan.settings, **callback.settings))
        return replace(
            close_stage(self._opened, plan, history, callback.progress),
            advice_if_rejected="To save the training, resume your trainer from its last checkpoint.",
        )


def _features(row: Row, encoder_decoder: bool) -> dict[str, list[int]]:
    if encoder_decoder:
        return {"input_ids": list(row.prompt), "labels": list(row.answer)}
    ids, trained = [*row.prompt, *row.answer], {column + 1 for column in row.target_columns}
    return {
        "input_ids": ids,
        "labels": [token if index in trained else IGNORE_INDEX for index, token in enumerate(ids)],
    }


def _trainable_model(method: Method) -> Any:
    """Return a shallow copy of the base model that also holds the method's parameters, and saves only those."""
    model = copy.copy(method.backbone.model)
    model._modules = {**model._modules, "everlearn_method": method}
    # A trainer changes these, such as the end tokens, and the stage is scored with the originals.
    model.config, model.generation_config = copy.deepcopy((model.config, model.generation_config))

    def save_pretrained(directory: str | Path, **_: Any) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        save_tensors(method.state(), Path(directory) / "model.safetensors")

    def load_state_dict(saved: Mapping[str, Tensor], *_: Any, **__: Any) -> Any:
        method.restore(saved)
        return nn.modules.module._IncompatibleKeys([], [])

    model.save_pretrained, model.load_state_dict = save_pretrained, load_state_dict
    return model


class _MethodCallback(TrainerCallback):
    """Calls the method's hooks at the same points of a step as everlearn's own loop does."""

    def __init__(self, opened: OpenStage, plan: LanguageModelPlan) -> None:
        self._opened, self._method = opened, opened.predictor.method
        self._seed = plan.settings.seed, plan.names[0]
        self._parameters = [parameter for parameter in self._method.parameters() if parameter.requires_grad]
        self._rehearsed: list[Row] = []
        self._step_started = 0.0
        self.is_training, self.progress, self.settings = False, TrainingProgress(), dict[str, Any]()

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        self._check_trainer(args, trainer["model"])
        epochs, batch_size = math.ceil(state.num_train_epochs), args.train_batch_size * args.gradient_accumulation_steps
        self.settings = {"lr": args.learning_rate, "epochs": epochs, "batch_size": batch_size}
        opened, n_rows = self._opened, state.max_steps * batch_size
        mixed_in = opened.mixed_in * epochs
        rehearsed = [*mixed_in, *generated_queue(opened.generated, n_rows + len(mixed_in), *self._seed)]
        self._rehearsed = random.Random(seed_of(*self._seed, "rehearsed")).sample(rehearsed, len(rehearsed))
        self.progress.step, self.is_training = state.global_step, True

    def _check_trainer(self, args: Any, model: nn.Module) -> None:
        device = self._method.backbone.device
        if args.world_size > 1 or args.n_gpu > 1:
            raise InputError(_ONE_PROCESS)
        if args.device.type != device.type:
            raise InputError(
                f"The trainer runs on {args.device} and the learner on {device}. Open it with that `device`."
            )
        if args.fp16:  # the trainer would scale its own gradient, and not the callback's
            raise InputError("A stage cannot be trained in fp16. Use bf16 or fp32.")
        if args.bf16 and device.type == "cpu" and not cpu_is_faster_in_bf16():
            log.warning("This CPU is far slower in bf16, which is TRL's default. Give the trainer `bf16=False`.")
        if {id(parameter) for parameter in model.parameters() if parameter.requires_grad} != set(
            map(id, self._parameters)
        ):
            raise InputError(
                "The trainer must train `stage.model` as it is, which has its adapters. Give no `peft_config`."
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Start the gradient with the method's own terms, so that the trainer clips them together with its loss."""
        self._step_started, method = time.perf_counter(), self._method
        method.backbone.model.eval()  # the trainer turns training mode on again for each batch
        method.train()
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        if (penalty := method.penalty()) is not None:
            penalty.backward()
        start, end = (
            step * len(self._rehearsed) // state.max_steps for step in (state.global_step, state.global_step + 1)
        )
        if rows := self._rehearsed[start:end]:
            # The trainer's loss is a mean over its batch. Each rehearsed row adds as much as one row of that batch.
            rows, scale = weigh_rows(rows), len(rows) / self.settings["batch_size"]
            n_targets = sum(len(row.targets) for row in rows)
            for indices in method.backbone.logits_batches(rows):
                (method.loss([rows[index] for index in indices]) * scale / n_targets).backward()

    @torch.no_grad()
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._method.before_step()

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = state.global_step + 1
        with seeded(self._method.backbone.device, *self._seed, step):
            self._method.after_step(step, state.max_steps)
        self.progress.step += 1
        self.progress.seconds += time.perf_counter() - self._step_started

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        if "loss" in logs:  # a mean over the steps since the last log
            self.progress.log += [{"loss": float(logs["loss"])}] * (self.progress.step - len(self.progress.log))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_training = False
