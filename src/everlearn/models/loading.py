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

from everlearn.caller import argument
from everlearn.config import Hardware
from everlearn.errors import InputError, UnknownNameError
from everlearn.models import hub, quantising

log = logging.getLogger(__name__)

# Never unpickle. On a GPU, Transformers would also fetch compiled kernels, which fails offline and runs unpinned code.
SAFE_WEIGHTS = {"use_safetensors": True, "use_kernels": False}
_SUGGESTED_MODELS = (  # offered as corrections of a misspelled name
    "google-t5/t5-small",
    "google-t5/t5-base",
    "google-t5/t5-large",
    "google/flan-t5-small",
    "google/flan-t5-base",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def model_name(model: str | Path) -> str:
    """Return the name to store for a model: a hub name, or an absolute path so that the learner opens from anywhere."""
    return str(Path(model).resolve()) if Path(model).is_dir() else str(model)


def choose_device(name: str) -> torch.device:
    """Resolve a device name. "auto" prefers CUDA, then Apple's GPU, and "cuda" is this process's own GPU."""
    available = ["cpu"]
    if torch.backends.mps.is_available():
        available.append("mps")
    if torch.cuda.is_available():
        available += [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cuda"]
    name = available[-1] if name == "auto" else name
    if name not in available:
        raise UnknownNameError(
            "device",
            name,
            ["auto", *available],
            f"This machine has: {', '.join(['auto', *available])}.",
            argument="device",
        )
    if name == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(name)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve a precision. "auto" is bf16 wherever that is faster. fp16 is not offered, because T5 overflows in it."""
    if precision == "auto":
        if device.type == "cuda":
            faster = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            faster = device.type == "cpu" and cpu_is_faster_in_bf16()
        precision = "bf16" if faster else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def cpu_is_faster_in_bf16() -> bool:
    # AVX-512's bf16 products beat fp32 on AMD. On Intel they are slower than fp32, and only AMX is faster.
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu.get("cpu_name", "")))


def load(name: str, revision: str | None, hardware: Hardware, dtype: torch.dtype, four_bit: bool) -> tuple[Any, Any]:
    """Load a frozen language model and its tokenizer. The model is on the CPU unless it is quantised."""

    def choose_class(config: Any) -> tuple[Any, dict[str, Any]]:
        auto_class = _auto_class(name, config)
        if not four_bit:
            return auto_class, quantising.default_keywords(config)
        keywords = quantising.four_bit_keywords(name, config, dtype, choose_device(hardware.device))
        with torch.device("meta"):  # so that the warning comes before any weight is downloaded, or fails to fit
            meta_model = auto_class.from_config(config, trust_remote_code=hardware.trust_remote_code)
        quantising.warn_about_experts(name, meta_model, dtype)
        return auto_class, keywords

    log.info("Loading %s", name)
    model, missing_keys, tokenizer = from_pretrained(name, revision, hardware, dtype, choose_class)
    if missing_keys:
        message = f"The model {name} has no weights for {min(missing_keys)}. Choose a complete language model."
        raise InputError(message, argument="model")
    if not tokenizer.encode("a b", add_special_tokens=False):
        raise no_tokenizer(name)
    # Every embedding table is checked, because T5Gemma's head is tied to its decoder's and not to the input one.
    tables = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    if not any(model.get_output_embeddings().weight is table for table in tables):
        model.config.tie_word_embeddings = False  # or a later tie_weights() destroys Flan-T5's own head
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:  # as on T5Gemma
        model.generation_config.decoder_start_token_id = model.config.get_text_config(decoder=True).bos_token_id
    quantising.disable_cpu_repacking(model)
    return model.requires_grad_(False).eval(), tokenizer


def empty_model(name: str, hardware: Hardware) -> Any:
    """Build a language model from its configuration alone. Its weights have shapes, and are not downloaded."""
    silence_libraries()
    try:
        with hub.offline_if_unreachable(name, None):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=hardware.trust_remote_code)
    except (OSError, ValueError) as error:
        raise explain_failure(name, error) from error
    with torch.device("meta"):
        return _auto_class(name, config).from_config(config, trust_remote_code=hardware.trust_remote_code)


def from_pretrained(
    name: str,
    revision: str | None,
    hardware: Hardware,
    dtype: torch.dtype,
    choose_class: Callable[[Any], tuple[Any, dict[str, Any]]],
) -> tuple[Any, Collection[str], Any]:
    """Load a Transformers model. Return the model, the names of the weights that its files lack, and its tokenizer.

    `choose_class` takes the model's config, and returns the auto class and extra keywords for its `from_pretrained`.
    """
    silence_libraries()
    source = {"revision": revision, "trust_remote_code": hardware.trust_remote_code}
    try:
        with hub.offline_if_unreachable(name, revision):
            config = transformers.AutoConfig.from_pretrained(name, **source)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=config, **source)
            auto_class, keywords = choose_class(config)
            model, report = auto_class.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **SAFE_WEIGHTS, **source, **keywords
            )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise explain_failure(name, error) from error
    return model, report["missing_keys"], tokenizer


def optional_file(name: str, file: str, revision: str | None = None) -> str | None:
    """Return the path of one of a model's files, or None if it has no such file.

    Raises `hub.NotCachedError` if the hub is unreachable and the cache cannot answer.
    """
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    silence_libraries()
    try:
        return hub.download(name, file, revision)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise explain_failure(name, error) from error


def silence_libraries() -> None:
    """Hide the warnings and progress bars of Transformers, but keep the hub's download bars."""
    transformers.logging.set_verbosity_error()
    # disable_progress_bar() would hide the download bars too.
    transformers.logging.set_tqdm_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def _auto_class(name: str, config: Any) -> Any:
    if config.is_encoder_decoder:  # checked first, because BART is also listed as a causal model
        return transformers.AutoModelForSeq2SeqLM
    architectures = config.architectures or ()
    # A sentence encoder is saved with no head, as BertModel is, and only encoders have a masked-language-model head.
    is_bare_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and all(
        architecture.endswith("Model") and "LMHead" not in architecture for architecture in architectures
    )
    if is_bare_encoder or any(architecture.endswith(("MaskedLM", "Classification")) for architecture in architectures):
        raise InputError(
            f"The model {name} cannot write text. Choose one like T5, Llama, Qwen or GPT-2, "
            f"or classify with this one by passing {argument('method', 'analytic')}."
        )
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def no_tokenizer(name: str) -> InputError:
    return InputError(f"The model {name} has no tokenizer. Save one into its folder.")


def untrusted_code(name: str, class_name: str | None = None) -> InputError:
    detail = f" ({class_name})" if class_name else ""
    return InputError(
        f"The model {name} runs Python code of its own{detail}. "
        f"To allow it, pass {argument('trust_remote_code', True)}.",
        argument="trust_remote_code",
    )


def explain_failure(name: str, error: Exception) -> InputError:
    """Turn a library's loading error into a short message that says what to do."""
    first_line, _, details = str(error).strip().partition("\n")
    reason = f"{first_line} {' '.join(details.split())[:200]}" if first_line.endswith(":") else first_line
    if "trust_remote_code" in str(error):
        return untrusted_code(name)
    if Path(name).is_dir():
        return InputError(f"{name} is not a text model's folder with safetensors weights: {reason}", argument="model")
    by_short_name = {model.split("/")[1].lower(): model for model in _SUGGESTED_MODELS}
    nearest = get_close_matches(name.split("/")[-1].lower(), by_short_name, n=1, cutoff=0.7)
    hint = f" Did you mean {by_short_name[nearest[0]]!r}?" if nearest and name not in _SUGGESTED_MODELS else ""
    return InputError(
        f"The model {name!r} is not a folder, and could not be loaded from the Hugging Face hub.{hint} "
        f"Check its name, your connection, and `hf auth login` if it is gated. ({reason[:160]})",
        argument="model",
    )


def fingerprint(model: Any) -> str:
    """Hash a sample of each weight's values. The result is the same in fp32 and bf16. Quantised weights are skipped."""
    samples = []
    for weight in model.parameters():
        if weight.is_floating_point():
            flat = weight.detach().flatten()
            samples.append(flat[:: max(1, len(flat) // 61)].bfloat16().float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()


def max_positions(model: Any) -> int | None:
    """Return the longest sequence that the model accepts, or None if it has no limit, like T5."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def loaded_revision(name: str, revision: str | None) -> str | None:
    """Return the hub commit that was loaded, for the learner to pin. A local folder has none."""
    if Path(name).is_dir():
        return None
    return hub.cached_commit(name, revision) or revision
