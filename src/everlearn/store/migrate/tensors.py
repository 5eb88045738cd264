"""Reading the tensor files of formats 1 and 2 as current ones."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load, load_file
from torch import Tensor

from everlearn.store.folder import Folder
from everlearn.store.records import PROBES_FILE, STATE_FILE, LearnerConfig, Stage
from everlearn.store.tensors import tensor_bytes

if TYPE_CHECKING:
    from everlearn.components.routing import Profile

_SAPT_GENERATOR = "generators."
_PROFILE = "profile."  # format 1 has no file for the router, and keeps its statistics among the adapter's weights


def migrate_head(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A classifier's head of format 2 has no offsets."""
    return {"offsets": torch.zeros_like(tensors["weights"][:, 0]), **tensors}


def adapter_state(config: LearnerConfig, stage: Stage, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a stage's saved state without the router statistics and generators that older formats mixed into it."""
    if config.method == "lfpt5" and "cues" in state:  # its prompt was also its generator
        return {"prompt": state["prompt"], "row_count": state["sizes"][0], "labels": state["labels"]}
    unwanted = _PROFILE if PROBES_FILE in stage.files else _SAPT_GENERATOR if config.method == "sapt" else ()
    return {key: tensor for key, tensor in state.items() if not key.startswith(unwanted)}


def sapt_generator_file(config: LearnerConfig, state: Mapping[str, Tensor]) -> bytes:
    """Return the file of an `InputGenerator`, for the generator that SAPT used to keep among its weights."""
    weights = {key.replace(_SAPT_GENERATOR, "layers."): state[key] for key in state if key.startswith(_SAPT_GENERATOR)}
    record = {
        "lora": {name: config.options[name] for name in ("targets", "rank", "scale")},
        "cue": "Write an input of the task.",
        "max_tokens": config.options["sample_tokens"],
        "keeps_unfinished": True,
    }
    return tensor_bytes(weights | {"real_hashes": torch.zeros(0, dtype=torch.long)}, {"generator": json.dumps(record)})


def profile_in_state(folder: Folder, stage: Stage) -> "Profile":
    """Read the router statistics of a format 1 stage, and score its test rows as later formats do when they train."""
    from everlearn.components.routing import Features, Profile

    state = load_file(folder.stage_file(stage, STATE_FILE))
    profile = Profile.from_tensors(
        {key.removeprefix(_PROFILE): state[key] for key in state if key.startswith(_PROFILE)}
    )
    if PROBES_FILE not in stage.files:
        return profile
    probes = load(folder.read(stage, PROBES_FILE))
    return replace(profile, held_out=profile.ood_score(Features(probes["means"], probes["lengths"])))
