"""Tiny random models and toy tasks, on which a whole stream takes a moment."""

import gc
import os
import random
import tomllib
from dataclasses import replace
from typing import NamedTuple

import pytest
import sentence_transformers  # noqa: F401 - the first encoder would import it after the freeze below
import torch
import transformers
import transformers.modeling_utils
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from everlearn import Learner, methods
from everlearn.backend.values import StageOptions
from everlearn.components.routing import FeatureExtractor, RoutedStage, Router, fit_profile
from everlearn.config import Hardware, Settings
from everlearn.data.general_prompts import prompts
from everlearn.data.task import Example, Task, TaskSpec
from everlearn.lm import drift
from everlearn.lm.loading import add_task
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.soft_targets import with_soft_targets
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row
from everlearn.runner.stream_learner import StreamLearner
from everlearn.training.loop import plan_steps, train

# Each load of a model collects garbage, and would walk the 400,000 objects that the imports above have made.
gc.freeze()

CPU = {"device": "cpu", "precision": "fp32"}
CUDA = {"device": "cuda", "precision": "fp32"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
TASKS = {
    "fruit": {"sweet": "mango honey melon peach", "sour": "lemon lime vinegar pickle"},
    "beasts": {"wild": "tiger wolf shark eagle", "tame": "sheep puppy pony kitten"},
    "tools": {"sharp": "knife razor chisel needle", "blunt": "hammer mallet wrench shovel"},
}
OPENINGS = {"fruit": "taste this", "beasts": "look there", "tools": "hand over"}
WRITERS = methods.names()
"""The methods that train a model which writes text."""
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.15,
}


@pytest.fixture(scope="module", autouse=True)
def unflushed():
    """A flush guards only against a power cut, and costs a tenth of a tiny stage."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        gc.freeze()  # as above, for what has been imported since
        yield


def install(project, place, monkeypatch):
    """What pip would do with a project of plug-in methods, for one test alone. Its record goes in `place`."""
    ((group, points),) = tomllib.loads((project / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (record := place / "plugin-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    for folder in (project, place):
        monkeypatch.syspath_prepend(folder)


def few_prompts(purpose):
    """A tiny model's general replies say nothing, and each of its many learners would write them all."""
    return prompts(purpose)[:3]


def shorten_general_replies(patch, *purposes):
    """Each learner on a chat model first generates replies, for "drift" or "rehearsal". Cut them to a few tokens."""
    for purpose in purposes:
        patch.setitem(drift._REPLY_TOKENS, purpose, 3)


def rows(task, count=24, seed=0):
    """Records of a toy task: the words of a text give its label away."""
    chance, labels = random.Random(f"{task}{seed}"), list(TASKS[task])
    made = []
    for index in range(count):
        label = labels[index % 2]
        words = chance.choices(TASKS[task][label].split(), k=chance.randint(3, 7))
        made.append({"text": " ".join([OPENINGS[task], *words]), "label": label})
    return made


