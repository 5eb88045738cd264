"""Loading a model with Transformers."""

import logging
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

from everlearn.caller import argument
from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import hub, quantising
from everlearn.models.devices import choose_device
from everlearn.models.files import explain_failure, no_tokenizer

log = logging.getLogger(__name__)

# Never unpickle. On a GPU, Transformers would also fetch compiled kernels, which fails offline and runs unpinned code.
SAFE_WEIGHTS = {"use_safetensors": True, "use_kernels": False}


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


def silence_libraries() -> None:
    """Hide the warnings and progress bars of Transformers, but keep the hub's download bars."""
    transformers.logging.set_verbosity_error()
    # disable_progress_bar() would hide the download bars too.
    transformers.logging.set_tqdm_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    hub.silence()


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


def max_positions(model: Any) -> int | None:
    """Return the longest sequence that the model accepts, or None if it has no limit, like T5."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def has_dropout(model: Any) -> bool:
    """Return whether the model is random in training. Some keep a rate in their configuration, not in a module."""
    rates = [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return any(rates) or _has_dropout_rate(model.config.get_text_config().to_dict())


def _has_dropout_rate(settings: dict[Any, Any]) -> bool:
    return any(
        _has_dropout_rate(value) if isinstance(value, dict) else value and ("drop" in str(key) or "jitter" in str(key))
        for key, value in settings.items()
    )
