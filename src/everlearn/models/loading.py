"""Choosing a device and a precision, and loading a model by name or folder."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import transformers

from everlearn.config import Hardware
from everlearn.errors import InputError, UnknownNameError
from everlearn.models import hub, quantising

log = logging.getLogger(__name__)

# Never unpickle. On a GPU, Transformers would also fetch compiled kernels, which fails offline and runs unpinned code.
SAFE_WEIGHTS = {"use_safetensors": True, "use_kernels": False}
_WELL_KNOWN = (
    "google-t5/t5-small",
    "google-t5/t5-base",
    "google-t5/t5-large",
    "google/flan-t5-small",
    "google/flan-t5-base",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def model_name(given: str | Path) -> str:
    """A local model is remembered by its absolute path, so that the learner opens from anywhere."""
    return str(Path(given).resolve()) if Path(given).is_dir() else str(given)


def choose_device(name: str) -> torch.device:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if torch.cuda.is_available():
        present += [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cuda"]
    name = present[-1] if name == "auto" else name
    if name not in present:
        raise UnknownNameError("device on this machine:", name, ["auto", *present])
    if name == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(name)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """There is no fp16: T5 overflows in it."""
    if precision == "auto":
        if device.type == "cuda":
            faster = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            faster = device.type == "cpu" and _cpu_is_faster_in_bf16()
        precision = "bf16" if faster else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _cpu_is_faster_in_bf16() -> bool:
    """AVX-512's bf16 products beat fp32 on AMD. On Intel they are slower than fp32, and only AMX is faster."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu.get("cpu_name", "")))


def load(name: str, revision: str | None, hardware: Hardware, dtype: torch.dtype, four_bit: bool) -> tuple[Any, Any]:
    """The frozen model, on the CPU unless it is quantised, and its tokenizer."""

    def choose(config: Any) -> tuple[Any, dict[str, Any]]:
        kind = _auto_class(name, config)
        if not four_bit:
            return kind, quantising.as_stored(config)
        held = quantising.in_four_bits(name, config, dtype, choose_device(hardware.device))
        with torch.device("meta"):  # before any weight is fetched, or fails to fit
            empty = kind.from_config(config, trust_remote_code=hardware.trust_remote_code)
        quantising.warn_of_experts(name, empty, dtype)
        return kind, held

    log.info("Loading %s", name)
    model, report, tokenizer = _pretrained(name, revision, hardware, dtype, choose)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model {name} has no weights for {missing[0]}. Choose a complete language model.")
    if not tokenizer.encode("a b", add_special_tokens=False):
        raise InputError(f"The model {name} has no tokenizer. Save one into its folder.")
    tables = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    if not any(model.get_output_embeddings().weight is table for table in tables):  # T5Gemma's is its decoder's
        model.config.tie_word_embeddings = False  # or a later tie_weights() destroys Flan-T5's own head
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:  # as on T5Gemma
        model.generation_config.decoder_start_token_id = model.config.get_text_config(decoder=True).bos_token_id
    _keep_trainable_layout(model)
    return model.requires_grad_(False).eval(), tokenizer


def load_encoder(name: str, revision: str | None, hardware: Hardware) -> tuple[Any, Any]:
    """A plain Transformers encoder, with none of the modules that sentence-transformers may add."""
    loaded = _pretrained(name, revision, hardware, torch.float32, lambda _: (transformers.AutoModel, {}))
    model, report, tokenizer = loaded
    if model.config.is_encoder_decoder:
        raise InputError(f"{name} is not a sentence encoder. Give one such as sentence-transformers/all-MiniLM-L6-v2.")
    refuse_missing_weights(name, model, report["missing_keys"])
    return model.requires_grad_(False).eval(), tokenizer


def refuse_missing_weights(name: str, encoder: Any, missing: Collection[str], *, uses_pooler: bool = False) -> None:
    """Transformers fills missing tensors with random values. An unused pooler gets zeros, for a stable fingerprint."""
    if needed := sorted(key for key in missing if uses_pooler or not key.startswith("pooler.")):
        raise InputError(f"The model {name} has no weights for {needed[0]}. Choose a complete encoder.")
    for key in missing:
        encoder.get_parameter(key).data.zero_()


def require_tokenizer(name: str, tokenizer: Any) -> None:
    """For a folder with no tokenizer files, Transformers makes a tokenizer that knows only the special tokens."""
    if set(tokenizer.encode("a b", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise InputError(f"The model {name} has no tokenizer. Save one into its folder.")


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    # disable_progress_bar() would hide the hub's bars for downloads too.
    transformers.logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def _pretrained(
    name: str, revision: str | None, hardware: Hardware, dtype: torch.dtype, choose: Callable[[Any], tuple[Any, Any]]
) -> tuple[Any, dict[str, Any], Any]:
    """`choose` gives a config's class of model, and further keywords for loading it."""
    quieten()
    source = {"revision": revision, "trust_remote_code": hardware.trust_remote_code}
    try:
        with hub.for_model(name, revision):
            config = transformers.AutoConfig.from_pretrained(name, **source)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
            kind, extra = choose(config)
            model, report = kind.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **SAFE_WEIGHTS, **source, **extra
            )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise explain(name, error) from error
    return model, report, tokenizer


def optional_file(name: str, file: str, revision: str | None = None) -> str | None:
    """The path of one of a model's files, or None if it has no such file. Raises `hub.NotCachedError` if unsure."""
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    quieten()
    try:
        return hub.download(name, file, revision)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise explain(name, error) from error


def _keep_trainable_layout(model: Any) -> None:
    """On a CPU with bf16, bitsandbytes repacks a 4-bit layer at its first input that needs no gradient. The repacked
    layer passes no gradient back ever again, and one whose width is no multiple of 64 fails."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _auto_class(name: str, config: Any) -> Any:
    """Encoder-decoder comes first, because BART is in the causal table too."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if any(kind.endswith(("MaskedLM", "Classification")) for kind in config.architectures or ()):
        raise InputError(
            f"The model {name} cannot write text. Choose one like T5, Llama, Qwen or GPT-2, "
            "or classify with this one by passing --method analytic."
        )
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def explain(name: str, error: Exception) -> InputError:
    first, _, details = str(error).strip().partition("\n")
    reason = f"{first} {' '.join(details.split())[:200]}" if first.endswith(":") else first
    if "trust_remote_code" in str(error):
        return InputError(f"The model {name} runs Python code of its own. To allow it, pass --trust-remote-code.")
    if Path(name).is_dir():
        return InputError(f"{name} is not a text model's folder with safetensors weights: {reason}")
    by_short_name = {known.split("/")[1].lower(): known for known in _WELL_KNOWN if known != name}
    nearest = [] if name in _WELL_KNOWN else get_close_matches(name.split("/")[-1].lower(), by_short_name, 1, 0.7)
    hint = f" Did you mean {by_short_name[nearest[0]]!r}?" if nearest else ""
    return InputError(
        f"The model {name!r} is not a folder, and could not be loaded from the Hugging Face hub.{hint} "
        f"Check its name, your connection, and `hf auth login` if it is gated. ({reason[:160]})"
    )


def fingerprint(model: Any) -> str:
    """A hash of a few values of every weight, the same in fp32 and bf16. Quantised weights are left out."""
    samples = []
    for weight in model.parameters():
        if weight.is_floating_point():
            flat = weight.detach().flatten()
            samples.append(flat[:: max(1, len(flat) // 61)].bfloat16().float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()


def commit(name: str, revision: str | None) -> str | None:
    """The hub commit that was loaded, which a learner pins."""
    return hub.cached_commit(name, revision) or revision