def tokenizer(kind):
    """Byte-level, so any text survives, with one token for each word of the toy tasks."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    corpus = [text for task in TASKS for row in rows(task, 40) for text in row.values()] + ["user", "assistant"]
    special = ["<pad>", "</s>", "<s>", "<turn>", "<end>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(corpus, trainer)
    if kind != "gpt2":
        single = "$A </s>" if kind == "t5" else "<s> $A"
        core.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("</s>", 1), ("<s>", 2)])
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", **({"pad_token": "<pad>"} if kind == "t5" else {})
    )
    if kind not in ("t5", "gpt2"):
        made.chat_template = CHAT_TEMPLATE
    return made


def config(kind, vocabulary):
    ids = {"vocab_size": vocabulary, "eos_token_id": 1, "bos_token_id": 2, "pad_token_id": 0}
    if kind in ("t5", "t5-relu"):  # its projections are not square, like flan-t5-small's
        sizes = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        inner = "gated-gelu" if kind == "t5" else "relu"
        return transformers.T5Config(**sizes, **ids, decoder_start_token_id=0, feed_forward_proj=inner)
    if kind == "gpt2":
        return transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=512, initializer_range=0.15, **ids)
    if kind == "llava":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        return transformers.LlavaConfig(
            text_config=config("llama", vocabulary),
            vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
            image_token_index=vocabulary - 1,
        )
    if kind == "bart":
        sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        return transformers.BartConfig(
            d_model=32, init_std=0.15, decoder_start_token_id=1, forced_eos_token_id=None, **both, **ids
        )
    if kind == "t5gemma":
        side = _DECODER | ids | {"sliding_window": 8}
        return transformers.T5GemmaConfig(encoder=side, decoder=side, **ids)
    if kind in ("qwen3_5", "qwen3_vl", "gemma4"):  # as they are published, with a vision tower
        vision = {"hidden_size": 16, "intermediate_size": 16} | {
            "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
            "qwen3_vl": {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
            "gemma4": {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
        }[kind]
        text = config(f"{kind}_text", vocabulary).to_dict()
        return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    window = {"sliding_window": 8}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
    latent = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    latent |= {"num_key_value_heads": 4, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1}
    linear = {f"linear_{name}": size for name, size in {"key_head_dim": 8, "value_head_dim": 8}.items()}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    per_layer = {"vocab_size_per_layer_input": vocabulary, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
    own = {
        **dict.fromkeys(("mistral", "gemma2", "gemma3_text"), window),
        "gpt_oss": window | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
        "qwen3_moe": experts | {"num_experts": 4},
        "deepseek_v2": experts | latent | {"q_lora_rank": None},  # as in the Lite models
        "deepseek_v3": experts | latent | {"q_lora_rank": 16, "topk_group": 1},
        "qwen3_5_text": linear | {"layer_types": ["linear_attention", "full_attention"]},
        "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
        "gemma4_text": window | per_layer | {"layer_types": ["sliding_attention", "full_attention"]},
    }
    return transformers.AutoConfig.for_model(kind, **_DECODER | ids | own.get(kind, {}))


def save_model(kind, folder, seed=0):
    torch.manual_seed(seed)
    family = kind.removesuffix("-relu")
    family = "t5" if family in ("bart", "t5gemma") else family
    made = tokenizer(family)
    auto = {"t5": "Seq2SeqLM"} | dict.fromkeys(("llava", "qwen3_5", "qwen3_vl", "gemma4"), "ImageTextToText")
    model = getattr(transformers, f"AutoModelFor{auto.get(family, 'CausalLM')}").from_config(
        config(kind, len(made) + 1)
    )
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def save_encoder(folder):
    """A sentence encoder that is all but a bag of words."""
    torch.manual_seed(0)
    made, sizes = tokenizer("gpt2"), {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(made), num_hidden_layers=1, **sizes))
    with torch.no_grad():
        model.embeddings.word_embeddings.weight.normal_()
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)


def quick(name):
    """Options that make a method's rare events happen within a few steps."""
    cut = {"sample_tokens": 8}  # a tiny generator never ends its text, which is usable only if real inputs were cut too
    return {
        "analytic": {"features": 64},
        "sparta": {"restore_every": 2, "restore": 0.2},
        "cp-rank": {"threshold": 1.0},
        "lfpt5": {"length": 8, "per_label": 2} | cut,
        "sapt": {"samples": 0.3} | cut,
    }.get(name, {"generative_replay": 4} | cut if "generative-replay" in name else {})


def model_for(name, model):
    """`model`, or the tiny encoder if the method needs one."""
    return model if name in WRITERS else os.environ["EVERLEARN_ENCODER"]


def classifier(folder, **options):
    return Learner.create(folder, options={"features": 128} | options, **CPU)


