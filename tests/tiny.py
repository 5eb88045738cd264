"""Tiny random models and toy tasks, on which a whole stream takes a moment."""

import gc
import random
from dataclasses import replace

import pytest
import torch
import transformers
import transformers.modeling_utils
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from everlearn import methods
from everlearn.components.routing import Reader, RoutedStage, Router, fit_profile
from everlearn.config import Hardware, Settings
from everlearn.data.task import Example, TaskSpec
from everlearn.inference.predictor import Predictor
from everlearn.learner.loading import add_task
from everlearn.models import Generator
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
    window = {"sliding_window": 8} if kind in ("mistral", "gemma2", "gemma3_text") else {}
    return transformers.AutoConfig.for_model(kind, **_DECODER, **ids, **window)


def save_model(kind, folder, seed=0):
    torch.manual_seed(seed)
    family = kind.removesuffix("-relu")
    made = tokenizer(family)
    auto = {"t5": "AutoModelForSeq2SeqLM", "llava": "AutoModelForImageTextToText"}.get(family, "AutoModelForCausalLM")
    getattr(transformers, auto).from_config(config(kind, len(made) + 1)).save_pretrained(folder)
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


def predictor_of(method, instruction=None):
    """With the method's tasks as free text and, if it routes, a router on the model's own states."""
    predictor, reader, stages = Predictor(method), Reader(method.backbone, 2, None), []
    for number, task in enumerate(method.tasks):
        predictor.know(spec := TaskSpec(name=task, instruction=instruction), 512)
        if method.traits.routes:
            texts = [row["text"] for row in rows(task, 8)]
            profile = fit_profile(reader.features([*map(Example, texts)], 64), torch.arange(8) % 2, texts, states=True)
            stages.append(RoutedStage(number=number, version=0, spec=spec, profile=profile, labels=None))
            predictor.router = Router(stages, 3.0, reader)
    return predictor


def method_on(model, name, hardware=None, stock=False, **options):
    """A method with no task yet, on a model of its own."""
    kind, checked = methods.resolve(name, options)
    choices = Hardware(**CPU | (hardware or {}))
    return kind(Generator(model, choices, full_precision=kind.traits.trains == "weights", stock=stock), checked).eval()


def encoded(method, task, count=8, seed=0):
    tokens = method.backbone.tokens
    return [
        replace(
            tokens.encode(Example(row["text"]), 64), answer=tokens.answer(row["label"]), label=row["label"], task=task
        )
        for row in rows(task, count, seed)
    ]


def teach(method, task, epochs=2, end=True, **settings):
    """Take a method through one task without a folder, and give the training's progress."""
    add_task(method, task, seed=0)
    own = encoded(method, task)
    with torch.no_grad():
        method.begin_task(own)
        steps = plan_steps(method.examples(own), epochs, 4, 0)
    progress = train(method, steps, Settings(**{"lr": 5 * method.learning_rate(), "schedule": "constant"} | settings))
    if end:
        with torch.no_grad():
            method.end_task(own)
    return progress


def logits(method, some_rows):
    with torch.no_grad():
        return method.backbone.logits(method.condition(some_rows))
