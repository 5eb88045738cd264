"""Tiny folders that sentence-transformers saves, one for each way of turning a text into a vector.

To record what an older everlearn made of them: PYTHONPATH=ITS_SOURCE python tests/encoder_folders.py
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

BERT = Path(__file__).parent / "fixtures/format_2/encoder"  # stored weights, so that recorded vectors stay valid
RECORDED = Path(__file__).parent / "models/rule_1_vectors.json"
TEXTS = ["taste this mango honey melon lime", "wolf", "Look there: </s> TIGER!", "", "hand over knife razor " * 9]
TEMPLATE = "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>{% endfor %}"
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
MISREAD = (
    "chat template",
    "use_residual",
    "cls without the prompt",
    "processing_kwargs",
    "no closing token",
    "dense on tokens",
    "truncate_dim",
)
"""Formats 1 and 2 read these differently from sentence-transformers."""
OLD_KINDS = (*POOLINGS, "two poolings", "dense", "plain", *MISREAD)
KINDS = (*OLD_KINDS, "t5", "static", "layer norm", "chat template and prompt")


def _dense(outputs, **keywords):
    from sentence_transformers.sentence_transformer.modules import Dense

    weight, bias = torch.arange(outputs * 64.0).sin().reshape(outputs, 64) / 4, torch.arange(float(outputs)).cos()
    return Dense(64, outputs, init_weight=weight, init_bias=bias, **keywords)


def _save_transformer(kind, folder):
    from tokenizers import processors

    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT, pad_token="<pad>", model_max_length=32)
    if kind != "no closing token":
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("</s>", 1), ("<s>", 2)]
        )
    if kind.startswith("chat template"):
        tokenizer.chat_template = TEMPLATE
    if kind == "t5":
        torch.manual_seed(0)
        sizes = {"d_model": 64, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(tokenizer), **sizes))
    else:
        model = transformers.AutoModel.from_pretrained(BERT)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save(kind, folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    if kind == "plain":
        _save_transformer(kind, folder)
        return folder
    with tempfile.TemporaryDirectory() as source:
        tokenizer = _save_transformer(kind, source)
        processing = {"text": {"add_special_tokens": False, "max_length": 20}} if kind == "processing_kwargs" else None
        first, mean = modules.Transformer(source, processing_kwargs=processing), modules.Pooling(64)
        torch.manual_seed(0)
        chosen = {
            **{mode: [first, modules.Pooling(64, mode)] for mode in POOLINGS},
            "two poolings": [first, modules.Pooling(64, ("cls", "weightedmean"), include_prompt=False)],
            "dense": [first, mean, _dense(5), modules.Normalize()],
            "use_residual": [first, mean, _dense(64, use_residual=True)],
            "cls without the prompt": [first, modules.Pooling(64, "cls", include_prompt=False)],
            "no closing token": [first, modules.Pooling(64, include_prompt=False)],
            "dense on tokens": [first, _dense(64, module_input_name="token_embeddings"), mean],
            "layer norm": [first, mean, modules.LayerNorm(64)],
            "static": [modules.StaticEmbedding(tokenizer, embedding_dim=16)],
        }.get(kind, [first, mean])
        prompted = kind in (*POOLINGS, "two poolings", "no closing token") or "prompt" in kind
        prompt = {"prompts": {"query": "Hand over: "}, "default_prompt_name": "query"} if prompted else {}
        truncated = 24 if kind == "truncate_dim" else None
        model = SentenceTransformer(modules=chosen, device="cpu", truncate_dim=truncated, **prompt)
        model.save(str(folder), create_model_card=False)
    return folder


def summary(encoder):
    """The fingerprint, and three projections of each text's vector."""
    vectors = encoder.vectors(TEXTS, 0.5, 8)
    directions = torch.arange(3.0 * vectors.shape[1]).square().sin().reshape(-1, 3)
    return {
        "fingerprint": encoder.fingerprint,
        "projections": [round(value, 6) for value in (vectors @ directions).flatten().tolist()],
    }


if __name__ == "__main__":
    from everlearn.config import Hardware
    from everlearn.models.sentence import SentenceEncoder

    with tempfile.TemporaryDirectory() as root:
        folders = {kind: str(save(kind, Path(root, kind))) for kind in OLD_KINDS}
        records = {kind: summary(SentenceEncoder(folder, Hardware(device="cpu"))) for kind, folder in folders.items()}
    RECORDED.write_text("{\n" + ",\n".join(f'"{kind}": {json.dumps(records[kind])}' for kind in records) + "\n}\n")