def predictor_of(method, instruction=None):
    """With the method's tasks as free text and, if it routes, a router on the model's own states."""
    predictor, reader, stages = Predictor(method), FeatureExtractor(method.backbone, 2, None), []
    for number, task in enumerate(method.tasks):
        spec, router = TaskSpec(name=task, instruction=instruction), None
        if method.traits.routes:
            texts = [row["text"] for row in rows(task, 8)]
            profile = fit_profile(reader.features([*map(Example, texts)], 64), torch.arange(8) % 2, texts, states=True)
            stages.append(RoutedStage(number=number, version=0, spec=spec, profile=profile, labels=None))
            router = Router(stages, 3.0, reader)
        predictor = predictor.with_tasks([(spec, 512)], router)
    return predictor


def method_on(model, name, hardware=None, stock=False, **options):
    """A method with no task yet, on a model of its own."""
    kind, checked = methods.resolve(name, options)
    choices = Hardware(**CPU | (hardware or {}))
    return kind(Generator(model, choices, full_precision=kind.traits.trains == "weights", stock=stock), checked).eval()


def base_network(learner):
    """Return the module that holds the pretrained weights of a language model or a sentence encoder."""
    backend = learner._backend
    return backend.predictor().backbone.model if backend.config.method in WRITERS else backend.model.encoder.network


def encoded(method, task, count=8, seed=0):
    tokens = method.backbone.tokens
    return [
        replace(
            tokens.encode(Example(row["text"]), 64),
            answer=tokens.encode_answer(row["label"]),
            label=row["label"],
            task=task,
        )
        for row in rows(task, count, seed)
    ]


def rehearsed(method):
    """For a method that needs generated rows of its own accord, real rows of the earlier tasks stand in for them."""
    if len(method.tasks) == 1 or not method.inputs_to_generate():
        return []
    earlier = {index: encoded(method, task, seed=3) for index, task in enumerate(method.tasks[:-1])}
    return method.rehearse({index: with_soft_targets(method, rows) for index, rows in earlier.items()})


def teach(method, task, epochs=2, end=True, **settings):
    """Take a method through one task without a folder, and give the training's progress."""
    add_task(method, task, seed=0)
    own = encoded(method, task)
    with torch.no_grad():
        method.begin_task(own)
        steps = plan_steps([*method.examples(own), *rehearsed(method)], epochs, 4, 0)
    progress = train(method, steps, Settings(**{"lr": 5 * method.learning_rate(), "schedule": "constant"} | settings))
    if end:
        with torch.no_grad():
            method.end_task(own)
    return progress


def logits(method, some_rows):
    with torch.no_grad():
        return method.backbone.logits(method.condition(some_rows))


def layer_traffic(method, task, adapters=None):
    """Each adapted layer's inputs and outputs, gathered one unpadded row at a time."""
    seen = {lora: [] for lora in adapters or method.loras}
    handles = [
        lora.layer.module.register_forward_hook(lambda _, x, y, own=own: own.append((x[0][0], y[0])))
        for lora, own in seen.items()
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method.backbone, "rowwise", True)  # or a shortcut would pass some layers by
        for row in encoded(method, task):
            logits(method, [row])
    for handle in handles:
        handle.remove()
    return {lora: [torch.cat(side) for side in zip(*pairs, strict=True)] for lora, pairs in seen.items()}


