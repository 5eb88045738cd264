"""Loading any sentence encoder with sentence-transformers."""

import copy
import functools
import logging
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch.nn.functional import normalize

from everlearn.config import Hardware
from everlearn.errors import InputError
from everlearn.models import files, hub, loading
from everlearn.models.sentence.defaults import SMALL_ENCODER
from everlearn.models.sentence.folder import EncoderFolder
from everlearn.models.sentence.network import EncoderNetwork, PaddedStaticEmbedding
from everlearn.models.sentence.parts import SAMPLE, EncoderParts, encoder_fingerprint
from everlearn.models.sentence.tokenizer import matching_tokenizer
from everlearn.models.text_tokenizer import TextTokenizer

_TOLERANCE = 1e-3  # a distance between unit vectors that float32 rounding cannot explain
# The settings of a module that affect its output. Hashing its whole config would depend on the library's version.
_MODULE_SETTINGS = ("pooling_mode", "include_prompt", "use_residual", "module_input_name", "module_output_name")


@torch.no_grad()
def load_with_library(folder: EncoderFolder, hardware: Hardware) -> EncoderParts:
    """Load the folder with sentence-transformers, and check that our tokenizer and network reproduce it."""
    source = _load_model(folder, hardware.trust_remote_code)
    first, *later = source
    model = source.transformers_model
    tokenizer: Any = getattr(source, "tokenizer", None)
    if model is None and isinstance(tokenizer, Tokenizer):  # a static embedding table, such as Model2Vec's
        first, backend = PaddedStaticEmbedding(first.embedding.weight), tokenizer
        tokens, parameter_count, max_positions = _static_text_tokenizer(backend), first.table.numel(), None
    elif model is None or model.config.is_encoder_decoder or not hasattr(tokenizer, "backend_tokenizer"):
        raise not_an_encoder(folder.name)
    else:
        backend, tokens = tokenizer.backend_tokenizer, _text_tokenizer(folder.name, tokenizer)
        parameter_count, max_positions = model.num_parameters(), loading.max_positions(model)

    prompt = choose_prompt(source.prompts, source.default_prompt_name)
    try:
        features = source.preprocess([SAMPLE], prompt=prompt or None)
        reference = source(dict(features))["sentence_embedding"][:, : source.truncate_dim]
    except Exception as error:  # such as a folder with no pooling, or a model of images
        message = f"{folder.name} gives no vector for a text ({error!r}). Choose another encoder."
        raise InputError(message, argument="model") from error
    tokenizer, window = matching_tokenizer(folder.name, source, backend, prompt, max_positions)
    if model is not None:
        model.config.output_hidden_states = True  # or sentence-transformers drops the middle layer
    pools_prompt = all(getattr(module, "include_prompt", True) for module in source)
    network = EncoderNetwork(
        [first, *later],
        prompt_length=0 if pools_prompt else features.get("prompt_length", 0),
        dimensions=source.truncate_dim,
        modality=features.get("modality", "text"),
    )

    ids = torch.tensor([tokenizer.encode(SAMPLE).ids])
    distance = torch.dist(normalize(network(ids, torch.ones_like(ids), 0)), normalize(reference))
    if not distance < _TOLERANCE:  # also true of NaN
        message = f"everlearn cannot reproduce the vectors of {folder.name}. Choose another encoder."
        raise InputError(message, argument="model")
    if later and type(later[-1]).__name__ == "Normalize":  # the network normalises in any case
        later.pop()
    fingerprint = encoder_fingerprint(network.parameters(), network, tokenizer, window, [*map(_module_settings, later)])
    return EncoderParts(network, tokenizer, window, tokens, parameter_count, fingerprint)


def _load_model(folder: EncoderFolder, trust_remote_code: bool) -> Any:
    """Check the files, and load them as a frozen `SentenceTransformer`, in float32 on the CPU."""
    folder.check_modules(trust_remote_code)
    library = import_sentence_transformers()
    loading.silence_libraries()
    try:
        with hub.offline_if_unreachable(folder.name, folder.revision), warnings.catch_warnings(action="ignore"):
            model = library.SentenceTransformer(
                folder.name,
                revision=folder.revision,
                device="cpu",
                trust_remote_code=trust_remote_code,
                model_kwargs={"dtype": torch.float32, **loading.SAFE_WEIGHTS},
                model_card_data=copy.deepcopy(_blank_model_card()),
            )
    except Exception as error:  # a damaged file surfaces as an error of almost any class
        raise files.explain_failure(folder.name, error) from error
    if isinstance(transformer := model.transformers_model, transformers.PreTrainedModel):
        # sentence-transformers drops the loading report, but Transformers marks each tensor that it has read.
        tensors = transformer.named_parameters()
        missing = [key for key, tensor in tensors if not getattr(tensor, "_is_hf_initialized", False)]
        uses_pooler = "pooler_output" in str(getattr(model[0], "modality_config", ""))
        check_missing_weights(folder.name, transformer, missing, uses_pooler=uses_pooler)
    return model.float().requires_grad_(False).eval()


def _text_tokenizer(name: str, tokenizer: Any) -> TextTokenizer:
    # For a folder with no tokenizer files, Transformers makes a tokenizer that knows only the special tokens.
    if set(tokenizer.encode("a b", add_special_tokens=False)) <= set(tokenizer.all_special_ids):
        raise files.no_tokenizer(name)
    tokens = TextTokenizer(tokenizer)
    if tokenizer.pad_token is None:  # sentence-transformers needs one
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(tokens.pad_id)
    return tokens


def _static_text_tokenizer(backend: Tokenizer) -> TextTokenizer:
    # A static model has no end or padding token. Padding is masked, so any token will do.
    special = {"eos_token": backend.id_to_token(0), "unk_token": getattr(backend.model, "unk_token", None)}
    return TextTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special))


def _module_settings(module: Any) -> dict[str, Any]:
    settings = {key: getattr(module, key, None) for key in _MODULE_SETTINGS}
    if activation := getattr(module, "activation_function", None):
        settings["activation"] = type(activation).__name__
    return {"type": type(module).__name__} | {key: value for key, value in settings.items() if value is not None}


def not_an_encoder(name: str) -> InputError:
    return InputError(f"{name} is not a sentence encoder. Choose one such as {SMALL_ENCODER}.", argument="model")


def choose_prompt(prompts: Mapping[str, str], default_name: str | None) -> str:
    """Return the model's default prompt or, if it names none, its prompt for classification."""
    by_name = {name.lower(): text for name, text in prompts.items()}
    return by_name.get((default_name or "classification").lower()) or ""


def check_missing_weights(name: str, model: Any, missing_keys: Collection[str], *, uses_pooler: bool = False) -> None:
    """Raise an error if the model's files lack a weight that it needs, which Transformers would leave random.

    An unused pooler may be missing. It is set to zero, so that the fingerprint is stable.
    """
    if needed := [key for key in missing_keys if uses_pooler or not key.startswith("pooler.")]:
        message = f"The model {name} has no weights for {min(needed)}. Choose a complete encoder."
        raise InputError(message, argument="model")
    for key in missing_keys:
        model.get_parameter(key).data.zero_()


@functools.cache
def _blank_model_card() -> Any:
    """Make model card data that never asks the hub. It is cached because making it reads packages' metadata."""
    return import_sentence_transformers().SentenceTransformerModelCardData(local_files_only=True)


def import_sentence_transformers() -> Any:
    """Import the library. That takes seconds, so it is put off until an encoder is loaded."""
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    with hub.without_kernels():  # it imports PEFT, which may import bitsandbytes
        import sentence_transformers

    return sentence_transformers