def save_pretrained(model, folder, seed=0):
    """The model after a moment's pretraining, so that a prompt can steer it and it can write.

    It learns to sort each task's words in two, but which labels to give is told by cues: tokens hidden in a prefix
    that no test's text has. With no cue it gives any label, so it comes knowing none of the tasks.
    """
    method, chance = method_on(model, "seq-ft", stock=True), random.Random(seed)
    backbone, tokens = method.backbone, method.backbone.tokens
    answer_cues, write_cues = (dict(zip(TASKS, tokens.encode_text(marks), strict=True)) for marks in ("#$%", "123"))
    fillers = sorted(set(range(5, len(tokens.tokenizer))) - {*answer_cues.values(), *write_cues.values()})
    known = {task: encoded(method, task, 200, seed="pretraining") for task in TASKS}

    def example():
        task, cued = chance.choice(list(TASKS)), chance.sample(list(TASKS), chance.choice([0, 1, 1, 1, 2]))
        row = chance.choice(known[task])
        prefix = [answer_cues[one] for one in cued] + chance.choices(fillers, k=chance.randint(0, 8) if cued else 0)
        chance.shuffle(prefix)
        if chance.random() < 0.25:  # so that it can write
            closing, text = (tokens.end_id,) * backbone.encoder_decoder, tokens.decode(row.query)
            return Row((*prefix, write_cues[task], *closing), tokens.encode_text(f"{text} ||") + row.answer)
        side = list(TASKS[task]).index(row.label) if cued else chance.randrange(2)
        label = list(TASKS[task if task in cued else chance.choice(cued or list(TASKS))])[side]
        return Row((*prefix, *row.prompt), tokens.encode_answer(label))

    add_task(method, "pretraining", seed=0)
    train(method, [[example() for _ in range(16)] for _ in range(300)], Settings(lr=1e-2))
    backbone.model.save_pretrained(folder)
    tokens.tokenizer.save_pretrained(folder)
    return str(folder)


def lesson(task, relabelled, count=32, seed=0, wrong=2):
    """Rows of which a few have the wrong label, as real ones do: a perfect fit would leave EWC's Fisher at zero.

    `relabelled` gives a task the next one's labels. That goes against pretraining, so plain training forgets it.
    """
    names = list(TASKS)
    labels = list(TASKS[names[(names.index(task) + relabelled) % len(names)]])
    return [row | {"label": labels[(index + (index < wrong)) % 2]} for index, row in enumerate(rows(task, count, seed))]


def held_out(task, relabelled):
    taught = {row["text"] for row in lesson(task, relabelled)}
    return [row for row in lesson(task, relabelled, 40, seed=1, wrong=0) if row["text"] not in taught]


def accuracy(answers, some_rows):
    right = [answer["prediction"] == row["label"] for answer, row in zip(answers, some_rows, strict=True)]
    return 100 * sum(right) / len(right)


class Scores(NamedTuple):
    learned: list[float]
    """Of each task, straight after its stage."""
    kept: list[float]
    """Of all but the last task, at the end."""
    details: dict


def learn_stream(learner, tasks, relabelled):
    """Teach the tasks in turn, or at once to a joint method. Only a method that needs it is told a row's task.

    Answers are free text. Given its task's two labels to choose from, even the wrong adapter would score well.
    """

    def as_task(name):
        examples = [Example(row["text"], row["label"]) for row in lesson(name, relabelled)]
        return Task(spec=TaskSpec(name=name, max_new_tokens=3), train=examples, test=[Example(OPENINGS[name], "none")])

    def score(name):
        asked, told = held_out(name, relabelled), name if learner._backend.config.needs_task_id else None
        return accuracy(learner.predict([row["text"] for row in asked], task=told), asked)

    method, learned = learner._backend.predictor().method, []
    for stage in [tasks] if method.traits.tasks == "joint" else [[name] for name in tasks]:
        StreamLearner(learner._backend).learn_tasks([*map(as_task, stage)], StageOptions(score_earlier_tasks=False))
        learned += map(score, stage)
    return Scores(learned, [*map(score, tasks[:-1])], learner._backend.predictor().method.details())


def stored_sums(learner):
    """The statistics of a classifier's newest stage, as a dict."""
    from everlearn.classifier.stored_sums import SumsReader

    stages = learner._folder.stages()
    statistics = SumsReader.of(learner._folder, stages)(stages[-1].number)
    return vars(statistics) | {"gram": statistics.gram.dense()}
